//! The files behind executable mappings, each opened once for all processes that map it.

use std::fs::File;
use std::sync::{Arc, Mutex, OnceLock};
use std::{io, mem};

use foldhash::HashMap;
use tracyd_recording::{Module, ModuleKind, Time};
use tracyd_symbolize::Image;
use tracyd_sys::fs::memory_file;
use tracyd_sys::fs_timeout::{FILE_TIMEOUT, FsTimeout};
use tracyd_sys::preload;
use tracyd_sys::process::{MORE_DESCRIPTORS, is_out_of_descriptors};
use tracyd_sys::user::Owner;

use super::generated::Generated;
use super::mapped_file::{Audience, FileVersion, open_file};
use super::observer::MappingObserver;
use super::open_module::OpenModule;
use super::program::SessionContext;
use crate::files::copies::FileCopies;
use crate::files::root::{Root, is_on_lasting_mount};
use crate::files::vdso::own_vdso;
use crate::input::mapped_code::{FileId, MappedCode, VDSO};
use crate::symbols::perf_map::{FollowerThread, JitMap, MapWriter};
use crate::symbols::symbolizer::{Images, SymbolOrigin};

/// How long a module that nothing maps stays open, for the next run of a short program.
const IDLE_TIME: Time = 10_000_000_000;
/// Past this many modules, idle ones are closed at once.
const MANY_MODULES: usize = 512;

/// Identifies a cached module. Device and inode are not enough, since the subvolumes of btrfs share
/// a device and reuse inode numbers.
#[derive(PartialEq, Eq, Hash)]
struct ModuleKey {
    file: FileId,
    path: String,
    /// The device and inode of the directory that the path starts from.
    root: Option<((u32, u32), u64)>,
    /// A look-alike in another mount namespace can match all of the above.
    audience: Audience,
}

impl ModuleKey {
    fn of(root: Option<&Arc<Root>>, audience: Audience, code: &MappedCode) -> Self {
        Self {
            file: code.file,
            path: code.label(),
            root: root.map(|it| (it.place.device, it.place.inode)),
            audience,
        }
    }
}

struct Cached {
    module: Arc<OpenModule>,
    backing: Backing,
    last_used: Time,
}

impl Cached {
    fn is_current(&self) -> bool {
        matches!(&self.backing, Backing::Open(file, version)
            if FileVersion::of(file).is_ok_and(|now| now == *version))
    }

    fn use_at(&mut self, time: Time) -> Arc<OpenModule> {
        self.last_used = time;
        self.module.clone()
    }

    fn is_mapped(&self) -> bool {
        Arc::strong_count(&self.module) > 1
    }
}

enum Backing {
    /// Keeps the inode number from being reused, and shows a file that was rewritten in place.
    Open(Arc<File>, FileVersion),
    /// The file's mount may be unmounted, so each new mapping has to open the file to compare it.
    Removable(FileVersion),
    Unreadable,
}

impl Backing {
    fn version(&self) -> Option<FileVersion> {
        match *self {
            Self::Open(_, version) | Self::Removable(version) => Some(version),
            Self::Unreadable => None,
        }
    }
}

/// The open modules of a capture. Its methods may block, unless they say otherwise.
pub struct Modules {
    pub context: Arc<SessionContext>,
    pub observer: Option<Arc<dyn MappingObserver>>,
    owner: Owner,
    images: Arc<Images>,
    copies: Arc<FileCopies>,
    /// Each file has a lock of its own, which is held while the file is opened.
    files: Mutex<HashMap<ModuleKey, Arc<Mutex<Option<Cached>>>>>,
    vdso: OnceLock<Arc<OpenModule>>,
    preload: OnceLock<Arc<OpenModule>>,
    follower: Option<FollowerThread>,
    /// Times out opens, separately for each device.
    timeout: FsTimeout<(u32, u32)>,
    problems: Mutex<Vec<String>>,
}

impl Modules {
    pub fn new(
        context: &Arc<SessionContext>,
        owner: Owner,
        images: Arc<Images>,
        copies: Arc<FileCopies>,
    ) -> Self {
        Self {
            context: context.clone(),
            observer: None,
            owner,
            images,
            copies,
            files: Mutex::default(),
            vdso: OnceLock::new(),
            preload: OnceLock::new(),
            follower: None,
            timeout: FsTimeout::default(),
            problems: Mutex::default(),
        }
    }

    /// The module of a mapping, or `None` when no file is behind it. `root` is the process's root
    /// directory as last seen.
    pub fn open(
        &self,
        pid: u32,
        root: Option<&Arc<Root>>,
        audience: Audience,
        code: &MappedCode,
        time: Time,
    ) -> Option<Arc<OpenModule>> {
        if !code.has_file() {
            return None;
        }
        if let Some(module) = self.own_copy(&code.label()) {
            return Some(module);
        }
        let entry = (self.files.lock().unwrap())
            .entry(ModuleKey::of(root, audience, code))
            .or_default()
            .clone();
        let cached = &mut *entry.lock().unwrap();
        if !cached.as_ref().is_some_and(Cached::is_current)
            && let Some(opened) = self.open_anew(pid, root, audience, code, cached.as_ref())
        {
            *cached = Some(opened);
        }
        Some(cached.as_mut()?.use_at(time))
    }

    /// Gives what [`open`](Self::open) would, if that is at hand. This never blocks.
    pub fn find_open(
        &self,
        root: Option<&Arc<Root>>,
        audience: Audience,
        code: &MappedCode,
        time: Time,
    ) -> Option<Arc<OpenModule>> {
        match &*code.label() {
            VDSO => return self.vdso.get().cloned(),
            preload::MAPPED_AS => return self.preload.get().cloned(),
            _ => {}
        }
        let entry = self
            .files
            .lock()
            .unwrap()
            .get(&ModuleKey::of(root, audience, code))?
            .clone();
        let mut cached = entry.try_lock().ok()?;
        Some(cached.as_mut().filter(|it| it.is_current())?.use_at(time))
    }

    /// Returns the module of the vDSO or the preload library, both made from tracyd's own bytes.
    fn own_copy(&self, path: &str) -> Option<Arc<OpenModule>> {
        let library = || Image::open(Arc::new(memory_file(preload::LIBRARY).ok()?)).ok();
        let module = match path {
            VDSO => (self.vdso).get_or_init(|| self.add_file(path, None, own_vdso().ok(), None)),
            preload::MAPPED_AS => {
                (self.preload).get_or_init(|| self.add_file(path, None, library(), None))
            }
            _ => return None,
        };
        Some(module.clone())
    }

    /// Opens the mapping's file. Returns `None` if the `cached` module is still valid.
    fn open_anew(
        &self,
        pid: u32,
        root: Option<&Arc<Root>>,
        audience: Audience,
        code: &MappedCode,
        cached: Option<&Cached>,
    ) -> Option<Cached> {
        let (known, serves_on_failure) = match cached.map(|it| (&it.backing, it.is_mapped())) {
            // A program that maps the file keeps its inode number from being reused.
            Some((Backing::Removable(version), is_mapped)) => (Some(*version), is_mapped),
            Some((Backing::Unreadable, _)) => (None, true),
            Some((Backing::Open(..), _)) | None => (None, false),
        };
        let (broker, own_root, mapped) = (self.context.broker.clone(), root.cloned(), code.clone());
        let (owner, copies) = (self.owner.clone(), self.copies.clone());
        let opened = (self.timeout).wait_for(code.file.device, FILE_TIMEOUT, move || {
            let root = own_root.as_deref();
            let file = Arc::new(open_file(&*broker, &owner, pid, root, audience, &mapped)?);
            let version = FileVersion::of(&file)?;
            if known == Some(version) {
                return Ok(None);
            }
            let mut image = Image::open(file.clone());
            if is_on_lasting_mount(&file, root) {
                return Ok(Some((image, Backing::Open(file, version))));
            }
            image.iter_mut().for_each(|image| copies.make(image));
            Ok(Some((image, Backing::Removable(version))))
        });
        let path = &code.label();
        let (module, backing) = match (opened, serves_on_failure) {
            (Ok(None), _) | (Err(_), true) => return None,
            (Ok(Some((image, backing))), _) => {
                tracing::debug!(pid, path, "opened a module");
                (
                    self.add_opened(path, backing.version(), image, root),
                    backing,
                )
            }
            (Err(error), false) => {
                let fix = match error.kind() {
                    io::ErrorKind::TimedOut => "check its mount",
                    _ if is_out_of_descriptors(&error) => MORE_DESCRIPTORS,
                    _ => {
                        "another user's file takes CAP_DAC_READ_SEARCH, and a deleted or replaced \
                         one also CAP_CHECKPOINT_RESTORE or CAP_SYS_ADMIN"
                    }
                };
                self.report(format!(
                    "cannot open {path} ({error}), so stacks end in it, without names; {fix}"
                ));
                (self.add_file(path, None, None, None), Backing::Unreadable)
            }
        };
        Some(Cached {
            module,
            backing,
            last_used: 0,
        })
    }

    /// Keeps a message for the user. This never blocks.
    pub fn report(&self, problem: String) {
        self.problems.lock().unwrap().push(problem);
    }

    /// This never blocks.
    pub fn take_problems(&self) -> Vec<String> {
        mem::take(&mut self.problems.lock().unwrap())
    }

    /// From now on, the perf map of each program is read while it is written.
    pub fn follow_perf_maps(&mut self, owner: Owner) -> io::Result<()> {
        self.follower = Some(FollowerThread::start(owner)?);
        Ok(())
    }

    /// A module for the code that the program which began at `start` makes at run time.
    /// `base` is the address of its offset 0.
    pub fn generated(
        &self,
        pid: u32,
        root: Option<&Arc<Root>>,
        start: Time,
        base: u64,
    ) -> Generated {
        let session_start = self.context.recording.info().start;
        let writer = MapWriter::new(
            &*self.context.broker,
            &self.owner,
            pid,
            root,
            start,
            session_start,
        );
        let map = JitMap::new(writer, base, self.follower.as_ref().map(|it| &it.0));
        let module = self.add("[anonymous]", None, None, true);
        self.images.add(module.id, SymbolOrigin::Jit(map.clone()));
        Generated::new(module, map)
    }

    /// Whether a file system has answered after all, so that its files are worth another try.
    /// This never blocks.
    pub fn has_recovered(&self) -> bool {
        self.timeout.take_recovered()
    }

    /// Closes the modules that nothing has mapped for a while, or with `at_once` all such.
    pub fn close_idle(&self, time: Time, at_once: bool) {
        // A file that was left open may be a debug file, which is closed with its module.
        let is_any_mount_busy = self.copies.any_left_open();
        let mut files = self.files.lock().unwrap();
        let grace = match at_once || files.len() > MANY_MODULES {
            true => 0,
            false => IDLE_TIME,
        };
        let is_idle = |cached: &mut Cached| {
            if cached.is_mapped() {
                cached.last_used = time;
                return false;
            }
            let holds_mount = is_any_mount_busy && matches!(cached.backing, Backing::Removable(_));
            holds_mount || cached.last_used + grace <= time
        };
        let idle = Vec::from_iter(files.extract_if(|_, entry| {
            // An entry that is shared is being opened.
            Arc::get_mut(entry).is_some_and(|it| it.get_mut().unwrap().as_mut().is_none_or(is_idle))
        }));
        // Closing a file can hang as opening one can, so the lock is released first.
        drop(files);
        drop(idle);
    }

    fn add_opened(
        &self,
        path: &str,
        file: Option<FileVersion>,
        image: tracyd_symbolize::Result<Image>,
        root: Option<&Arc<Root>>,
    ) -> Arc<OpenModule> {
        if matches!(image, Err(tracyd_symbolize::Error::NotElf)) {
            // Some runtimes write the code that they make through a file in memory.
            return self.add(path, file, None, true);
        }
        let image = image.inspect_err(|error| {
            self.report(format!(
                "cannot read {path} ({error}), so stacks end in it, without names"
            ));
        });
        self.add_file(path, file, image.ok(), root)
    }

    fn add_file(
        &self,
        path: &str,
        file: Option<FileVersion>,
        image: Option<Image>,
        root: Option<&Arc<Root>>,
    ) -> Arc<OpenModule> {
        let module = self.add(path, file, image, false);
        if let Some(image) = module.image.clone() {
            let (path, root) = (path.into(), root.cloned());
            self.images
                .add(module.id, SymbolOrigin::Elf { image, path, root });
        }
        module
    }

    fn add(
        &self,
        path: &str,
        file: Option<FileVersion>,
        image: Option<Image>,
        anonymous: bool,
    ) -> Arc<OpenModule> {
        let id = self.context.recording.add_module(Module {
            path: path.into(),
            build_id: image
                .as_ref()
                .and_then(Image::build_id)
                .unwrap_or_default()
                .to_vec(),
            kind: if image.is_some() {
                ModuleKind::Elf
            } else {
                ModuleKind::Anonymous
            },
        });
        Arc::new(OpenModule {
            id,
            file: file.filter(|_| image.is_some()),
            image: image.map(Arc::new),
            anonymous,
            images: self.images.clone(),
        })
    }
}

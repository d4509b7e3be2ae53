//! The files behind executable mappings, each opened once for all processes that map it.

use std::fs::File;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::{io, mem};

use foldhash::HashMap;
use tracyd_recording::{JitRuntime, Module, ModuleKind, Time};
use tracyd_symbolize::{FileOffset, Image};
use tracyd_sys::clock::clock_offset;
use tracyd_sys::fs::memory_file;
use tracyd_sys::fs_timeout::{FILE_TIMEOUT, FsTimeout};
use tracyd_sys::mount::MountLocation;
use tracyd_sys::preload::Library;
use tracyd_sys::process::{MORE_DESCRIPTORS, is_out_of_descriptors};
use tracyd_sys::procfs::ProcResource;
use tracyd_sys::user::Owner;

use super::generated::Generated;
use super::mapped_file::{Audience, FileVersion, open_as_owner, open_file};
use super::observer::MappingObserver;
use super::open_module::OpenModule;
use super::program::SessionContext;
use crate::files::copies::FileCopies;
use crate::files::root::{Root, is_on_lasting_mount};
use crate::files::vdso::own_vdso;
use crate::input::mapped_code::{FileId, MappedCode, VDSO};
use crate::symbols::perf_map::{FollowerThread, JitMap, MapWriter, seal};
use crate::symbols::symbolizer::{Images, SymbolOrigin};

/// Past this many modules, idle ones are closed at once.
const MANY_MODULES: usize = 512;

/// Identifies a cached module. Device and inode are not enough, since the subvolumes of btrfs share
/// a device and reuse inode numbers.
#[derive(PartialEq, Eq, Hash)]
struct ModuleKey {
    file: FileId,
    /// Where the image begins in the file.
    start: FileOffset,
    path: String,
    /// The device and inode of the directory that the path starts from.
    root: Option<((u32, u32), u64)>,
    /// A look-alike in another mount namespace can match all of the above.
    audience: Audience,
}

impl ModuleKey {
    fn of(
        root: Option<&Arc<Root>>,
        audience: Audience,
        code: &MappedCode,
        start: FileOffset,
    ) -> Self {
        Self {
            file: code.file,
            start,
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
    /// The file is on a FUSE mount that tells only its own user a file's version. So it is opened
    /// again once nothing maps it.
    Unversioned,
    Unreadable,
}

impl Backing {
    fn version(&self) -> Option<FileVersion> {
        match *self {
            Self::Open(_, version) | Self::Removable(version) => Some(version),
            Self::Unversioned | Self::Unreadable => None,
        }
    }
}

/// The open modules of a capture. Its methods may block, unless they say otherwise.
pub struct Modules {
    pub context: Arc<SessionContext>,
    pub observer: Option<Arc<dyn MappingObserver>>,
    owner: Owner,
    pub images: Arc<Images>,
    copies: Arc<FileCopies>,
    /// Each file has a lock of its own, which is held while the file is opened.
    files: Mutex<HashMap<ModuleKey, Arc<Mutex<Option<Cached>>>>>,
    roots: Mutex<HashMap<MountLocation, Weak<Root>>>,
    vdso: OnceLock<Arc<OpenModule>>,
    preloads: [OnceLock<Arc<OpenModule>>; 2],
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
            roots: Mutex::default(),
            vdso: OnceLock::new(),
            preloads: Default::default(),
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
        let open_at = |start| self.open_image(pid, root, audience, (code, start), time);
        let whole = open_at(FileOffset(0))?;
        if !whole.may_embed(code) {
            return Some(whole);
        }
        let (offset, size) = (FileOffset(code.file_offset), code.size());
        let find = move |file| Ok(Image::find_embedded(&file, offset, size));
        match self.with_file(pid, root, audience, code, find) {
            Ok(Some(start)) => open_at(start),
            Ok(None) | Err(_) => Some(whole),
        }
    }

    /// Opens the mapping's file and does `work` on it, all within a timeout.
    pub fn with_file<T: Send + 'static>(
        &self,
        pid: u32,
        root: Option<&Arc<Root>>,
        audience: Audience,
        code: &MappedCode,
        work: impl FnOnce(Arc<File>) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let (broker, owner) = (self.context.broker.clone(), self.owner.clone());
        let (root, mapped) = (root.cloned(), code.clone());
        (self.timeout).wait_for(code.file.device, FILE_TIMEOUT, move || {
            work(open_file(&*broker, &owner, pid, root.as_deref(), audience, &mapped)?.into())
        })
    }

    /// The module of the image that begins at `start` of the mapping's file.
    fn open_image(
        &self,
        pid: u32,
        root: Option<&Arc<Root>>,
        audience: Audience,
        (code, start): (&MappedCode, FileOffset),
        time: Time,
    ) -> Option<Arc<OpenModule>> {
        let entry = (self.files.lock().unwrap())
            .entry(ModuleKey::of(root, audience, code, start))
            .or_default()
            .clone();
        let cached = &mut *entry.lock().unwrap();
        if !cached.as_ref().is_some_and(Cached::is_current)
            && let Some(opened) =
                self.open_anew(pid, root, audience, (code, start), cached.as_ref())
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
        if let Some(own) = self.own_slot(&code.label()) {
            return own.get().cloned();
        }
        let entry = self
            .files
            .lock()
            .unwrap()
            .get(&ModuleKey::of(root, audience, code, FileOffset(0)))?
            .clone();
        let mut cached = entry.try_lock().ok()?;
        let is_it = |it: &&mut Cached| it.is_current() && !it.module.may_embed(code);
        Some(cached.as_mut().filter(is_it)?.use_at(time))
    }

    /// Returns the module of the vDSO or the preload library, both made from tracyd's own bytes.
    fn own_copy(&self, path: &str) -> Option<Arc<OpenModule>> {
        let image = || match Library::mapped_as(path) {
            Some(library) => Image::open(Arc::new(memory_file(library.image()).ok()?)).ok(),
            None => own_vdso().ok(),
        };
        let add = || self.add_file(path, None, image(), None);
        Some(self.own_slot(path)?.get_or_init(add).clone())
    }

    fn own_slot(&self, path: &str) -> Option<&OnceLock<Arc<OpenModule>>> {
        let preload = Library::mapped_as(path).map(|it| &self.preloads[it as usize]);
        preload.or((path == VDSO).then_some(&self.vdso))
    }

    /// Opens the mapping's file. Returns `None` if the `cached` module is still valid.
    fn open_anew(
        &self,
        pid: u32,
        root: Option<&Arc<Root>>,
        audience: Audience,
        (code, start): (&MappedCode, FileOffset),
        cached: Option<&Cached>,
    ) -> Option<Cached> {
        let (known, serves_on_failure) = match cached.map(|it| (&it.backing, it.is_mapped())) {
            // A program that maps the file keeps its inode number from being reused.
            Some((Backing::Removable(version), is_mapped)) => (Some(*version), is_mapped),
            Some((Backing::Unreadable, _)) => (None, true),
            Some((Backing::Unversioned, true)) => return None,
            Some((Backing::Open(..) | Backing::Unversioned, _)) | None => (None, false),
        };
        let (own_root, copies) = (root.cloned(), self.copies.clone());
        let opened = self.with_file(pid, root, audience, code, move |file| {
            let version = FileVersion::of(&file).ok();
            if known.is_some() && known == version {
                return Ok(None);
            }
            let mut image = Image::open_at(file.clone(), start);
            let backing = match version {
                Some(version) if is_on_lasting_mount(&file, own_root.as_deref()) => {
                    return Ok(Some((image, Backing::Open(file, version))));
                }
                Some(version) => Backing::Removable(version),
                None => Backing::Unversioned,
            };
            image.iter_mut().for_each(|image| copies.make(image));
            // Any user could make a later read hang, and the crash monitor serves all users.
            let stays_open = image.as_ref().is_ok_and(|it| it.file().is_some());
            if version.is_none() && stays_open && audience != Audience::Session {
                return Err(io::ErrorKind::FileTooLarge.into());
            }
            Ok(Some((image, backing)))
        });
        let path = &match start {
            FileOffset(0) => code.label(),
            FileOffset(start) => format!("{}@{start:#x}", code.label()),
        };
        let (module, backing) = match (opened, serves_on_failure) {
            (Ok(None), _) | (Err(_), true) => return None,
            (Ok(Some((image, backing))), _) => {
                tracing::debug!(pid, path, "opened a module");
                let is_plain = start == FileOffset(0) && !image.as_ref().is_ok_and(Image::is_pe);
                let file = backing.version().filter(|_| is_plain);
                (self.add_opened(path, file, image, root), backing)
            }
            (Err(error), false) => {
                let fix = match error.kind() {
                    io::ErrorKind::TimedOut => "check its mount",
                    io::ErrorKind::FileTooLarge => {
                        "its user can run the program under `tracyd run`"
                    }
                    _ if is_out_of_descriptors(&error) => MORE_DESCRIPTORS,
                    _ => {
                        "another user's file takes CAP_DAC_READ_SEARCH, and a deleted or replaced \
                         one also CAP_CHECKPOINT_RESTORE or CAP_SYS_ADMIN, and a process that \
                         has not ended yet"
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
        let kind = ModuleKind::Generated {
            pid,
            own_pid: writer.own_pid,
            runtime: JitRuntime::Unknown,
            base: seal(base),
        };
        let map = JitMap::new(writer, base, self.follower.as_ref().map(|it| &it.0));
        let module = self.add("[anonymous]", None, None, Some(kind));
        self.images.add(module.id, SymbolOrigin::Jit(map.clone()));
        Generated::new(module, map)
    }

    /// Opens the jitdump that is behind a mapping, for `map` to read.
    pub fn open_dump(
        &self,
        pid: u32,
        root: Option<Arc<Root>>,
        audience: Audience,
        code: &MappedCode,
        map: &JitMap,
    ) {
        let (broker, owner, mapped) = (
            self.context.broker.clone(),
            self.owner.clone(),
            code.clone(),
        );
        let opened = (self.timeout).wait_for(code.file.device, FILE_TIMEOUT, move || {
            let root = root.as_deref();
            let file = open_file(&*broker, &owner, pid, root, audience, &mapped)
                .or_else(|error| open_as_owner(&owner, root, &mapped).or(Err(error)))?;
            let offsets = broker.open(pid, &ProcResource::Proc("timens_offsets".into()));
            let offsets = offsets.and_then(io::read_to_string).unwrap_or_default();
            Ok((file, clock_offset(&offsets).unwrap_or(0)))
        });
        match opened {
            Ok((file, offset)) => map.add_dump(file, code.label(), offset),
            Err(error) => self.report(format!(
                "cannot open {} ({error}), so JIT code lacks its names; `tracyd symbolize \
                 --perf-map` can add them later",
                code.label()
            )),
        }
    }

    /// Whether a file system has answered after all, so that its files are worth another try.
    /// This never blocks.
    pub fn has_recovered(&self) -> bool {
        self.timeout.take_recovered()
    }

    /// Returns the root of this directory. Processes share one, so that it takes one descriptor for all.
    pub fn root(&self, directory: File) -> io::Result<Arc<Root>> {
        let place = MountLocation::of(&directory)?;
        if let Some(known) = self
            .roots
            .lock()
            .unwrap()
            .get(&place)
            .and_then(Weak::upgrade)
        {
            return Ok(known);
        }
        let root = Arc::new(Root::new(directory)?);
        // The mount of a chroot is not held, so its number may pass to another.
        if !root.is_chroot() {
            let mut roots = self.roots.lock().unwrap();
            roots.retain(|_, it| it.strong_count() > 0);
            roots.insert(place, Arc::downgrade(&root));
        }
        Ok(root)
    }

    /// Closes the modules that nothing has mapped for `idle_time`.
    pub fn close_idle(&self, time: Time, idle_time: Time) {
        // A file that was left open may be a debug file, which is closed with its module.
        let is_any_mount_busy = self.copies.any_left_open();
        let open = self.files.lock().unwrap().len();
        self.images.budget.review(open);
        let grace = if open > MANY_MODULES || self.images.budget.is_exceeded() {
            0
        } else {
            idle_time
        };
        let mut files = self.files.lock().unwrap();
        let is_idle = |cached: &mut Cached| {
            if cached.is_mapped() {
                cached.last_used = time;
                return false;
            }
            let holds_mount = is_any_mount_busy
                && matches!(cached.backing, Backing::Removable(_) | Backing::Unversioned);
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
            return self.add(path, file, None, Some(ModuleKind::Anonymous));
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
        let module = self.add(path, file, image, None);
        if let Some(image) = module.image.clone() {
            let (path, root) = (path.into(), root.cloned());
            self.images
                .add(module.id, SymbolOrigin::Elf { image, path, root });
        }
        module
    }

    /// `generated` is the kind of a module that holds code which the program made at run time.
    fn add(
        &self,
        path: &str,
        file: Option<FileVersion>,
        image: Option<Image>,
        generated: Option<ModuleKind>,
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
                generated.unwrap_or(ModuleKind::Anonymous)
            },
        });
        Arc::new(OpenModule {
            id,
            path: path.into(),
            file: file.filter(|_| image.is_some()),
            image: image.map(Arc::new),
            anonymous: generated.is_some(),
            images: self.images.clone(),
        })
    }
}

//! The files behind executable mappings, each opened once for all processes that map it.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::SystemTime;

use foldhash::HashMap;
use nix::sys::stat::makedev;
use tracyd_broker::Broker;
use tracyd_recording::{Module, ModuleId, ModuleKind, Recording, Time};
use tracyd_symbolize::Image;
use tracyd_sys::fs::{memory_file, open_in_root};
use tracyd_sys::fs_timeout::{FILE_TIMEOUT, FsTimeout};
use tracyd_sys::mapping::mapped_as;
use tracyd_sys::preload;
use tracyd_sys::process::{MORE_DESCRIPTORS, is_out_of_descriptors};
use tracyd_sys::procfs::ProcResource;
use tracyd_sys::user::Owner;

use super::generated::Generated;
use crate::files::copies::FileCopies;
use crate::files::root::{Root, is_on_lasting_mount};
use crate::files::vdso::own_vdso;
use crate::input::mapped_code::{FileId, MappedCode, VDSO};
use crate::symbols::perf_map::{FollowerThread, JitMap, Writer};
use crate::symbols::symbolizer::{Images, Origin};

/// How long a module that nothing maps stays open, for the next run of a short program.
const IDLE_TIME: Time = 10_000_000_000;
/// Past this many modules, idle ones are closed at once.
const MANY_MODULES: usize = 512;

pub struct OpenModule {
    pub id: ModuleId,
    pub image: Option<Arc<Image>>,
    /// No ELF file is behind it: it holds code that the program made.
    pub anonymous: bool,
    images: Arc<Images>,
}

impl Drop for OpenModule {
    fn drop(&mut self) {
        self.images.retire(self.id);
    }
}

/// Who gets to see the names in a mapped file.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Reader {
    /// Its broker opens only what its user may see.
    Session,
    /// The process's user, if known, who may read less than the crash monitor's broker opens.
    User(Option<u32>),
}

impl Reader {
    fn may_see(self, file_owner: u32) -> bool {
        match self {
            Self::Session => true,
            Self::User(uid) => uid.is_some_and(|uid| uid == 0 || uid == file_owner),
        }
    }
}

/// The subvolumes of btrfs share a device and reuse inode numbers, so those alone tell no file.
#[derive(PartialEq, Eq, Hash)]
struct Key {
    file: FileId,
    path: String,
    /// The device and inode of the directory that the path starts from.
    root: Option<((u32, u32), u64)>,
    /// A look-alike in another mount namespace can match all of the above.
    reader: Reader,
}

struct Cached {
    module: Arc<OpenModule>,
    backing: Backing,
    last_used: Time,
}

impl Cached {
    fn is_mapped(&self) -> bool {
        Arc::strong_count(&self.module) > 1
    }
}

enum Backing {
    /// Keeps the inode number from being reused, and shows a file that was rewritten in place.
    Open(Arc<File>, Version),
    /// The file's mount may be unmounted, so each new mapping has to open the file to compare it.
    Removable(Version),
    Unreadable,
}

/// The time of creation tells apart two files that had the same inode.
#[derive(Clone, Copy, PartialEq)]
struct Version(u64, i64, i64, Option<SystemTime>);

impl Version {
    fn of(file: &File) -> io::Result<Self> {
        file.metadata()
            .map(|it| Self(it.len(), it.mtime(), it.mtime_nsec(), it.created().ok()))
    }
}

pub struct Modules {
    broker: Arc<dyn Broker>,
    owner: Owner,
    recording: Recording,
    images: Arc<Images>,
    copies: Arc<FileCopies>,
    files: HashMap<Key, Cached>,
    vdso: Option<Arc<OpenModule>>,
    preload: Option<Arc<OpenModule>>,
    follower: Option<FollowerThread>,
    /// By device.
    timeout: FsTimeout<(u32, u32)>,
    /// For the user, about files that could not be read.
    pub problems: Vec<String>,
}

impl Modules {
    pub fn new(
        broker: Arc<dyn Broker>,
        owner: Owner,
        recording: Recording,
        images: Arc<Images>,
        copies: Arc<FileCopies>,
    ) -> Self {
        Self {
            broker,
            owner,
            recording,
            images,
            copies,
            files: HashMap::default(),
            vdso: None,
            preload: None,
            follower: None,
            timeout: FsTimeout::default(),
            problems: Vec::new(),
        }
    }

    /// The module of a mapping, or `None` when no file is behind it. `root` is the process's root
    /// directory as last seen, which still serves when the process is gone.
    pub fn open(
        &mut self,
        pid: u32,
        root: Option<&Arc<Root>>,
        reader: Reader,
        code: &MappedCode,
        time: Time,
    ) -> Option<Arc<OpenModule>> {
        if code.is_vdso() {
            if self.vdso.is_none() {
                self.vdso = Some(self.add_file(VDSO, own_vdso().ok(), None));
            }
            return self.vdso.clone();
        }
        // Each process has a copy of its own, which only privilege could open.
        if code.label() == preload::MAPPED_AS {
            if self.preload.is_none() {
                let file = memory_file(preload::LIBRARY).ok();
                let image = file.and_then(|it| Image::open(Arc::new(it)).ok());
                self.preload = Some(self.add_file(preload::MAPPED_AS, image, None));
            }
            return self.preload.clone();
        }
        if code.file.inode == 0 {
            return None;
        }
        let key = Key {
            file: code.file,
            path: code.label(),
            root: root.map(|it| (it.place.device, it.place.inode)),
            reader,
        };
        // The version of a removable file, and whether the module serves if the file does not open.
        let (known, is_fallback) = match self.files.get_mut(&key) {
            Some(cached) => match &cached.backing {
                Backing::Open(file, version)
                    if Version::of(file).is_ok_and(|it| it == *version) =>
                {
                    cached.last_used = time;
                    return Some(cached.module.clone());
                }
                Backing::Open(..) => (None, false),
                // A program that maps the file keeps its inode number from being reused.
                Backing::Removable(version) => (Some(*version), cached.is_mapped()),
                Backing::Unreadable => (None, true),
            },
            None => (None, false),
        };
        let path = &key.path;
        let (broker, own_root, mapped) = (self.broker.clone(), root.cloned(), code.clone());
        let (owner, copies) = (self.owner.clone(), self.copies.clone());
        let opened = (self.timeout).wait_for(code.file.device, FILE_TIMEOUT, move || {
            let root = own_root.as_deref();
            let file = Arc::new(open_file(&*broker, &owner, pid, root, reader, &mapped)?);
            let version = Version::of(&file)?;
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
        let (module, backing) = match (opened, is_fallback) {
            (Ok(Some((image, backing))), _) => (self.add_opened(path, image, root), backing),
            (Ok(None), _) | (Err(_), true) => {
                let cached = self.files.get_mut(&key)?;
                cached.last_used = time;
                return Some(cached.module.clone());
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
                self.problems.push(format!(
                    "cannot open {path} ({error}), so stacks end in it, without names; {fix}"
                ));
                (self.add_file(path, None, None), Backing::Unreadable)
            }
        };
        self.files.insert(
            key,
            Cached {
                module: module.clone(),
                backing,
                last_used: time,
            },
        );
        Some(module)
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
        let session_start = self.recording.info().start;
        let writer = Writer::new(&*self.broker, &self.owner, pid, root, start, session_start);
        let map = JitMap::new(writer, base, self.follower.as_ref().map(|it| &it.0));
        let module = self.add("[anonymous]", None, true);
        self.images.add(module.id, Origin::Jit(map.clone()));
        Generated::new(module, map)
    }

    /// Whether a file system has answered after all, so that its files are worth another try.
    pub fn has_recovered(&self) -> bool {
        self.timeout.take_recovered()
    }

    pub fn close_idle(&mut self, time: Time, at_once: bool) {
        let grace = if at_once || self.files.len() > MANY_MODULES {
            0
        } else {
            IDLE_TIME
        };
        // Such a file may be a debug file, which is closed with its module.
        let is_any_mount_busy = self.copies.any_left_open();
        self.files.retain(|_, cached| {
            if cached.is_mapped() {
                cached.last_used = time;
                return true;
            } else if is_any_mount_busy && matches!(cached.backing, Backing::Removable(_)) {
                return false;
            }
            time < cached.last_used + grace
        });
    }

    fn add_opened(
        &mut self,
        path: &str,
        image: tracyd_symbolize::Result<Image>,
        root: Option<&Arc<Root>>,
    ) -> Arc<OpenModule> {
        if matches!(image, Err(tracyd_symbolize::Error::NotElf)) {
            // Some runtimes write the code that they make through a file in memory.
            return self.add(path, None, true);
        }
        let image = image.inspect_err(|error| {
            self.problems.push(format!(
                "cannot read {path} ({error}), so stacks end in it, without names"
            ));
        });
        self.add_file(path, image.ok(), root)
    }

    fn add_file(
        &self,
        path: &str,
        image: Option<Image>,
        root: Option<&Arc<Root>>,
    ) -> Arc<OpenModule> {
        let module = self.add(path, image, false);
        if let Some(image) = module.image.clone() {
            let (path, root) = (path.into(), root.cloned());
            self.images
                .add(module.id, Origin::Elf { image, path, root });
        }
        module
    }

    fn add(&self, path: &str, image: Option<Image>, anonymous: bool) -> Arc<OpenModule> {
        let id = self.recording.add_module(Module {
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
            image: image.map(Arc::new),
            anonymous,
            images: self.images.clone(),
        })
    }
}

fn open_file(
    broker: &dyn Broker,
    owner: &Owner,
    pid: u32,
    root: Option<&Root>,
    reader: Reader,
    code: &MappedCode,
) -> io::Result<File> {
    // By now the range or the path may hold another file.
    let FileId { device, inode } = code.file;
    let checked = |file: File| match file.metadata()?.ino() == inode
        || mapped_as(&file).is_some_and(|it| it.1 == inode)
    {
        true => Ok(file),
        false => Err(io::Error::other("it was replaced")),
    };
    // Only the numbers of `stat` tell one file. Those of a mapping repeat in the subvolumes of btrfs
    // and in the layers of overlayfs.
    let is_safe = |file: &File| {
        let number = makedev(device.0.into(), device.1.into());
        file.metadata().is_ok_and(|it| {
            (it.dev(), it.ino()) == (number, inode)
                || (reader.may_see(it.uid()) && mapped_as(file).is_some_and(|it| it.0 == device))
        })
    };
    // On a mount of its own, a program chooses both the path and the inode number. So a file that
    // may be another is opened without privilege.
    let by_path = |root: &File| match broker.open_program(root, &code.path).and_then(checked)? {
        file if is_safe(&file) => Ok(file),
        _ => (owner.with_own_rights(|| open_in_root(root, &code.path))).and_then(checked),
    };
    let (start, end) = (code.start, code.end);
    (broker
        .open(pid, &ProcResource::Mapping { start, end })
        .and_then(checked))
    .or_else(|_| by_path(&broker.open(pid, &ProcResource::Root)?))
    .or_else(|error| root.map_or(Err(error), |root| by_path(&*root.open()?)))
    .or_else(|error| by_path(&File::open("/")?).or(Err(error)))
}

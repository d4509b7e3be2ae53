//! The files behind executable mappings, each opened once for all processes that map it.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use foldhash::HashMap;
use nix::sys::stat::makedev;
use procfs::FromRead;
use procfs::process::{MMPermissions, MMapPath, MemoryMaps};
use tracyd_recording::{Module, ModuleId, ModuleKind, Recording, Time};
use tracyd_symbolize::Image;

use super::generated::Generated;
use super::jit::{FollowerThread, JitMap, Writer};
use super::names::{Images, Origin};
use crate::door::{Door, Part, open_in_root};
use crate::linux::mapping::mapped_as;
use crate::linux::process::{MORE_DESCRIPTORS, is_out_of_descriptors};
use crate::owner::Owner;
use crate::patience::{FILE_PATIENCE, Patience};

/// How long a module that nothing maps stays open, for the next run of a short program.
const IDLE_TIME: Time = 10_000_000_000;
/// Past this many modules, idle ones are closed at once.
const MANY_MODULES: usize = 512;

pub const VDSO: &str = "[vdso]";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct FileId {
    pub device: (u32, u32),
    pub inode: u64,
}

/// An executable mapping, as the kernel describes it.
#[derive(Clone, Debug)]
pub struct MappedCode {
    pub start: u64,
    pub end: u64,
    pub file_offset: u64,
    pub file: FileId,
    pub path: PathBuf,
}

impl MappedCode {
    /// Reads `/proc/PID/maps`.
    pub fn list(maps: File) -> io::Result<impl Iterator<Item = Self>> {
        // procfs takes only UTF-8, and a path is just a label here: the range opens the file.
        let mut bytes = Vec::new();
        io::Read::read_to_end(&mut &maps, &mut bytes)?;
        let maps = MemoryMaps::from_read(String::from_utf8_lossy(&bytes).as_bytes())
            .map_err(io::Error::other)?;
        let executable = maps
            .into_iter()
            .filter(|map| map.perms.contains(MMPermissions::EXECUTE));
        Ok(executable.map(|map| Self {
            start: map.address.0,
            end: map.address.1,
            file_offset: map.offset,
            file: FileId {
                device: (map.dev.0 as u32, map.dev.1 as u32),
                inode: map.inode,
            },
            path: match map.pathname {
                MMapPath::Path(path) => path,
                MMapPath::Vdso => VDSO.into(),
                _ => PathBuf::new(),
            },
        }))
    }

    pub fn label(&self) -> String {
        let path = self.path.to_string_lossy();
        path.strip_suffix(" (deleted)").unwrap_or(&path).into()
    }

    pub fn is_vdso(&self) -> bool {
        self.path == Path::new(VDSO)
    }
}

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

/// The subvolumes of btrfs share a device and reuse inode numbers, so those alone tell no file.
#[derive(PartialEq, Eq, Hash)]
struct Key {
    file: FileId,
    path: String,
    /// The device and inode of the directory that the path starts from.
    root: Option<(u64, u64)>,
}

struct Cached {
    module: Arc<OpenModule>,
    /// Keeps the inode number from being reused, and shows a file that was rewritten in place.
    file: Option<(Arc<File>, Version)>,
    last_used: Time,
}

#[derive(PartialEq)]
struct Version(u64, i64, i64);

impl Version {
    fn of(file: &File) -> io::Result<Self> {
        file.metadata()
            .map(|it| Self(it.len(), it.mtime(), it.mtime_nsec()))
    }
}

pub struct Modules {
    door: Arc<dyn Door>,
    owner: Owner,
    recording: Recording,
    images: Arc<Images>,
    files: HashMap<Key, Cached>,
    vdso: Option<Arc<OpenModule>>,
    follower: Option<FollowerThread>,
    /// By device.
    patience: Patience<(u32, u32)>,
    /// For the user, about files that could not be read.
    pub problems: Vec<String>,
}

impl Modules {
    pub fn new(
        door: Arc<dyn Door>,
        owner: Owner,
        recording: Recording,
        images: Arc<Images>,
    ) -> Self {
        Self {
            door,
            owner,
            recording,
            images,
            files: HashMap::default(),
            vdso: None,
            follower: None,
            patience: Patience::default(),
            problems: Vec::new(),
        }
    }

    /// The module of a mapping, or `None` when no file is behind it. `root` is the process's root
    /// directory as last seen, which still serves when the process is gone.
    pub fn open(
        &mut self,
        pid: u32,
        root: Option<&Arc<File>>,
        code: &MappedCode,
        time: Time,
    ) -> Option<Arc<OpenModule>> {
        if code.is_vdso() {
            if self.vdso.is_none() {
                self.vdso = Some(self.add_file(VDSO, own_vdso().ok(), None));
            }
            return self.vdso.clone();
        }
        if code.file.inode == 0 {
            return None;
        }
        let root_metadata = root.and_then(|root| root.metadata().ok());
        let key = Key {
            file: code.file,
            path: code.label(),
            root: root_metadata.map(|it| (it.dev(), it.ino())),
        };
        let was_unreadable = match self.files.get_mut(&key) {
            Some(Cached {
                module,
                file: Some((file, version)),
                last_used,
            }) if Version::of(file).is_ok_and(|now| now == *version) => {
                *last_used = time;
                return Some(module.clone());
            }
            Some(Cached {
                module, file: None, ..
            }) => Some(module.clone()),
            _ => None,
        };
        let path = &key.path;
        let (door, own_root, mapped) = (self.door.clone(), root.cloned(), code.clone());
        let owner = self.owner.clone();
        let opened = (self.patience).wait_for(code.file.device, FILE_PATIENCE, move || {
            let file = Arc::new(open_file(
                &*door,
                &owner,
                pid,
                own_root.as_deref(),
                &mapped,
            )?);
            Ok((Version::of(&file)?, Image::open(file.clone()), file))
        });
        let (module, file) = match (opened, was_unreadable) {
            (Ok((version, image, file)), _) => {
                (self.add_opened(path, image, root), Some((file, version)))
            }
            (Err(_), Some(module)) => (module, None),
            (Err(error), None) => {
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
                (self.add_file(path, None, None), None)
            }
        };
        self.files.insert(
            key,
            Cached {
                module: module.clone(),
                file,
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
        root: Option<&Arc<File>>,
        start: Time,
        base: u64,
    ) -> Generated {
        let session_start = self.recording.info().start;
        let writer = Writer::new(&*self.door, &self.owner, pid, root, start, session_start);
        let map = JitMap::new(writer, base, self.follower.as_ref().map(|it| &it.0));
        let module = self.add("[anonymous]", None, true);
        self.images.add(module.id, Origin::Jit(map.clone()));
        Generated::new(module, map)
    }

    /// Whether a file system has answered after all, so that its files are worth another try.
    pub fn has_recovered(&self) -> bool {
        self.patience.take_recovered()
    }

    pub fn close_idle(&mut self, time: Time, at_once: bool) {
        let grace = if at_once || self.files.len() > MANY_MODULES {
            0
        } else {
            IDLE_TIME
        };
        self.files.retain(|_, cached| {
            if Arc::strong_count(&cached.module) > 1 {
                cached.last_used = time;
                return true;
            }
            time < cached.last_used + grace
        });
    }

    fn add_opened(
        &mut self,
        path: &str,
        image: tracyd_symbolize::Result<Image>,
        root: Option<&Arc<File>>,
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
        root: Option<&Arc<File>>,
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
    door: &dyn Door,
    owner: &Owner,
    pid: u32,
    root: Option<&File>,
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
    let is_on_its_device = |file: &File| {
        let number = makedev(device.0.into(), device.1.into());
        file.metadata().is_ok_and(|it| it.dev() == number)
            || mapped_as(file).is_some_and(|it| it.0 == device)
    };
    // On a mount of its own, a program chooses both the path and the inode number. So a file on
    // another device, as overlayfs may show it, is opened without privilege.
    let by_path = |root: &File| match door.open_program(root, &code.path).and_then(checked)? {
        file if is_on_its_device(&file) => Ok(file),
        _ => (owner.with_own_rights(|| open_in_root(root, &code.path))).and_then(checked),
    };
    let (start, end) = (code.start, code.end);
    (door
        .open(pid, &Part::Mapping { start, end })
        .and_then(checked))
    .or_else(|_| by_path(&door.open(pid, &Part::Root)?))
    .or_else(|error| root.map_or(Err(error), by_path))
    .or_else(|error| by_path(&File::open("/")?).or(Err(error)))
}

/// Every 64-bit process has the same one.
pub fn own_vdso() -> anyhow::Result<Image> {
    let mut maps = MappedCode::list(File::open("/proc/self/maps")?)?;
    let vdso = maps
        .find(MappedCode::is_vdso)
        .ok_or(io::Error::from(io::ErrorKind::NotFound))?;
    let mut bytes = vec![0; (vdso.end - vdso.start) as usize];
    let range = nix::sys::uio::RemoteIoVec {
        base: vdso.start as usize,
        len: bytes.len(),
    };
    nix::sys::uio::process_vm_readv(
        nix::unistd::Pid::this(),
        &mut [io::IoSliceMut::new(&mut bytes)],
        &[range],
    )?;
    Ok(Image::from_bytes(bytes)?)
}

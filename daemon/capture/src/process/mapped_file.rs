//! Finds and opens the very file that is behind a mapping.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;

use nix::sys::stat::makedev;
use rustix::fs::{AtFlags, StatxFlags, StatxTimestamp, statx};
use tracyd_broker::Broker;
use tracyd_sys::mapping::mapped_as;
use tracyd_sys::procfs::ProcResource;
use tracyd_sys::user::Owner;

use crate::files::root::Root;
use crate::input::mapped_code::{FileId, MappedCode};

/// The user who will see a mapped file's symbols, which decides how the file may be opened.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Audience {
    /// The session's user, for whom the broker opens only what they may see.
    Session,
    /// The process's user, if known, who may read less than the crash monitor's broker opens.
    User(Option<u32>),
}

impl Audience {
    fn may_see(self, file_owner: u32) -> bool {
        match self {
            Self::Session => true,
            Self::User(uid) => uid.is_some_and(|uid| uid == 0 || uid == file_owner),
        }
    }
}

/// Names a file and its content. Its size and times show that it was rewritten, or that its inode
/// was reused.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct FileVersion {
    device: (u32, u32),
    inode: u64,
    size: u64,
    modified: (i64, u32),
    created: (i64, u32),
}

impl FileVersion {
    /// This asks no file server, so it cannot hang.
    pub fn of(file: &File) -> io::Result<Self> {
        let wanted = StatxFlags::INO | StatxFlags::SIZE | StatxFlags::MTIME | StatxFlags::BTIME;
        let status = statx(
            file,
            "",
            AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC,
            wanted,
        )?;
        let time = |time: StatxTimestamp| (time.tv_sec, time.tv_nsec);
        Ok(Self {
            device: (status.stx_dev_major, status.stx_dev_minor),
            inode: status.stx_ino,
            size: status.stx_size,
            modified: time(status.stx_mtime),
            created: time(status.stx_btime),
        })
    }
}

/// Opens the mapping's file by its path, without the broker, which opens only programs in that way.
pub fn open_as_owner(owner: &Owner, root: Option<&Root>, code: &MappedCode) -> io::Result<File> {
    let root = root.ok_or(io::ErrorKind::NotFound)?.open()?;
    let file = owner.open_in_root(&root, &code.path)?;
    check_inode(file, code.file.inode)
}

/// By now the range or the path of a mapping may hold another file.
fn check_inode(file: File, inode: u64) -> io::Result<File> {
    match file.metadata().is_ok_and(|it| it.ino() == inode)
        || mapped_as(&file).is_some_and(|it| it.1 == inode)
    {
        true => Ok(file),
        false => Err(io::Error::other("it was replaced")),
    }
}

/// Opens the mapping's file, or failing that, the same file by its path.
pub fn open_file(
    broker: &dyn Broker,
    owner: &Owner,
    pid: u32,
    root: Option<&Root>,
    audience: Audience,
    code: &MappedCode,
) -> io::Result<File> {
    let FileId { device, inode } = code.file;
    let checked = |file| check_inode(file, inode);
    // Only the device and inode from `stat` identify a file. Those of a mapping repeat across the
    // subvolumes of btrfs and the layers of overlayfs.
    let is_safe = |file: &File| {
        let number = makedev(device.0.into(), device.1.into());
        file.metadata().is_ok_and(|it| {
            (it.dev(), it.ino()) == (number, inode)
                || (audience.may_see(it.uid()) && mapped_as(file).is_some_and(|it| it.0 == device))
        })
    };
    // On a mount of its own, a program chooses both the path and the inode number. So a file that
    // may be another is opened without privilege.
    let by_path = |root: &File| match broker.open_program(root, &code.path).and_then(checked) {
        Ok(file) if is_safe(&file) => Ok(file),
        Err(error) if error.kind() != io::ErrorKind::PermissionDenied => Err(error),
        _ => owner.open_in_root(root, &code.path).and_then(checked),
    };
    let by_range = |&MappedCode { start, end, .. }: &MappedCode| {
        (broker.open(pid, &ProcResource::Mapping { start, end })).and_then(checked)
    };
    // A loader may map a whole file, and then replace parts of that mapping.
    let by_other_range = || {
        let mappings = list_file_mappings(broker, pid).ok()?;
        by_range(mappings.iter().find(|it| it.file == code.file)?).ok()
    };
    // This takes no privilege, even if the program's file has no path.
    let as_executable = || {
        let file = broker.open(pid, &ProcResource::Executable);
        file.and_then(checked).ok().filter(is_safe)
    };
    by_range(code)
        .or_else(|_| by_path(&broker.open(pid, &ProcResource::Root)?))
        .or_else(|error| by_other_range().or_else(as_executable).ok_or(error))
        .or_else(|error| root.map_or(Err(error), |root| by_path(&*root.open()?)))
        .or_else(|error| by_path(&File::open("/")?).or(Err(error)))
}

/// Lists a process's mappings of files, those of data too.
pub fn list_file_mappings(broker: &dyn Broker, pid: u32) -> io::Result<Vec<MappedCode>> {
    let maps = broker.open(pid, &ProcResource::Proc("maps".into()))?;
    Ok(Vec::from_iter(
        MappedCode::list_all(maps)?.filter(|it| it.file.inode != 0),
    ))
}

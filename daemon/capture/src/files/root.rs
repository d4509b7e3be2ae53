//! A process's root directory, kept so that it outlasts the process and keeps no mount busy.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat, openat2};
use nix::sys::stat::Mode;
use tracyd_sys::mount::MountLocation;

const DIRECTORY: OFlag = (OFlag::O_PATH.union(OFlag::O_DIRECTORY)).union(OFlag::O_CLOEXEC);
const MAX_CHROOT_DEPTH: usize = 64;

/// A handle from which a process's root directory can be opened, also after the process has gone.
pub struct Root {
    /// The root of the process's mount namespace, which nobody unmounts.
    top: Arc<File>,
    /// The path from `top` to the process's root, if the process is in a chroot.
    path: Option<PathBuf>,
    pub place: MountLocation,
}

impl Root {
    pub fn new(directory: File) -> io::Result<Self> {
        let place = MountLocation::of(&directory)?;
        // A chroot that cannot be reached from above has to stay open.
        Ok(Self::of_chroot(&directory, place).unwrap_or_else(|| Self {
            top: Arc::new(directory),
            path: None,
            place,
        }))
    }

    fn of_chroot(directory: &File, place: MountLocation) -> Option<Self> {
        let (mut top, mut reached) = (None, place);
        for _ in 0..MAX_CHROOT_DEPTH {
            let above = openat(
                top.as_ref().unwrap_or(directory),
                "..",
                DIRECTORY,
                Mode::empty(),
            );
            let above = File::from(above.ok()?);
            match MountLocation::of(&above).ok()? {
                same if same == reached => break,
                other => (top, reached) = (Some(above), other),
            }
        }
        let root = Self {
            top: Arc::new(top?),
            path: Some(fs::read_link(format!("/proc/self/fd/{}", directory.as_raw_fd())).ok()?),
            place,
        };
        root.open().is_ok().then_some(root)
    }

    pub fn is_chroot(&self) -> bool {
        self.path.is_some()
    }

    /// Opens the directory, which keeps its mount busy until it is dropped. A chroot is not found
    /// once it has been unmounted.
    pub fn open(&self) -> io::Result<Arc<File>> {
        let Some(path) = &self.path else {
            return Ok(self.top.clone());
        };
        let directory = open_directory(&self.top, path)?;
        match MountLocation::of(&directory)? == self.place {
            true => Ok(Arc::new(directory)),
            false => Err(ErrorKind::NotFound.into()),
        }
    }
}

/// Whether the file is on the mount of `/` or `/usr`, as tracyd or the process sees them. Any other
/// may be unmounted while the system runs.
pub fn is_on_lasting_mount(file: &File, root: Option<&Root>) -> bool {
    let mount = |file: &File| MountLocation::of(file).ok().map(|it| it.mount);
    let (wanted, own) = (mount(file), File::open("/").ok());
    let mut tops = root.map(|it| &*it.top).into_iter().chain(&own);
    tops.any(|top| {
        mount(top) == wanted
            || open_directory(top, "usr".as_ref()).is_ok_and(|usr| mount(&usr) == wanted)
    })
}

fn open_directory(top: &File, path: &Path) -> io::Result<File> {
    let how = OpenHow::new().flags(DIRECTORY);
    let resolve = ResolveFlag::RESOLVE_IN_ROOT | ResolveFlag::RESOLVE_NO_SYMLINKS;
    Ok(openat2(top, path, how.resolve(resolve))?.into())
}

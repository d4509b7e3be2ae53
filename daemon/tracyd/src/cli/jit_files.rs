//! Removes the perf maps that the preloaded library has made node and .NET write under one `run`.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::libc::{O_DIRECTORY, O_NOFOLLOW};
use tracyd_sys::fs::path_of;
use tracyd_sys::preload::JIT_VARIABLE;
use tracyd_sys::user::Owner;

const MAPS: &str = "/tmp";
/// A session that still runs has opened a map this long after its last line.
const OPENING_TIME: Duration = Duration::from_secs(10);

/// The directory in which the library keeps a second link to each map that it has created.
pub struct JitFiles {
    directory: PathBuf,
    owner: Owner,
}

impl JitFiles {
    /// The directory is named for the exit helper, which outlives all of its users.
    pub fn new(exit_helper: u32, owner: &Owner) -> Self {
        Self {
            directory: Path::new(MAPS).join(format!("tracyd-jit-{exit_helper}")),
            owner: owner.clone(),
        }
    }

    /// Returns the variable that tells the library to ask for maps.
    pub fn variable(&self) -> (&'static str, &Path) {
        (JIT_VARIABLE, &self.directory)
    }

    /// Removes the maps that neither their process nor a running session needs.
    pub fn remove_stale(&self) {
        let is_old = |link: &Path| {
            let age = || link.metadata().ok()?.modified().ok()?.elapsed().ok();
            age().is_some_and(|it| it > OPENING_TIME)
        };
        self.remove(|link| has_exited(link) && is_old(link));
    }

    /// Call it once the session has ended. The exit helper removes the rest later.
    pub fn remove_those_of_exited(&self) {
        self.remove(has_exited);
        self.remove_directory();
    }

    pub fn remove_all(&self) {
        self.remove(|_| true);
        self.remove_directory();
    }

    fn remove_directory(&self) {
        // This fails while maps are left.
        let _ = fs::remove_dir(&self.directory);
    }

    fn remove(&self, is_unneeded: impl Fn(&Path) -> bool + Sync) {
        // Most programs are no such runtime, and the library then makes no directory.
        if !self.directory.exists() {
            return;
        }
        let removed = self.owner.with_own_rights(|| {
            let directory = (File::options().read(true))
                .custom_flags(O_DIRECTORY | O_NOFOLLOW)
                .open(&self.directory)?;
            let entries = fs::read_dir(path_of(&directory))?.flatten();
            let unneeded = entries.filter(|it| is_unneeded(&it.path()));
            let removals = unneeded.map(|it| remove_links(&it.path(), &it.file_name()));
            // One failure does not stop the others.
            removals.fold(Ok(()), io::Result::and)
        });
        if let Err(error) = removed {
            tracing::debug!("cannot empty {}: {error}", self.directory.display());
        }
    }
}

/// Removes `link`, and the map of its name unless that is another file by now.
fn remove_links(link: &Path, name: &OsStr) -> io::Result<()> {
    let identity = |path: &Path| path.symlink_metadata().map(|it| (it.dev(), it.ino()));
    let map = Path::new(MAPS).join(name);
    if identity(&map).ok() == Some(identity(link)?) {
        fs::remove_file(map)?;
    }
    fs::remove_file(link)
}

/// A link's name is `KIND-PID.map`.
fn has_exited(link: &Path) -> bool {
    let pid = || link.file_stem()?.to_str()?.rsplit_once('-');
    pid().is_some_and(|(_, pid)| !Path::new("/proc").join(pid).exists())
}

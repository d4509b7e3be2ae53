//! Opens debug files for a session: in a program's own root, outside it, and from servers.

mod debuginfod;

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use tracyd_common::options::DebugOptions;
use tracyd_symbolize::{DebugFileSource, Image, Search};
use tracyd_sys::fs_timeout::{FILE_TIMEOUT, FsTimeout};
use tracyd_sys::user::Owner;

use self::debuginfod::Debuginfod;
use crate::files::copies::FileCopies;
use crate::files::memory::left as memory_left;
use crate::files::root::{Root, is_on_lasting_mount};

/// How long a slow read is expected to take, if one has begun. It is zero for a download.
pub type Delay = Mutex<Option<Duration>>;

/// Finds and opens a session's debug files. A program chooses the paths, so all are opened with the
/// rights of the session's owner.
pub struct DebugFiles {
    directories: Vec<PathBuf>,
    debuginfod: Option<Arc<Debuginfod>>,
    owner: Owner,
    /// Times out opens, separately for each directory.
    timeout: FsTimeout<PathBuf>,
    copies: OnceLock<Arc<FileCopies>>,
}

impl DebugFiles {
    pub fn new(options: DebugOptions, owner: Owner) -> Arc<Self> {
        let client = |servers| Arc::new(Debuginfod::new(servers, owner.clone()));
        Arc::new(Self {
            directories: options.directories,
            debuginfod: options.debuginfod.map(client),
            owner,
            timeout: FsTimeout::default(),
            copies: OnceLock::new(),
        })
    }

    /// Prepares the search for the debug files of the module that a process with this root sees at
    /// `path`. `delay` is set before a download or a long read.
    pub fn search(
        self: &Arc<Self>,
        path: &str,
        root: Option<Arc<Root>>,
        delay: Arc<Delay>,
    ) -> Search {
        self.search_with(path, root, delay, true)
    }

    /// Does the same, but asks debuginfod's servers only if it `downloads`.
    pub(crate) fn search_with(
        self: &Arc<Self>,
        path: &str,
        root: Option<Arc<Root>>,
        delay: Arc<Delay>,
        downloads: bool,
    ) -> Search {
        let files = self.clone();
        Search {
            path: path.into(),
            directories: self.directories.clone(),
            source: Arc::new(ModuleDebugFiles {
                files,
                root,
                delay,
                downloads,
            }),
        }
    }

    /// From now on, files on removable mounts are replaced by `copies`, so as to keep no mount
    /// busy.
    pub(crate) fn keep_in(&self, copies: Arc<FileCopies>) {
        let _ = self.copies.set(copies);
    }

    pub fn owner(&self) -> &Owner {
        &self.owner
    }

    pub(crate) fn has_servers(&self) -> bool {
        self.debuginfod.is_some()
    }

    /// The session is over, so downloads get only a little longer.
    pub fn hurry(&self) {
        self.debuginfod.iter().for_each(|client| client.hurry());
    }

    fn open_all(&self, root: Option<&Root>, path: &Path) -> io::Result<Vec<io::Result<File>>> {
        let root = root.and_then(|root| root.open().ok());
        let outside = File::open("/")?;
        let roots = root.as_deref().into_iter().chain([&outside]);
        let mut opened = Vec::from_iter(roots.map(|root| self.owner.open_in_root(root, path)));
        opened.dedup_by_key(|file| {
            let metadata = file.as_ref().ok()?.metadata().ok()?;
            Some((metadata.dev(), metadata.ino()))
        });
        Ok(opened)
    }
}

struct ModuleDebugFiles {
    files: Arc<DebugFiles>,
    root: Option<Arc<Root>>,
    delay: Arc<Delay>,
    downloads: bool,
}

impl DebugFileSource for ModuleDebugFiles {
    fn open(&self, path: &Path) -> Vec<io::Result<File>> {
        let asked_for = (self.files.directories.iter()).find(|it| path.starts_with(it));
        let place = asked_for.map_or(path.parent().unwrap_or(path), PathBuf::as_path);
        let (files, root, path) = (self.files.clone(), self.root.clone(), path.to_owned());
        let open_all = move || files.open_all(root.as_deref(), &path);
        let opened = (self.files.timeout).wait_for(place.into(), FILE_TIMEOUT, open_all);
        let mut opened = opened.unwrap_or_else(|error| vec![Err(error)]);
        // Most places are guesses, and a directory that is closed to the owner may hold nothing.
        opened.retain(|file| match file.as_ref().map_err(io::Error::kind) {
            Err(ErrorKind::NotFound | ErrorKind::NotADirectory) => false,
            Err(ErrorKind::PermissionDenied) => asked_for.is_some(),
            _ => true,
        });
        opened
    }

    fn download(&self, build_id: &[u8]) -> io::Result<Option<File>> {
        let Some(client) = self.files.debuginfod.as_ref().filter(|_| self.downloads) else {
            return Ok(None);
        };
        self.expect_delay(Duration::ZERO);
        client.debug_file(build_id)
    }

    fn memory_left(&self) -> u64 {
        memory_left()
    }

    fn expect_delay(&self, estimate: Duration) {
        *self.delay.lock().unwrap() = Some(estimate);
    }

    fn keep(&self, image: &mut Image) {
        if let Some((copies, (file, _))) = self.files.copies.get().zip(image.file())
            && !is_on_lasting_mount(file, self.root.as_deref())
        {
            copies.make(image);
        }
    }
}

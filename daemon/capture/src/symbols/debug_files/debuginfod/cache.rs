//! The cache that tracyd shares with gdb and elfutils' other clients.
//!
//! It has a directory for each build id. `debuginfo` there is the file, or is empty if no server had
//! it. What tracyd downloads has a second name, so that it removes only its own files to make room.

use std::fs::{self, DirBuilder, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use tempfile::NamedTempFile;
use tracyd_symbolize::hex;

const SHARED_NAME: &str = "debuginfo";
const OWN_NAME: &str = "debuginfo-tracyd";
/// Nothing else may ever clean the cache, so past this size tracyd removes the oldest of its own
/// downloads.
const MAX_OWN_BYTES: u64 = 4 << 30;
/// This file in the cache says for how many seconds a miss is remembered.
const MISS_SETTING: &str = "cache_miss_s";
const DEFAULT_MISS_S: u64 = 600;

/// The place of one build id in the cache.
pub struct CacheEntry<'a> {
    cache: &'a Path,
    directory: PathBuf,
}

impl<'a> CacheEntry<'a> {
    pub fn new(cache: &'a Path, build_id: &[u8]) -> Self {
        let directory = cache.join(hex(build_id));
        Self { cache, directory }
    }

    pub fn open(&self) -> Option<File> {
        let open = |name| File::open(self.directory.join(name)).ok();
        let mut files = [SHARED_NAME, OWN_NAME].into_iter().filter_map(open);
        files.find(|file| file.metadata().is_ok_and(|it| it.len() > 0))
    }

    /// Whether this server lacked the file, or with `None`, all servers.
    pub fn was_missed_lately(&self, server: Option<&str>) -> bool {
        let setting = fs::read_to_string(self.cache.join(MISS_SETTING)).unwrap_or_default();
        let remembered = Duration::from_secs(setting.trim().parse().unwrap_or(DEFAULT_MISS_S));
        let age = || {
            let marker = fs::metadata(self.miss_marker(server)).ok()?;
            (marker.modified().ok()?.elapsed().ok()).filter(|_| marker.len() == 0)
        };
        age().is_some_and(|age| age < remembered)
    }

    pub fn remember_miss(&self, server: Option<&str>) -> io::Result<()> {
        let marker = self.new_file(0)?;
        self.forget_miss(server)?;
        // Another client may have found the file meanwhile.
        match marker.persist_noclobber(self.miss_marker(server)) {
            Err(error) if error.error.kind() != ErrorKind::AlreadyExists => Err(error.error),
            _ => Ok(()),
        }
    }

    /// A file for a download of about `size` bytes, which is removed unless it is kept.
    pub fn new_file(&self, size: u64) -> io::Result<NamedTempFile> {
        (DirBuilder::new().recursive(true).mode(0o700)).create(&self.directory)?;
        if size > 0 {
            make_room(self.cache, size)?;
        }
        NamedTempFile::new_in(&self.directory)
    }

    /// Other clients see the file only if it `is_shared`.
    pub fn keep(&self, file: NamedTempFile, is_shared: bool) -> io::Result<File> {
        let own = self.directory.join(OWN_NAME);
        let file = file.persist(&own)?;
        self.forget_miss(None)?;
        if is_shared {
            // Without the link, another client only downloads the file again.
            let _ = fs::hard_link(own, self.directory.join(SHARED_NAME));
        }
        // The server may not have stated the size, and other downloads may have ended meanwhile.
        make_room(self.cache, 0)?;
        Ok(file)
    }

    fn forget_miss(&self, server: Option<&str>) -> io::Result<()> {
        remove_if(&self.miss_marker(server), |it| it.len() == 0)
    }

    fn miss_marker(&self, server: Option<&str>) -> PathBuf {
        let hash = |url| BuildHasherDefault::<DefaultHasher>::new().hash_one(url);
        let name = server.map(|url| format!("miss-tracyd-{:x}", hash(url)));
        self.directory.join(name.as_deref().unwrap_or(SHARED_NAME))
    }
}

fn remove_if(path: &Path, is_due: impl FnOnce(&fs::Metadata) -> bool) -> io::Result<()> {
    let remove = |file| match is_due(&file) {
        true => fs::remove_file(path),
        false => Ok(()),
    };
    match fs::metadata(path).and_then(remove) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}

fn make_room(cache: &Path, mut total: u64) -> io::Result<()> {
    let entries = fs::read_dir(cache)?.filter_map(|entry| {
        let directory = entry.ok()?.path();
        let own = fs::metadata(directory.join(OWN_NAME)).ok()?;
        Some((own.modified().ok()?, own.len(), own.ino(), directory))
    });
    let mut entries = Vec::from_iter(entries);
    entries.sort_unstable();
    for (_, size, inode, directory) in entries.into_iter().rev() {
        total = total.saturating_add(size);
        if total > MAX_OWN_BYTES {
            for name in [SHARED_NAME, OWN_NAME] {
                remove_if(&directory.join(name), |it| it.ino() == inode)?;
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod limits {
    use super::*;

    #[test]
    fn the_oldest_own_file_makes_room_in_the_cache() {
        let cache = tempfile::tempdir().unwrap();
        let entries = [1, 2, 3].map(|id| CacheEntry::new(cache.path(), &[id]));
        for (second, entry) in (1..).zip(&entries) {
            let file = entry.new_file(0).unwrap();
            file.as_file().set_len(MAX_OWN_BYTES / 2 + 1).unwrap();
            let time = std::time::UNIX_EPOCH + Duration::from_secs(second);
            file.as_file().set_modified(time).unwrap();
            match second {
                1 => file.persist(entry.directory.join(SHARED_NAME)).unwrap(),
                _ => entry.keep(file, true).unwrap(),
            };
        }
        assert_eq!(entries.map(|it| it.open().is_some()), [true, false, true]);
    }
}

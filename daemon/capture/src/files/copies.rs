//! Copies in memory of the files on mounts that may be unmounted.
//!
//! An open file keeps its mount busy, and tracyd learns of a program's exit later than its parent
//! does. A detached clone of the mount would need privilege, and would keep the device in use after
//! `umount` has returned.

use std::fs::File;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use tracyd_symbolize::Image;

/// Copies take memory, so a larger file stays open until its programs have gone.
const MAX_COPY_BYTES: u64 = 64 << 20;
/// A process's samples wait for the copy of its module. If that takes longer, the file stays open.
const MAX_COPY_TIME: Duration = Duration::from_millis(250);
/// A session's copies take at most this much memory together. Further files stay open.
pub const SESSION_COPY_BYTES: u64 = 256 << 20;
/// The crash monitor's budget is smaller, since it runs for as long as the host does.
pub const HOST_COPY_BYTES: u64 = 64 << 20;

/// Replaces open files by copies in memory, within a budget.
pub struct FileCopies {
    max_bytes: u64,
    copies: Mutex<Vec<(Weak<Vec<u8>>, u64)>>,
    /// The files that had to stay open.
    open: Mutex<Vec<Weak<File>>>,
}

impl FileCopies {
    pub fn new(max_bytes: u64) -> Self {
        Self {
            max_bytes,
            copies: Mutex::default(),
            open: Mutex::default(),
        }
    }

    /// Replaces the image's file by a copy, if there is room and time for that.
    pub fn make(&self, image: &mut Image) {
        let Some((file, size)) = image.file() else {
            return;
        };
        let file = Arc::downgrade(file);
        let reserved = self.reserve(size);
        let copy = (reserved.as_ref()).map(|_| image.copy_file(Instant::now() + MAX_COPY_TIME));
        match copy {
            Some(Ok(copy)) => self.copies.lock().unwrap().push((copy, size)),
            _ => self.open.lock().unwrap().push(file),
        }
    }

    /// Whether a file that could not be copied still keeps its mount busy.
    pub fn any_left_open(&self) -> bool {
        let mut open = self.open.lock().unwrap();
        open.retain(|file| file.strong_count() > 0);
        !open.is_empty()
    }

    /// Several threads copy at once, so the room counts as taken for as long as the result lives.
    fn reserve(&self, size: u64) -> Option<Arc<Vec<u8>>> {
        let mut copies = self.copies.lock().unwrap();
        copies.retain(|(copy, _)| copy.strong_count() > 0);
        let left = (self.max_bytes).saturating_sub(copies.iter().map(|it| it.1).sum());
        // Under a memory limit, symbols and recorded events come first.
        let reserved =
            (size <= left.min(MAX_COPY_BYTES).min(super::memory::left() / 8)).then(Arc::default)?;
        copies.push((Arc::downgrade(&reserved), size));
        Some(reserved)
    }
}

//! Says when the files and the symbols of a whole host's programs take too much.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use tracyd_sys::process::{anonymous_bytes, descriptor_limit};

/// What a session may hold besides its buffer, before it drops what it can read again.
const MAX_BYTES: u64 = 96 << 20;
/// A module may take several descriptors, for its debug files.
const DESCRIPTORS_PER_MODULE: u64 = 4;
const MAX_MODULES: u64 = 4096;

/// A budget of memory and of descriptors. It is never exceeded unless it has been limited.
#[derive(Default)]
pub struct Budget {
    max_bytes: OnceLock<u64>,
    is_exceeded: AtomicBool,
}

impl Budget {
    pub fn limit(&self, buffer_bytes: u64) {
        self.max_bytes
            .get_or_init(|| buffer_bytes.saturating_add(MAX_BYTES));
    }

    fn max_modules() -> usize {
        (descriptor_limit() / DESCRIPTORS_PER_MODULE).min(MAX_MODULES) as usize
    }

    /// Measures the memory in use. It may block.
    pub fn review(&self, open_modules: usize) {
        if let Some(&max_bytes) = self.max_bytes.get() {
            let is_exceeded = open_modules > Self::max_modules()
                || anonymous_bytes(std::process::id()).is_some_and(|it| it > max_bytes);
            self.is_exceeded.store(is_exceeded, Ordering::Relaxed);
        }
    }

    pub fn is_exceeded(&self) -> bool {
        self.is_exceeded.load(Ordering::Relaxed)
    }
}

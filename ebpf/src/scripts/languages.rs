//! Tells the probes which languages a process can run, so that they search its stacks for no others.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering};

use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};

/// Processes whose ids share a slot displace each other, and are then searched for all languages.
const SLOTS: usize = 8192;
type Slots = [AtomicU64; SLOTS];

/// This bit says that a process may have goroutines, whose stacks the probes then look for.
pub const GO_BIT: u32 = 8;

/// A mapping of the `languages` map of `probes/scripts.h`.
pub struct LanguageTable(NonNull<Slots>);

// SAFETY: the mapping belongs to this value alone, whichever thread holds it.
unsafe impl Send for LanguageTable {}

impl LanguageTable {
    /// Maps the descriptor from [`crate::Probes::languages`].
    pub fn open(descriptor: OwnedFd) -> io::Result<Self> {
        let length = size_of::<Slots>().try_into().expect("there are slots");
        let (file, protection) = (
            descriptor.as_fd(),
            ProtFlags::PROT_READ | ProtFlags::PROT_WRITE,
        );
        // SAFETY: a new mapping at an address of the kernel's choice aliases nothing.
        let memory = unsafe { mmap(None, length, protection, MapFlags::MAP_SHARED, file, 0) }?;
        Ok(Self(memory.cast()))
    }

    fn slot(&self, pid: u32) -> &AtomicU64 {
        // SAFETY: the mapping lasts as long as this value, and is only accessed atomically.
        &(unsafe { self.0.as_ref() })[pid as usize % SLOTS]
    }

    /// `languages` has the bits of `enum language` in `reader.h`. It holds until the next exec.
    pub fn set(&self, pid: u32, languages: u32) {
        let value = u64::from(pid) << u32::BITS | u64::from(languages);
        self.slot(pid).store(value, Ordering::Relaxed);
    }

    /// Has the process searched for all languages again.
    pub fn forget(&self, pid: u32) {
        let slot = self.slot(pid);
        if slot.load(Ordering::Relaxed) >> u32::BITS == pid.into() {
            slot.store(0, Ordering::Relaxed);
        }
    }
}

impl Drop for LanguageTable {
    fn drop(&mut self) {
        // SAFETY: no reference into the mapping outlives this value.
        let unmapped = unsafe { munmap(self.0.cast(), size_of::<Slots>()) };
        debug_assert!(unmapped.is_ok());
    }
}

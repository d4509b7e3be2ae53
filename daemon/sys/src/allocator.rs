//! Keeps glibc's allocator from holding on to memory that is free.

#![expect(unsafe_code, reason = "glibc's allocator has no safe wrapper")]

/// Blocks of this size and up go back to the kernel when they are freed.
#[cfg(target_env = "gnu")]
const LARGE_BLOCK: i32 = 1 << 20;

/// Lowers the allocator's thresholds, for a long-running process. Otherwise glibc raises them to
/// the largest block that was ever freed, such as unpacked DWARF, and each thread's arena then
/// keeps twice that for good.
pub fn keep_little_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the calls take no pointer, and only set thresholds.
    unsafe {
        nix::libc::mallopt(nix::libc::M_MMAP_THRESHOLD, LARGE_BLOCK);
        nix::libc::mallopt(nix::libc::M_TRIM_THRESHOLD, LARGE_BLOCK);
    }
}

/// Gives the kernel back what the allocator holds after a large, passing job.
pub fn return_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes no pointer, and touches only free memory.
    unsafe {
        nix::libc::malloc_trim(0);
    }
}

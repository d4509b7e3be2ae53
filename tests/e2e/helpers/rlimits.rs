//! Options for `prlimit` that leave tracyd little memory or few file descriptors.

pub const MEMORY_CAP: &str = "--data=1073741824";

/// This cannot be much lower, since a session needs a few descriptors for each CPU.
pub const FEW_DESCRIPTORS: &str = "--nofile=900";

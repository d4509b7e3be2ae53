//! Options for `prlimit` that leave tracyd little memory or few file descriptors.

pub const MEMORY_CAP: &str = "--data=1073741824";

/// A session takes a few for each CPU before it opens any file.
pub const FEW_DESCRIPTORS: &str = "--nofile=900";

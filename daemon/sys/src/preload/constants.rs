//! The values that the preloaded library and tracyd must agree on. The build script defines each
//! for the C code, as a string.

/// The library's path in `LD_PRELOAD` is this and a descriptor's number. No program would name a
/// library of its own in this way.
pub const PATH_PREFIX: &str = "/proc/self/fd/./";
/// The variable that marks the processes of a `run`. It holds the exit helper's pid.
pub const MARK_VARIABLE: &str = "TRACYD_GUARDIAN";
/// With this variable, the library makes node and .NET write perf maps. It names a directory.
pub const JIT_VARIABLE: &str = "TRACYD_JIT_FILES";
/// Tracy's default port. tracyd listens there, so the library keeps clients from asking for it.
pub const RESERVED_PORT: u16 = 8086;
/// The names of the library's file, without and with the heap sampler.
pub const LIBRARY_NAMES: [&str; 2] = ["tracyd-preload", "tracyd-preload-heap"];

//! The values that the preloaded library and tracyd must agree on. The build script defines each
//! for the C code, as a string.

/// The library's path in `LD_PRELOAD` is this and a descriptor's number. No program would name a
/// library of its own in this way.
pub const PATH_PREFIX: &str = "/proc/self/fd/./";
/// The variable that marks the processes of a `run`. It holds the exit helper's pid.
pub const MARK_VARIABLE: &str = "TRACYD_GUARDIAN";
/// Tracy's default port. tracyd listens there, so the library keeps clients from asking for it.
pub const RESERVED_PORT: u16 = 8086;

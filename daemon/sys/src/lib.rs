//! Linux's interfaces, in safe form. All of the daemon's `unsafe` is here.

pub mod allocator;
pub mod arch;
pub mod breakpoints;
pub mod clock;
pub mod credentials;
pub mod descriptors;
mod errno;
pub mod event_sources;
pub mod fs;
pub mod fs_timeout;
pub mod held_child;
pub mod host;
pub mod inherited;
pub mod interrupt;
pub mod ipc;
pub mod lease;
pub mod mapping;
pub mod mount;
pub mod netlink;
pub mod network;
mod open_as;
pub mod perf;
pub mod preload;
pub mod process;
pub mod procfs;
mod sudo;
pub mod system_calls;
pub mod ticks;
pub mod user;

pub use self::clock::now;

//! The users that tests act as.

pub const NOBODY: u32 = 65534;

pub const FIRST_USER: u32 = 60_001;

pub const SECOND_USER: u32 = 60_002;

/// Connects as a user. A socket belongs to the file system user of the thread that makes it.
pub fn as_user<T>(uid: u32, work: impl FnOnce() -> T) -> T {
    let before = nix::unistd::setfsuid(uid.into());
    let result = work();
    nix::unistd::setfsuid(before);
    result
}

//! Credentials of a single thread.

use nix::errno::Errno;
use nix::libc;
use nix::unistd::{Gid, Uid, setfsgid, setfsuid};

/// Makes the calling thread, and no other, reach files as this user does. Needs root.
pub fn limit_thread_to_files_of(uid: Uid, gid: Gid, groups: &[Gid]) -> nix::Result<()> {
    let groups: Vec<libc::gid_t> = groups.iter().map(|group| group.as_raw()).collect();
    // SAFETY: the pointer and length describe `groups`. libc's wrapper would change every thread.
    Errno::result(unsafe { libc::syscall(libc::SYS_setgroups, groups.len(), groups.as_ptr()) })?;
    setfsgid(gid);
    setfsuid(uid);
    // These calls report no error, only the value that was in force.
    if setfsgid(gid) == gid && setfsuid(uid) == uid {
        Ok(())
    } else {
        Err(Errno::EPERM)
    }
}

//! Checks whether a process belongs to one user alone.

use procfs::FromRead;
use procfs::process::Status;
use tracyd_ebpf::Ids;

/// Returns the user and group of a process that has one of each, and no capabilities.
pub fn sole_ids(status: &Status) -> Option<Ids> {
    let (uid, gid) = (status.ruid, status.rgid);
    let is_plain = [status.euid, status.suid] == [uid; 2]
        && [status.egid, status.sgid] == [gid; 2]
        && status.capprm == 0;
    is_plain.then_some(Ids { uid, gid })
}

/// Returns false for a process that has gone. It never waits for an exec.
pub(super) fn has_other_credentials(pid: u32, user: Ids) -> bool {
    let Ok(bytes) = std::fs::read(format!("/proc/{pid}/status")) else {
        return false;
    };
    let status = Status::from_read(String::from_utf8_lossy(&bytes).as_bytes());
    status.is_ok_and(|status| sole_ids(&status) != Some(user))
}

//! Reads and changes the credentials of a thread, a process or a socket's peer.

#![expect(unsafe_code, reason = "`SO_PEERGROUPS` has no safe wrapper")]

use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use nix::errno::Errno;
use nix::libc;
use nix::sys::prctl;
use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::{Gid, Uid, setfsgid, setfsuid, setgroups, setresgid, setresuid};
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities, set_thread_groups};
use serde::{Deserialize, Serialize};

use crate::errno::to_nix;

/// A user id, with its primary and supplementary groups.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Account {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

impl Account {
    /// The user and the group `nobody`, which own no files.
    pub const NOBODY: Self = Self {
        uid: 65534,
        gid: 65534,
        groups: Vec::new(),
    };

    /// Returns the credentials that the peer had when it connected.
    pub fn of_peer(socket: &UnixStream) -> nix::Result<Self> {
        const NGROUPS_MAX: usize = 65536;
        let credentials = getsockopt(socket, sockopt::PeerCredentials)?;
        let mut groups = vec![0; NGROUPS_MAX];
        let mut size = size_of_val(&groups[..]) as libc::socklen_t;
        // SAFETY: the pointer and size describe `groups`.
        Errno::result(unsafe {
            libc::getsockopt(
                socket.as_raw_fd(),
                libc::SOL_SOCKET,
                libc::SO_PEERGROUPS,
                groups.as_mut_ptr().cast(),
                &mut size,
            )
        })?;
        let groups = groups[..size as usize / size_of::<u32>()].to_vec();
        Ok(Self {
            uid: credentials.uid(),
            gid: credentials.gid(),
            groups,
        })
    }

    /// Makes the calling thread, and no other, access files as this user does. It needs root.
    pub fn limit_thread_to_files(&self) -> nix::Result<()> {
        let (uid, gid) = (Uid::from_raw(self.uid), Gid::from_raw(self.gid));
        // libc's `setgroups` would change every thread.
        let groups = self
            .groups
            .iter()
            .copied()
            .map(rustix::process::Gid::from_raw_unchecked);
        set_thread_groups(&Vec::from_iter(groups)).map_err(to_nix)?;
        setfsgid(gid);
        setfsuid(uid);
        // These calls report no error, only the value that was in force.
        if setfsgid(gid) == gid && setfsuid(uid) == uid {
            // Those calls keep CAP_SYS_PTRACE, which would open the links in any `/proc/PID`.
            drop_thread_capabilities()
        } else {
            Err(Errno::EPERM)
        }
    }

    /// Switches the whole process to this user, irreversibly.
    pub fn assume(&self) -> nix::Result<()> {
        let (uid, gid) = (Uid::from_raw(self.uid), Gid::from_raw(self.gid));
        setgroups(
            &self
                .groups
                .iter()
                .copied()
                .map(Gid::from_raw)
                .collect::<Vec<_>>(),
        )?;
        setresgid(gid, gid, gid)?;
        setresuid(uid, uid, uid)
    }
}

/// A capability that tracyd checks for, with its number in the kernel.
#[derive(Clone, Copy)]
pub enum Capability {
    Kill = 5,
    SetGid = 6,
    SetUid = 7,
}

impl Capability {
    pub fn is_held(self) -> procfs::ProcResult<bool> {
        let effective = procfs::process::Process::myself()?.status()?.capeff;
        Ok(effective & 1 << self as u32 != 0)
    }
}

/// Gives up all capabilities for good, and keeps the process's own user from debugging it. Call it
/// before starting any thread.
pub fn renounce_privilege() -> nix::Result<()> {
    prctl::set_dumpable(false)?;
    prctl::set_no_new_privs()?;
    drop_thread_capabilities()
}

fn drop_thread_capabilities() -> nix::Result<()> {
    let none = CapabilitySet::empty();
    let sets = CapabilitySets {
        effective: none,
        permitted: none,
        inheritable: none,
    };
    set_capabilities(None, sets).map_err(to_nix)
}

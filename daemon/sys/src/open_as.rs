//! Opens a file as another user, since a user's FUSE mount refuses everyone else, even root.
//!
//! FUSE checks the real and saved ids too, and a user may signal any thread that has those. So a
//! child process takes the ids, and a signal can end only that child. It shares this process's
//! memory and descriptors. It keeps the permitted capabilities, so that the user cannot debug it.
//!
//! Any user can read a file that was opened in this way, but `stat` may still refuse them.

#![expect(unsafe_code, reason = "it starts a process that shares memory")]

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use nix::sched::{CloneFlags, clone};
use nix::sys::signal::{SigSet, SigmaskHow};
use nix::sys::wait::{WaitPidFlag, waitpid};
use rustix::fs::{FileType, Mode, OFlags, ResolveFlags, fstat, open, openat2};
use rustix::io::Errno;
use rustix::process::{Gid, Signal, Uid, set_parent_process_death_signal};
use rustix::thread::{
    set_keep_capabilities, set_thread_groups, set_thread_res_gid, set_thread_res_uid,
};

use crate::credentials::Account;

const STACK_BYTES: usize = 64 << 10;

/// Does what [`open_regular`](crate::fs::open_regular) does, as `account`.
pub fn open_regular_as(account: &Account, path_only: &File) -> io::Result<File> {
    in_child(account, &|| reopen(path_only))
}

/// Does what [`open_in_root`](crate::fs::open_in_root) does, as `account`. If root calls it, no
/// capability is in effect.
pub fn open_in_root_as(account: &Account, root: &File, path: &Path) -> io::Result<File> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    in_child(account, &|| {
        reopen(openat2(root, &*path, flags, Mode::empty(), resolve)?)
    })
}

/// `open` may only make system calls, since the child can be killed at any moment.
fn in_child(account: &Account, open: &dyn Fn() -> Result<OwnedFd, Errno>) -> io::Result<File> {
    let (uid, gid) = (Uid::from_raw(account.uid), Gid::from_raw(account.gid));
    let groups = Vec::from_iter(account.groups.iter().copied().map(Gid::from_raw));
    let work = || {
        set_keep_capabilities(true)?;
        set_thread_groups(&groups)?;
        set_thread_res_gid(gid, gid, gid)?;
        set_thread_res_uid(uid, uid, uid)?;
        // A child that its user has stopped would keep the probes loaded. New ids reset this setting.
        set_parent_process_death_signal(Some(Signal::KILL))?;
        open()
    };
    let (mut stack, mut opened) = (vec![0; STACK_BYTES], Err(Errno::INTR));
    let child = Box::new(|| {
        opened = work();
        0
    });
    let flags = CloneFlags::CLONE_VM | CloneFlags::CLONE_FILES | CloneFlags::CLONE_VFORK;
    // This process's handlers must not run in the child.
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    // SAFETY: this thread is suspended until the child has ended, so what the child borrows lives
    // and has no other user. The child takes little stack, no lock and no allocation.
    let child = unsafe { clone(child, &mut stack, flags, None) };
    let ended = child.and_then(|child| waitpid(child, Some(WaitPidFlag::__WCLONE)));
    mask.thread_set_mask()?;
    ended?;
    Ok(opened?.into())
}

fn reopen(path_only: impl AsFd) -> Result<OwnedFd, Errno> {
    if FileType::from_raw_mode(fstat(&path_only)?.st_mode) != FileType::RegularFile {
        return Err(Errno::INVAL);
    }
    let (mut buffer, number) = ([0; 32], path_only.as_fd().as_raw_fd());
    write!(&mut buffer[..], "/proc/self/fd/{number}").or(Err(Errno::INVAL))?;
    let path = CStr::from_bytes_until_nul(&buffer).or(Err(Errno::INVAL))?;
    open(
        path,
        OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC,
        Mode::empty(),
    )
}

//! Attaches many uprobes with one link, which Linux has from 6.6 on and aya does not offer.

#![expect(unsafe_code, reason = "it makes the bpf system call")]

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use nix::errno::Errno;
use nix::libc;

const PROG_LOAD: libc::c_int = 5;
const LINK_CREATE: libc::c_int = 28;
const PROG_TYPE_KPROBE: u32 = 2;
const TRACE_UPROBE_MULTI: u32 = 48;
/// The instructions `r0 = 0` and `exit`.
const DO_NOTHING: [u64; 2] = [0xb7, 0x95];

/// The part of `union bpf_attr` for loading a program.
#[derive(Default)]
#[repr(C)]
struct ProgramAttributes {
    kind: u32,
    instruction_count: u32,
    instructions: u64,
    license: u64,
    log: [u64; 2],
    version_and_flags: [u32; 2],
    name: [u8; 16],
    interface: u32,
    attach_type: u32,
}

/// The part of `union bpf_attr` for linking uprobes.
#[derive(Default)]
#[repr(C)]
struct LinkAttributes {
    program: u32,
    target: u32,
    attach_type: u32,
    flags: u32,
    path: u64,
    offsets: u64,
    semaphores: u64,
    cookies: u64,
    count: u32,
    uprobe_flags: u32,
    pid: u32,
    padding: u32,
}

/// Makes links that only put breakpoints in place. The probe `notifier_run` reports their hits.
pub struct MultiLinker(OwnedFd);

impl MultiLinker {
    /// An older kernel may refuse only the first link.
    pub fn new() -> io::Result<Self> {
        let attributes = ProgramAttributes {
            kind: PROG_TYPE_KPROBE,
            instruction_count: DO_NOTHING.len() as u32,
            instructions: address(DO_NOTHING.as_ptr()),
            license: address(c"Dual MIT/GPL".as_ptr()),
            name: *b"tracyd_uprobes\0\0",
            attach_type: TRACE_UPROBE_MULTI,
            ..ProgramAttributes::default()
        };
        // SAFETY: the attributes suit the command, and point to constants.
        unsafe { bpf(PROG_LOAD, &attributes) }.map(Self)
    }

    /// Probes a file wherever the process maps it, now or later. Each site is an offset in the file,
    /// and that of its semaphore or 0. The probes go when the link is closed.
    pub fn link(&self, pid: u32, path: &CStr, sites: &[(u64, u64)]) -> io::Result<OwnedFd> {
        // The kernel takes 0 for every process on the host.
        if pid == 0 || i32::try_from(pid).is_err() {
            return Err(Errno::ESRCH.into());
        }
        let (offsets, semaphores): (Vec<u64>, Vec<u64>) = sites.iter().copied().unzip();
        let attributes = LinkAttributes {
            program: self.0.as_raw_fd() as u32,
            attach_type: TRACE_UPROBE_MULTI,
            path: address(path.as_ptr()),
            offsets: address(offsets.as_ptr()),
            semaphores: address(semaphores.as_ptr()),
            count: sites.len() as u32,
            pid,
            ..LinkAttributes::default()
        };
        // SAFETY: the attributes suit the command, and both arrays have `count` items.
        unsafe { bpf(LINK_CREATE, &attributes) }
    }
}

fn address<T>(pointer: *const T) -> u64 {
    pointer.expose_provenance() as u64
}

/// # Safety
///
/// The command must return a descriptor, and only read what the attributes point to.
unsafe fn bpf<T>(command: libc::c_int, attributes: &T) -> io::Result<OwnedFd> {
    // SAFETY: the kernel reads the attributes within their size, and the caller vouches for the rest.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, attributes, size_of::<T>()) };
    // SAFETY: the descriptor is new, and has no other owner.
    Ok(unsafe { OwnedFd::from_raw_fd(Errno::result(result)? as i32) })
}

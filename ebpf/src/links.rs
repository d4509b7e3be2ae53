//! The links of a perf event that is open already, and of many uprobes at once, which Linux has from
//! 6.6 on.

#![expect(unsafe_code, reason = "it makes the bpf system call")]

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use aya_obj::generated::bpf_cmd::{BPF_LINK_CREATE, BPF_PROG_LOAD};
use nix::errno::Errno;

use crate::bpf::{self, address};

const PROG_TYPE_KPROBE: u32 = 2;
const PERF_EVENT: u32 = 41;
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

/// The part of `union bpf_attr` for linking a perf event.
#[repr(C)]
struct PerfLinkAttributes {
    program: u32,
    event: u32,
    attach_type: u32,
    flags: u32,
    cookie: u64,
}

/// What a perf event is to the probe that it runs.
#[derive(Clone, Copy, Debug)]
pub enum SampleSource {
    /// The end of each minor fault.
    MinorFaults,
    /// The user's event of this index, which runs the probe once in each of the kernel's periods.
    Counted { index: usize },
    /// The user's event of this index, which runs the probe each time. Without a period, the probe
    /// thins those that come often.
    Each { index: usize, period: Option<u32> },
}

impl SampleSource {
    /// Makes `event` run `probe`. The link keeps the event open.
    pub fn link(self, probe: BorrowedFd, event: BorrowedFd) -> io::Result<OwnedFd> {
        // `probes/records.h` describes the cookie.
        let source = |index: usize| 2 + index as u64;
        let mut attributes = PerfLinkAttributes {
            program: probe.as_raw_fd() as u32,
            event: event.as_raw_fd() as u32,
            attach_type: PERF_EVENT,
            flags: 0,
            cookie: match self {
                Self::MinorFaults => 1,
                Self::Counted { index } => source(index) | 0x80,
                Self::Each { index, period } => source(index) | u64::from(period.unwrap_or(0)) << 8,
            },
        };
        // SAFETY: the attributes suit the command, and have no pointers.
        unsafe { bpf::open(BPF_LINK_CREATE, &mut attributes) }
    }
}

/// Makes links that only put breakpoints in place. The probe `notifier_run` reports their hits.
pub struct MultiLinker(OwnedFd);

impl MultiLinker {
    /// An older kernel may refuse only the first link.
    pub fn new() -> io::Result<Self> {
        let mut attributes = ProgramAttributes {
            kind: PROG_TYPE_KPROBE,
            instruction_count: DO_NOTHING.len() as u32,
            instructions: address(DO_NOTHING.as_ptr()),
            license: address(c"Dual MIT/GPL".as_ptr()),
            name: *b"tracyd_uprobes\0\0",
            attach_type: TRACE_UPROBE_MULTI,
            ..ProgramAttributes::default()
        };
        // SAFETY: the attributes suit the command, and point to constants.
        unsafe { bpf::open(BPF_PROG_LOAD, &mut attributes) }.map(Self)
    }

    /// Probes a file wherever the process maps it, now or later. Each site is an offset in the file,
    /// and that of its semaphore or 0. The probes go when the link is closed.
    pub fn link(&self, pid: u32, path: &CStr, sites: &[(u64, u64)]) -> io::Result<OwnedFd> {
        // The kernel takes 0 for every process on the host.
        if pid == 0 || i32::try_from(pid).is_err() {
            return Err(Errno::ESRCH.into());
        }
        let (offsets, semaphores): (Vec<u64>, Vec<u64>) = sites.iter().copied().unzip();
        let mut attributes = LinkAttributes {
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
        unsafe { bpf::open(BPF_LINK_CREATE, &mut attributes) }
    }
}

//! The links of a perf event that is open already, and of many uprobes at once, which Linux has from
//! 6.6 on.

#![expect(unsafe_code, reason = "it makes the bpf system call")]

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use aya_obj::generated::bpf_attach_type::{BPF_PERF_EVENT, BPF_TRACE_UPROBE_MULTI};
use aya_obj::generated::bpf_cmd::{BPF_LINK_CREATE, BPF_PROG_LOAD};
use aya_obj::generated::bpf_prog_type::BPF_PROG_TYPE_KPROBE;
use nix::errno::Errno;

use crate::bpf::{self, LICENSE, address, link_of, number, short_name};

/// The instructions `r0 = 0` and `exit`.
const DO_NOTHING: [u64; 2] = [0xb7, 0x95];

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
        let mut attributes = link_of(probe, BPF_PERF_EVENT);
        attributes.link_create.__bindgen_anon_2.target_fd = number(&event);
        attributes
            .link_create
            .__bindgen_anon_3
            .perf_event
            .bpf_cookie = match self {
            Self::MinorFaults => 1,
            Self::Counted { index } => source(index) | 0x80,
            Self::Each { index, period } => source(index) | u64::from(period.unwrap_or(0)) << 8,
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
        let mut attributes = bpf::zeroed();
        attributes.__bindgen_anon_3.prog_name = short_name("tracyd_uprobes");
        attributes.__bindgen_anon_3.prog_type = BPF_PROG_TYPE_KPROBE as u32;
        attributes.__bindgen_anon_3.expected_attach_type = BPF_TRACE_UPROBE_MULTI as u32;
        attributes.__bindgen_anon_3.license = address(LICENSE.as_ptr());
        attributes.__bindgen_anon_3.insns = address(DO_NOTHING.as_ptr());
        attributes.__bindgen_anon_3.insn_cnt = DO_NOTHING.len() as u32;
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
        let mut attributes = link_of(self.0.as_fd(), BPF_TRACE_UPROBE_MULTI);
        // SAFETY: each member of the union consists of integers.
        let uprobes = unsafe { &mut attributes.link_create.__bindgen_anon_3.uprobe_multi };
        uprobes.path = address(path.as_ptr());
        uprobes.offsets = address(offsets.as_ptr());
        uprobes.ref_ctr_offsets = address(semaphores.as_ptr());
        (uprobes.cnt, uprobes.pid) = (sites.len() as u32, pid);
        // SAFETY: the attributes suit the command, and both arrays have `cnt` items.
        unsafe { bpf::open(BPF_LINK_CREATE, &mut attributes) }
    }
}

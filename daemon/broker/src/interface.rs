//! What every broker offers.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use anyhow::Context;
use serde::{Deserialize, Serialize};
use tracyd_sys::fs::open_in_root;
use tracyd_sys::ipc::Handover;
use tracyd_sys::procfs::ProcResource;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// Other requests wait while the kernel names this many addresses.
pub const MAX_KERNEL_ADDRESSES: usize = 512;

/// The privileged operations that capture needs, done in this process or by the service.
pub trait Broker: Send + Sync {
    /// Follows these processes and their descendants, and opens the list of all followed threads.
    fn follow(&self, pids: &[u32]) -> io::Result<File>;

    /// Opens the list of a followed process's threads, with their states and saved registers.
    fn inspect(&self, pid: u32) -> io::Result<File>;

    /// Opens [`tracyd_ebpf::Probes::skipped_runs`], as 8 bytes.
    fn skipped_probes(&self) -> io::Result<File> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn open(&self, pid: u32, part: &ProcResource) -> io::Result<File>;

    /// Opens `/proc/kallsyms`, for a user who may see every process.
    fn kernel_symbols(&self) -> io::Result<File>;

    /// Opens [`tracyd_ebpf::Probes::name_in_kernel`] of up to [`MAX_KERNEL_ADDRESSES`], for such a user.
    fn name_in_kernel(&self, _addresses: &[u64]) -> io::Result<File> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Sets the timers' period. It never becomes shorter than the one that they were opened with.
    fn set_period(&self, period_ns: u64) -> io::Result<()>;

    /// Gives a CPU that has come online new timers, and returns a new one of [`RingFds::sideband`].
    /// Where that is routed, the router gets the event, and the result is an empty file.
    fn reopen_cpu(&self, cpu: u32) -> io::Result<OwnedFd>;

    /// Opens a program or a library by its path under a [`ProcResource::Root`], whose process may be gone.
    fn open_program(&self, root: &File, path: &Path) -> io::Result<File> {
        open_in_root(root, path)
    }

    /// Prepares for uprobes, and opens their [`UprobeFacts`].
    fn uprobe_facts(&self) -> io::Result<File> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Makes these the uprobes of a followed process in one file, whether it maps that now or later.
    /// They are attached in this order. Those that it had before are detached in the background, and
    /// the pipe that is returned ends when they are gone.
    fn set_uprobes(&self, _pid: u32, _file: &File, _sites: &[UprobeSite]) -> io::Result<File> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// A socket to the relay of a process's Tracy client. A handover starts that relay.
    fn share_client(
        &self,
        _pid: u32,
        _port: u16,
        _handover: Option<Handover>,
    ) -> io::Result<OwnedFd> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

/// A place for a uprobe, in bytes from the start of a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct UprobeSite(
    pub u64,
    /// The counter that tells a program that its USDT probe is attached, or 0.
    pub u64,
);

/// How uprobes behave on this machine.
#[derive(Clone, Copy, Debug, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct UprobeFacts {
    /// What a hit costs the thread where the kernel emulates the instruction.
    pub emulated_ns: u64,
    /// What a hit costs where the kernel single-steps the instruction.
    pub stepped_ns: u64,
    /// It is 1 if the kernel has multi-links. Only then do a forked child's inherited breakpoints
    /// give hits, and do many probes detach quickly.
    pub has_multi_links: u64,
}

impl UprobeFacts {
    /// Reads the file that [`Broker::uprobe_facts`] returns.
    pub fn read(mut file: File) -> io::Result<Self> {
        let mut facts = Self::new_zeroed();
        file.read_exact(facts.as_mut_bytes())?;
        Ok(facts)
    }
}

/// The descriptors from which a session reads the kernel's records.
pub struct RingFds {
    pub rings: OwnedFd,
    pub languages: OwnedFd,
    pub events: [OwnedFd; 3],
    /// One perf event for each CPU, or the socket of a [`SidebandRouter`].
    pub sideband: Vec<OwnedFd>,
    pub is_routed: bool,
}

impl RingFds {
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        [&self.rings, &self.languages]
            .into_iter()
            .chain(&self.events)
            .chain(&self.sideband)
            .map(AsFd::as_fd)
    }

    pub fn from_descriptors(
        mut all: impl Iterator<Item = OwnedFd>,
        is_routed: bool,
    ) -> anyhow::Result<Self> {
        let mut take = || all.next().context("the service passed too few descriptors");
        Ok(Self {
            rings: take()?,
            languages: take()?,
            events: [take()?, take()?, take()?],
            sideband: all.collect(),
            is_routed,
        })
    }
}

//! Opens perf events and reads their ring buffers: the sampling timers, the sideband, uprobes, and
//! the events of perf-only mode.

#![expect(
    unsafe_code,
    reason = "perf events and their rings have no safe wrapper"
)]

use std::ffi::{CStr, c_void};
use std::fs::{self, File};
use std::io;
use std::num::NonZeroUsize;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr::NonNull;
use std::slice;
use std::sync::atomic::{AtomicU64, Ordering};

use nix::errno::Errno;
use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
use nix::unistd::{SysconfVar, sysconf};
use perf_event_open_sys::bindings::{self, perf_event_attr, perf_event_mmap_page};
use perf_event_open_sys::{ioctls, perf_event_open};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const EVERY_THREAD: i32 = -1;
const EVERY_CPU: u32 = u32::MAX;

/// Runs `probe` on this CPU once in every period that it is not idle.
pub fn open_timer(cpu: u32, period_ns: u64, probe: BorrowedFd) -> nix::Result<OwnedFd> {
    let mut attributes = software_event(bindings::PERF_COUNT_SW_CPU_CLOCK);
    attributes.__bindgen_anon_1.sample_period = period_ns;
    attributes.set_exclude_idle(1);
    with_probe(open(attributes, EVERY_THREAD, cpu)?, probe)
}

/// A perf event by the kernel's numbers.
#[derive(Clone, Copy, Debug)]
pub struct EventConfig {
    pub kind: u32,
    pub config: u64,
    pub in_user: bool,
    pub in_kernel: bool,
}

impl EventConfig {
    pub const MINOR_FAULTS: Self = Self {
        kind: bindings::PERF_TYPE_SOFTWARE,
        config: bindings::PERF_COUNT_SW_PAGE_FAULTS_MIN as u64,
        in_user: true,
        in_kernel: true,
    };
}

/// How often an event overflows.
#[derive(Clone, Copy, Debug)]
pub enum Overflow {
    Period(u64),
    /// The kernel adjusts the period, to overflow this often in a second.
    Frequency(u64),
}

/// Opens an event for all threads on a CPU. It never shares its counter, since it would miss events
/// meanwhile, and fails with `EBUSY` if none is free.
pub fn open_sampled(event: EventConfig, cpu: u32, overflow: Overflow) -> nix::Result<OwnedFd> {
    let mut attributes = software_event(0);
    (attributes.type_, attributes.config) = (event.kind, event.config);
    let (Overflow::Period(value) | Overflow::Frequency(value)) = overflow;
    attributes.__bindgen_anon_1.sample_period = value;
    attributes.set_freq(matches!(overflow, Overflow::Frequency(_)).into());
    attributes.set_exclude_user((!event.in_user).into());
    attributes.set_exclude_kernel((!event.in_kernel).into());
    attributes.set_pinned(1);
    let event = open(attributes, EVERY_THREAD, cpu)?;
    match nix::unistd::read(&event, &mut [0; size_of::<u64>()])? {
        0 => Err(Errno::EBUSY),
        _ => Ok(event),
    }
}

/// Runs `probe` whenever a thread of the process reaches this offset of the file. `semaphore` is the
/// offset of a counter that is raised meanwhile, or 0.
pub fn open_uprobe(
    pid: u32,
    path: &CStr,
    (offset, semaphore): (u64, u64),
    probe: BorrowedFd,
) -> io::Result<OwnedFd> {
    const KIND: &str = "/sys/bus/event_source/devices/uprobe/type";
    // 0 would stand for this process, and a negative id for all.
    let pid = i32::try_from(pid).ok().filter(|&pid| pid > 0);
    let kind = fs::read_to_string(KIND).map_err(|error| {
        io::Error::other(format!(
            "{KIND}: {error}; the kernel needs CONFIG_UPROBE_EVENTS"
        ))
    })?;
    let mut attributes = perf_event_attr {
        size: size_of::<perf_event_attr>() as u32,
        type_: kind.trim().parse().map_err(io::Error::other)?,
        config: u64::from(u32::try_from(semaphore).or(Err(Errno::EINVAL))?) << 32,
        ..Default::default()
    };
    attributes.__bindgen_anon_3.uprobe_path = path.as_ptr().expose_provenance() as u64;
    attributes.__bindgen_anon_4.probe_offset = offset;
    Ok(with_probe(
        open(attributes, pid.ok_or(Errno::ESRCH)?, EVERY_CPU)?,
        probe,
    )?)
}

fn with_probe(event: OwnedFd, probe: BorrowedFd) -> nix::Result<OwnedFd> {
    // SAFETY: the argument is a descriptor, not a pointer.
    Errno::result(unsafe { ioctls::SET_BPF(event.as_raw_fd(), probe.as_raw_fd() as u32) })?;
    Ok(event)
}

pub fn set_period(timer: BorrowedFd, period_ns: u64) -> nix::Result<()> {
    let address = (&raw const period_ns).expose_provenance() as u64;
    // SAFETY: the call reads eight bytes at this address, which outlive it.
    Errno::result(unsafe { ioctls::PERIOD(timer.as_raw_fd(), address) }).map(drop)
}

/// Reports the executable mappings and thread names made on this CPU. Each record ends in its time.
pub fn open_sideband(cpu: u32) -> nix::Result<OwnedFd> {
    open(sideband_event(), EVERY_THREAD, cpu)
}

/// The settings with which an [`Inherited`] event samples.
#[derive(Clone, Copy)]
pub struct Sampling {
    pub period_ns: u64,
    /// The user registers to copy, by perf's numbers.
    pub registers: &'static [u32],
    pub stack_bytes: u32,
    pub in_kernel: bool,
    pub is_enabled: bool,
}

/// An event on one CPU, for a thread and all that the thread starts from now on. It needs no
/// privilege. Each record has its thread, its time and the event's id.
pub struct Inherited(File);

impl Inherited {
    pub fn sampler(tid: u32, cpu: u32, sampling: Sampling) -> nix::Result<Self> {
        let mut attributes = software_event(bindings::PERF_COUNT_SW_CPU_CLOCK);
        attributes.__bindgen_anon_1.sample_period = sampling.period_ns;
        attributes.sample_type = (bindings::PERF_SAMPLE_PERIOD
            | bindings::PERF_SAMPLE_CALLCHAIN
            | bindings::PERF_SAMPLE_REGS_USER
            | bindings::PERF_SAMPLE_STACK_USER)
            .into();
        attributes.sample_regs_user = sampling.registers.iter().map(|number| 1 << number).sum();
        attributes.sample_stack_user = sampling.stack_bytes;
        attributes.set_disabled((!sampling.is_enabled).into());
        attributes.set_exclude_callchain_user(1);
        attributes.set_exclude_callchain_kernel((!sampling.in_kernel).into());
        attributes.set_exclude_kernel((!sampling.in_kernel).into());
        Self::open(attributes, tid, cpu)
    }

    /// Opens an event that reports switches, starts and exits, besides mappings and names.
    pub fn tracer(tid: u32, cpu: u32) -> nix::Result<Self> {
        let mut attributes = sideband_event();
        attributes.set_task(1);
        attributes.set_context_switch(1);
        attributes.set_exclude_kernel(1);
        Self::open(attributes, tid, cpu)
    }

    fn open(mut attributes: perf_event_attr, tid: u32, cpu: u32) -> nix::Result<Self> {
        let identity =
            bindings::PERF_SAMPLE_TID | bindings::PERF_SAMPLE_TIME | bindings::PERF_SAMPLE_ID;
        attributes.sample_type |= u64::from(identity);
        attributes.set_inherit(1);
        let with_format = |read_format: u32| {
            let read_format = read_format.into();
            open(
                perf_event_attr {
                    read_format,
                    ..attributes
                },
                tid.cast_signed(),
                cpu,
            )
        };
        let event = match with_format(bindings::PERF_FORMAT_LOST) {
            Err(Errno::EINVAL) => with_format(0),
            event => event,
        };
        Ok(Self(event?.into()))
    }

    /// Sends its records to this ring of the same CPU from now on.
    pub fn write_to(&self, ring: &Ring) -> nix::Result<()> {
        // SAFETY: the argument is a descriptor, not a pointer.
        Errno::result(unsafe { ioctls::SET_OUTPUT(self.0.as_raw_fd(), ring.event.as_raw_fd()) })
            .map(drop)
    }

    /// Starts or pauses it in every thread that has it. A paused timer keeps its progress.
    pub fn set_enabled(&self, is_enabled: bool) -> nix::Result<()> {
        let ioctl = match is_enabled {
            true => ioctls::ENABLE,
            false => ioctls::DISABLE,
        };
        // SAFETY: the argument is a set of flags, not a pointer.
        Errno::result(unsafe { ioctl(self.0.as_raw_fd(), 0) }).map(drop)
    }

    /// Returns how many of its records have found the ring full. Before Linux 6.0 that is always 0.
    pub fn lost(&self) -> io::Result<u64> {
        let mut value_and_lost = [0u64; 2];
        nix::unistd::read(&self.0, value_and_lost.as_mut_bytes())?;
        Ok(value_and_lost[1])
    }

    /// Whether its thread and all that inherited it have exited.
    pub fn has_ended(&self) -> bool {
        let mut watched = [PollFd::new(self.0.as_fd(), PollFlags::empty())];
        poll(&mut watched, PollTimeout::ZERO) == Ok(1)
    }
}

/// Opens an event that reports nothing, but owns a ring for [`Inherited`] events.
pub fn open_carrier(cpu: u32) -> nix::Result<OwnedFd> {
    open_silent(std::process::id(), cpu)
}

/// Keeps a thread's timers to itself. At a switch between two threads that have inherited the very
/// same events, the kernel swaps those to save time, and a running timer passes to the other thread.
/// That ends for this thread once it has had an event of its own, and for the threads that it starts
/// while the event is open.
pub fn open_uninherited(tid: u32) -> nix::Result<OwnedFd> {
    open_silent(tid, EVERY_CPU)
}

fn open_silent(tid: u32, cpu: u32) -> nix::Result<OwnedFd> {
    let mut attributes = software_event(bindings::PERF_COUNT_SW_DUMMY);
    attributes.set_exclude_kernel(1);
    open(attributes, tid.cast_signed(), cpu)
}

fn sideband_event() -> perf_event_attr {
    let mut attributes = software_event(bindings::PERF_COUNT_SW_DUMMY);
    attributes.sample_type = bindings::PERF_SAMPLE_TIME.into();
    attributes.set_sample_id_all(1);
    attributes.set_mmap(1);
    attributes.set_mmap2(1);
    attributes.set_comm(1);
    attributes.set_comm_exec(1);
    attributes
}

fn software_event(config: u32) -> perf_event_attr {
    let mut attributes = perf_event_attr {
        type_: bindings::PERF_TYPE_SOFTWARE,
        size: size_of::<perf_event_attr>() as u32,
        config: config.into(),
        clockid: libc::CLOCK_MONOTONIC,
        ..Default::default()
    };
    attributes.set_use_clockid(1);
    attributes
}

fn open(mut attributes: perf_event_attr, tid: i32, cpu: u32) -> nix::Result<OwnedFd> {
    let flags = bindings::PERF_FLAG_FD_CLOEXEC.into();
    // SAFETY: `attributes` is initialised, and states its own size.
    let fd =
        Errno::result(unsafe { perf_event_open(&mut attributes, tid, cpu as i32, -1, flags) })?;
    // SAFETY: the descriptor is new, and nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

/// The kernel lets any user lock this much for each CPU. Records that do not fit are counted as
/// lost, and the mappings are then read from `/proc`.
const RING_BYTES: usize = 512 << 10;

pub const RING_REFUSED: &str =
    "cannot map perf's rings; raise `ulimit -l`, or give tracyd CAP_IPC_LOCK";

/// A perf event's ring buffer.
pub struct Ring {
    memory: NonNull<c_void>,
    page: usize,
    capacity: usize,
    event: OwnedFd,
}

// SAFETY: the mapping belongs to this value alone, whichever thread holds it.
unsafe impl Send for Ring {}

impl Ring {
    /// Takes a smaller ring where the limit on locked memory refuses the usual one.
    pub fn map(event: OwnedFd) -> nix::Result<Self> {
        Self::map_between(event, 0, RING_BYTES)
    }

    /// Maps a ring of exactly `capacity` bytes, which is a power of two.
    pub fn map_exactly(event: OwnedFd, capacity: usize) -> nix::Result<Self> {
        Self::map_between(event, capacity, capacity)
    }

    fn map_between(event: OwnedFd, least: usize, mut capacity: usize) -> nix::Result<Self> {
        let page = sysconf(SysconfVar::PAGE_SIZE)?.ok_or(Errno::EINVAL)? as usize;
        let protection = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        capacity = capacity.max(page);
        loop {
            let length = NonZeroUsize::new(page + capacity).ok_or(Errno::EINVAL)?;
            // SAFETY: a new mapping at an address of the kernel's choice aliases nothing.
            match unsafe { mmap(None, length, protection, MapFlags::MAP_SHARED, &event, 0) } {
                Ok(memory) => {
                    return Ok(Self {
                        memory,
                        page,
                        capacity,
                        event,
                    });
                }
                Err(Errno::EPERM) if capacity > page.max(least) => capacity /= 2,
                Err(error) => return Err(error),
            }
        }
    }

    /// Returns a descriptor that becomes readable when the ring is half full.
    pub fn waker(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }

    /// Appends all waiting records to `bytes`, and returns how full the ring was, from 0 to 1.
    pub fn drain_into(&mut self, bytes: &mut Vec<u8>) -> f32 {
        let control = self.memory.cast::<perf_event_mmap_page>().as_ptr();
        // SAFETY: the mapping starts with this page, whose two counters are aligned.
        let (head, tail) = unsafe {
            (
                AtomicU64::from_ptr(&raw mut (*control).data_head),
                AtomicU64::from_ptr(&raw mut (*control).data_tail),
            )
        };
        // Pairs with the barrier in the kernel's perf_output_put_handle.
        let end = head.load(Ordering::Acquire);
        let start = tail.load(Ordering::Relaxed);
        let length = (end.wrapping_sub(start) as usize).min(self.capacity);
        let offset = start as usize % self.capacity;
        let before_wrap = length.min(self.capacity - offset);
        for (offset, length) in [(offset, before_wrap), (0, length - before_wrap)] {
            // SAFETY: the range lies in the data pages, and the kernel leaves it alone until the
            // tail moves.
            bytes.extend_from_slice(unsafe {
                slice::from_raw_parts(
                    self.memory.cast::<u8>().add(self.page + offset).as_ptr(),
                    length,
                )
            });
        }
        tail.store(end, Ordering::Release);
        length as f32 / self.capacity as f32
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // SAFETY: no reference into the mapping outlives a call.
        let _ = unsafe { munmap(self.memory, self.page + self.capacity) };
    }
}

/// The header with which every perf record starts.
#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Header {
    pub kind: u32,
    pub misc: u16,
    size: u16,
}

/// Splits a run of whole records into headers and bodies.
pub fn split(mut bytes: &[u8]) -> impl Iterator<Item = (Header, &[u8])> {
    std::iter::from_fn(move || {
        let (header, _) = Header::read_from_prefix(bytes).ok()?;
        let (record, rest) = bytes.split_at_checked(header.size.into())?;
        bytes = rest;
        Some((header, record.get(size_of::<Header>()..)?))
    })
}

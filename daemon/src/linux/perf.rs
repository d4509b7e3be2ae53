//! perf events: the sampling timer, and the ring that reports mappings and names.

use std::ffi::c_void;
use std::num::NonZeroUsize;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr::NonNull;
use std::slice;
use std::sync::atomic::{AtomicU64, Ordering};

use nix::errno::Errno;
use nix::libc;
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
use nix::unistd::{SysconfVar, sysconf};
use perf_event_open_sys::bindings::{self, perf_event_attr, perf_event_mmap_page};
use perf_event_open_sys::{ioctls, perf_event_open};

/// Runs `probe` on this CPU once in every period that it is not idle.
pub fn open_timer(cpu: u32, period_ns: u64, probe: BorrowedFd) -> nix::Result<OwnedFd> {
    let mut attributes = software_event(bindings::PERF_COUNT_SW_CPU_CLOCK);
    attributes.__bindgen_anon_1.sample_period = period_ns;
    attributes.set_exclude_idle(1);
    let event = open_on_cpu(attributes, cpu)?;
    // SAFETY: the argument is a descriptor, not a pointer.
    Errno::result(unsafe { ioctls::SET_BPF(event.as_raw_fd(), probe.as_raw_fd() as u32) })?;
    Ok(event)
}

/// Reports the executable mappings and thread names made on this CPU. Each record ends in its time.
pub fn open_sideband(cpu: u32) -> nix::Result<OwnedFd> {
    let mut attributes = software_event(bindings::PERF_COUNT_SW_DUMMY);
    attributes.sample_type = bindings::PERF_SAMPLE_TIME.into();
    attributes.set_sample_id_all(1);
    attributes.set_mmap(1);
    attributes.set_mmap2(1);
    attributes.set_comm(1);
    attributes.set_comm_exec(1);
    open_on_cpu(attributes, cpu)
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

fn open_on_cpu(mut attributes: perf_event_attr, cpu: u32) -> nix::Result<OwnedFd> {
    let flags = bindings::PERF_FLAG_FD_CLOEXEC.into();
    // SAFETY: `attributes` is initialised, and states its own size.
    let fd = Errno::result(unsafe { perf_event_open(&mut attributes, -1, cpu as i32, -1, flags) })?;
    // SAFETY: the descriptor is new, and nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

/// What the kernel lets any user lock for each CPU.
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
        let page = sysconf(SysconfVar::PAGE_SIZE)?.ok_or(Errno::EINVAL)? as usize;
        let protection = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        let mut capacity = RING_BYTES;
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
                Err(Errno::EPERM) if capacity > page => capacity /= 2,
                Err(error) => return Err(error),
            }
        }
    }

    /// Wakes those who wait on it when the ring is half full.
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

//! Replays records into rings in plain memory, to test the reader at a larger host's rate.

use std::fs::File;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering;
use std::{io, slice};

use nix::sys::memfd::{MFdFlags, memfd_create};

use super::reader::{
    Control, RING_OVERHEAD, RINGS_PER_CPU, Rings, SCHED_RING, STACK_RING, ring_capacity,
    ring_stride,
};
use crate::Record;
use crate::record::retarget;
use crate::stack::MAX_RECORD_BYTES;

/// Writes to rings as the probes of every CPU would.
pub struct Feeder(Rings);

impl Feeder {
    /// The rings are as large as the probes would have on such a host.
    pub fn new(cpus: u16) -> io::Result<(Self, Rings)> {
        let count = usize::from(cpus) * RINGS_PER_CPU;
        let stride = ring_stride(ring_capacity(cpus.into()));
        let file = File::from(memfd_create("rings", MFdFlags::MFD_CLOEXEC)?);
        file.set_len((count * stride) as u64)?;
        let map = || Rings::map(file.as_fd(), count, stride);
        Ok((Self(map()?), map()?))
    }

    /// Repeats a record at `time`, for the twins of its tasks on `cpu`. Returns whether it fitted.
    pub fn push(&mut self, cpu: u16, time: u64, record: &[u8]) -> bool {
        let has_stack = matches!(
            Record::parse(record),
            Some((_, Record::Sample { .. } | Record::Wait { .. }))
        );
        let index =
            usize::from(cpu) * RINGS_PER_CPU + if has_stack { STACK_RING } else { SCHED_RING };
        let (control, capacity) = (self.0.control(index), self.0.stride - RING_OVERHEAD);
        let head = control.head.load(Ordering::Relaxed);
        let end = head + record.len() as u64;
        let is_full = end - control.tail.load(Ordering::Acquire) > capacity as u64;
        if is_full || record.len() > MAX_RECORD_BYTES {
            return false;
        }
        let offset = size_of::<Control>() + head as usize % capacity;
        // SAFETY: MAX_RECORD_BYTES bytes follow any offset below the capacity, and the reader
        // leaves them alone until the head passes them.
        let room = unsafe {
            slice::from_raw_parts_mut(self.0.ring(index).add(offset).as_ptr(), record.len())
        };
        room.copy_from_slice(record);
        retarget(room, time, cpu, if has_stack { 1 } else { 2 });
        control.head.store(end, Ordering::Release);
        true
    }
}

//! Reads the per-CPU rings of `probes/rings.h` in place.
#![expect(unsafe_code, reason = "the rings are memory shared with the kernel")]

use std::ffi::c_void;
use std::io;
use std::num::NonZeroUsize;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;
use std::slice;
use std::sync::atomic::{AtomicU64, Ordering};

use aya::maps::MapData;
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
use zerocopy::FromBytes;

use crate::record::Header;
use crate::stack::LARGEST_RECORD;

pub(crate) const RINGS_PER_CPU: usize = 2;
/// What a ring takes beyond its capacity.
const RING_OVERHEAD: usize = size_of::<Control>() + LARGEST_RECORD;

/// A ring without capacity only counts losses.
pub(crate) fn ring_stride(capacity: usize) -> usize {
    if capacity == 0 {
        size_of::<Control>()
    } else {
        capacity + RING_OVERHEAD
    }
}

#[repr(C)]
struct Control {
    head: AtomicU64,
    lost: [AtomicU64; 5],
    writer_state: [AtomicU64; 2],
    tail: AtomicU64,
    reader_padding: [AtomicU64; 7],
}

/// Records that found their ring full, since the probes were loaded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Losses {
    pub samples: u64,
    pub switches: u64,
    pub lifecycle: u64,
    pub last_stacks: u64,
    pub wait_stacks: u64,
}

pub struct Rings {
    memory: NonNull<c_void>,
    count: usize,
    stride: usize,
}

// SAFETY: the mapping belongs to this value alone, whichever thread holds it.
unsafe impl Send for Rings {}

impl Rings {
    /// Maps the descriptor from [`crate::Probes::rings`].
    pub fn open(descriptor: OwnedFd) -> io::Result<Self> {
        let map = MapData::from_fd(descriptor).map_err(io::Error::other)?;
        let info = map.info().map_err(io::Error::other)?;
        let (count, stride) = (info.max_entries() as usize, info.value_size() as usize);
        let length = NonZeroUsize::new(count * stride)
            .filter(|_| {
                stride == ring_stride(0) || stride.saturating_sub(RING_OVERHEAD).is_power_of_two()
            })
            .ok_or_else(|| io::Error::other("this map holds no rings"))?;
        let protection = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice aliases nothing.
        let memory = unsafe {
            mmap(
                None,
                length,
                protection,
                MapFlags::MAP_SHARED,
                map.fd().as_fd(),
                0,
            )
        }?;
        Ok(Self {
            memory,
            count,
            stride,
        })
    }

    /// What each ring holds now, for those that hold anything. A wait's stack has the time of its
    /// switch, and comes from a later ring.
    pub fn backlogs(&mut self) -> impl Iterator<Item = Backlog<'_>> {
        let rings = &*self;
        (0..rings.count).rev().filter_map(move |index| {
            let control = rings.control(index);
            // Pairs with the probe's STORE_RELEASE of the head.
            let head = control.head.load(Ordering::Acquire);
            let tail = control.tail.load(Ordering::Relaxed);
            (head != tail && rings.stride > RING_OVERHEAD).then(|| Backlog {
                control,
                // SAFETY: the ring's data follows its control block, inside the mapping.
                data: unsafe { rings.ring(index).add(size_of::<Control>()) },
                capacity: (rings.stride - RING_OVERHEAD) as u64,
                head,
                tail,
                cpu: (index / RINGS_PER_CPU) as u16,
            })
        })
    }

    pub fn losses(&self) -> Losses {
        let total = |kind: usize| {
            (0..self.count)
                .map(|ring| self.control(ring).lost[kind].load(Ordering::Relaxed))
                .sum()
        };
        Losses {
            samples: total(0),
            switches: total(1),
            lifecycle: total(2),
            last_stacks: total(3),
            wait_stacks: total(4),
        }
    }

    fn ring(&self, index: usize) -> NonNull<u8> {
        assert!(index < self.count);
        // SAFETY: the mapping holds `count` rings of `stride` bytes.
        unsafe { self.memory.cast::<u8>().add(index * self.stride) }
    }

    fn control(&self, index: usize) -> &Control {
        // SAFETY: a ring starts with its control block, which is aligned and all atomics.
        unsafe { self.ring(index).cast().as_ref() }
    }
}

impl Drop for Rings {
    fn drop(&mut self) {
        // SAFETY: every reference into the mapping borrows `self`.
        let _ = unsafe { munmap(self.memory, self.count * self.stride) };
    }
}

/// The records that one ring held at one moment, oldest first.
pub struct Backlog<'a> {
    control: &'a Control,
    data: NonNull<u8>,
    capacity: u64,
    head: u64,
    tail: u64,
    cpu: u16,
}

impl Backlog<'_> {
    pub fn cpu(&self) -> u16 {
        self.cpu
    }

    /// From 0 to 1.
    pub fn fullness(&self) -> f32 {
        (self.head - self.tail) as f32 / self.capacity as f32
    }

    /// The oldest record's time and bytes.
    #[inline]
    pub fn peek(&self) -> Option<(u64, &[u8])> {
        let offset = (self.tail & (self.capacity - 1)) as usize;
        let written = ((self.head - self.tail) as usize).min(LARGEST_RECORD);
        // SAFETY: the offset is below the capacity, and LARGEST_RECORD bytes follow that.
        let start = unsafe { self.data.add(offset) }.as_ptr();
        if written < size_of::<Header>() {
            return None;
        }
        // SAFETY: in bounds as above. The probe leaves a published record alone until the tail
        // passes it, which takes `&mut self`.
        let header = unsafe { slice::from_raw_parts(start, size_of::<Header>()) };
        let header = Header::read_from_bytes(header).ok()?;
        let size = (header.size as usize).clamp(size_of::<Header>(), written);
        // SAFETY: as for the header.
        Some((header.time, unsafe { slice::from_raw_parts(start, size) }))
    }

    /// Gives the oldest record's room back to the probe.
    #[inline]
    pub fn pop(&mut self) {
        if let Some((_, record)) = self.peek() {
            self.tail += record.len() as u64;
            self.control.tail.store(self.tail, Ordering::Release);
        }
    }
}

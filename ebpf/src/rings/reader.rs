//! Reads the per-CPU rings of `probes/rings.h` in place.

use std::ffi::c_void;
use std::io;
use std::num::NonZeroUsize;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::slice;
use std::sync::atomic::{AtomicU64, Ordering};

use aya::maps::MapData;
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
use zerocopy::FromBytes;

use crate::record::Header;
use crate::stack::MAX_RECORD_BYTES;

pub(crate) const RINGS_PER_CPU: usize = 2;
pub(super) const STACK_RING: usize = 0;
pub(super) const SCHED_RING: usize = 1;
/// What a ring takes beyond its capacity.
pub(super) const RING_OVERHEAD: usize = size_of::<Control>() + MAX_RECORD_BYTES;

/// Room goes back to the probe in pieces of this size, a power of two.
const RELEASE_BYTES: u64 = 64 << 10;

/// The rings are locked kernel memory, so all together take this much, while each stays within the
/// two sizes below. A record that finds its ring full is counted as lost.
const RING_BUDGET: usize = 256 << 20;
const MIN_RING_BYTES: usize = 2 << 20;
const MAX_RING_BYTES: usize = 8 << 20;

pub(crate) fn ring_capacity(cpus: usize) -> usize {
    let share = RING_BUDGET / RINGS_PER_CPU / cpus;
    1 << share.clamp(MIN_RING_BYTES, MAX_RING_BYTES).ilog2()
}

/// For a few samples in each round, a ring need hold only one of the largest stacks.
pub(crate) fn sparse_ring_capacity(cpus: usize) -> usize {
    (ring_capacity(cpus) / 2).min(MIN_RING_BYTES)
}

/// A ring without capacity only counts losses.
pub(crate) fn ring_stride(capacity: usize) -> usize {
    if capacity == 0 {
        size_of::<Control>()
    } else {
        capacity + RING_OVERHEAD
    }
}

#[repr(C)]
pub(super) struct Control {
    pub(super) head: AtomicU64,
    lost: [AtomicU64; 8],
    writer_state: [AtomicU64; 7],
    pub(super) tail: AtomicU64,
    reader_padding: [AtomicU64; 7],
}

/// Records that found their ring full, since the probes were loaded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Losses {
    /// The lost samples that left no [`crate::Record::LostSample`].
    pub samples: u64,
    pub switches: u64,
    pub lifecycle: u64,
    pub last_stacks: u64,
    pub wait_stacks: u64,
    pub hits: u64,
    pub memory_events: u64,
    pub perf_events: u64,
}

impl Losses {
    /// Returns what has been lost since the totals were `earlier`.
    pub fn since(self, earlier: Self) -> Self {
        Self {
            samples: self.samples - earlier.samples,
            switches: self.switches - earlier.switches,
            lifecycle: self.lifecycle - earlier.lifecycle,
            last_stacks: self.last_stacks - earlier.last_stacks,
            wait_stacks: self.wait_stacks - earlier.wait_stacks,
            hits: self.hits - earlier.hits,
            memory_events: self.memory_events - earlier.memory_events,
            perf_events: self.perf_events - earlier.perf_events,
        }
    }
}

/// A mapping of all CPUs' rings, two for each: one for stacks and one for scheduling.
pub struct Rings {
    memory: NonNull<c_void>,
    count: usize,
    pub(super) stride: usize,
}

// SAFETY: the mapping belongs to this value alone, whichever thread holds it.
unsafe impl Send for Rings {}

impl Rings {
    /// Maps the descriptor from [`crate::Probes::rings`].
    pub fn open(descriptor: OwnedFd) -> io::Result<Self> {
        let map = MapData::from_fd(descriptor).map_err(io::Error::other)?;
        let info = map.info().map_err(io::Error::other)?;
        let (count, stride) = (info.max_entries() as usize, info.value_size() as usize);
        Self::map(map.fd().as_fd(), count, stride)
    }

    pub(super) fn map(file: BorrowedFd, count: usize, stride: usize) -> io::Result<Self> {
        let length = NonZeroUsize::new(count * stride)
            .filter(|_| {
                stride == ring_stride(0) || stride.saturating_sub(RING_OVERHEAD).is_power_of_two()
            })
            .ok_or_else(|| io::Error::other("this map holds no rings"))?;
        let protection = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice aliases nothing.
        let memory = unsafe { mmap(None, length, protection, MapFlags::MAP_SHARED, file, 0) }?;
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
                index,
            })
        })
    }

    /// CPUs from this number on have no rings.
    pub fn cpus(&self) -> u32 {
        (self.count / RINGS_PER_CPU) as u32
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
            hits: total(5),
            memory_events: total(6),
            perf_events: total(7),
        }
    }

    pub(super) fn ring(&self, index: usize) -> NonNull<u8> {
        assert!(index < self.count);
        // SAFETY: the mapping holds `count` rings of `stride` bytes.
        unsafe { self.memory.cast::<u8>().add(index * self.stride) }
    }

    pub(super) fn control(&self, index: usize) -> &Control {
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
    index: usize,
}

// SAFETY: a shared reference only reads records that the probe has published and leaves alone.
unsafe impl Sync for Backlog<'_> {}

impl Backlog<'_> {
    pub fn cpu(&self) -> u16 {
        (self.index / RINGS_PER_CPU) as u16
    }

    /// Whether this is the ring with its CPU's samples and waits.
    pub fn holds_stacks(&self) -> bool {
        self.index % RINGS_PER_CPU == STACK_RING
    }

    pub fn bytes(&self) -> u64 {
        self.head - self.tail
    }

    /// How full the ring is, from 0 to 1.
    pub fn fullness(&self) -> f32 {
        self.bytes() as f32 / self.capacity as f32
    }

    /// The oldest record's time and bytes.
    #[inline]
    pub fn peek(&self) -> Option<(u64, &[u8])> {
        self.record_at(self.tail)
    }

    /// Each record's time and bytes. They stay in the ring.
    pub fn records(&self) -> impl Iterator<Item = (u64, &[u8])> {
        let mut position = self.tail;
        std::iter::from_fn(move || {
            let (time, record) = self.record_at(position)?;
            position += record.len() as u64;
            Some((time, record))
        })
    }

    #[inline]
    fn record_at(&self, position: u64) -> Option<(u64, &[u8])> {
        let offset = (position & (self.capacity - 1)) as usize;
        let written = ((self.head - position) as usize).min(MAX_RECORD_BYTES);
        // SAFETY: the offset is below the capacity, and MAX_RECORD_BYTES bytes follow that.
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

    /// Removes the oldest record.
    #[inline]
    pub fn pop(&mut self) {
        if let Some((_, record)) = self.peek() {
            let before = self.tail;
            self.tail += record.len() as u64;
            // The tail is stored seldom, since the probe reads it for each record and each store
            // takes that cache line from its CPU.
            if (self.tail ^ before) >= RELEASE_BYTES {
                self.release();
            }
        }
    }

    fn release(&self) {
        self.control.tail.store(self.tail, Ordering::Release);
    }
}

impl Drop for Backlog<'_> {
    fn drop(&mut self) {
        self.release();
    }
}

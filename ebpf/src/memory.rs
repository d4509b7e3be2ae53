//! Samples of memory and of perf events, and the changes of memory that have no stack.

use std::ops::Range;

use zerocopy::{FromBytes, Immutable, KnownLayout};

/// `struct quantity` of `probes/records.h`.
#[derive(Clone, Copy, FromBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Quantity {
    pub weight: u64,
    address: u64,
    size: u64,
    detail: u64,
}

impl Quantity {
    fn range(&self) -> Range<u64> {
        self.address..self.address.saturating_add(self.size)
    }

    pub fn perf_event(self) -> Weighted {
        Weighted::PerfEvent {
            index: self.detail as usize,
            count: self.weight,
        }
    }

    pub fn growth(self) -> Weighted {
        Weighted::Growth {
            range: self.range(),
            bytes: self.weight,
        }
    }

    pub fn heap_message(self) -> Option<HeapMessage> {
        use HeapOperation::*;
        let operations = [Loaded, FirstCall, Allocated, Mapped, Released];
        Some(HeapMessage {
            operation: *operations.get(self.detail as u8 as usize)?,
            number: self.detail >> 8,
            range: self.range(),
            bytes: self.weight,
        })
    }

    pub fn change(self, flags: u16) -> Option<MemoryChange> {
        let page_end = |address: u64| address.checked_next_multiple_of(crate::host::page_size());
        let range = || Some(page_end(self.address)?..page_end(self.range().end)?);
        Some(match flags {
            0 => MemoryChange::Released(range()?),
            1 => MemoryChange::Moved {
                range: range()?,
                to: self.detail,
            },
            _ => MemoryChange::Heap(self.heap_message()?),
        })
    }
}

/// What a stack stands for, if that is neither CPU time nor a wait.
#[derive(Clone, Debug)]
pub enum Weighted {
    /// The user's perf event of this index has occurred `count` times.
    PerfEvent {
        index: usize,
        count: u64,
    },
    /// The thread has touched these pages, which stand for so many bytes.
    Growth {
        range: Range<u64>,
        bytes: u64,
    },
    Heap(HeapMessage),
}

/// A change of a process's memory that has no stack.
#[derive(Clone, Debug)]
pub enum MemoryChange {
    Released(Range<u64>),
    Moved { range: Range<u64>, to: u64 },
    Heap(HeapMessage),
}

/// A message of the preloaded heap sampler. The program may forge any of it.
#[derive(Clone, Debug)]
pub struct HeapMessage {
    pub operation: HeapOperation,
    /// Each message of a process has the next number, so a gap shows a loss.
    pub number: u64,
    pub range: Range<u64>,
    /// How many bytes an allocation or a mapping stands for.
    pub bytes: u64,
}

/// `enum operation` of `daemon/sys/preload/heap/heap.h`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HeapOperation {
    /// The program has loaded the sampler.
    Loaded,
    /// The program's calls of `malloc` reach the sampler.
    FirstCall,
    Allocated,
    Mapped,
    Released,
}

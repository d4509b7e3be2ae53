//! Bounds the stack, the time and the memory that lookups in one file's DWARF may take.
//!
//! addr2line recurses for each level of inlining, and reads a list of ranges anew for each entry
//! that names it. Checking beforehand would walk all units, of which a profile needs few. So reads
//! fail instead, once lookups have gone too deep, read too much or taken too much memory.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use super::search::{DebugFileSource, Search};
use crate::error::{Error, Result};

/// For one lookup. A level of inlining takes under 2 KiB, and a thread has 2 MiB.
const MAX_STACK_BYTES: usize = 512 << 10;
/// How many numbers may be read: of any file, for each of its bytes, and for each lookup.
const FREE_READS: u64 = 8 << 20;
const READS_PER_BYTE: u64 = 8;
const READS_PER_LOOKUP: u64 = 64;
/// These many make addr2line allocate 32 MiB at most.
const READS_PER_MEMORY_CHECK: u64 = 1 << 20;
const LEAST_FREE_MEMORY: u64 = 32 << 20;

/// What a read gives when it is refused.
pub(super) const REFUSED: gimli::Error = gimli::Error::TooManyIterations;

thread_local! {
    /// The lowest address that this thread's lookup may use, or zero outside of one.
    static STACK_FLOOR: Cell<usize> = const { Cell::new(0) };
    static READS_LEFT: Cell<u64> = const { Cell::new(u64::MAX) };
    static MEMORY: RefCell<Option<MemoryWatch>> = const { RefCell::new(None) };
}

/// A lookup may take half of what is free, so that a list which then doubles still fits.
struct MemoryWatch {
    source: Arc<dyn DebugFileSource>,
    free_at_first: Option<u64>,
    has_run_out: bool,
}

pub(super) struct Budget {
    reads_left: Cell<u64>,
    lacks_memory: Cell<bool>,
}

impl Budget {
    pub fn new() -> Self {
        Self {
            reads_left: Cell::new(FREE_READS),
            lacks_memory: Cell::new(false),
        }
    }

    /// Adds to the budget that this thread is spending, for sections that it has just loaded.
    pub fn grow(section_bytes: u64) {
        READS_LEFT.set(
            READS_LEFT
                .get()
                .saturating_add(READS_PER_BYTE * section_bytes),
        );
    }

    /// Fails for good once the budget has run out.
    pub fn spend_on<T>(
        &self,
        search: Option<&Search>,
        lookup: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        self.check()?;
        STACK_FLOOR.set(stack_position().saturating_sub(MAX_STACK_BYTES));
        READS_LEFT.set(self.reads_left.get() + READS_PER_LOOKUP);
        MEMORY.set(search.map(|search| MemoryWatch {
            source: search.source.clone(),
            free_at_first: None,
            has_run_out: false,
        }));
        let result = lookup();
        STACK_FLOOR.set(0);
        self.reads_left.set(READS_LEFT.replace(u64::MAX));
        self.lacks_memory
            .set(MEMORY.take().is_some_and(|it| it.has_run_out));
        self.check().and(result)
    }

    fn check(&self) -> Result<()> {
        match (self.reads_left.get(), self.lacks_memory.get()) {
            (_, true) => Err(Error::NoRoomToParse),
            (0, _) => Err(Error::Malformed("DWARF: too many entries share its parts")),
            _ => Ok(()),
        }
    }
}

#[inline]
pub(super) fn admit_read() -> gimli::Result<()> {
    let left = READS_LEFT.get().checked_sub(1).ok_or(REFUSED)?;
    if stack_position() < STACK_FLOOR.get() {
        return Err(REFUSED);
    }
    READS_LEFT.set(left);
    if left % READS_PER_MEMORY_CHECK == 0 {
        check_memory();
    }
    Ok(())
}

#[cold]
fn check_memory() {
    MEMORY.with_borrow_mut(|watch| {
        let Some(watch) = watch else { return };
        let free = watch.source.memory_left();
        if free < LEAST_FREE_MEMORY.max(*watch.free_at_first.get_or_insert(free) / 2) {
            watch.has_run_out = true;
            READS_LEFT.set(0);
        }
    });
}

#[inline]
fn stack_position() -> usize {
    let local = 0u8;
    (&raw const local).addr()
}

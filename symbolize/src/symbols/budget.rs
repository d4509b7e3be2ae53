//! Bounds the stack, the time and the memory that lookups in one file's DWARF may take.
//!
//! addr2line recurses for each level of inlining, and reads a list of ranges anew for each entry
//! that names it. Checking beforehand would walk all units, of which a profile needs few. So reads
//! fail instead, once lookups have gone too deep, read too much or taken too much memory.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use super::search::{DebugFileSource, Search};
use crate::error::{Error, Result};

/// One lookup may use this much stack. A level of inlining takes under 2 KiB, and a thread has 2
/// MiB. Past it, the name comes from the symbol table.
const MAX_STACK_BYTES: usize = 512 << 10;
/// Lookups may read this many numbers of any file, and the next two limits add to that. Once they
/// are spent, a notice says so and names come from the symbol table.
const FREE_READS: u64 = 8 << 20;
const READS_PER_BYTE: u64 = 8;
const READS_PER_LOOKUP: u64 = 64;
/// Between two checks, addr2line allocates 32 MiB at most.
const READS_PER_MEMORY_CHECK: u64 = 1 << 20;
const MIN_FREE_MEMORY: u64 = 32 << 20;

/// A read that is refused gives this error.
pub(super) const REFUSED: gimli::Error = gimli::Error::TooManyIterations;

thread_local! {
    /// The lowest address that this thread's lookup may use, or zero outside of one.
    static STACK_FLOOR: Cell<usize> = const { Cell::new(0) };
    static READS_LEFT: Cell<u64> = const { Cell::new(u64::MAX) };
    static MEMORY: RefCell<Option<MemoryCheck>> = const { RefCell::new(None) };
}

/// A lookup may take half of what is free, so that a list which then doubles still fits.
struct MemoryCheck {
    source: Arc<dyn DebugFileSource>,
    free_at_first: Option<u64>,
    has_run_out: bool,
}

/// What lookups in one file's DWARF may still spend.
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

    /// Runs `lookup` within the budget. Once that has run out, every call fails.
    pub fn spend_on<T>(
        &self,
        search: Option<&Search>,
        lookup: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        self.check()?;
        STACK_FLOOR.set(stack_position().saturating_sub(MAX_STACK_BYTES));
        READS_LEFT.set(self.reads_left.get() + READS_PER_LOOKUP);
        MEMORY.set(search.map(|search| MemoryCheck {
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

    pub fn check(&self) -> Result<()> {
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
    MEMORY.with_borrow_mut(|check| {
        let Some(check) = check else { return };
        let free = check.source.memory_left();
        if free < MIN_FREE_MEMORY.max(*check.free_at_first.get_or_insert(free) / 2) {
            check.has_run_out = true;
            READS_LEFT.set(0);
        }
    });
}

#[inline]
fn stack_position() -> usize {
    let local = 0u8;
    (&raw const local).addr()
}

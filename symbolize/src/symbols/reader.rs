//! DWARF sections in memory, read under guards on the depth of the stack and on the work done.
//!
//! addr2line recurses for each level of inlining, so a file could overflow the stack. It also reads
//! a list of ranges anew for each entry that names it, so a small file could fill all memory.
//! Checking beforehand would walk all units, of which a profile needs few. So the reader refuses to
//! go on instead, once lookups have gone too deep or read too much.

use std::borrow::Cow;
use std::cell::Cell;
use std::sync::Arc;

use gimli::{EndianArcSlice, LittleEndian, ReaderOffsetId, Result};

/// For one lookup. A level of inlining takes under 2 KiB, and a thread has 2 MiB.
const MAX_STACK_BYTES: usize = 512 << 10;
/// What a lookup gives when it is refused.
pub(super) const REFUSED: gimli::Error = gimli::Error::TooManyIterations;
/// How many numbers may be read: of any file, for each of its bytes, and for each lookup.
const FREE_READS: u64 = 8 << 20;
const READS_PER_BYTE: u64 = 4;
const READS_PER_LOOKUP: u64 = 64;

thread_local! {
    /// The lowest address that this thread's lookup may use, or zero outside of one.
    static STACK_FLOOR: Cell<usize> = const { Cell::new(0) };
    static READS_LEFT: Cell<u64> = const { Cell::new(u64::MAX) };
}

/// What the lookups in one file may still read.
pub(super) struct Budget(Cell<u64>);

impl Budget {
    pub fn new() -> Self {
        Self(Cell::new(FREE_READS))
    }

    /// Adds to the budget that this thread is spending, for sections that it has just loaded.
    pub fn grow(section_bytes: u64) {
        READS_LEFT.set(
            READS_LEFT
                .get()
                .saturating_add(READS_PER_BYTE * section_bytes),
        );
    }

    /// `None` from when the budget has run out.
    pub fn spend_on<T>(&self, lookup: impl FnOnce() -> T) -> Option<T> {
        (self.0.get() > 0).then_some(())?;
        STACK_FLOOR.set(stack_position().saturating_sub(MAX_STACK_BYTES));
        READS_LEFT.set(self.0.get() + READS_PER_LOOKUP);
        let result = lookup();
        STACK_FLOOR.set(0);
        self.0.set(READS_LEFT.replace(u64::MAX));
        (self.0.get() > 0).then_some(result)
    }
}

#[inline]
fn admit_read() -> Result<()> {
    match READS_LEFT.get().checked_sub(1) {
        Some(left) if stack_position() >= STACK_FLOOR.get() => {
            READS_LEFT.set(left);
            Ok(())
        }
        _ => Err(REFUSED),
    }
}

#[inline]
fn stack_position() -> usize {
    let local = 0u8;
    (&raw const local).addr()
}

#[derive(Clone, Debug)]
pub(super) struct Reader(EndianArcSlice<LittleEndian>);

impl Reader {
    pub fn new(bytes: Arc<[u8]>) -> Self {
        Self(EndianArcSlice::new(bytes, LittleEndian))
    }

    pub fn bytes(&self) -> &[u8] {
        self.0.bytes()
    }
}

impl Default for Reader {
    fn default() -> Self {
        Self::new(Arc::default())
    }
}

/// Leaves methods to the reader inside.
macro_rules! forward {
    ($(fn $name:ident($($receiver:ident)?; $($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        #[inline]
        fn $name(&$($receiver)? self, $($argument: $type),*) -> $result {
            self.0.$name($($argument),*)
        }
    )*};
}

impl gimli::Reader for Reader {
    type Endian = LittleEndian;
    type Offset = usize;

    /// Each entry begins with one.
    #[inline]
    fn read_uleb128(&mut self) -> Result<u64> {
        admit_read()?;
        self.0.read_uleb128()
    }

    /// Before DWARF 5, a range is two of these.
    #[inline]
    fn read_address(&mut self, size: u8) -> Result<u64> {
        admit_read()?;
        self.0.read_address(size)
    }

    #[inline]
    fn offset_from(&self, base: &Self) -> usize {
        self.0.offset_from(&base.0)
    }

    #[inline]
    fn split(&mut self, length: usize) -> Result<Self> {
        self.0.split(length).map(Self)
    }

    #[inline]
    fn find(&self, byte: u8) -> Result<usize> {
        memchr::memchr(byte, self.bytes()).ok_or(gimli::Error::UnexpectedEof(self.offset_id()))
    }

    forward! {
        fn endian(;) -> LittleEndian;
        fn len(;) -> usize;
        fn empty(mut;) -> ();
        fn truncate(mut; length: usize) -> Result<()>;
        fn offset_id(;) -> ReaderOffsetId;
        fn lookup_offset_id(; id: ReaderOffsetId) -> Option<usize>;
        fn skip(mut; length: usize) -> Result<()>;
        fn to_slice(;) -> Result<Cow<'_, [u8]>>;
        fn to_string(;) -> Result<Cow<'_, str>>;
        fn to_string_lossy(;) -> Result<Cow<'_, str>>;
        fn read_slice(mut; buffer: &mut [u8]) -> Result<()>;
    }
}

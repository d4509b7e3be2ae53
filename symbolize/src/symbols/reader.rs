//! DWARF sections in memory, read under a guard on the depth of the stack.
//!
//! addr2line recurses for each level of inlining, so a file could overflow the stack. Checking the
//! nesting beforehand would walk all units, of which a profile needs few. So the reader refuses to
//! go on instead, once a lookup has gone too deep.

use std::borrow::Cow;
use std::cell::Cell;
use std::sync::Arc;

use gimli::{EndianArcSlice, LittleEndian, ReaderOffsetId, Result};

/// For one lookup. A level of inlining takes under 2 KiB, and a thread has 2 MiB.
const MAX_STACK_BYTES: usize = 512 << 10;
/// What a lookup gives when it has gone too deep.
pub(super) const TOO_DEEP: gimli::Error = gimli::Error::TooManyIterations;

thread_local! {
    /// The lowest address that this thread's lookup may use, or zero outside of one.
    static STACK_FLOOR: Cell<usize> = const { Cell::new(0) };
}

pub(super) fn with_bounded_stack<T>(lookup: impl FnOnce() -> T) -> T {
    STACK_FLOOR.set(stack_position().saturating_sub(MAX_STACK_BYTES));
    let result = lookup();
    STACK_FLOOR.set(0);
    result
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
        if stack_position() < STACK_FLOOR.get() {
            return Err(TOO_DEEP);
        }
        self.0.read_uleb128()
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

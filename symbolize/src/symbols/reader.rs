//! DWARF sections in memory, of which each read is charged to a [`Budget`](super::budget::Budget).

use std::borrow::Cow;
use std::sync::Arc;

use gimli::{EndianArcSlice, LittleEndian, ReaderOffsetId, Result};

use super::budget::admit_read;

/// A slice of a DWARF section, whose reads fail once the budget is spent.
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

/// Forwards methods to the inner reader.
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

    /// This is charged because each entry begins with such a number.
    #[inline]
    fn read_uleb128(&mut self) -> Result<u64> {
        admit_read()?;
        self.0.read_uleb128()
    }

    /// This is charged because each row of a line table takes a byte.
    #[inline]
    fn read_u8(&mut self) -> Result<u8> {
        admit_read()?;
        self.0.read_u8()
    }

    /// This is charged because a range is two addresses before DWARF 5.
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

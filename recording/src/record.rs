//! Checksummed records, which can be found again after damage.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use crate::block::MAX_BLOCK_BYTES;

const MARKER: &[u8; 3] = b"\xf7tr";
pub(crate) const HEADER_BYTES: u64 = 20;
/// Bounds what a reader allocates for one record. A larger record counts as damaged, and is skipped
/// with a warning.
const MAX_PAYLOAD_BYTES: u32 = 2 * MAX_BLOCK_BYTES as u32;
const SEARCH_WINDOW_BYTES: u64 = 4096;

/// The kinds of record. A reader skips and counts those that it does not know.
pub(crate) mod kind {
    pub const SESSION: u8 = 1;
    pub const PROGRESS: u8 = 2;
    pub const FAULTS: u8 = 3;
    pub const DICTIONARY: u8 = 4;
    pub const CHUNK: u8 = 5;
    /// Ends a segment's records. What follows is left from an earlier round.
    pub const STOP: u8 = 6;
    /// Takes the place of `STOP` in a file that was closed.
    pub const CLOSE: u8 = 7;
}

pub(crate) fn append(out: &mut Vec<u8>, kind: u8, segment: u32, payload: &[u8]) {
    let start = out.len();
    out.extend(MARKER);
    out.push(kind);
    out.extend(segment.to_le_bytes());
    out.extend((payload.len() as u32).to_le_bytes());
    out.extend(crc32fast::hash(payload).to_le_bytes());
    out.extend(crc32fast::hash(&out[start..]).to_le_bytes());
    out.extend(payload);
}

/// The header gives a record's kind, length and checksum.
#[derive(Clone, Copy)]
pub(crate) struct RecordHeader {
    pub offset: u64,
    pub kind: u8,
    /// The number of the segment, which keeps rising when the ring wraps.
    pub segment: u32,
    len: u32,
    checksum: u32,
}

impl RecordHeader {
    fn parse(bytes: &[u8], offset: u64) -> Option<Self> {
        let ([first, segment, len, checksum, own_checksum], _) = bytes.as_chunks::<4>() else {
            return None;
        };
        let header = Self {
            offset,
            kind: first[3],
            segment: u32::from_le_bytes(*segment),
            len: u32::from_le_bytes(*len),
            checksum: u32::from_le_bytes(*checksum),
        };
        let is_intact = first.starts_with(MARKER)
            && crc32fast::hash(&bytes[..16]) == u32::from_le_bytes(*own_checksum)
            && header.len <= MAX_PAYLOAD_BYTES;
        is_intact.then_some(header)
    }

    /// Returns `None` if there is no intact header at `offset`.
    pub fn read(file: &File, offset: u64) -> io::Result<Option<Self>> {
        let bytes = read_exactly(file, offset, HEADER_BYTES)?;
        Ok(bytes.and_then(|bytes| Self::parse(&bytes, offset)))
    }

    /// The first intact header from `offset` up to `end`.
    pub fn find(file: &File, mut offset: u64, end: u64) -> io::Result<Option<Self>> {
        if offset + HEADER_BYTES <= end
            && let Some(header) = Self::read(file, offset)?
        {
            return Ok(Some(header));
        }
        while offset + HEADER_BYTES <= end
            && let Some(bytes) = read_exactly(file, offset, SEARCH_WINDOW_BYTES.min(end - offset))?
        {
            for candidate in bytes.windows(HEADER_BYTES as usize) {
                if let Some(header) = Self::parse(candidate, offset) {
                    return Ok(Some(header));
                }
                offset += 1;
            }
        }
        Ok(None)
    }

    pub fn end(&self) -> u64 {
        self.offset + HEADER_BYTES + u64::from(self.len)
    }

    /// Returns `None` if the payload is cut or damaged.
    pub fn payload(&self, file: &File) -> io::Result<Option<Vec<u8>>> {
        let bytes = read_exactly(file, self.offset + HEADER_BYTES, self.len.into())?;
        Ok(bytes.filter(|bytes| crc32fast::hash(bytes) == self.checksum))
    }
}

/// Returns `None` if the file ends first.
pub(crate) fn read_exactly(file: &File, offset: u64, len: u64) -> io::Result<Option<Vec<u8>>> {
    let mut bytes = vec![0; len as usize];
    match file.read_exact_at(&mut bytes, offset) {
        Ok(()) => Ok(Some(bytes)),
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(None),
        Err(error) => Err(error),
    }
}

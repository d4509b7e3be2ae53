//! Bounded reads from a file. Files are never mapped, since their owner could truncate them and so
//! kill this process with SIGBUS.

use std::fs::{File, Metadata};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Instant;

use crate::address::FileOffset;
use crate::error::{Error, Result};
use crate::limit::Limit;

const WHOLE: Limit = Limit::new("a copy of the file", u64::MAX);
const PIECE_BYTES: usize = 1 << 20;

/// Where the bytes of an image come from.
pub(super) enum Source {
    File {
        file: Arc<File>,
        /// Where the image begins in the file.
        start: u64,
        size: u64,
    },
    /// Bytes in memory, with the metadata of the file that they were copied from, if any.
    Bytes(Arc<Vec<u8>>, Option<Metadata>),
}

impl Source {
    /// Stands for a file from `start` to its end.
    pub fn of_file(file: Arc<File>, FileOffset(start): FileOffset) -> Result<Self> {
        let size = match file.metadata() {
            Ok(metadata) if metadata.is_file() => metadata.len(),
            Ok(_) => return Err(Error::NotAFile),
            // A user's FUSE mount lets others read a file that is open, and tells them no more.
            Err(_) => (&*file).seek(SeekFrom::End(0))?,
        };
        let size = size.saturating_sub(start);
        Ok(Self::File { file, start, size })
    }

    /// Reads everything, and fails if that is not done by `deadline`.
    pub fn read_whole(&self, deadline: Instant) -> Result<Vec<u8>> {
        let mut bytes = WHOLE.zeroed(self.size())?;
        let mut rest = Rest(self, 0);
        for (index, piece) in bytes.chunks_mut(PIECE_BYTES).enumerate() {
            if index > 0 && Instant::now() > deadline {
                return Err(io::Error::from(io::ErrorKind::TimedOut).into());
            }
            rest.read_exact(piece)?;
        }
        Ok(bytes)
    }

    pub fn size(&self) -> u64 {
        match self {
            Self::File { size, .. } => *size,
            Self::Bytes(bytes, _) => bytes.len() as u64,
        }
    }

    pub fn read(&self, offset: FileOffset, size: u64, limit: Limit) -> Result<Vec<u8>> {
        let mut part = self.part(offset, size, limit)?;
        let mut buffer = limit.zeroed(size)?;
        part.read_exact(&mut buffer)?;
        Ok(buffer)
    }

    /// Returns a reader of `size` bytes from `offset`.
    pub fn part(&self, offset: FileOffset, size: u64, limit: Limit) -> Result<impl Read> {
        if offset
            .0
            .checked_add(size)
            .is_none_or(|end| end > self.size())
        {
            return Err(Error::Truncated(limit.what));
        }
        Ok(Rest(self, offset.0).take(size))
    }

    pub fn read_array<T: object::Pod>(
        &self,
        offset: FileOffset,
        count: u64,
        limit: Limit,
    ) -> Result<Vec<T>> {
        let bytes = self.read(offset, count.saturating_mul(size_of::<T>() as u64), limit)?;
        Ok(records(&bytes).to_vec())
    }
}

/// Reads a source from an offset to its end.
struct Rest<'a>(&'a Source, u64);

impl Read for Rest<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = match self.0 {
            Source::File { file, start, .. } => file.read_at(buffer, start + self.1)?,
            Source::Bytes(bytes, _) => (&bytes[self.1 as usize..]).read(buffer)?,
        };
        self.1 += length as u64;
        Ok(length)
    }
}

/// Returns the whole records in `bytes`.
pub(crate) fn records<T: object::Pod>(bytes: &[u8]) -> &[T] {
    object::pod::slice_from_bytes(bytes, bytes.len() / size_of::<T>()).map_or(&[], |(all, _)| all)
}

/// Returns the string at `offset` of a string table, cut at `max_bytes`.
pub(crate) fn string_at(table: &[u8], offset: u32, max_bytes: usize) -> &[u8] {
    let rest = table.get(offset as usize..).unwrap_or_default();
    let rest = &rest[..rest.len().min(max_bytes)];
    std::ffi::CStr::from_bytes_until_nul(rest).map_or(rest, |string| string.to_bytes())
}

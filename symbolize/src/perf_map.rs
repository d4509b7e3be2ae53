//! Reads perf maps, in which a JIT names its code. Each line is `START SIZE NAME`, with the numbers
//! in hex.

use std::fs::File;
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, ErrorKind};
use std::mem;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use crate::address::ProcessAddress;

const READ_BYTES: u64 = 64 << 10;
/// Names are kept in memory for as long as their code lives. Longer ones are cut.
pub(crate) const MAX_NAME: usize = 1 << 10;
/// This covers a few lines, which a rewrite is unlikely to leave in their place.
const TAIL_BYTES: u64 = 256;

/// Reads a perf map a piece at a time as it grows, and tells when it has been rewritten.
pub struct PerfMap {
    file: File,
    /// Lines that start before this are not reported.
    first: u64,
    /// Whether reading stopped in the middle of a line whose start has been reported.
    is_in_long_line: bool,
    /// The hash of the bytes from `first` to where reading stopped.
    hash: DefaultHasher,
    /// The last bytes before where reading stopped.
    tail: MapTail,
}

/// One function, as a perf map lists it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MapLine<'a> {
    pub addresses: Range<ProcessAddress>,
    pub name: &'a str,
    /// Whether it ends the file, so that the file's time of modification is the line's own.
    pub is_last: bool,
}

/// The bytes that a file had just before some position.
#[derive(Clone, Debug, Default)]
pub struct MapTail {
    end: u64,
    bytes: Vec<u8>,
}

impl MapTail {
    pub fn read(file: &File, end: u64) -> io::Result<Self> {
        let mut bytes = vec![0; end.min(TAIL_BYTES) as usize];
        file.read_exact_at(&mut bytes, end.saturating_sub(TAIL_BYTES))?;
        Ok(Self { end, bytes })
    }

    /// Returns the tail that ends where the last line of the file's first `size` bytes starts.
    pub fn before_last_line(file: &File, size: u64) -> io::Result<Self> {
        let start = size.saturating_sub(READ_BYTES);
        let mut bytes = vec![0; size.saturating_sub(start + 1) as usize];
        file.read_exact_at(&mut bytes, start)?;
        let length = memchr::memrchr(b'\n', &bytes).map_or(0, |newline| newline + 1);
        Self::read(file, start + length as u64)
    }

    /// Whether `file` still has these bytes in their place.
    pub fn is_in(&self, file: &File) -> bool {
        Self::read(file, self.end).is_ok_and(|now| now.bytes == self.bytes)
    }

    fn extend(&mut self, bytes: &[u8]) {
        self.end += bytes.len() as u64;
        self.bytes.extend(bytes);
        let excess = self.bytes.len().saturating_sub(TAIL_BYTES as usize);
        self.bytes = self.bytes.split_off(excess);
    }
}

impl PerfMap {
    /// Reads what follows `skipped`, which is empty for the whole file.
    pub fn new(file: File, skipped: MapTail) -> Self {
        Self {
            file,
            first: skipped.end,
            is_in_long_line: false,
            hash: DefaultHasher::new(),
            tail: skipped,
        }
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// Returns the end of what has been read or skipped.
    pub fn tail(&self) -> &MapTail {
        &self.tail
    }

    /// How many bytes have been read, without the skipped ones.
    pub fn bytes_read(&self) -> u64 {
        self.tail.end - self.first
    }

    /// Whether a file of `size` bytes has lines, and all of them were skipped.
    pub fn has_only_skipped(&self, size: u64) -> bool {
        size > 0 && size == self.first
    }

    /// Goes back to the file's first byte.
    pub fn restart(&mut self) {
        (self.first, self.is_in_long_line) = (0, false);
        (self.hash, self.tail) = Default::default();
    }

    /// Checks cheaply for a rewrite, and notices each one that moves or changes the last lines.
    pub fn has_same_tail(&self) -> bool {
        self.tail.is_in(&self.file)
    }

    /// Compares all that was read with the file, and so notices every rewrite.
    pub fn has_same_content(&self) -> io::Result<bool> {
        let (mut hash, mut buffer) = (DefaultHasher::new(), vec![0; READ_BYTES as usize]);
        for start in (self.first..self.tail.end).step_by(buffer.len()) {
            let piece = &mut buffer[..(self.tail.end - start).min(READ_BYTES) as usize];
            match self.file.read_exact_at(piece, start) {
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(false),
                result => result?,
            }
            hash.write(piece);
        }
        Ok(hash.finish() == self.hash.finish())
    }

    /// Reports the next whole lines among the file's first `size` bytes. Returns whether there may
    /// be more.
    pub fn read(&mut self, size: u64, mut on_line: impl FnMut(MapLine)) -> io::Result<bool> {
        let mut buffer = vec![0; size.saturating_sub(self.tail.end).min(READ_BYTES) as usize];
        let length = self.file.read_at(&mut buffer, self.tail.end)?;
        let newline = memchr::memrchr(b'\n', &buffer[..length]);
        let bytes = match newline {
            Some(newline) => &buffer[..=newline],
            None if length as u64 == READ_BYTES => &buffer[..],
            None => return Ok(false),
        };
        self.hash.write(bytes);
        self.tail.extend(bytes);
        let skipped = mem::replace(&mut self.is_in_long_line, newline.is_none());
        let text = String::from_utf8_lossy(bytes);
        let mut lines = text.lines().skip(skipped.into()).peekable();
        while let Some(line) = lines.next() {
            if let Some((addresses, name)) = parse_line(line) {
                on_line(MapLine {
                    addresses,
                    name,
                    is_last: self.tail.end == size && lines.peek().is_none(),
                });
            }
        }
        Ok(self.tail.end < size)
    }
}

fn parse_line(line: &str) -> Option<(Range<ProcessAddress>, &str)> {
    let number = |text: &str| u64::from_str_radix(text.trim_start_matches("0x"), 16).ok();
    let (start, rest) = line.trim_start_matches('\u{feff}').trim().split_once(' ')?;
    let (size, name) = rest.trim_start().split_once(' ')?;
    let (start, name) = (number(start)?, name.trim_start());
    let end = start
        .checked_add(number(size)?)
        .filter(|&end| end > start)?;
    let addresses = ProcessAddress(start)..ProcessAddress(end);
    Some((addresses, &name[..name.floor_char_boundary(MAX_NAME)]))
}

//! The names that a JIT writes for perf: lines of `START SIZE NAME`, with numbers in hex.

use std::collections::BTreeMap;
use std::fs::File;
use std::mem;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use crate::image::Limit;
use crate::{Resolved, Result, SourceFrame};

/// What the functions that are in force may take in memory.
const FUNCTIONS: Limit = Limit::new("JIT names", 64 << 20);
const FUNCTION_OVERHEAD: usize = 96;
const READ_BYTES: usize = 64 << 10;
const LONGEST_NAME: usize = 1 << 10;

/// Follows a map as it grows. Where lines overlap, the later holds.
pub struct PerfMap {
    file: File,
    position: u64,
    /// `position` is in the middle of a line, whose start has been used.
    is_in_long_line: bool,
    /// The end and name of each function, by its start. They are disjoint.
    functions: BTreeMap<u64, (u64, Arc<str>)>,
    bytes: usize,
}

impl PerfMap {
    pub fn new(file: File) -> Self {
        Self {
            file,
            position: 0,
            is_in_long_line: false,
            functions: BTreeMap::new(),
            bytes: 0,
        }
    }

    /// Reads the whole lines that are new, and tells whether there were any.
    pub fn refresh(&mut self) -> Result<bool> {
        let size = self.file.metadata()?.len();
        if size < self.position {
            (self.position, self.bytes, self.is_in_long_line) = (0, 0, false);
            self.functions.clear();
        }
        let before = self.position;
        while self.position < size {
            FUNCTIONS.check(self.bytes as u64)?;
            let mut buffer = vec![0; READ_BYTES];
            let length = self.file.read_at(&mut buffer, self.position)?;
            let newline = memchr::memrchr(b'\n', &buffer[..length]);
            let end = match newline {
                Some(newline) => newline + 1,
                None if length == READ_BYTES => length,
                None => break,
            };
            self.position += end as u64;
            let skipped = mem::replace(&mut self.is_in_long_line, newline.is_none());
            let text = String::from_utf8_lossy(&buffer[..end]);
            for (start, end, name) in text.lines().skip(skipped.into()).filter_map(parse_line) {
                self.insert(start, end, name);
            }
        }
        Ok(self.position > before)
    }

    pub fn resolve(&self, address: u64) -> Option<Resolved> {
        let (&start, (end, name)) = self.functions.range(..=address).next_back()?;
        (address < *end).then(|| Resolved::new(start..*end, vec![SourceFrame::named(&**name)]))
    }

    fn insert(&mut self, start: u64, end: u64, name: &str) {
        while let Some((&old, (old_end, old_name))) = self.functions.range(..end).next_back()
            && *old_end > start
        {
            self.bytes -= FUNCTION_OVERHEAD + old_name.len();
            self.functions.remove(&old);
        }
        self.bytes += FUNCTION_OVERHEAD + name.len();
        self.functions.insert(start, (end, name.into()));
    }
}

fn parse_line(line: &str) -> Option<(u64, u64, &str)> {
    let number = |text: &str| u64::from_str_radix(text.trim_start_matches("0x"), 16).ok();
    let (start, rest) = line.trim_start_matches('\u{feff}').trim().split_once(' ')?;
    let (size, name) = rest.trim_start().split_once(' ')?;
    let (start, name) = (number(start)?, name.trim_start());
    let end = start
        .checked_add(number(size)?)
        .filter(|&end| end > start)?;
    Some((start, end, &name[..name.floor_char_boundary(LONGEST_NAME)]))
}

//! Reads jitdumps, in which a JIT records each function that it loads or moves, with the time and
//! perhaps the lines. Linux describes the format in `tools/perf/Documentation`.

use std::fs::File;
use std::mem;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use crate::address::ProcessAddress;
use crate::error::{Error, Result};
use crate::limit::Limit;
use crate::perf_map::MAX_NAME;

const MAGIC: u32 = 0x4a69_5444;
const HEADER_BYTES: u64 = 40;
/// With this flag, times are readings of the processor's cycle counter.
const ARCH_TIMESTAMP: u64 = 1;
/// V8 puts this in the header's padding.
const V8_MARK: u32 = 0xdead_beef;
/// V8 adds this to the address of each line, for the ELF header that `perf inject` puts before the
/// code.
const V8_LINE_BIAS: u64 = 64;
/// Up to node 24, V8 writes a script's path after freeing it, and the allocator has overwritten this
/// much of its start.
const V8_GARBLED_BYTES: usize = 16;
/// The path in a function's name is looked for after each of its first words, up to this many.
const MAX_NAME_WORDS: usize = 4;

const PREFIX_BYTES: u64 = 16;
const CODE_LOAD: u32 = 0;
const CODE_MOVE: u32 = 1;
const DEBUG_INFO: u32 = 2;
/// The fields of a load before its name, and all those of a move.
const LOAD_BYTES: u64 = 40;
const MOVE_BYTES: u64 = 48;
/// A file name that stands for that of the line before.
const SAME_FILE: &[u8] = b"\xff\0";

/// A function with a larger table of lines gets none.
const MAX_DEBUG_INFO_BYTES: u64 = 4 << 20;
/// A program can write a dump without end, so reading stops after this much. Code is never read.
const MAX_READ: Limit = Limit::new("jitdump records", 2 << 30);
/// Each record counts as at least this large, for the calls that read it.
const MIN_RECORD_BYTES: u64 = 128;

/// Reads a jitdump one record at a time, as it grows.
pub struct JitDump {
    file: File,
    /// Where the next record starts. It is 0 until the header has been read.
    position: u64,
    bytes_read: u64,
    counts_cycles: bool,
    is_v8: bool,
    /// The table of lines for the function that is loaded next.
    debug_info: Vec<u8>,
}

/// Says which function came to lie at some addresses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DumpRecord {
    /// The time is on the program's monotonic clock, or on the cycle counter.
    pub time: u64,
    pub counts_cycles: bool,
    pub addresses: Range<ProcessAddress>,
    pub code: DumpedCode,
}

/// Where the code of a [`DumpRecord`] comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DumpedCode {
    Loaded { name: String, lines: Vec<JitLine> },
    Moved { from: ProcessAddress },
}

/// The source line of a function's code, from `offset` up to that of the next line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JitLine {
    pub offset: u32,
    pub line: u32,
    /// `None` if its name is damaged.
    pub file: Option<Arc<str>>,
}

impl JitDump {
    pub fn new(file: File) -> Self {
        Self {
            file,
            position: 0,
            bytes_read: 0,
            counts_cycles: false,
            is_v8: false,
            debug_info: Vec::new(),
        }
    }

    /// Whether `file` begins as a jitdump does.
    pub fn is_in(file: &File) -> bool {
        let mut magic = [0; 4];
        file.read_exact_at(&mut magic, 0).is_ok() && magic == MAGIC.to_ne_bytes()
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// Reads the next record among the file's first `size` bytes, and reports it if it is a load or
    /// a move. Returns false if there is none yet.
    ///
    /// A load counts once its name is there, since a buffered writer may hold its code back for long.
    pub fn read(&mut self, size: u64, on_record: impl FnOnce(DumpRecord)) -> Result<bool> {
        if self.position == 0 {
            return self.read_header(size);
        }
        let Some(available) = size.checked_sub(self.position + PREFIX_BYTES) else {
            return Ok(false);
        };
        let prefix = self.bytes(self.position, PREFIX_BYTES)?;
        let (kind, length, time) = parse_prefix(&prefix).ok_or(Error::Malformed("record"))?;
        let wanted = match kind {
            CODE_LOAD => length.min(LOAD_BYTES + MAX_NAME as u64),
            CODE_MOVE => length.min(MOVE_BYTES),
            DEBUG_INFO if length <= MAX_DEBUG_INFO_BYTES => length,
            _ => 0,
        };
        if available < wanted && kind != CODE_LOAD {
            return Ok(false);
        }
        let body = self.bytes(self.position + PREFIX_BYTES, wanted.min(available))?;
        if available < wanted && !body.iter().skip(LOAD_BYTES as usize).any(|&it| it == 0) {
            return Ok(false);
        }
        self.position += PREFIX_BYTES + length;
        self.bytes_read += wanted.max(MIN_RECORD_BYTES);
        MAX_READ.check(self.bytes_read)?;
        let found = match kind {
            CODE_LOAD => {
                let debug_info = mem::take(&mut self.debug_info);
                parse_load(Fields(&body), Fields(&debug_info), self.is_v8)
            }
            CODE_MOVE => parse_move(Fields(&body)),
            DEBUG_INFO => {
                self.debug_info = body;
                None
            }
            _ => None,
        };
        if let Some((addresses, code)) = found {
            on_record(DumpRecord {
                time,
                counts_cycles: self.counts_cycles,
                addresses,
                code,
            });
        }
        Ok(true)
    }

    fn read_header(&mut self, size: u64) -> Result<bool> {
        if size < HEADER_BYTES {
            return Ok(false);
        }
        let header = self.bytes(0, HEADER_BYTES)?;
        let (length, padding, flags) =
            parse_header(Fields(&header)).ok_or(Error::Malformed("header"))?;
        self.position = length;
        self.counts_cycles = flags & ARCH_TIMESTAMP != 0;
        self.is_v8 = padding == V8_MARK;
        Ok(true)
    }

    fn bytes(&self, position: u64, length: u64) -> Result<Vec<u8>> {
        let mut bytes = vec![0; length as usize];
        self.file.read_exact_at(&mut bytes, position)?;
        Ok(bytes)
    }
}

/// Returns the header's length, its padding and its flags.
fn parse_header(mut fields: Fields) -> Option<(u64, u32, u64)> {
    let (magic, _version, length) = (fields.u32()?, fields.u32()?, fields.u32()?.into());
    let (_machine, padding, _pid) = (fields.u32()?, fields.u32()?, fields.u32()?);
    let (_time, flags) = (fields.u64()?, fields.u64()?);
    (magic == MAGIC && length >= HEADER_BYTES).then_some((length, padding, flags))
}

/// Returns a record's kind, the length of its body and its time.
fn parse_prefix(prefix: &[u8]) -> Option<(u32, u64, u64)> {
    let mut fields = Fields(prefix);
    let (kind, length, time) = (fields.u32()?, u64::from(fields.u32()?), fields.u64()?);
    Some((kind, length.checked_sub(PREFIX_BYTES)?, time))
}

fn parse_load(
    mut fields: Fields,
    debug_info: Fields,
    is_v8: bool,
) -> Option<(Range<ProcessAddress>, DumpedCode)> {
    let (_ids, _mapping, start) = (fields.u64()?, fields.u64()?, fields.u64()?);
    let (size, _index) = (fields.u64()?, fields.u64()?);
    let name = String::from_utf8_lossy(fields.text()).into_owned();
    let lines = parse_lines(debug_info, start, is_v8.then_some(&name)).unwrap_or_default();
    Some((range(start, size)?, DumpedCode::Loaded { name, lines }))
}

fn parse_move(mut fields: Fields) -> Option<(Range<ProcessAddress>, DumpedCode)> {
    let (_ids, _mapping, from) = (fields.u64()?, fields.u64()?, fields.u64()?);
    let from = ProcessAddress(from);
    Some((
        range(fields.u64()?, fields.u64()?)?,
        DumpedCode::Moved { from },
    ))
}

/// Returns `None` if the table is damaged, or is not for the function at `start`. `v8_name` is that
/// function's name, if V8 wrote the table.
fn parse_lines(mut fields: Fields, start: u64, v8_name: Option<&str>) -> Option<Vec<JitLine>> {
    if fields.u64()? != start {
        return None;
    }
    let first = start.checked_add(v8_name.map_or(0, |_| V8_LINE_BIAS))?;
    let scripts = v8_name.map(scripts_in);
    let mut lines: Vec<JitLine> = Vec::new();
    // Each entry takes some bytes, so the record's length bounds the loop.
    for _ in 0..fields.u64()? {
        let offset = fields.u64()?.checked_sub(first)?.try_into().ok()?;
        let (line, _column) = (fields.u32()?, fields.u32()?);
        let previous = lines.last().and_then(|it| it.file.clone());
        let file = match (fields.0.strip_prefix(SAME_FILE), &scripts) {
            (Some(rest), _) => {
                fields.0 = rest;
                previous.as_deref()
            }
            (None, Some(scripts)) => fields.v8_path(scripts),
            (None, None) => as_path(fields.text()),
        };
        let file = match file == previous.as_deref() {
            true => previous,
            false => file.map(Arc::from),
        };
        lines.push(JitLine { offset, line, file });
    }
    lines.sort_by_key(|it| it.offset);
    lines.dedup_by(|next, kept| next.line == kept.line && next.file == kept.file);
    Some(lines)
}

/// Returns what may be the script in a name such as `JS:*get size /app/main.js:7:3`.
fn scripts_in(name: &str) -> Vec<&str> {
    let name = name.trim_end_matches(|it: char| it == ':' || it.is_ascii_digit());
    let starts = name.match_indices(' ').take(MAX_NAME_WORDS);
    starts.map(|(space, _)| &name[space + 1..]).collect()
}

fn as_path(text: &[u8]) -> Option<&str> {
    let is_plausible =
        |it: &&str| (1..=MAX_NAME).contains(&it.len()) && !it.contains(char::is_control);
    str::from_utf8(text).ok().filter(is_plausible)
}

fn range(start: u64, size: u64) -> Option<Range<ProcessAddress>> {
    Some(ProcessAddress(start)..ProcessAddress(start.checked_add(size)?))
}

/// The fields of a record that have yet to be read.
struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn u32(&mut self) -> Option<u32> {
        Some(u32::from_ne_bytes(self.0.split_off(..4)?.try_into().ok()?))
    }

    fn u64(&mut self) -> Option<u64> {
        Some(u64::from_ne_bytes(self.0.split_off(..8)?.try_into().ok()?))
    }

    /// Reads up to a zero byte, or to the end.
    fn text(&mut self) -> &'a [u8] {
        let (text, rest) = (self.0).split_at(memchr::memchr(0, self.0).unwrap_or(self.0.len()));
        self.0 = rest.get(1..).unwrap_or_default();
        text
    }

    /// Reads a path whose start may be garbled. One of `scripts` stands for it if the rest agrees.
    fn v8_path<'b>(&mut self, scripts: &[&'b str]) -> Option<&'b str>
    where
        'a: 'b,
    {
        let mut past_damage = Self(self.0.get(V8_GARBLED_BYTES..).unwrap_or_default());
        let rest = past_damage.text();
        let has_rest =
            |it: &&str| !rest.is_empty() && it.as_bytes().get(V8_GARBLED_BYTES..) == Some(rest);
        match (as_path(self.text()), scripts.iter().copied().find(has_rest)) {
            (Some(whole), None) => Some(whole),
            (Some(whole), Some(_)) if self.0.len() == past_damage.0.len() => Some(whole),
            (_, script) => {
                *self = past_damage;
                script
            }
        }
    }
}

//! The output of the readers, as `reader.h` lays it out.

use std::ops::Range;

use crate::address::ProcessAddress;

const STATE: u16 = 1;
const FRAME: u16 = 2;
const BOUNDARY: u16 = 3;
const ANCHOR: u16 = 4;
const BYTES: u16 = 5;
const LOCK_WAIT: u16 = 6;

const STATE_CUT: u16 = 1;
const STATE_OF_HOLDER: u16 = 2;
const HEADER_BYTES: usize = 16;

/// A copied name or table. It is empty if it could not be read.
#[derive(Clone, Copy, Default)]
pub(crate) struct Bytes<'a> {
    pub bytes: &'a [u8],
    /// The size of one character or element.
    pub unit: u16,
}

/// One script frame, before its language has interpreted it.
#[derive(Clone, Copy)]
pub(crate) struct RawFrame<'a> {
    pub name: Bytes<'a>,
    pub file: Bytes<'a>,
    pub tables: [&'a [u8]; 2],
    pub first_line: u32,
    /// This is 0 if the line is unknown or has to come from the tables.
    pub line: u32,
    pub instruction: i32,
    pub status: u32,
}

/// The frames of one thread state or coroutine. All lists are innermost first.
#[derive(Default)]
pub(crate) struct State<'a> {
    address: u64,
    pub language: u32,
    /// The version of the layout that fitted, such as 311.
    pub version: u32,
    pub is_cut: bool,
    pub frames: Vec<RawFrame<'a>>,
    /// At each call from native code, the number of frames before it.
    pub boundaries: Vec<usize>,
    pub anchors: Vec<ProcessAddress>,
}

impl State<'_> {
    /// Returns the frames that each boundary ends, and then any that are left.
    pub fn groups(&self) -> Vec<Range<usize>> {
        let last = self.boundaries.last().copied().unwrap_or(0);
        let rest = (last < self.frames.len()).then_some(self.frames.len());
        let ends = self.boundaries.iter().copied().chain(rest);
        ends.scan(0, |start, end| Some(std::mem::replace(start, end)..end))
            .collect()
    }
}

/// All that the readers have found for one stack.
#[derive(Default)]
pub(super) struct Entries<'a> {
    pub states: Vec<State<'a>>,
    /// Set if the thread waits for the interpreter's lock. It is the holder's id, or 0.
    pub lock_holder: Option<u32>,
    pub holder_state: Option<State<'a>>,
}

struct Entry<'a> {
    kind: u16,
    flags: u16,
    value: u64,
    content: &'a [u8],
}

impl<'a> Entry<'a> {
    fn at(output: &'a [u8], offset: usize) -> Option<Self> {
        let (kind, rest) = output.get(offset..)?.split_first_chunk()?;
        let (flags, rest) = rest.split_first_chunk()?;
        let (length, rest) = rest.split_first_chunk()?;
        let (value, rest) = rest.split_first_chunk()?;
        Some(Self {
            kind: u16::from_ne_bytes(*kind),
            flags: u16::from_ne_bytes(*flags),
            value: u64::from_ne_bytes(*value),
            content: rest.get(..u32::from_ne_bytes(*length) as usize)?,
        })
    }

    fn words<const N: usize>(&self) -> [u32; N] {
        let words = self.content.as_chunks().0;
        std::array::from_fn(|index| words.get(index).map_or(0, |it| u32::from_ne_bytes(*it)))
    }
}

impl<'a> Entries<'a> {
    pub fn parse(output: &'a [u8]) -> Self {
        let (mut entries, mut offset, mut is_holder) = (Self::default(), 0, false);
        while let Some(entry) = Entry::at(output, offset) {
            offset += HEADER_BYTES + entry.content.len().next_multiple_of(size_of::<u64>());
            match (entry.kind, entries.states.last_mut()) {
                (LOCK_WAIT, _) => entries.lock_holder = Some(entry.value as u32),
                (STATE, _) => {
                    let [language, version] = entry.words();
                    is_holder = entry.flags & STATE_OF_HOLDER != 0;
                    entries.states.push(State {
                        address: entry.value,
                        language,
                        version,
                        is_cut: entry.flags & STATE_CUT != 0,
                        ..State::default()
                    });
                }
                (FRAME, Some(state)) => state.frames.push(frame(output, &entry)),
                (BOUNDARY, Some(state)) => state.boundaries.push(state.frames.len()),
                (ANCHOR, Some(state)) => state.anchors.push(ProcessAddress(entry.value)),
                _ => {}
            }
        }
        entries.holder_state = entries.states.pop_if(|_| is_holder);
        // The search forgets pointers when it has seen many, and may then walk a state again.
        let mut seen = foldhash::HashSet::default();
        if entries.states.len() > 1 {
            entries.states.retain(|it| seen.insert(it.address));
        }
        entries
    }
}

fn frame<'a>(output: &'a [u8], entry: &Entry) -> RawFrame<'a> {
    let [
        name,
        file,
        table,
        second,
        first_line,
        line,
        instruction,
        status,
    ] = entry.words();
    let bytes = |offset: u32| match Entry::at(output, offset as usize) {
        Some(Entry {
            kind: BYTES,
            flags: 0,
            content,
            ..
        }) => Bytes {
            bytes: &content[..memchr::memchr(0, content).unwrap_or(content.len())],
            unit: 1,
        },
        Some(Entry {
            kind: BYTES,
            flags,
            content,
            ..
        }) => Bytes {
            bytes: content,
            unit: flags,
        },
        _ => Bytes::default(),
    };
    RawFrame {
        name: bytes(name),
        file: bytes(file),
        tables: [bytes(table).bytes, bytes(second).bytes],
        first_line,
        line,
        instruction: instruction.cast_signed(),
        status,
    }
}

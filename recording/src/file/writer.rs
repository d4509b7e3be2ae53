//! Lays records out in segments, each with the dictionary entries that its chunks need.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use foldhash::{HashMap, HashSet};

use crate::block::put_block;
use crate::chunk::Chunk;
use crate::chunk_buffer::ChunkBuffer;
use crate::codec::{Encoder, Field};
use crate::entry::Entry;
use crate::interner::Interner;
use crate::kept_crashes::KeptCrashes;
use crate::key::Key;
use crate::layout::{FORMAT_VERSION, MAGIC, MAX_SEGMENTS, MIN_FILE_SIZE};
use crate::record::{self, HEADER_BYTES, kind};
use crate::store::Progress;
use crate::{Error, FaultTotal, Loss, Recording, SessionInfo};

/// A file has this many segments or more, so that overwriting one keeps most of the history. A
/// chunk or a crash must fit in one segment with its names, and is otherwise counted as lost
/// history or as an omitted crash.
const MIN_SEGMENTS: u64 = 4;
/// Smaller files get fewer segments, since each repeats a part of the dictionary.
const GOOD_SEGMENT_BYTES: u64 = 4 << 20;
const DICTIONARY_RECORD_BYTES: usize = 1 << 20;
/// So much is kept free in each segment for the record that ends it.
const CLOSING_BYTES: u64 = HEADER_BYTES + 10;
/// Bounds the frames that are held in memory until their names come. Further frames keep their
/// module and offset in the file, until `tracyd symbolize` names them.
const MAX_UNNAMED_FRAMES: usize = 1 << 18;
const MIN_RESERVE_BYTES: u64 = 1 << 20;
/// Listings and source files together may take this part of a segment.
const OPTIONAL_DIVISOR: u64 = 4;

/// Records that go in one segment together or not at all.
#[derive(Default)]
struct Unit {
    records: Vec<(u8, Vec<u8>)>,
    keys: HashSet<Key>,
    unnamed: Vec<Key>,
    /// Entries that follow if there is room.
    optional: Vec<Key>,
}

impl Unit {
    fn bytes(&self) -> u64 {
        let bytes = |(_, payload): &(u8, Vec<u8>)| HEADER_BYTES + payload.len() as u64;
        self.records.iter().map(bytes).sum()
    }
}

/// What is to be written.
#[derive(Clone, Copy)]
enum Item<'a> {
    Chunk(&'a Chunk),
    /// These entries are written even if the segment has them already.
    Entries(&'a [Key]),
    Progress,
    Faults,
}

/// Listings and source files, which must never cost a segment its chunks.
#[derive(Default)]
struct Optional {
    due: Vec<Key>,
    /// How much they take of the current segment.
    bytes: u64,
    left_out: u64,
    /// The most that any one segment has left out.
    most_left_out: u64,
}

/// A writer lays out one file. A chunk or a crash that no segment has room for is left out, and
/// counts as lost history or as an omitted crash.
pub(super) struct Writer {
    file: File,
    interner: Arc<Interner>,
    first_segment_offset: u64,
    pub segment_bytes: u64,
    segment_count: u64,
    segment: u32,
    used: u64,
    file_bytes: u64,
    /// The entries in the current segment.
    written: HashSet<Key>,
    /// Frames that were written without a symbol, each held once until it comes.
    unnamed: HashSet<Key>,
    /// Each lane's last chunks, which move on to a new segment when theirs is overwritten.
    reserve: ChunkBuffer,
    reserve_bytes: u64,
    segment_of_reserved: HashMap<u64, u32>,
    /// Crashes move on to a new segment in the same way.
    crashes: KeptCrashes,
    segment_of_crash: HashMap<Key, u32>,
    embeds_source: bool,
    optional: Optional,
    progress: Progress,
    faults: Vec<FaultTotal>,
    next_sequence: u64,
}

impl Writer {
    pub fn new(
        file: File,
        recording: &Recording,
        info: &SessionInfo,
        max_size: u64,
    ) -> Result<Self, Error> {
        if max_size < MIN_FILE_SIZE {
            return Err(Error::SizeTooSmall(max_size));
        }
        let info = serde_json::to_vec(info).map_err(|it| Error::Write(it.into()))?;
        let mut payload = Encoder::default();
        put_block(&info, &mut payload);
        let mut payload = payload.columns.fields;
        let first_segment_offset = (MAGIC.len() + 4 + payload.len() + 8) as u64 + HEADER_BYTES;
        let segment_count = (max_size / GOOD_SEGMENT_BYTES).clamp(MIN_SEGMENTS, MAX_SEGMENTS);
        let segment_bytes = max_size.saturating_sub(first_segment_offset) / segment_count;
        payload.extend(segment_bytes.to_le_bytes());

        let mut header = MAGIC.to_vec();
        header.extend(FORMAT_VERSION.to_le_bytes());
        record::append(&mut header, kind::SESSION, 0, &payload);
        record::append(&mut header, kind::STOP, 0, &[]);
        let start = || {
            if file.metadata()?.is_file() {
                file.set_len(0)?;
            }
            file.write_all_at(&header, 0)
        };
        start().map_err(Error::Write)?;
        let memory_share = MIN_RESERVE_BYTES.max(recording.shared.buffer_bytes / 32);
        Ok(Self {
            file,
            interner: recording.shared.interner.clone(),
            first_segment_offset,
            segment_bytes,
            segment_count,
            segment: 0,
            used: 0,
            file_bytes: header.len() as u64,
            written: HashSet::default(),
            unnamed: HashSet::default(),
            reserve: ChunkBuffer::default(),
            reserve_bytes: memory_share.min(segment_bytes / 4),
            segment_of_reserved: HashMap::default(),
            crashes: KeptCrashes::default(),
            segment_of_crash: HashMap::default(),
            embeds_source: recording.shared.embeds_source.load(Ordering::Relaxed),
            optional: Optional::default(),
            progress: Progress::default(),
            faults: Vec::new(),
            next_sequence: 0,
        })
    }

    /// Writes the totals. They come before the chunks that they count, so that a cut file knows
    /// what it lacks.
    pub fn write_progress(&mut self, mut now: Progress, faults: Vec<FaultTotal>) -> io::Result<()> {
        now.trimmed = self.progress.trimmed;
        self.progress = now;
        self.write(Item::Progress)?;
        if faults != self.faults {
            self.faults = faults;
            self.write(Item::Faults)?;
        }
        Ok(())
    }

    pub fn write_chunk(&mut self, chunk: &Arc<Chunk>) -> io::Result<()> {
        let sequence = chunk.head.sequence;
        if sequence != self.next_sequence {
            self.note_trimmed()?;
        }
        self.next_sequence = sequence.saturating_add(1);
        if !self.write(Item::Chunk(chunk))? {
            return self.note_trimmed();
        }
        self.reserve.push(chunk.clone());
        self.segment_of_reserved.insert(sequence, self.segment);
        while self.reserve.weight > self.reserve_bytes
            && let Some(evicted) = self.reserve.evict()
        {
            self.segment_of_reserved.remove(&evicted.head.sequence);
        }
        Ok(())
    }

    pub fn latest_crash(&self) -> Option<Key> {
        self.crashes.latest()
    }

    /// Writes the crashes that are not yet in the file.
    pub fn write_crashes(&mut self, crashes: KeptCrashes) -> io::Result<()> {
        let seen: HashSet<_> = self.crashes.keys().collect();
        let kept: HashSet<_> = crashes.keys().collect();
        let new: Vec<_> = crashes.keys().filter(|key| !seen.contains(key)).collect();
        self.segment_of_crash.retain(|key, _| kept.contains(key));
        self.crashes = crashes;
        for key in new {
            if self.written.contains(&key) || self.write(Item::Entries(&[key]))? {
                self.segment_of_crash.insert(key, self.segment);
            }
        }
        Ok(())
    }

    /// Copies the crashes of an overwritten segment, latest first, while the new segment is less
    /// than half full.
    fn rescue_crashes(&mut self, overwritten: u32) -> io::Result<()> {
        let is_overwritten = |key: &Key| self.segment_of_crash.get(key) == Some(&overwritten);
        let rescued: Vec<_> = self.crashes.keys().filter(is_overwritten).collect();
        for key in rescued.into_iter().rev() {
            if self.used < self.segment_bytes / 2 && self.write_if_room(Item::Entries(&[key]))? {
                self.segment_of_crash.insert(key, self.segment);
            }
        }
        Ok(())
    }

    /// Brings the file up to date with new names. Frames that it has not seen can wait.
    pub fn write_changes(&mut self, changed: &HashSet<Key>) -> io::Result<()> {
        let is_listed = |key| matches!(self.entry(key), Some(Entry::Frame(.., Some(_))));
        let is_due = |key: &Key| {
            !key.is_frame()
                || self.unnamed.contains(key)
                || self.written.contains(key)
                || is_listed(*key)
        };
        let due: Vec<_> = changed.iter().copied().filter(is_due).collect();
        self.write_entries(&due)?;
        let mut entries = self.interner.lock();
        for key in due.into_iter().filter(|key| self.unnamed.remove(key)) {
            entries.release(key);
        }
        Ok(())
    }

    pub fn write_entries(&mut self, keys: &[Key]) -> io::Result<()> {
        if !keys.is_empty() && !self.write(Item::Entries(keys))? && keys.len() > 1 {
            let (first, second) = keys.split_at(keys.len() / 2);
            self.write_entries(first)?;
            self.write_entries(second)?;
        }
        Ok(())
    }

    pub fn close(self) -> io::Result<()> {
        let offset = self.offset();
        let file_bytes = self.file_bytes.max(offset + HEADER_BYTES + 8);
        let mut bytes = Vec::new();
        let payload = file_bytes.to_le_bytes();
        record::append(&mut bytes, kind::CLOSE, self.segment, &payload);
        self.file.write_all_at(&bytes, offset)
    }

    fn note_trimmed(&mut self) -> io::Result<()> {
        if !self.progress.trimmed {
            self.progress.trimmed = true;
            self.write(Item::Progress)?;
        }
        Ok(())
    }

    /// Returns false for an item that no segment has room for.
    fn write(&mut self, item: Item) -> io::Result<bool> {
        let is_written = self.write_in_any_segment(item)?;
        self.write_optional()?;
        Ok(is_written)
    }

    fn write_optional(&mut self) -> io::Result<()> {
        while let Some(key) = self.optional.due.pop() {
            if !self.written.insert(key) {
                continue;
            }
            let unit = self.encode(Item::Entries(&[key]), &self.written);
            if self.optional.bytes + unit.bytes() <= self.segment_bytes / OPTIONAL_DIVISOR
                && self.has_room(&unit)
            {
                self.optional.bytes += unit.bytes();
                self.append(unit)?;
            } else {
                self.optional.left_out += 1;
            }
        }
        if self.optional.left_out > self.optional.most_left_out {
            self.optional.most_left_out = self.optional.left_out;
            self.write_if_room(Item::Progress)?;
        }
        Ok(())
    }

    fn has_room(&self, unit: &Unit) -> bool {
        self.used + unit.bytes() + CLOSING_BYTES <= self.segment_bytes
    }

    fn write_in_any_segment(&mut self, item: Item) -> io::Result<bool> {
        let unit = self.encode(item, &self.written);
        if self.has_room(&unit) {
            self.append(unit)?;
            return Ok(true);
        }
        let unit = self.encode(item, &HashSet::default());
        if unit.bytes() + CLOSING_BYTES > self.segment_bytes {
            return Ok(false);
        }
        self.segment = self.segment.wrapping_add(1);
        self.used = 0;
        (self.optional.bytes, self.optional.left_out) = (0, 0);
        self.written = HashSet::default();
        let overwritten = self.segment.checked_sub(self.segment_count as u32);
        self.progress.trimmed |= overwritten.is_some();
        self.append(unit)?;
        self.write_if_room(Item::Progress)?;
        self.write_if_room(Item::Faults)?;
        overwritten.map_or(Ok(()), |segment| self.rescue_crashes(segment))?;
        let is_overwritten = |chunk: &&Arc<Chunk>| {
            self.segment_of_reserved.get(&chunk.head.sequence) == overwritten.as_ref()
        };
        let rescued: Vec<_> = (self.reserve.from(0).filter(is_overwritten).cloned()).collect();
        for chunk in rescued.iter().rev() {
            if self.used < self.segment_bytes / 2 && self.write_if_room(Item::Chunk(chunk))? {
                (self.segment_of_reserved).insert(chunk.head.sequence, self.segment);
            }
        }
        Ok(true)
    }

    fn write_if_room(&mut self, item: Item) -> io::Result<bool> {
        let unit = self.encode(item, &self.written);
        let fits = self.has_room(&unit);
        if fits {
            self.append(unit)?;
        }
        Ok(fits)
    }

    fn encode(&self, item: Item, written: &HashSet<Key>) -> Unit {
        let mut unit = Unit::default();
        match item {
            Item::Progress => {
                let mut progress = self.progress.clone();
                if let count @ 1.. = self.optional.most_left_out {
                    progress.totals.add_loss(Loss::Listings, count);
                }
                unit.records.push((kind::PROGRESS, progress.to_bytes()));
            }
            Item::Faults => {
                let payload = compress(&self.faults.to_bytes());
                unit.records.push((kind::FAULTS, payload));
            }
            Item::Entries(keys) => self.encode_entries(keys.to_vec(), written, &mut unit),
            Item::Chunk(chunk) => {
                let mut keys = chunk.hold().map_or(Vec::new(), |hold| hold.keys());
                keys.retain(|key| !written.contains(key));
                self.encode_entries(keys, written, &mut unit);
                if let Some(body) = chunk.compressed() {
                    let payload = [&chunk.head.to_bytes(), &*body].concat();
                    unit.records.push((kind::CHUNK, payload));
                }
            }
        }
        unit
    }

    fn encode_entries(&self, mut due: Vec<Key>, written: &HashSet<Key>, unit: &mut Unit) {
        unit.keys.extend(&due);
        let mut found = Vec::new();
        while let Some(key) = due.pop() {
            let Some(entry) = self.entry(key) else {
                continue;
            };
            entry.parts(|part| {
                if part.is_optional() {
                    unit.optional.push(part);
                } else if !written.contains(&part) && unit.keys.insert(part) {
                    due.push(part);
                }
            });
            if let Entry::Frame(_, None, _) = entry {
                unit.unnamed.push(key);
            }
            found.push((key, entry));
        }
        found.sort_unstable_by_key(|&(key, _)| key);
        let mut found = found.iter().peekable();
        while found.peek().is_some() {
            let (mut out, mut previous_id) = (Encoder::default(), 0);
            while out.columns.len() < DICTIONARY_RECORD_BYTES
                && let Some((key, entry)) = found.next()
            {
                key.id.wrapping_sub(previous_id).put(&mut out);
                entry.put(&mut out);
                previous_id = key.id;
            }
            let payload = compress(&out.columns.fields);
            unit.records.push((kind::DICTIONARY, payload));
        }
    }

    /// Returns an entry as the file is to have it. Locking for each keeps sources from waiting
    /// behind a large batch.
    fn entry(&self, key: Key) -> Option<Entry> {
        match self.interner.lock().get(key)?.clone() {
            entry if self.embeds_source => Some(entry),
            Entry::Listing(_) | Entry::SourceFile(_) => None,
            Entry::Frame(frame, symbol, _) => Some(Entry::Frame(frame, symbol, None)),
            entry => Some(entry),
        }
    }

    fn offset(&self) -> u64 {
        let slot = u64::from(self.segment) % self.segment_count;
        self.first_segment_offset + slot * self.segment_bytes + self.used
    }

    /// Each write ends with a stop record, which the next one overwrites.
    fn append(&mut self, unit: Unit) -> io::Result<()> {
        let mut bytes = Vec::with_capacity((unit.bytes() + HEADER_BYTES) as usize);
        for (kind, payload) in &unit.records {
            record::append(&mut bytes, *kind, self.segment, payload);
        }
        record::append(&mut bytes, kind::STOP, self.segment, &[]);
        self.file.write_all_at(&bytes, self.offset())?;
        self.file_bytes = self.file_bytes.max(self.offset() + bytes.len() as u64);
        self.used += unit.bytes();
        self.written.extend(unit.keys);
        self.optional.due.extend(unit.optional);
        let mut entries = self.interner.lock();
        for key in unit.unnamed {
            if self.unnamed.len() < MAX_UNNAMED_FRAMES && self.unnamed.insert(key) {
                entries.retain(key);
            }
        }
        Ok(())
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        let mut entries = self.interner.lock();
        self.unnamed.drain().for_each(|key| entries.release(key));
    }
}

fn compress(bytes: &[u8]) -> Vec<u8> {
    let mut out = Encoder::default();
    put_block(bytes, &mut out);
    out.columns.fields
}

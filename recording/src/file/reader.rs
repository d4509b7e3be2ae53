//! Opens a file, whatever state it is in.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use serde::de::IgnoredAny;

use crate::block::take_block;
use crate::chunk::{Body, Chunk, ChunkHead, Content};
use crate::codec::Decoder;
use crate::entry::Entry;
use crate::envelope::Skipped;
use crate::layout::{FORMAT_VERSION, MAGIC, MAX_SEGMENTS};
use crate::record::{RecordHeader, kind, read_exactly};
use crate::store::Progress;
use crate::{Error, FaultTotal, Recording, SessionInfo, Symbol};

/// Keeps a small file from expanding to fill the memory. A file is refused if its dictionary takes
/// more than this plus `DICTIONARY_RATIO` times the file's size.
const MAX_DICTIONARY_BYTES: u64 = 256 << 20;
const DICTIONARY_RATIO: u64 = 128;
/// What a kept text takes beyond its bytes.
const TEXT_OVERHEAD: usize = 48;

impl Recording {
    /// Checks the file, and reads its dictionary and the places of its chunks. Cursors read the
    /// chunks. A file that is cut or damaged gives what is intact, and [warnings](Self::warnings).
    pub fn open(file: File) -> Result<Self, Error> {
        let file_bytes = file.metadata().map_err(Error::Read)?.len();
        let Preamble {
            info,
            has_unknown_keys,
            first_offset,
            segment_bytes,
        } = read_preamble(&file)?;
        let mut loader = Loader {
            file: Arc::new(file),
            file_bytes,
            recording: Self::new(info, u64::MAX),
            texts: HashSet::default(),
            text_bytes: 0,
            chunks: BTreeMap::new(),
            progress: Progress::default(),
            faults: Vec::new(),
            damaged_bytes: 0,
            first_damage: None,
            closed_at_bytes: None,
            skipped_records: Skipped {
                unknown: 0,
                partial: has_unknown_keys.into(),
            },
            skipped_entries: Skipped::default(),
        };
        let mut segments = Vec::new();
        for slot in 0..MAX_SEGMENTS {
            let start = first_offset.saturating_add(segment_bytes.saturating_mul(slot));
            if start < file_bytes {
                let first = RecordHeader::read(&loader.file, start).map_err(Error::Read)?;
                let end = start.saturating_add(segment_bytes).min(file_bytes);
                segments.push((first.map(|header| header.segment), start..end));
            }
        }
        // Later segments have the later names.
        segments.sort_by_key(|&(number, _)| number);
        for (_, range) in segments {
            loader.read_segment(range)?;
        }
        Ok(loader.finish())
    }
}

/// What the file says before its first segment.
struct Preamble {
    info: SessionInfo,
    has_unknown_keys: bool,
    first_offset: u64,
    segment_bytes: u64,
}

fn read_preamble(file: &File) -> Result<Preamble, Error> {
    let read = |offset, len| read_exactly(file, offset, len).map_err(Error::Read);
    read(0, 1)?.ok_or(Error::Empty)?;
    let magic = read(0, MAGIC.len() as u64)?.ok_or(Error::NotARecording)?;
    if magic.starts_with(b"tr\xfdP") {
        return Err(Error::TracyCapture);
    }
    if magic != MAGIC {
        return Err(Error::NotARecording);
    }
    let version = read(8, 4)?.and_then(|bytes| bytes.try_into().ok());
    match version.map(u32::from_le_bytes) {
        // Each version only adds tags to the one before.
        Some(1..=FORMAT_VERSION) => {}
        Some(version) if version > FORMAT_VERSION => return Err(Error::NewerFormat(version)),
        _ => return Err(Error::DamagedHeader),
    }
    let header = RecordHeader::read(file, 12).map_err(Error::Read)?;
    let header = (header.filter(|it| it.kind == kind::SESSION)).ok_or(Error::DamagedHeader)?;
    let parse = |payload: Vec<u8>| {
        let (info, segment_bytes) = payload.split_last_chunk()?;
        let json = take_block(&mut Decoder::of(info))?;
        let info = serde_json::from_slice(&json).ok()?;
        let keys: BTreeMap<String, IgnoredAny> = serde_json::from_slice(&json).ok()?;
        let known = serde_json::to_value(SessionInfo::default()).ok()?;
        Some(Preamble {
            info,
            has_unknown_keys: keys.keys().any(|key| known.get(key).is_none()),
            first_offset: header.end(),
            segment_bytes: u64::from_le_bytes(*segment_bytes),
        })
    };
    let payload = header.payload(file).map_err(Error::Read)?;
    payload.and_then(parse).ok_or(Error::DamagedHeader)
}

struct Loader {
    file: Arc<File>,
    file_bytes: u64,
    recording: Recording,
    /// The names and files of symbols, each of which many frames share.
    texts: HashSet<Arc<str>>,
    /// The size of `texts` and of source files' paths, which both stay when their entry is
    /// replaced.
    text_bytes: u64,
    chunks: BTreeMap<u64, (ChunkHead, u64)>,
    progress: Progress,
    faults: Vec<FaultTotal>,
    damaged_bytes: u64,
    first_damage: Option<u64>,
    closed_at_bytes: Option<u64>,
    skipped_records: Skipped,
    skipped_entries: Skipped,
}

impl Loader {
    fn read_segment(&mut self, Range { mut start, end }: Range<u64>) -> Result<(), Error> {
        let mut number = 0;
        while let Some(header) = RecordHeader::find(&self.file, start, end).map_err(Error::Read)?
            && header.segment >= number
            && header.end() <= end
        {
            number = header.segment;
            self.note_damage(start..header.offset);
            start = header.end();
            if !self.read_record(header).map_err(Error::Read)? {
                self.note_damage(header.offset..start);
            }
            let allowed = MAX_DICTIONARY_BYTES + DICTIONARY_RATIO.saturating_mul(self.file_bytes);
            if self.recording.buffered_bytes().max(self.text_bytes) > allowed {
                return Err(Error::DictionaryTooLarge(allowed));
            }
            if matches!(header.kind, kind::STOP | kind::CLOSE) {
                return Ok(());
            }
        }
        self.note_damage(start..end);
        Ok(())
    }

    fn note_damage(&mut self, range: Range<u64>) {
        if !range.is_empty() {
            self.damaged_bytes += range.end - range.start;
            self.first_damage.get_or_insert(range.start);
        }
    }

    /// Returns whether the record is intact.
    fn read_record(&mut self, header: RecordHeader) -> io::Result<bool> {
        let payload = header.payload(&self.file)?;
        Ok(payload.and_then(|it| self.load(header, &it)).is_some())
    }

    fn load(&mut self, header: RecordHeader, payload: &[u8]) -> Option<()> {
        let mut input = Decoder::of(payload);
        match header.kind {
            kind::PROGRESS => {
                let progress: Progress = input.take()?;
                if progress.totals.events >= self.progress.totals.events {
                    self.progress = progress;
                }
            }
            kind::FAULTS => self.faults = Decoder::of(&take_block(&mut input)?).take()?,
            kind::DICTIONARY => self.load_entries(&take_block(&mut input)?)?,
            kind::CHUNK => {
                let head = (input.take::<ChunkHead>()).filter(|it| it.sequence < u64::MAX)?;
                self.chunks.insert(head.sequence, (head, header.offset));
                // A cursor reports the blocks if they are damaged.
                if Content::skip(&mut input).is_none() {
                    return Some(());
                }
            }
            kind::STOP => {}
            kind::CLOSE => {
                let (size, rest) = payload.split_first_chunk()?;
                self.closed_at_bytes = Some(u64::from_le_bytes(*size));
                input = Decoder::of(rest);
            }
            _ => {
                self.skipped_records.unknown += 1;
                return Some(());
            }
        }
        self.skipped_records.partial += u64::from(!input.is_empty());
        Some(())
    }

    fn load_entries(&mut self, bytes: &[u8]) -> Option<()> {
        let (mut input, mut id) = (Decoder::of(bytes), 0u32);
        let mut entries = self.recording.shared.interner.lock();
        let most = entries.bytes + MAX_DICTIONARY_BYTES;
        while !input.rest().is_empty() {
            id = id.wrapping_add(input.take()?);
            let Some(mut entry) = self.skipped_entries.count(Entry::take(&mut input)?) else {
                continue;
            };
            if let Entry::Frame(_, Some(symbol), _) = &mut entry {
                let Symbol {
                    frames,
                    definitions,
                    ..
                } = Arc::make_mut(symbol);
                let texts = frames
                    .iter_mut()
                    .flat_map(|it| [&mut it.function, &mut it.file]);
                for text in texts.chain(definitions.iter_mut().flatten().map(|it| &mut it.file)) {
                    match self.texts.get(text) {
                        Some(known) => *text = known.clone(),
                        None => {
                            self.text_bytes += (TEXT_OVERHEAD + text.len()) as u64;
                            self.texts.insert(text.clone());
                        }
                    }
                }
            } else if let Entry::SourceFile(file) = &entry {
                self.text_bytes += (TEXT_OVERHEAD + file.path.len()) as u64;
            }
            entries.load(id, entry);
            (entries.bytes <= most).then_some(())?;
        }
        Some(())
    }

    fn damage_warnings(&self) -> Vec<String> {
        let damage = self.first_damage.map(|offset| {
            let bytes = self.damaged_bytes;
            format!("skipped {bytes} damaged bytes of the file, the first at offset {offset}")
        });
        let end = match self.closed_at_bytes {
            None => Some(
                "the file was not closed, so its end is missing: it is cut short, \
                 still being written, or its writer was killed or ran out of space"
                    .into(),
            ),
            Some(bytes) if bytes > self.file_bytes => Some(format!(
                "the file is cut short: it has {} of its {bytes} bytes",
                self.file_bytes
            )),
            Some(_) => None,
        };
        damage.into_iter().chain(end).collect()
    }

    /// Tells of what a later release has added, outside the events.
    fn skip_warning(&self) -> Option<String> {
        let (records, entries) = (self.skipped_records, self.skipped_entries);
        let counts = [
            ("records", records.unknown),
            ("dictionary entries", entries.unknown),
            ("further fields of records", records.partial),
            ("further fields of dictionary entries", entries.partial),
        ];
        let counts = counts.iter().filter(|(_, count)| *count > 0);
        let list =
            Vec::from_iter(counts.map(|(what, count)| format!("{what}: {count}"))).join(", ");
        (!list.is_empty())
            .then(|| format!("skipped what this tracyd does not know ({list}); use a newer tracyd"))
    }

    fn finish(self) -> Recording {
        let mut store = self.recording.store();
        store.warnings = self.damage_warnings();
        store.damaged = !store.warnings.is_empty();
        store.warnings.extend(self.skip_warning());
        let mut events_by_lane = HashMap::default();
        for (head, offset) in self.chunks.into_values() {
            events_by_lane.insert(head.lane, head.end_event());
            self.recording.note_source(head.source);
            let file = self.file.clone();
            store.chunk_buffer.push(Arc::new(Chunk {
                head,
                body: Body::File { file, offset },
                interned_bytes: 0,
            }));
        }
        let seen = events_by_lane.into_values().fold(0, u64::saturating_add);
        store.ended_events = self.progress.totals.events.max(seen);
        store.progress = Progress {
            end_time: self.progress.end_time.max(self.recording.info().start),
            ..self.progress
        };
        store.faults = self.faults;
        store.finished = true;
        drop(store);
        self.recording.keep_loaded_crashes();
        self.recording
    }
}

//! Answers to a viewer's queries, from what it was issued and from nothing else.

use tracyd_protocol::{Encoder, Item, KeyedString, Query};
use tracyd_recording::Time;

use super::names::UNKNOWN;
use super::omissions::Omission;
use super::output::{MAX_TEXT_SIZE, clip};
use super::timeline::Timeline;
use crate::Sources;

/// The viewer asks for a thread's name once, and a thread names itself just after it starts. So does
/// a child that runs another program.
const NAMING_TIME_NS: u64 = 1_000_000_000;
/// A frame waits this long for its symbol. Then it is shown by module and offset, and counted,
/// until the viewer connects again.
const SYMBOL_TIMEOUT_NS: u64 = 120_000_000_000;
/// A sampled function waits this long for its listing. Then it has no code until the viewer
/// connects again, since a viewer asks only once.
const LISTING_TIMEOUT_NS: u64 = 3_000_000_000;
/// Bounds the queries that wait for a better answer. Further ones are answered at once. A real
/// viewer has fewer open, and asks nothing more while all are held. That only delays its names,
/// where an early answer would leave a frame without one for good.
const MAX_HELD: usize = 8192;
const RETRY_INTERVAL_NS: u64 = 20_000_000;
const MAX_PATH_SIZE: usize = 4096;

/// Answers one viewer's queries, and holds back those whose answer may yet improve.
pub struct Answers {
    sources: Sources,
    /// Queries whose answer may yet improve, each with the time when it is answered regardless.
    held: Vec<(Query, Time)>,
    next_retry: Time,
    /// The start of the latest data transfer.
    path: Vec<u8>,
}

impl Answers {
    pub fn new(sources: Sources) -> Self {
        Self {
            sources,
            held: Vec::new(),
            next_retry: 0,
            path: Vec::new(),
        }
    }

    /// Answers or holds a query. `now` is `None` once the recording is complete.
    pub fn handle(&mut self, query: Query, now: Option<Time>, t: &mut Timeline) {
        match now.and_then(|now| deadline(query, now, t).filter(|&deadline| deadline > now)) {
            Some(deadline) if self.held.len() < MAX_HELD => self.held.push((query, deadline)),
            _ => self.answer_now(query, now, t),
        }
    }

    /// Answers the held queries that have waited enough.
    pub fn retry(&mut self, now: Option<Time>, t: &mut Timeline) {
        if let Some(now) = now {
            if now < self.next_retry {
                return;
            }
            self.next_retry = now + RETRY_INTERVAL_NS;
        }
        for (query, limit) in std::mem::take(&mut self.held) {
            match now {
                Some(now) if now < limit && deadline(query, now, t).is_some() => {
                    self.held.push((query, limit))
                }
                _ => self.answer_now(query, now, t),
            }
        }
    }

    fn answer_now(&mut self, query: Query, now: Option<Time>, t: &mut Timeline) {
        if let (Query::CallstackFrame(address), Some(_)) = (query, now)
            && t.stacks.is_unresolved(address, &t.recording)
        {
            t.out.omissions.count(Omission::LateNames);
        }
        self.answer(query, t);
    }

    fn answer(&mut self, query: Query, t: &mut Timeline) {
        match query {
            Query::Terminate | Query::Disconnect => {}
            Query::String(id) => send_issued(KeyedString::String, id, t),
            Query::PlotName(id) => send_issued(KeyedString::PlotName, id, t),
            Query::FrameName(id) => {
                t.nameless_frame_sets.remove(&id);
                send_issued(KeyedString::FrameName, id, t);
            }
            Query::ThreadString(id) => send_track_name(KeyedString::ThreadName, id, t),
            Query::FiberName(id) => send_track_name(KeyedString::FiberName, id, t),
            Query::ExternalName(id) => {
                send_track_name(KeyedString::ExternalThreadName, id, t);
                send_track_name(KeyedString::ExternalName, id, t);
            }
            Query::SourceLocation(id) => t.out.send(t.names.describe_location(id)),
            Query::CallstackFrame(address) => {
                t.stacks
                    .describe_frame(address, &t.recording, &mut t.names, &mut t.out)
            }
            Query::Symbol(symbol) => {
                t.stacks
                    .describe_symbol(symbol, &t.recording, &mut t.names, &mut t.out)
            }
            Query::SymbolCode { symbol, size } => {
                match t.stacks.code.serve(symbol, size, &t.recording) {
                    Some(listing) => t.out.send(Item::SymbolCode {
                        symbol,
                        code: listing.code(),
                    }),
                    None => t.out.send(Item::AckSymbolCodeNotAvailable),
                }
            }
            // Nothing that a viewer says reaches a program.
            Query::Parameter { .. } => t.out.send(Item::AckNoop),
            // A file's path comes last, after that of its module.
            Query::DataTransfer(_) => {
                self.path.clear();
                t.out.send(Item::AckNoop);
            }
            Query::DataTransferPart(part) => {
                if self.path.len() < MAX_PATH_SIZE {
                    self.path.extend(part);
                }
                t.out.send(Item::AckNoop);
            }
            Query::SourceCode(id) => match self.read_source(t) {
                Some(text) => t.out.send(Item::SourceCode { id, text: &text }),
                None => t.out.send(Item::AckSourceCodeNotAvailable { id }),
            },
        }
    }

    fn read_source(&mut self, t: &Timeline) -> Option<Vec<u8>> {
        let transfer = std::mem::take(&mut self.path);
        let path = std::ffi::CStr::from_bytes_until_nul(&transfer)
            .ok()?
            .to_str()
            .ok()?;
        let text =
            t.names
                .is_issued_file(path)
                .then(|| match t.recording.source_file(path) {
                    Some(file) => file.text().map(Vec::from),
                    None => (self.sources)(path),
                })??;
        (text.len() <= Encoder::MAX_DATA_SIZE).then_some(text)
    }
}

/// Until when `query` is worth holding, if it arrives `now`.
fn deadline(query: Query, now: Time, t: &Timeline) -> Option<Time> {
    match query {
        Query::CallstackFrame(address) => match t.stacks.process_met_at(address) {
            Some(met_at) => Some(now.min(met_at) + NAMING_TIME_NS),
            None => {
                (t.stacks.is_unresolved(address, &t.recording)).then_some(now + SYMBOL_TIMEOUT_NS)
            }
        },
        Query::Symbol(symbol) => t
            .stacks
            .code
            .is_expected(symbol, &t.recording)
            .then_some(now + LISTING_TIMEOUT_NS),
        Query::ThreadString(tid) | Query::ExternalName(tid) => {
            let track = t
                .threads
                .by_tid(tid)
                .filter(|track| track.may_be_renamed())?;
            Some(now.min(track.born as Time) + NAMING_TIME_NS)
        }
        _ => None,
    }
}

fn send_issued(kind: KeyedString, id: u64, t: &mut Timeline) {
    t.out.send(Item::String {
        kind,
        id,
        text: t.names.text(id).unwrap_or(UNKNOWN).as_bytes(),
    });
}

fn send_track_name(kind: KeyedString, id: u64, t: &mut Timeline) {
    let name = t.threads.by_tid(id).map(|track| match kind {
        KeyedString::ExternalName => track.process_name(&t.recording),
        KeyedString::ThreadName => track.title(&t.recording),
        _ => track.name(&t.recording),
    });
    let text = clip(name.as_deref().unwrap_or(UNKNOWN), MAX_TEXT_SIZE).as_bytes();
    t.out.send(Item::String { kind, id, text });
}

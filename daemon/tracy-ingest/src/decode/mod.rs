//! Decodes one client's stream, without sockets or clocks. Bytes go in, and events and queries come
//! out.
//!
//! An event enters the lane only with its names. Where those have to be asked for, the answers
//! come behind whatever the client has sent meanwhile. So frames are parked, and read ahead for
//! answers and for further questions.

mod names;
mod payloads;
mod threads;
mod translate;

use std::collections::VecDeque;
use std::sync::Arc;

use tracyd_program::Target;
use tracyd_protocol::{
    DecodeError, Decoder, FrameError, FrameReader, Item, KeyedString, OnDemand, Query, Version,
};
use tracyd_recording::{Recording, Source, Time};

pub use self::names::{AddressSpace, Ids};
use self::names::{ClientNames, RawLocation};
use self::translate::Translator;
use crate::validate::{Rule, Validator};
use tracyd_sys::ticks::{Anchor, Clock};

/// A client that does not answer must not fill the memory. Past this size or the next timeout,
/// parked events go on with stand-ins for their names, which counts as a fault.
const MAX_PARKED_BYTES: usize = 64 << 20;
const ANSWER_TIMEOUT_NS: Time = 5_000_000_000;

/// A parked frame takes this much memory beyond its bytes.
const FRAME_OVERHEAD: usize = 64;

/// A program that is exiting waits no longer than this for its client's next answer.
/// Names that are still missing then get stand-ins, which counts as a fault.
const GOODBYE_TIMEOUT_NS: Time = 800_000_000;

/// An event further in the future is a fault, and is moved to the present. The margin is wide,
/// since a client with a clock of its own can only be lined up roughly.
const MAX_LEAD_NS: Time = 3_600_000_000_000;

const LOSS_INTERVAL_NS: Time = 10_000_000_000;

/// The properties of a stream that its handshake has settled.
pub struct IngestConfig {
    pub version: Version,
    pub on_demand: Option<OnDemand>,
    pub clock: Clock,
    pub space: Box<dyn AddressSpace>,
}

/// An error after which the rest of a client's stream is lost.
#[derive(Debug, thiserror::Error)]
pub enum StreamError {
    #[error(transparent)]
    Frame(#[from] FrameError),
    #[error(transparent)]
    Item(#[from] DecodeError),
}

/// The decoder of one client's stream, which writes to a lane of the recording.
///
/// Call [`receive`](Self::receive) with what arrives, [`take_queries`](Self::take_queries) after
/// it, and [`flush`](Self::flush) every 10 to 20 ms. [`finish`](Self::finish) ends the lane.
pub struct Ingest {
    frames: FrameReader,
    stream: DecodedStream,
    next_loss_report: Time,
}

struct DecodedStream {
    translator: Translator,
    /// The decoder's state before the next item to translate.
    decoder: Decoder,
    /// The decoder's state after the last parked frame.
    lookahead: Decoder,
    parked: VecDeque<Vec<u8>>,
    /// How much of the first parked frame has been translated.
    parked_offset: usize,
    parked_bytes: usize,
    now: Time,
    /// When the last answer came, or the wait for one began.
    last_progress: Time,
    said_goodbye: bool,
}

impl Ingest {
    pub fn new(
        recording: &Recording,
        target: Arc<dyn Target>,
        setup: IngestConfig,
        now: Time,
    ) -> Self {
        let lane = recording.lane(Source::Client {
            process: target.process(),
            protocol: setup.version.number(),
        });
        let validator = Validator::new(lane, setup.on_demand, now);
        let stream = DecodedStream {
            translator: Translator::new(
                validator,
                ClientNames::new(setup.space),
                setup.clock,
                target,
            ),
            decoder: Decoder::new(setup.version),
            lookahead: Decoder::new(setup.version),
            parked: VecDeque::new(),
            parked_offset: 0,
            parked_bytes: 0,
            now,
            last_progress: now,
            said_goodbye: false,
        };
        Self {
            frames: FrameReader::new(),
            stream,
            next_loss_report: now + LOSS_INTERVAL_NS,
        }
    }

    /// Stops counting unpaired allocations as faults, for a client that was built with
    /// `TRACY_IGNORE_MEMORY_FAULTS`.
    pub fn forgive_memory_faults(&mut self) {
        self.stream.translator.validator.memory().forgive_faults();
    }

    /// Call this before [`receive`](Self::receive), where tracyd can read the client's timer.
    pub fn add_anchor(&mut self, anchor: Anchor) {
        self.stream.translator.clock.add(anchor);
    }

    /// After an error, which is recorded as a fault, only [`finish`](Self::finish) is left to do.
    pub fn receive(&mut self, bytes: &[u8], now: Time) -> Result<(), StreamError> {
        let Self { frames, stream, .. } = self;
        stream.now = now;
        let span = &mut stream.translator.span;
        *span = *span.start()..=now + MAX_LEAD_NS;
        frames.feed(bytes);
        let mut read = || {
            while let Some(frame) = frames.next_frame()? {
                stream.accept(frame)?;
            }
            Ok(())
        };
        read().inspect_err(|error: &StreamError| {
            let (reason, out) = (error.to_string(), &mut stream.translator.validator.out);
            out.fault(Rule::Undecodable { reason }, None);
        })
    }

    pub fn take_queries(&mut self) -> Vec<Query> {
        let stream = &mut self.stream;
        let mut queries = Vec::new();
        stream.translator.names.take_queries(&mut queries);
        // Names that turned out to be unmapped are settled now.
        stream.resume();
        (stream.translator.threads).take_queries(stream.now, stream.said_goodbye, &mut queries);
        queries
    }

    /// Returns the remaining queries, and one more whose answer shows that the client has run
    /// since. See [`is_settled`].
    ///
    /// [`is_settled`]: Self::is_settled
    pub fn take_last_queries(&mut self) -> Vec<Query> {
        let (threads, mut queries) = (&mut self.stream.translator.threads, Vec::new());
        threads.take_queries(self.stream.now, true, &mut queries);
        threads.ask(0, &mut queries);
        queries
    }

    pub fn flush(&mut self, now: Time) {
        let stream = &mut self.stream;
        stream.now = now;
        if !stream.parked.is_empty() && now >= stream.last_progress + ANSWER_TIMEOUT_NS {
            stream.give_up();
        }
        if stream.parked.is_empty() {
            stream.translator.names.trim();
        }
        if now >= self.next_loss_report {
            self.next_loss_report = now + LOSS_INTERVAL_NS;
            stream.translator.report_system_events(now);
        }
        stream.translator.flush(now);
    }

    /// Whether every query has been answered, and every event that came is in the lane.
    pub fn is_settled(&self) -> bool {
        self.stream.parked.is_empty() && self.stream.translator.threads.is_settled()
    }

    /// Whether the program is exiting, and only waits for tracyd to disconnect.
    pub fn is_done(&self) -> bool {
        let stream = &self.stream;
        let is_mute = stream.now >= stream.last_progress + GOODBYE_TIMEOUT_NS;
        stream.said_goodbye && (self.is_settled() || is_mute)
    }

    pub fn has_said_goodbye(&self) -> bool {
        self.stream.said_goodbye
    }

    /// Returns the time of the event that was translated last.
    pub fn progress(&self) -> Time {
        self.stream.translator.time
    }

    pub fn finish(self, now: Time) {
        let mut stream = self.stream;
        stream.give_up();
        stream.translator.report_system_events(now);
        stream.translator.flush(now);
        stream.translator.validator.finish(now);
    }
}

impl DecodedStream {
    fn accept(&mut self, mut frame: &[u8]) -> Result<(), DecodeError> {
        if self.parked.is_empty() {
            self.translate(&mut frame, true)?;
            if frame.is_empty() {
                return Ok(());
            }
            self.lookahead = self.decoder.clone();
            self.last_progress = self.now;
        }
        self.parked.push_back(frame.to_vec());
        self.parked_bytes += frame.len() + FRAME_OVERHEAD;
        while let Some(item) = self.lookahead.decode(&mut frame) {
            let item = item?;
            self.take_note(&item);
            self.translator.prefetch(&item);
        }
        match self.parked_bytes > MAX_PARKED_BYTES {
            true => self.give_up(),
            false => self.resume(),
        }
        Ok(())
    }

    /// Translates items, and leaves in `frame` those that have to wait for a name. `is_new` is
    /// false if the lookahead has seen them.
    fn translate(&mut self, frame: &mut &[u8], is_new: bool) -> Result<(), DecodeError> {
        let mut rest = *frame;
        loop {
            let zones = self.decoder.zones(rest);
            if zones.split_first().is_some() {
                rest = self.decoder.pass(self.translator.zones(zones));
            }
            let before = (self.decoder.clone(), rest);
            let translated = match self.decoder.decode(&mut rest).transpose()? {
                Some(item) => {
                    if is_new {
                        self.take_note(&item);
                    }
                    self.translator.translate(item)
                }
                None => None,
            };
            if translated.is_none() {
                (self.decoder, *frame) = before;
                return Ok(());
            }
        }
    }

    /// Handles the items that take effect as they arrive: answers, and the goodbye.
    fn take_note(&mut self, item: &Item) {
        let Translator { names, threads, .. } = &mut self.translator;
        match *item {
            Item::Terminate => self.said_goodbye = true,
            Item::String { kind, id, text } => match kind {
                KeyedString::ThreadName => threads.answer(id, text),
                _ => names.answer_text(kind, id, text),
            },
            Item::SourceLocation {
                name,
                function,
                file,
                line,
                color,
            } => names.answer_location(RawLocation {
                name,
                function,
                file,
                line,
                color,
            }),
            _ => return,
        }
        self.last_progress = self.now;
    }

    fn resume(&mut self) {
        while let Some(frame) = self.parked.pop_front() {
            let mut rest = &frame[self.parked_offset..];
            // The lookahead has reported any error already.
            if self.translate(&mut rest, false).is_ok() && !rest.is_empty() {
                self.parked_offset = frame.len() - rest.len();
                return self.parked.push_front(frame);
            }
            self.parked_offset = 0;
            self.parked_bytes -= frame.len() + FRAME_OVERHEAD;
        }
    }

    fn give_up(&mut self) {
        while !self.parked.is_empty() {
            self.translator.names.give_up();
            self.resume();
        }
    }
}

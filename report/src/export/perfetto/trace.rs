//! Perfetto's packets and tracks. The field numbers are those of its `perfetto_trace.proto`.

use std::io::{self, Write};
use std::sync::Arc;

use foldhash::HashMap;
use tracyd_recording::{Process, ProcessId, Recording, ThreadId, ThreadKind, Time};

use crate::Scope;
use crate::export::protobuf::{Message, message};
use crate::names::thread_name;

// These are fields of `TracePacket`.
pub const FTRACE_EVENTS: u32 = 1;
pub const TIMESTAMP: u32 = 8;
const SEQUENCE_ID: u32 = 10;
const TRACK_EVENT: u32 = 11;
const INTERNED_DATA: u32 = 12;
const SEQUENCE_FLAGS: u32 = 13;
const TRACK_DESCRIPTOR: u32 = 60;
pub const PERF_SAMPLE: u32 = 66;

const STATE_CLEARED: u32 = 1;
const NEEDS_STATE: u32 = 2;

// These are fields of `TrackEvent`.
const ANNOTATIONS: u32 = 4;
const TYPE: u32 = 9;
pub const NAME_IID: u32 = 10;
const TRACK_UUID: u32 = 11;
const NAME: u32 = 23;
pub const SOURCE_LOCATION_IID: u32 = 34;
pub const DOUBLE_COUNTER_VALUE: u32 = 44;

// These are fields of `TrackDescriptor`.
const UUID: u32 = 1;
const TRACK_NAME: u32 = 2;
const PROCESS: u32 = 3;
const THREAD: u32 = 4;
const PARENT_UUID: u32 = 5;
const COUNTER: u32 = 8;

/// This is above every id that Linux gives a thread.
const FIRST_MADE_UP_ID: u32 = 1 << 30;

/// The type of a track event, by Perfetto's numbers.
#[derive(Clone, Copy)]
pub enum TrackEventType {
    Begin = 1,
    End = 2,
    Instant = 3,
    Counter = 4,
}

/// The id of a track in the trace.
#[derive(Clone, Copy)]
pub struct Track(u64);

/// A trace that is being written, with the tracks that it has declared.
pub struct Trace<'a> {
    pub scope: &'a Scope<'a>,
    pub recording: &'a Recording,
    out: &'a mut dyn Write,
    /// The first failure, after which nothing is written.
    pub outcome: io::Result<()>,
    flags: u32,
    tracks: u64,
    processes: HashMap<ProcessId, Track>,
    threads: HashMap<ThreadId, Track>,
    /// The host that first used each pid or tid.
    hosts: HashMap<u32, Arc<str>>,
}

impl<'a> Trace<'a> {
    pub fn new(scope: &'a Scope<'a>, out: &'a mut dyn Write) -> Self {
        Self {
            scope,
            recording: scope.recording,
            out,
            outcome: Ok(()),
            flags: STATE_CLEARED,
            tracks: 0,
            processes: HashMap::default(),
            threads: HashMap::default(),
            hosts: HashMap::default(),
        }
    }

    pub fn packet(&mut self, packet: Message) {
        let flags = std::mem::replace(&mut self.flags, NEEDS_STATE);
        let packet = packet
            .number(SEQUENCE_ID, 1u32)
            .number(SEQUENCE_FLAGS, flags);
        if self.outcome.is_ok() {
            self.outcome = self.out.write_all(&message().message(1, packet).0);
        }
    }

    /// Adds to one of the tables of `InternedData`.
    pub fn intern(&mut self, table: u32, id: u64, entry: Message) {
        let data = message().message(table, entry.number(1, id));
        self.packet(message().message(INTERNED_DATA, data));
    }

    pub fn event(&mut self, track: Track, kind: TrackEventType, time: Time, details: Message) {
        let event = details
            .number(TYPE, kind as u32)
            .number(TRACK_UUID, track.0);
        let packet = message().number(TIMESTAMP, self.clamp(time));
        self.packet(packet.message(TRACK_EVENT, event));
    }

    pub fn slice(&mut self, track: Track, start: Time, end: Time, name: &str) {
        self.event(track, TrackEventType::Begin, start, named(name));
        self.event(track, TrackEventType::End, end, message());
    }

    /// What reaches past the filter's time range is cut there.
    pub fn clamp(&self, time: Time) -> Time {
        time.max(self.scope.range.start).min(self.scope.range.end)
    }

    pub fn touches_range(&self, start: Time, end: Time) -> bool {
        start < self.scope.range.end && end >= self.scope.range.start
    }

    pub fn track(&mut self, process: Option<ProcessId>, name: &str) -> Track {
        self.describe(process, message().text(TRACK_NAME, name))
    }

    pub fn counter_track(&mut self, process: Option<ProcessId>, name: &str) -> Track {
        let descriptor = message().text(TRACK_NAME, name).message(COUNTER, message());
        self.describe(process, descriptor)
    }

    pub fn thread_track(&mut self, id: ThreadId) -> Track {
        if let Some(&track) = self.threads.get(&id) {
            return track;
        }
        let name = thread_name(self.recording, id);
        let process = self.recording.thread(id).map(|thread| thread.process);
        let track = match self.ids(id) {
            Some((pid, tid)) => {
                let thread = message().number(1, pid).number(2, tid).text(5, &name);
                process.map(|process| self.process_track(process));
                self.describe(None, message().message(THREAD, thread))
            }
            None => self.track(process, &name),
        };
        self.threads.insert(id, track);
        track
    }

    /// The pid and tid, which Perfetto is told the names of. They are 0 for a fiber.
    pub fn introduce(&mut self, id: ThreadId) -> (u32, u32) {
        let ids = self.ids(id);
        if ids.is_some() {
            self.thread_track(id);
        }
        ids.unwrap_or_default()
    }

    fn ids(&mut self, id: ThreadId) -> Option<(u32, u32)> {
        let thread = self.recording.thread(id)?;
        let process = self.recording.process(thread.process)?;
        (thread.kind != ThreadKind::Fiber).then(|| {
            (
                self.number_for(process.pid, &process, thread.process.0),
                self.number_for(thread.tid, &process, id.0),
            )
        })
    }

    /// Perfetto knows one host, so a pid or a tid that another host has taken is replaced.
    fn number_for(&mut self, number: u32, process: &Process, id: u32) -> u32 {
        let is_own = process
            .host
            .as_ref()
            .is_none_or(|host| self.hosts.entry(number).or_insert_with(|| host.clone()) == host);
        or_made_up(if is_own { number } else { 0 }, id)
    }

    fn process_track(&mut self, id: ProcessId) -> Option<Track> {
        if let Some(&track) = self.processes.get(&id) {
            return Some(track);
        }
        let process = self.recording.process(id)?;
        let process = message()
            .number(1, self.number_for(process.pid, &process, id.0))
            .text(
                6,
                &process
                    .host
                    .as_ref()
                    .map_or(process.name.to_string(), |host| {
                        format!("{} on {host}", process.name)
                    }),
            );
        let track = self.describe(None, message().message(PROCESS, process));
        self.processes.insert(id, track);
        Some(track)
    }

    fn describe(&mut self, process: Option<ProcessId>, mut descriptor: Message) -> Track {
        if let Some(parent) = process.and_then(|it| self.process_track(it)) {
            descriptor = descriptor.number(PARENT_UUID, parent.0);
        }
        self.tracks += 1;
        let descriptor = descriptor.number(UUID, self.tracks);
        self.packet(message().message(TRACK_DESCRIPTOR, descriptor));
        Track(self.tracks)
    }
}

/// Perfetto takes an id of 0 for the idle task's.
fn or_made_up(real: u32, own: u32) -> u32 {
    match real {
        0 => FIRST_MADE_UP_ID + own % FIRST_MADE_UP_ID,
        _ => real,
    }
}

pub fn named(name: &str) -> Message {
    message().text(NAME, name)
}

pub fn annotated(event: Message, key: &str, text: &str) -> Message {
    event.message(ANNOTATIONS, message().text(10, key).text(6, text))
}

//! One viewer's stream, without a socket or a clock: a recording and queries in, bytes out.

mod answers;
mod code;
mod counters;
mod crash_queue;
mod crashes;
mod frames;
mod gpu;
mod gpu_clock;
mod lane;
mod locks;
mod memory;
mod names;
mod omissions;
mod output;
mod processes;
mod resources;
mod samples;
mod scheduler;
mod sections;
mod stacks;
mod start;
mod threads;
mod timeline;
mod zones;

use std::collections::BTreeMap;

use foldhash::HashMap;
use tracyd_protocol::{
    CpuArch, FrameWriter, HandshakeStatus, Item, Query, Version, Welcome, WelcomeFlags,
};
use tracyd_recording::{
    Arch, Batch, LaneId, MergedCursor, Origin, Recording, SessionInfo, Severity, Status, Time,
};

use self::answers::Answers;
use self::lane::{LaneTranslator, Shared};
use self::output::{Output, Ticks};
use self::samples::SampleQueue;
use self::scheduler::Scheduler;
pub use self::start::may_welcome;
use self::threads::TrackId;
use self::timeline::Timeline;
use self::zones::ZoneSender;
use crate::Sources;

/// With this much unsent, the stream makes no more.
const MAX_OUTPUT_SIZE: usize = 256 * 1024;
/// With this much unanswered, the stream reads no more. It is more than a real viewer has open.
const MAX_INPUT_SIZE: usize = 8192 * Query::SIZE;
/// How much of the recording is read between two looks at the queries.
const BATCHES_PER_TURN: usize = 64;
/// A viewer sends queries, and sees that it has everything, only after a frame.
const KEEP_ALIVE_NS: u64 = 1_000_000_000;
const OMISSION_UPDATE_NS: u64 = 10_000_000_000;

/// A viewer sent a query of a type that its protocol does not have.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("it sent query type {0}, which Tracy does not have")]
pub struct UnknownQuery(u8);

/// A stream makes all the bytes that answer a viewer's hello.
///
/// In a loop: pass what arrived to [`receive`](Self::receive), call [`advance`](Self::advance),
/// send [`output`](Self::output) and [`consume`](Self::consume) what was sent, until
/// [`is_done`](Self::is_done). A stream that is not consumed stops reading the recording, and its
/// viewer is later told what it missed.
pub struct Stream {
    /// This is `None` once all events are in the output.
    cursor: Option<MergedCursor>,
    timeline: Timeline,
    lanes: HashMap<LaneId, LaneTranslator>,
    shared: Shared,
    answers: Answers,
    input: Vec<u8>,
    next_keep_alive: Time,
    next_omission_update: Time,
    is_terminated: bool,
    is_done: bool,
}

impl Stream {
    pub fn new(recording: Recording, version: Version, sources: Sources) -> Self {
        let first = start::first_time(&recording) as Ticks;
        let mut handshake = vec![HandshakeStatus::Welcome as u8];
        let first_frame = start::first_frame_time(&recording, first);
        let welcome = welcome(recording.info(), first, first_frame);
        welcome.encode(version, &mut handshake);
        let mut out = Output::new(FrameWriter::after(handshake, version), first, first_frame);
        let cpus = recording
            .info()
            .cpus
            .iter()
            .filter(|cpu| cpu.id <= u8::MAX.into());
        for cpu in BTreeMap::from_iter(cpus.map(|cpu| (cpu.id, cpu))).into_values() {
            out.send(Item::CpuTopology {
                package: cpu.package,
                die: cpu.die,
                core: cpu.core,
                cpu: cpu.id,
            });
        }
        Self {
            cursor: Some(
                recording
                    .cursor()
                    .merged()
                    .nested()
                    .with_zones_until_crash(),
            ),
            timeline: Timeline::new(recording, out),
            lanes: HashMap::default(),
            shared: Shared {
                zones: ZoneSender::default(),
                scheduler: Scheduler::default(),
                samples: SampleQueue::new(welcome.sampling_period as u64),
            },
            answers: Answers::new(sources),
            input: Vec::new(),
            next_keep_alive: 0,
            next_omission_update: 0,
            is_terminated: false,
            is_done: false,
        }
    }

    pub fn wants_input(&self) -> bool {
        self.input.len() < MAX_INPUT_SIZE
    }

    pub fn receive(&mut self, bytes: &[u8]) {
        self.input.extend_from_slice(bytes);
    }

    /// Does a bounded amount of work at the time `now` of the recording's clock. Returns whether
    /// more could be done at once.
    pub fn advance(&mut self, now: Time) -> Result<bool, UnknownQuery> {
        if !self.has_room() || self.is_done {
            return Ok(false);
        }
        let live_now = (!self.timeline.recording.is_finished()).then_some(now);
        let has_queries = self.answer_queries(live_now)?;
        self.answers.retry(live_now, &mut self.timeline);
        let has_events = self.read_events(live_now);
        if self.cursor.is_some() {
            let is_due = self.next_omission_update <= now;
            if is_due {
                self.next_omission_update = now + OMISSION_UPDATE_NS;
            }
            self.report_omissions(is_due);
        }
        if self.has_ended() && !self.is_terminated && self.timeline.nameless_frame_sets.is_empty() {
            self.is_terminated = true;
            self.timeline.out.send(Item::Terminate);
        }
        if self.next_keep_alive <= now {
            self.next_keep_alive = now + KEEP_ALIVE_NS;
            self.timeline.out.send(Item::KeepAlive);
        }
        self.timeline.out.writer.flush();
        Ok(has_queries || has_events)
    }

    pub fn output(&self) -> &[u8] {
        self.timeline.out.writer.output()
    }

    pub fn consume(&mut self, len: usize) {
        self.timeline.out.writer.consume(len);
    }

    /// Whether every event is in the output or was sent.
    pub fn has_ended(&self) -> bool {
        self.cursor.is_none()
    }

    /// Whether the viewer has said that it wants no more.
    pub fn is_done(&self) -> bool {
        self.is_done
    }

    /// What this viewer was not shown, a line for each cause.
    pub fn omissions(&self) -> impl Iterator<Item = String> {
        self.timeline.out.omissions.totals()
    }

    pub fn has_room(&self) -> bool {
        self.output().len() < MAX_OUTPUT_SIZE
    }

    /// Answers queries while there is room, and returns whether any are left.
    fn answer_queries(&mut self, now: Option<Time>) -> Result<bool, UnknownQuery> {
        let version = self.timeline.out.writer.version();
        let mut answered = 0;
        while self.has_room()
            && let Some(packet) = self.input[answered..].first_chunk()
        {
            match Query::decode(version, packet).ok_or(UnknownQuery(packet[0]))? {
                Query::Terminate | Query::Disconnect => self.is_done = true,
                query => self.answers.handle(query, now, &mut self.timeline),
            }
            answered += Query::SIZE;
        }
        self.input.drain(..answered);
        Ok(self.input.len() >= Query::SIZE)
    }

    /// Translates events while there is room, and returns whether any are left.
    fn read_events(&mut self, now: Option<Time>) -> bool {
        for _ in 0..BATCHES_PER_TURN {
            while self.has_room() && self.shared.samples.send_next(&mut self.timeline) {}
            if !self.has_room() {
                break;
            }
            if crashes::show_next(&mut self.timeline) {
                continue;
            }
            let t = &mut self.timeline;
            let (lanes, shared) = (&mut self.lanes, &mut self.shared);
            let mut visit = |batch: &Batch| translate(batch, lanes, shared, t);
            match self.cursor.as_mut().map(|it| it.read(now, &mut visit)) {
                Some(Status::Busy) => {}
                Some(_) if t.crashes.catch_up(&t.recording) => {}
                Some(Status::Idle) | None => return false,
                Some(Status::Finished) => {
                    self.cursor = None;
                    self.report_omissions(true);
                    return false;
                }
            }
        }
        self.cursor.is_some()
    }

    fn report_omissions(&mut self, updates: bool) {
        for line in self.timeline.out.omissions.take_unreported(updates) {
            self.timeline
                .say(self.timeline.out.latest, Severity::Warning, &line);
        }
    }
}

fn translate(
    batch: &Batch,
    lanes: &mut HashMap<LaneId, LaneTranslator>,
    shared: &mut Shared,
    t: &mut Timeline,
) {
    let lane = (lanes.entry(batch.lane)).or_insert_with(|| LaneTranslator::new(batch, t));
    lane.handle_all(&batch.events, shared, t);
    // tracyd's own track entered a fiber only to open or close that fiber's zones.
    t.threads.leave_fiber(TrackId::DAEMON, 0, &mut t.out);
    if batch.origin == Origin::End
        && let Some(lane) = lanes.remove(&batch.lane)
    {
        lane.end(t);
    }
}

fn welcome(info: &SessionInfo, first: Ticks, first_frame: Ticks) -> Welcome {
    let epoch = (info.start_unix_ns / 1_000_000_000).max(1);
    Welcome {
        timer_mul: 1.0,
        init_begin: first,
        init_end: first_frame,
        resolution: 1,
        epoch,
        // The viewer prefers its own copy of a source file that is older than this.
        exec_time: epoch,
        pid: info.pid.into(),
        sampling_period: info.sampling_period_ns.clamp(1, u32::MAX.into()) as i64,
        // From protocol 82, a viewer asks for source files only with this.
        flags: WelcomeFlags::CODE_TRANSFER,
        cpu_arch: match info.arch {
            Arch::X86_64 => CpuArch::X86_64,
            Arch::Aarch64 => CpuArch::ARM64,
            Arch::Other => CpuArch::UNKNOWN,
        },
        program_name: info.name.clone(),
        host_info: info.host.clone(),
        ..Welcome::default()
    }
}

//! The viewer's threads. Each lifetime of a thread, and each fiber, gets a track with an id of its
//! own, until the viewer has no room for more.

use std::collections::BTreeSet;
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use foldhash::HashMap;
use tracyd_protocol::Item;
use tracyd_recording::{LaneId, Process, ProcessId, Recording, Thread, ThreadId, ThreadKind};

use super::names::UNKNOWN;
use super::omissions::Omission;
use super::output::{Output, Ticks};

// The viewer numbers threads in 16 bits, which these three limits share with a placeholder for each
// CPU. Further threads of the session share tracks, further foreign threads are shown as the
// placeholder, and both are counted.
const MAX_OWN_TRACKS: usize = 60_000;
const MAX_FOREIGN_TRACKS: usize = 5_000;
/// Threads past the limit share this many tracks, and fibers as many again.
/// A zone that would overlap another thread's on a shared track is left out.
const SHARED_TRACKS: u32 = 128;
/// Threads first show in about the order of their ids, so the latest are enough to remember.
const MAX_REMEMBERED: usize = 1 << 16;
/// Above every id that Linux gives a thread.
const FIRST_MADE_UP_TID: u32 = 1 << 30;
const PAST_THE_LIMIT: &str = "[past the viewer's limit of threads]";

/// The index of a track in [`Tracks`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TrackId(u32);

impl TrackId {
    /// Holds tracyd's messages, and carries the fibers that no thread does.
    pub const DAEMON: Self = Self(0);
    /// Stands for the users of a lock that has too many.
    pub const LOCK_USERS: Self = Self(1);
}

/// A track is what the viewer takes for one thread or fiber.
#[derive(Default)]
pub struct Track {
    /// The id on the wire.
    pub tid: u32,
    /// This is `None` for a track that stands for no single thread.
    thread: Option<(ThreadId, ProcessId)>,
    first_name: Arc<str>,
    /// Its process as it was first seen, unless that is the session's first.
    other_process: Option<Process>,
    /// When the stream first named it.
    pub born: Ticks,
    is_fiber: bool,
    /// The thread that runs this fiber, or the fiber that this thread runs.
    partner: Option<TrackId>,
    /// The lane that last made this thread enter a fiber.
    fiber_lane: Option<LaneId>,
    /// The group of a fiber, or that of a thread until the viewer knows the thread and can be told.
    pub group: Option<i32>,
    pub is_known: bool,

    pub open_zones: u32,
    /// The depth of each open zone that has text, and a hash of all that text.
    pub zone_texts: Vec<(u32, u64)>,
    /// The thread that the open zones belong to, which matters on a shared track.
    pub zone_owner: Option<ThreadId>,
    /// The latest begin or end of a zone, or of a fiber's turn.
    pub zone_time: Ticks,
    pub sample_time: Ticks,
    /// When it last got a CPU.
    pub run_start: Ticks,
    /// Its latest switch or wake-up.
    pub schedule_time: Ticks,
}

/// The tracks of one viewer.
pub struct Tracks {
    tracks: Vec<Track>,
    by_thread: HashMap<ThreadId, TrackId>,
    by_tid: HashMap<u32, TrackId>,
    shared: HashMap<(bool, u32), TrackId>,
    /// Each CPU has a placeholder for the threads of other programs that find no room.
    placeholders: HashMap<u8, TrackId>,
    first_process: Option<ProcessId>,
    recent: Option<(ThreadId, TrackId)>,
    own: usize,
    foreign: usize,
    /// The latest threads that found no room, so that each is counted once.
    sharing: BTreeSet<ThreadId>,
}

impl Index<TrackId> for Tracks {
    type Output = Track;

    fn index(&self, id: TrackId) -> &Track {
        &self.tracks[id.0 as usize]
    }
}

impl IndexMut<TrackId> for Tracks {
    fn index_mut(&mut self, id: TrackId) -> &mut Track {
        &mut self.tracks[id.0 as usize]
    }
}

impl Default for Tracks {
    fn default() -> Self {
        let mut threads = Self {
            tracks: Vec::new(),
            by_thread: HashMap::default(),
            by_tid: HashMap::default(),
            shared: HashMap::default(),
            placeholders: HashMap::default(),
            first_process: None,
            recent: None,
            own: 0,
            foreign: 0,
            sharing: BTreeSet::new(),
        };
        for name in ["tracyd", "[other users of locks]"] {
            threads.add(Track {
                first_name: name.into(),
                ..Track::default()
            });
        }
        threads
    }
}

impl Tracks {
    /// The track for a thread's events.
    #[inline]
    pub fn track(&mut self, id: ThreadId, recording: &Recording, out: &mut Output) -> TrackId {
        match self.recent {
            Some((recent, track)) if recent == id => track,
            _ => {
                let track = self
                    .find(id, recording, out)
                    .unwrap_or_else(|| self.share(id, false, out));
                self.recent = Some((id, track));
                track
            }
        }
    }

    /// The thread that does an event's work: for a fiber, the one that runs it.
    pub fn actor(&mut self, id: ThreadId, recording: &Recording, out: &mut Output) -> TrackId {
        let track = self.track(id, recording, out);
        if self[track].is_fiber {
            self[track].partner.unwrap_or(TrackId::DAEMON)
        } else {
            track
        }
    }

    /// Where the viewer shows what a thread does now.
    pub fn or_its_fiber(&self, track: TrackId) -> TrackId {
        let fiber = self[track].partner.filter(|_| !self[track].is_fiber);
        fiber.unwrap_or(track)
    }

    /// The track for a thread on `cpu`.
    pub fn scheduled(
        &mut self,
        id: ThreadId,
        cpu: u8,
        recording: &Recording,
        out: &mut Output,
    ) -> Option<TrackId> {
        let track = self.find(id, recording, out).unwrap_or_else(|| {
            out.omissions.count(Omission::ForeignThreads);
            self.placeholder(cpu)
        });
        (!self[track].is_fiber).then_some(track)
    }

    /// The track for a thread that is woken, unless a placeholder stands for it.
    pub fn woken(
        &mut self,
        id: ThreadId,
        recording: &Recording,
        out: &mut Output,
    ) -> Option<TrackId> {
        self.find(id, recording, out)
            .filter(|&track| !self[track].is_fiber)
    }

    fn placeholder(&mut self, cpu: u8) -> TrackId {
        if let Some(&track) = self.placeholders.get(&cpu) {
            return track;
        }
        let track = self.add(Track {
            first_name: PAST_THE_LIMIT.into(),
            ..Track::default()
        });
        self.placeholders.insert(cpu, track);
        track
    }

    /// The process of a thread that has `track`, unless that is the session's first.
    pub fn other_process(
        &mut self,
        id: ThreadId,
        track: TrackId,
        recording: &Recording,
    ) -> Option<ProcessId> {
        if let Some((_, process)) = self[track].thread {
            return self[track].other_process.as_ref().map(|_| process);
        }
        let process = recording.thread(id)?.process;
        (!self.is_first_process(process, recording)).then_some(process)
    }

    /// A later process may get the first one's pid. The crash monitor's recording names no first
    /// process.
    fn is_first_process(&mut self, id: ProcessId, recording: &Recording) -> bool {
        (recording.process(id)).is_none_or(|process| {
            [0, process.pid].contains(&recording.info().pid)
                && *self.first_process.get_or_insert(id) == id
        })
    }

    /// Returns `None` for a foreign thread that finds no room.
    fn find(&mut self, id: ThreadId, recording: &Recording, out: &mut Output) -> Option<TrackId> {
        if let Some(&track) = self.by_thread.get(&id) {
            return Some(track);
        }
        let thread = recording.thread(id);
        let kind = thread
            .as_ref()
            .map_or(ThreadKind::Profiled, |thread| thread.kind);
        let is_fiber = kind == ThreadKind::Fiber;
        match kind {
            ThreadKind::Foreign if self.foreign == MAX_FOREIGN_TRACKS => return None,
            ThreadKind::Foreign => self.foreign += 1,
            _ if self.own == MAX_OWN_TRACKS => return Some(self.share(id, is_fiber, out)),
            _ => self.own += 1,
        }
        let mut track = Track {
            first_name: UNKNOWN.into(),
            born: out.latest,
            is_fiber,
            ..Track::default()
        };
        if let Some(Thread {
            process, tid, name, ..
        }) = thread
        {
            (track.thread, track.tid, track.first_name) = (Some((id, process)), tid, name);
        }
        let process = track
            .thread
            .and_then(|(_, process)| recording.process(process));
        if let Some((_, id)) = track.thread {
            let is_other = kind == ThreadKind::Foreign || !self.is_first_process(id, recording);
            track.other_process = process.clone().filter(|_| is_other);
        }
        let track = self.add(track);
        self.by_thread.insert(id, track);
        if let Some(process) = process.filter(|_| !is_fiber) {
            out.send(Item::TidToPid {
                tid: self[track].tid.into(),
                pid: process.pid.into(),
            });
        }
        Some(track)
    }

    fn share(&mut self, id: ThreadId, is_fiber: bool, out: &mut Output) -> TrackId {
        if self.sharing.insert(id)
            && (self.sharing.len() <= MAX_REMEMBERED || self.sharing.pop_first() != Some(id))
        {
            out.omissions.count(Omission::Tracks);
        }
        let key = (is_fiber, id.0 % SHARED_TRACKS);
        if let Some(&track) = self.shared.get(&key) {
            return track;
        }
        let first_name = PAST_THE_LIMIT.into();
        let track = self.add(Track {
            first_name,
            is_fiber,
            ..Track::default()
        });
        self.shared.insert(key, track);
        track
    }

    /// A track keeps its thread's real id, unless an earlier thread had it.
    fn add(&mut self, mut track: Track) -> TrackId {
        let id = TrackId(self.tracks.len() as u32);
        if !(1..FIRST_MADE_UP_TID).contains(&track.tid) || self.by_tid.contains_key(&track.tid) {
            track.tid = FIRST_MADE_UP_TID + id.0;
        }
        self.by_tid.insert(track.tid, id);
        self.tracks.push(track);
        id
    }

    pub fn by_tid(&self, tid: u64) -> Option<&Track> {
        Some(&self[*self.by_tid.get(&tid.try_into().ok()?)?])
    }

    /// Makes the viewer put the zones that follow on `track`, which it does for a fiber only
    /// while a thread runs it, and for a thread only while it runs none.
    #[inline]
    pub fn select(&mut self, track: TrackId, time: Ticks, out: &mut Output) {
        let thread = match self[track] {
            Track {
                is_fiber: false,
                partner: None,
                ..
            } => track,
            Track {
                is_fiber: true,
                partner: Some(thread),
                ..
            } => thread,
            Track {
                is_fiber: true,
                partner: None,
                ..
            } => {
                self.enter_fiber(TrackId::DAEMON, track, time, out);
                TrackId::DAEMON
            }
            Track {
                is_fiber: false,
                partner: Some(_),
                ..
            } => {
                // Earlier zones of the fiber may still come, so its time must not move on.
                self.leave_fiber(track, 0, out);
                track
            }
        };
        out.switch_to(self[thread].tid);
    }

    /// Call after an event that makes the viewer know `track`.
    #[inline]
    pub fn introduced(&mut self, track: TrackId, out: &mut Output) {
        let track = &mut self[track];
        track.is_known = true;
        if !track.is_fiber
            && let Some(group) = track.group.take()
        {
            out.send(Item::ThreadGroupHint {
                thread: track.tid,
                group,
            });
        }
    }

    /// Takes effect when the fiber is first entered.
    pub fn set_fiber_group(&mut self, fiber: TrackId, group: i32) {
        if self[fiber].is_fiber {
            self[fiber].group = Some(group);
        }
    }

    /// Makes a thread enter a fiber, or with `None`, leave one. A client and the probes each have
    /// their own fibers, and their switches are not in order with each other. So one lane's switch
    /// never sets the time of the other's fiber.
    pub fn switch_fiber(
        &mut self,
        lane: LaneId,
        thread: TrackId,
        fiber: Option<TrackId>,
        time: Ticks,
        out: &mut Output,
    ) -> Option<()> {
        let is_own = self[thread].fiber_lane.is_none_or(|it| it == lane);
        let Some(fiber) = fiber else {
            return is_own.then(|| self.leave_fiber(thread, time, out))?;
        };
        if !is_own {
            self.leave_fiber(thread, 0, out);
        }
        self[thread].fiber_lane = Some(lane);
        self.enter_fiber(thread, fiber, time, out)
    }

    fn enter_fiber(
        &mut self,
        thread: TrackId,
        fiber: TrackId,
        time: Ticks,
        out: &mut Output,
    ) -> Option<()> {
        out.paired((self[fiber].is_fiber && !self[thread].is_fiber).then_some(()))?;
        self.leave_fiber(thread, time, out);
        self.leave_fiber(fiber, time, out);
        self[thread].partner = Some(fiber);
        self[fiber].partner = Some(thread);
        let tid = self[thread].tid;
        let fiber = &mut self[fiber];
        fiber.zone_time = fiber.zone_time.max(time);
        out.switch_to(tid);
        out.send(Item::FiberEnter {
            time: fiber.zone_time,
            fiber: fiber.tid.into(),
            thread: tid,
            group: fiber.group.unwrap_or(0),
        });
        self.introduced(thread, out);
        Some(())
    }

    /// Parts a thread from its fiber, given either.
    pub fn leave_fiber(&mut self, track: TrackId, time: Ticks, out: &mut Output) -> Option<()> {
        let partner = self[track].partner.take()?;
        self[partner].partner = None;
        let (thread, fiber) = if self[track].is_fiber {
            (partner, track)
        } else {
            (track, partner)
        };
        self[fiber].zone_time = self[fiber].zone_time.max(time);
        out.switch_to(self[thread].tid);
        out.send(Item::FiberLeave {
            time: self[fiber].zone_time,
            thread: self[thread].tid,
        });
        Some(())
    }
}

impl Track {
    /// Its thread's latest name.
    pub fn name(&self, recording: &Recording) -> Arc<str> {
        let thread = self.thread.and_then(|(thread, _)| recording.thread(thread));
        thread.map_or_else(|| self.first_name.clone(), |thread| thread.name)
    }

    /// Its name on the timeline, where nothing else tells whose thread it is.
    pub fn title(&self, recording: &Recording) -> Arc<str> {
        let (name, program) = (self.name(recording), self.process_name(recording));
        match &self.other_process {
            None | Some(Process { pid: 0, .. }) => name,
            Some(Process { pid, .. }) if name == program => format!("{name} ({pid})").into(),
            Some(Process { pid, .. }) => format!("{name} ({program} {pid})").into(),
        }
    }

    pub fn process_name(&self, recording: &Recording) -> Arc<str> {
        let process = self
            .thread
            .and_then(|(_, process)| recording.process(process));
        let process = process.or_else(|| self.other_process.clone());
        process.map_or_else(|| UNKNOWN.into(), |process| process.name)
    }

    pub fn may_be_renamed(&self) -> bool {
        self.thread.is_some() && !self.is_fiber
    }
}

//! How long threads ran, queued for a CPU and were blocked, and on what.

use std::cmp::Reverse;
use std::sync::Arc;

use foldhash::HashMap;
use serde::Serialize;
use tracyd_recording::{
    Event, Hold, LaneId, Origin, Recording, StackId, TaskState, ThreadId, ThreadKind, Time,
};

use crate::add;
use crate::names::{FrameLine, UNKNOWN, frame_lines, thread_name};

/// The most groups of waits that a report lists, and the most frames of each.
const MAX_WAITS: usize = 1000;
const MAX_WAIT_FRAMES: usize = 8192;

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct ThreadTimes {
    pub pid: u32,
    pub tid: u32,
    pub name: Arc<str>,
    pub samples: u64,
    /// How often it left a CPU.
    pub switches: u64,
    pub running_ns: u64,
    pub ready_ns: u64,
    pub blocked_ns: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Wait {
    pub thread: Arc<str>,
    pub tid: u32,
    /// A thread's name, `[interrupt]`, or empty when no wake-up was seen.
    pub waker: Arc<str>,
    pub count: u64,
    pub total_ns: u64,
    /// Empty for the waits that have no stack.
    pub frames: Vec<FrameLine>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Waker {
    Unseen,
    Interrupt,
    Thread(ThreadId),
}

#[derive(Clone, Copy, Default)]
enum Activity {
    #[default]
    Unknown,
    Running,
    Ready,
    Blocked(Option<StackId>),
}

impl From<TaskState> for Activity {
    fn from(state: TaskState) -> Self {
        match state {
            TaskState::Ready => Self::Ready,
            TaskState::Dead => Self::Unknown,
            _ => Self::Blocked(None),
        }
    }
}

#[derive(Default)]
struct Track {
    times: ThreadTimes,
    activity: Activity,
    since: Time,
    lane: Option<LaneId>,
}

#[derive(Default)]
struct WaitTotal {
    count: u64,
    total_ns: u64,
}

pub(crate) struct Scheduling {
    tracks: HashMap<ThreadId, Track>,
    waits: HashMap<(ThreadId, Waker, Option<StackId>), WaitTotal>,
    /// The time of each lane's last change.
    last_times: HashMap<LaneId, Time>,
    hold: Hold,
    held_stacks: foldhash::HashSet<StackId>,
}

impl Scheduling {
    pub fn new(recording: &Recording) -> Self {
        Self {
            tracks: HashMap::default(),
            waits: HashMap::default(),
            last_times: HashMap::default(),
            hold: recording.empty_hold(),
            held_stacks: Default::default(),
        }
    }

    /// Lists the thread, whether or not it is ever switched.
    pub fn note_thread(&mut self, thread: ThreadId) {
        self.track(thread);
    }

    fn track(&mut self, thread: ThreadId) -> &mut Track {
        self.tracks.entry(thread).or_insert_with(|| {
            self.hold.add(thread);
            Track::default()
        })
    }

    pub fn add(&mut self, lane: LaneId, origin: Origin, event: &Event) {
        match *event {
            Event::ThreadStart {
                time,
                thread,
                state,
            } => self.change(lane, thread, time, state.into(), Waker::Unseen),
            Event::Switch {
                time,
                from,
                to,
                state,
                ..
            } => {
                if let Some(thread) = from {
                    let is_real = origin == Origin::Recorded;
                    self.track(thread).times.switches += u64::from(is_real);
                    let next = if is_real {
                        state.into()
                    } else {
                        Activity::Unknown
                    };
                    self.change(lane, thread, time, next, Waker::Unseen);
                }
                if let Some(thread) = to {
                    self.change(lane, thread, time, Activity::Running, Waker::Unseen);
                }
            }
            Event::Wakeup {
                time,
                thread,
                waker,
                ..
            } => {
                waker.inspect(|&waker| self.note_thread(waker));
                if let Activity::Blocked(_) | Activity::Unknown = self.track(thread).activity {
                    let waker = waker.map_or(Waker::Interrupt, Waker::Thread);
                    self.change(lane, thread, time, Activity::Ready, waker);
                }
            }
            Event::WaitStack { thread, stack, .. } => {
                if self.held_stacks.insert(stack) {
                    self.hold.add(stack);
                }
                if let Activity::Blocked(slot) = &mut self.track(thread).activity {
                    *slot = Some(stack);
                }
            }
            Event::Loss { .. } if origin == Origin::Gap => self.forget(lane),
            _ => {}
        }
    }

    fn change(&mut self, lane: LaneId, thread: ThreadId, time: Time, next: Activity, by: Waker) {
        self.last_times.insert(lane, time);
        let track = self.track(thread);
        let elapsed = time.saturating_sub(track.since);
        let previous = std::mem::replace(&mut track.activity, next);
        (track.since, track.lane) = (time, Some(lane));
        match previous {
            Activity::Unknown => {}
            Activity::Running => add(&mut track.times.running_ns, elapsed),
            Activity::Ready => add(&mut track.times.ready_ns, elapsed),
            Activity::Blocked(stack) => {
                add(&mut track.times.blocked_ns, elapsed);
                let wait = self.waits.entry((thread, by, stack)).or_default();
                wait.count += 1;
                add(&mut wait.total_ns, elapsed);
            }
        }
    }

    /// What the lane's threads did while its events are missing is not guessed.
    fn forget(&mut self, lane: LaneId) {
        if let Some(&time) = self.last_times.get(&lane) {
            self.stop_tracks(time, |it| it == lane);
            self.last_times.remove(&lane);
        }
    }

    fn stop_tracks(&mut self, time: Time, is_on: impl Fn(LaneId) -> bool) {
        let tracks = self.tracks.iter();
        let stopping = tracks.filter_map(|(&thread, track)| Some((thread, track.lane?)));
        for (thread, lane) in stopping.filter(|&(_, it)| is_on(it)).collect::<Vec<_>>() {
            self.change(lane, thread, time, Activity::Unknown, Waker::Unseen);
        }
    }

    /// Returns the profiled threads, their longest waits, and how many groups were left out.
    pub fn finish(
        mut self,
        recording: &Recording,
        samples: &HashMap<ThreadId, u64>,
    ) -> (Vec<ThreadTimes>, Vec<Wait>, u64) {
        self.stop_tracks(recording.end_time(), |_| true);
        samples.keys().for_each(|&thread| self.note_thread(thread));
        let is_profiled =
            |id| (recording.thread(id)).is_none_or(|thread| thread.kind == ThreadKind::Profiled);
        let tid = |id| recording.thread(id).map_or(0, |thread| thread.tid);

        let mut tracks: Vec<_> = self.tracks.into_iter().collect();
        tracks.retain(|&(id, _)| is_profiled(id));
        tracks.sort_unstable_by_key(|&(id, _)| id);
        let threads = tracks.into_iter().map(|(id, track)| {
            let thread = recording.thread(id);
            let process = (thread.as_ref()).and_then(|it| recording.process(it.process));
            ThreadTimes {
                pid: process.map_or(0, |process| process.pid),
                tid: tid(id),
                name: thread.map_or_else(|| UNKNOWN.into(), |thread| thread.name),
                samples: samples.get(&id).copied().unwrap_or(0),
                ..track.times
            }
        });

        let mut waits: Vec<_> = self.waits.into_iter().collect();
        waits.retain(|&((thread, ..), _)| is_profiled(thread));
        waits.sort_unstable_by_key(|(key, total)| (Reverse(total.total_ns), *key));
        let omitted = waits.len().saturating_sub(MAX_WAITS) as u64;
        let longest = waits.into_iter().take(MAX_WAITS);
        let waits = longest.map(|((thread, waker, stack), total)| Wait {
            thread: thread_name(recording, thread),
            tid: tid(thread),
            waker: match waker {
                Waker::Unseen => Arc::default(),
                Waker::Interrupt => "[interrupt]".into(),
                Waker::Thread(waker) => thread_name(recording, waker),
            },
            count: total.count,
            total_ns: total.total_ns,
            frames: stack.map_or(Vec::new(), |stack| stack_lines(recording, stack)),
        });
        (threads.collect(), waits.collect(), omitted)
    }
}

fn stack_lines(recording: &Recording, stack: StackId) -> Vec<FrameLine> {
    let frames = recording.stack(stack).map(|it| it.frames);
    let frames = frames.unwrap_or_default();
    let lines = frames.iter().flat_map(|&it| frame_lines(recording, it));
    lines.take(MAX_WAIT_FRAMES).collect()
}

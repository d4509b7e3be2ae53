//! Each bad stream must be rejected for its own reason.

use items::*;
use tracyd_protocol::Item::{self, *};
use tracyd_protocol::{
    Encoder, FrameMarkKind, FrameWriter, HandshakeStatus, KeyedString, OnDemand, PlotValue, Query,
    Version, Welcome, WelcomeFlags,
};

use super::rejection::Checked;
use super::strict::StrictViewer;
use crate::PROTOCOLS;

const BEGIN: Item = zone(20, 1);
const STACK: Item = CallstackPayload(&[[1, 0, 0, 0, 0, 0, 0, 0]]);
#[rustfmt::skip]
const LOCK: Item = LockAnnounce { id: 1, time: 0, location: 1, shared: false };
#[rustfmt::skip]
const GPU: Item = GpuNewContext { cpu_time: 0, gpu_time: 0, thread: 9, period: 1.0, context: 0, calibrated: false, api: 1 };

#[rustfmt::skip]
mod items {
    use super::*;

    pub const fn zone(time: i64, location: u64) -> Item<'static> { ZoneBegin { time, location, callstack: false } }
    pub fn frame(time: i64, kind: FrameMarkKind) -> Item<'static> { FrameMark { time, name: 1, kind } }
    pub fn wait(time: i64, thread: u32) -> Item<'static> { LockWait { thread, id: 1, time, shared: false } }
    pub fn alloc(time: i64, address: u64) -> Item<'static> { MemAlloc { time, thread: 1, address, size: 1, named: false, callstack: false } }
    pub fn free(time: i64, address: u64) -> Item<'static> { MemFree { time, thread: 1, address, named: false, callstack: false } }
    pub fn gpu_begin(query: u16) -> Item<'static> { GpuZoneBegin { time: 1, thread: 9, query, context: 0, location: Some(1), callstack: false, serial: false } }
    pub fn sample(time: i64) -> Item<'static> { CallstackSample { time, thread: 1, at_switch: false } }
    pub fn switch(time: i64, cpu: u8, old_thread: u32, new_thread: u32) -> Item<'static> { ContextSwitch { time, old_thread, new_thread, cpu, reason: 100, state: 104, previous_c_state: 0, new_priority: 0, old_priority: 0 } }
    pub fn thread_name(id: u64) -> Item<'static> { String { kind: KeyedString::ThreadName, id, text: b"name" } }
}

/// A viewer in memory, and a client that sends what it is told to.
struct Pair {
    viewer: StrictViewer,
    client: FrameWriter,
}

impl Pair {
    fn new(viewer: StrictViewer, flags: WelcomeFlags) -> Self {
        let mut handshake = vec![HandshakeStatus::Welcome as u8];
        let welcome = Welcome {
            timer_mul: 1.0,
            init_end: 1,
            sampling_period: 1,
            flags,
            ..Welcome::default()
        };
        welcome.encode(viewer.version, &mut handshake);
        if flags.contains(WelcomeFlags::ON_DEMAND) {
            let (frames, current_time) = (0, welcome.init_end);
            OnDemand {
                frames,
                current_time,
            }
            .encode(&mut handshake);
        }
        let client = FrameWriter::after(handshake, viewer.version);
        let mut pair = Self { viewer, client };
        pair.viewer.take_output();
        pair
    }

    fn plain(protocol: u32) -> Self {
        Self::new(StrictViewer::new(protocol), WelcomeFlags::default())
    }

    /// Sends one frame, and returns the queries that it draws.
    fn send(&mut self, items: &[Item]) -> Checked<Vec<Query>> {
        items
            .iter()
            .for_each(|item| self.client.push(item).unwrap());
        self.client.flush();
        let fed = self.viewer.feed(self.client.output());
        self.client.consume(usize::MAX);
        let version: Version = self.viewer.version;
        let output = self.viewer.take_output();
        let packets = output.as_chunks().0.iter();
        fed.map(|()| {
            packets
                .map(|p| Query::decode(version, p).unwrap())
                .collect()
        })
    }
}

/// The last item, and no earlier one, must be rejected by every version that has it.
#[track_caller]
fn rejects(items: &[Item], reason: &str) {
    let (last, before) = items.split_last().unwrap();
    for protocol in PROTOCOLS {
        let mut pair = Pair::plain(protocol);
        if Encoder::new(pair.viewer.version)
            .encode(last, &mut Vec::new())
            .is_ok()
        {
            pair.send(before).unwrap();
            let rejection = pair.send(&[*last]).unwrap_err();
            assert!(rejection.0.contains(reason), "{rejection}");
        }
    }
}

#[test]
fn rejects_a_welcome_that_leaves_the_latest_time_at_zero() {
    let (mut viewer, mut handshake) = (StrictViewer::new(76), vec![HandshakeStatus::Welcome as u8]);
    let welcome = Welcome {
        timer_mul: 1.0,
        ..Welcome::default()
    };
    welcome.encode(viewer.version, &mut handshake);
    assert!(
        viewer
            .feed(&handshake)
            .unwrap_err()
            .0
            .contains("takes no time")
    );
}

#[test]
#[rustfmt::skip]
fn rejects_bad_zones_and_payloads() {
    rejects(&[ZoneEnd { time: 1 }], "no zone is open");
    rejects(&[ZoneValue { value: 1 }], "no zone is open");
    rejects(&[BEGIN, ThreadContext { thread: 2 }, ZoneEnd { time: 30 }], "no zone is open");
    rejects(&[BEGIN, ZoneEnd { time: 19 }], "ends before it begins");
    rejects(&[BEGIN, ZoneValidation { id: 5 }, ZoneEnd { time: 30 }], "not the innermost");
    rejects(&[zone(1 << 47, 1)], "off the timeline");
    rejects(&[zone(-1, 1)], "off the timeline");
    rejects(&[zone(1, 0)], "the id 0");
    rejects(&[BEGIN, ZoneText], "no string precedes");
    rejects(&[AppInfo { time: 1 }], "no string precedes");
    rejects(&[SingleString(b"a"), SingleString(b"b")], "a string was never used");
    rejects(&[ZoneBeginAlloc { time: 1, callstack: false }], "no source location precedes");
    rejects(&[ZoneBegin { time: 1, location: 1, callstack: true }], "no stack is parked");
    rejects(&[STACK, Callstack, STACK, Callstack], "parked stack was never used");
    rejects(&[CallstackPayload(&[])], "a stack is empty");
    rejects(&[CallstackPayload(&[(1u64 << 63).to_le_bytes()])], "not canonical");
    rejects(&[FiberLeave { time: 1, thread: 1 }], "without being in one");
    rejects(&[ThreadGroupHint { thread: 1, group: 1 }], "unknown thread");
}

#[test]
#[rustfmt::skip]
fn rejects_bad_frames_and_plots() {
    use FrameMarkKind::*;
    rejects(&[frame(1, End)], "ends without a start");
    rejects(&[frame(1, Start), frame(2, End), frame(3, End)], "ends without a start");
    rejects(&[frame(1, Start), frame(2, Start)], "starts twice");
    rejects(&[frame(1, Continuous), frame(2, Start)], "mixes marks");
    rejects(&[frame(2, Continuous), frame(1, Continuous)], "back in time");
    let image = [FrameImageData(&[0; 8]), FrameImage { frame: 0, width: 4, height: 4, flip: false }];
    rejects(&[image, image].concat(), "two images");
    rejects(&[Plot { name: 1, time: 1, value: PlotValue::Double(f64::NAN) }], "non-finite");
    rejects(&[SysTime { time: 2, percent: 0.0 }, SysTime { time: 1, percent: 0.0 }], "back in time");
    rejects(&[frame(1, Continuous), Terminate], "before the names of the frame sets");
}

#[test]
#[rustfmt::skip]
fn rejects_bad_locks_and_memory() {
    rejects(&[wait(1, 1)], "not announced");
    rejects(&[LOCK, LOCK], "announced twice");
    rejects(&[LOCK, LockObtain { thread: 1, id: 1, time: 1, shared: false }], "without a wait");
    rejects(&[LOCK, LockRelease { id: 1, time: 1 }], "a free lock is released");
    rejects(&[LOCK, LockWait { thread: 1, id: 1, time: 1, shared: true }], "exclusive lock is shared");
    rejects(&[LOCK, LockMark { thread: 1, id: 1, location: 1 }], "never used");
    rejects(&[LOCK, wait(2, 1), wait(1, 2)], "back in time");
    rejects(&[free(1, 8)], "unknown address");
    rejects(&[alloc(1, 8), alloc(2, 8)], "allocated again");
    rejects(&[alloc(2, 8), free(1, 8)], "back in time");
    rejects(&[MemNamePayload { name: 1 }, alloc(1, 8)], "pool name was never used");
    rejects(&[MemDiscard { time: 1, thread: 1, name: 1, callstack: false }], "unknown pool");
}

#[test]
#[rustfmt::skip]
fn rejects_bad_gpu_and_scheduler_events() {
    rejects(&[gpu_begin(0)], "not created");
    rejects(&[GPU, GPU], "created twice");
    rejects(&[GPU, gpu_begin(0), gpu_begin(0)], "still busy");
    rejects(&[GPU, gpu_begin(0), GpuZoneEnd { time: 2, thread: 9, query: 1, context: 0, serial: false }], "no GPU zone is open");
    rejects(&[GPU, GpuTime { gpu_time: 1, query: 0, context: 0 }], "has no query");
    rejects(&[GPU, GpuCalibration { gpu_time: 1, cpu_time: 1, cpu_delta: 1, context: 0 }], "no calibration");
    rejects(&[sample(1)], "no stack precedes");
    rejects(&[STACK, sample(1), STACK, sample(1)], "do not advance");
    rejects(&[switch(1, 0, 0, 1), switch(2, 0, 2, 0)], "not on");
    rejects(&[switch(1, 0, 0, 1), switch(2, 1, 1, 0)], "not on");
    rejects(&[switch(1, 0, 0, 1), switch(2, 1, 0, 1)], "running thread");
    rejects(&[switch(1, 0, 0, 1), switch(5, 0, 1, 0), switch(4, 1, 0, 1)], "back in time");
    rejects(&[CpuTopology { package: 0, die: 0, core: 0, cpu: 0 }; 2], "described twice");
}

#[test]
fn rejects_what_exceeds_a_limit() {
    let locations: Vec<_> = (1..=32_766).map(|id| zone(1, id)).collect();
    rejects(&locations, "too many static source locations");
    let waits = (1..=65).map(|thread| wait(1, thread));
    let waits: Vec<_> = [LOCK].into_iter().chain(waits).collect();
    rejects(&waits, "too many threads use one lock");
    let threads = (1..=65_536).flat_map(|thread| [ThreadContext { thread }, BEGIN]);
    rejects(&Vec::from_iter(threads), "too many threads");
    let switches: Vec<_> = (1..=65_536).map(|id| switch(1, 0, id - 1, id)).collect();
    rejects(&switches, "too many scheduled threads");
}

#[test]
fn rejects_answers_that_were_not_asked_for() {
    for answer in [thread_name(1), AckNoop, AckSymbolCodeNotAvailable] {
        rejects(&[answer], "no open query");
    }
    let mut pair = Pair::plain(83);
    pair.send(&[alloc(1, 8)]).unwrap();
    pair.send(&[thread_name(1)]).unwrap();
    assert!(pair.send(&[thread_name(1)]).is_err());
}

#[test]
fn rejects_corrupt_frames() {
    let mut pair = Pair::plain(83);
    pair.send(&[]).unwrap();
    let rejection = pair.viewer.feed(&[2, 0, 0, 0, 0xff, 0xff]).unwrap_err();
    assert!(rejection.0.contains("LZ4"), "{rejection}");
}

#[test]
fn forgives_leading_ends_on_demand() {
    for protocol in PROTOCOLS {
        let mut pair = Pair::new(StrictViewer::new(protocol), WelcomeFlags::ON_DEMAND);
        pair.send(&[free(1, 8)]).unwrap();
        let ended = pair.send(&[frame(1, FrameMarkKind::End)]);
        assert_eq!(ended.is_ok(), protocol != 64);
    }
}

#[test]
fn spends_credits_on_urgent_queries_first() {
    let mut pair = Pair::new(StrictViewer::new(83).credits(1), WelcomeFlags::default());
    let asked = pair.send(&[STACK, sample(1)]).unwrap();
    assert_eq!(asked, [Query::ThreadString(1)]);
    assert_eq!(pair.send(&[KeepAlive]).unwrap(), []);
    let asked = pair.send(&[thread_name(1)]).unwrap();
    assert_eq!(asked, [Query::CallstackFrame(1)]);
}

#[test]
#[rustfmt::skip]
fn ends_when_all_is_answered_and_closed() {
    let location = SourceLocationPayload { color: 0, line: 1, function: b"f", file: b"a.c", name: b"" };
    let open = [location, ZoneBeginAlloc { time: 1, callstack: false }, Terminate];
    for ending in [ZoneEnd { time: 2 }, Crash] {
        let mut pair = Pair::plain(83);
        assert_eq!(pair.send(&open).unwrap(), [Query::ThreadString(0)]);
        assert_eq!(pair.send(&[thread_name(0)]).unwrap(), []);
        assert_eq!(pair.send(&[ending]).unwrap(), [Query::Terminate]);
        assert_eq!(pair.viewer.finish().unwrap().counts.zones, 1);
    }

    let mut pair = Pair::plain(83);
    pair.send(&open).unwrap();
    let rejection = pair.viewer.finish().unwrap_err();
    assert!(rejection.0.contains("ThreadString"), "{rejection}");
}

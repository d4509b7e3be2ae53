//! A merged cursor yields every event once, however many of the probes' events it must hold.

use tracyd_recording::*;

use crate::program::{add_process, add_thread, location, recording};

#[test]
#[rustfmt::skip]
fn more_events_than_the_queue_holds_still_come_in_order_and_in_bounded_steps() {
    const CALLS: u64 = 300_000;
    let recording = recording(1 << 30);
    let process = add_process(&recording);
    let thread = add_thread(&recording, process, "main");
    let sources = [Source::Client { process, protocol: 83 }, Source::Probes { process }];
    let [mut client, mut probes] = sources.map(|source| recording.lane(source));
    let location = probes.intern_location(&location(1));
    let zone = |lane: &mut Lane, time| {
        lane.push(&Event::ZoneBegin { time, thread, location, stack: None });
        lane.push(&Event::ZoneEnd { time: time + 1, thread });
    };
    (0..CALLS).for_each(|call| zone(&mut probes, call * 1_000_000));
    [CALLS * 1_000_000 - 1_500_000, CALLS * 1_000_000].into_iter().for_each(|time| zone(&mut client, time));
    drop((client, probes));
    recording.finish().unwrap();

    let (mut cursor, mut status) = (recording.cursor().merged(), Status::Busy);
    let (mut times, mut ends) = (Vec::new(), 0);
    while status == Status::Busy {
        let before = times.len();
        status = cursor.read(None, &mut |batch| {
            times.extend(batch.events.iter().filter_map(Event::time));
            ends += u32::from(batch.origin == Origin::End);
        });
        assert!(times.len() - before < 10_000);
    }
    assert_eq!((status, times.len() as u64, ends), (Status::Finished, 2 * CALLS + 4, 2));
    assert!(times.is_sorted());
}

const NOW: Time = 1_000_000_000;

/// A live recording of a process with a client.
struct Live {
    recording: Recording,
    process: ProcessId,
    thread: ThreadId,
    client: Lane,
    cursor: MergedCursor,
}

impl Live {
    fn new() -> Self {
        let recording = recording(1 << 30);
        let process = add_process(&recording);
        Self {
            thread: add_thread(&recording, process, "main"),
            client: recording.lane(Source::Client {
                process,
                protocol: 83,
            }),
            cursor: recording.cursor().merged(),
            process,
            recording,
        }
    }

    fn probes(&self) -> Lane {
        let process = self.process;
        self.recording.lane(Source::Probes { process })
    }

    /// Reads for some steps, with `between` before each. Returns the begins of the zones.
    fn begins(&mut self, mut between: impl FnMut()) -> Vec<Time> {
        let mut times = Vec::new();
        for _ in 0..100 {
            between();
            self.cursor.read(Some(NOW), &mut |batch| {
                let begins =
                    (batch.events.iter()).filter(|it| matches!(it, Event::ZoneBegin { .. }));
                times.extend(begins.filter_map(Event::time));
            });
        }
        times
    }
}

#[rustfmt::skip]
fn write_zone(lane: &mut Lane, thread: ThreadId, time: Time) {
    let location = lane.intern_location(&location(1));
    lane.push(&Event::ZoneBegin { time, thread, location, stack: None });
    lane.push(&Event::ZoneEnd { time: time + 1, thread });
    lane.flush();
}

#[rustfmt::skip]
fn write_frame(lane: &mut Lane) {
    lane.push(&Event::Frame { time: NOW, set: None, mark: FrameMark::Start });
    lane.push(&Event::Frame { time: NOW, set: None, mark: FrameMark::End });
    lane.flush();
}

#[test]
fn a_client_does_not_wait_for_probes_that_have_had_no_zone() {
    let mut live = Live::new();
    let (mut frames, mut short) = (live.probes(), live.probes());
    write_frame(&mut frames);
    let location = short.intern_location(&location(1));
    short.push(&Event::Untimed { time: 1, location });
    drop(short);
    write_zone(&mut live.client, live.thread, NOW);
    assert_eq!(live.begins(|| ()), [NOW]);
}

#[test]
fn a_client_waits_for_a_lane_of_the_probes_that_is_empty_or_has_had_a_zone() {
    let mut live = Live::new();
    let mut probes = live.probes();
    for time in [NOW - 100, NOW] {
        write_zone(&mut live.client, live.thread, time);
        assert!(live.begins(|| ()).is_empty());
        write_zone(&mut probes, live.thread, time - 10);
        live.recording.advance_to(time + 1);
        assert_eq!(live.begins(|| ()), [time - 10, time]);
    }
}

#[test]
fn lanes_of_the_probes_that_are_never_idle_do_not_starve_a_client() {
    let mut live = Live::new();
    let mut probes = live.probes();
    let other = |_| {
        let process = add_process(&live.recording);
        live.recording.lane(Source::Probes { process })
    };
    let mut others = Vec::from_iter((0..10).map(other));
    write_zone(&mut live.client, live.thread, NOW);
    write_zone(&mut probes, live.thread, NOW - 10);
    live.recording.advance_to(NOW + 1);
    let begins = live.begins(|| others.iter_mut().for_each(write_frame));
    assert_eq!(begins, [NOW - 10, NOW]);
}

//! What a lane is given, a cursor yields.

use std::thread;
use std::time::Duration;

use proptest::prelude::*;
use tracyd_recording::*;

use crate::program::{self, Program};
use crate::reading::Reading;
use crate::runner;

const DEADLINE: Duration = Duration::from_secs(60);

#[test]
fn a_live_reader_gets_every_event_once_and_in_order() {
    let steps = prop::collection::vec((0..2usize, 0..300usize, 0..3usize), 1..160);
    let outcome = runner(8).run(&(any::<[u64; 2]>(), steps), |(seeds, steps)| {
        let recording = program::recording(1 << 30);
        // This makes chunks small, so that the reader is often within one as it is sealed.
        (recording.stream_to(tempfile::tempfile().unwrap(), MIN_FILE_SIZE)).unwrap();
        let mut programs = seeds.map(|seed| Program::new(&recording, seed));
        let mut reading = Reading::new(&recording);
        for (index, count, batches) in steps {
            programs[index].run(count);
            reading.read(batches);
        }
        reading.read(usize::MAX);
        for program in &programs {
            assert!(reading.recorded(program.lane.id()) == program.sent);
        }
        assert!(!reading.finished && reading.missed.is_empty());
        recording.finish().unwrap();
        reading.read(usize::MAX);
        assert!(reading.finished);
        assert_eq!(reading.accounted() as u64, recording.totals().events);
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn a_flush_wakes_a_waiting_reader_and_so_does_the_end() {
    let recording = program::recording(1 << 20);
    let mut cursor = recording.cursor();
    let mut lane = recording.lane(Source::Daemon);
    let (time, text) = (5000, "hello");
    lane.push(&Event::Note { time, text });
    assert!(matches!(cursor.next(Duration::ZERO), Next::Idle));
    thread::scope(|scope| {
        scope.spawn(|| lane.flush());
        let Next::Batch(batch) = cursor.next(DEADLINE) else {
            panic!("the note did not come");
        };
        assert_eq!(batch.events, [Event::Note { time, text }]);
        scope.spawn(|| recording.finish().unwrap());
        assert!(matches!(cursor.next(DEADLINE), Next::Batch(it) if it.origin == Origin::End));
        assert!(matches!(cursor.next(DEADLINE), Next::Finished));
    });
    assert_eq!(recording.end_time(), time);
}

#[test]
fn a_cursor_can_skip_sources() {
    let recording = program::recording(1 << 20);
    Program::new(&recording, 1).run(100);
    let mut lane = recording.lane(Source::Daemon);
    lane.push(&Event::Note { time: 1, text: "" });
    lane.flush();
    let mut cursor = recording.cursor().only(|it| it == Source::Daemon);
    assert!(matches!(cursor.next(Duration::ZERO), Next::Batch(it) if it.lane == lane.id()));
    assert!(matches!(cursor.next(Duration::ZERO), Next::Idle));
}

#[test]
fn events_that_do_not_fit_are_counted_and_the_state_stays_bounded() {
    let recording = program::recording(1 << 20);
    let mut lane = recording.lane(Source::Daemon);
    let (time, thread) = (1, ThreadId(1));
    assert!(!lane.push(&Event::ZoneEnd { time, thread }));
    let text = &"x".repeat(MAX_EVENT_BYTES + 1);
    assert!(!lane.push(&Event::Note { time, text }));
    lane.flush();
    assert_eq!(recording.totals().lost(Loss::ClientEvents), 2);

    let mut state = LaneState::default();
    let begin = Event::ZoneBegin {
        time,
        thread,
        location: LocationId(1),
        stack: None,
    };
    let taken = (0..MAX_STATE_BYTES).take_while(|_| state.apply(&begin));
    assert!((100_000..1_000_000).contains(&taken.count()));
    assert!(state.is_full());
    assert!(state.apply(&Event::ZoneEnd { time, thread }) && state.apply(&begin));
}

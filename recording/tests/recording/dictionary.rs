//! How long ids last, and that equal content shares one.

use std::time::Duration;

use tracyd_recording::*;

use crate::eviction::flood;
use crate::program::{self, add_module, add_process, add_thread, symbol};

#[test]
fn equal_content_has_one_id_and_each_frame_is_resolved_once() {
    let recording = program::recording(1 << 20);
    let module = add_module(&recording);
    let frames = [1, 2, 1].map(|offset| Frame { module, offset });
    let [mut first, mut second] = [(); 2].map(|()| recording.lane(Source::Kernel));
    let stack = first.intern_stack(&frames, StackEnd::Complete);
    assert_eq!(first.intern_stack(&frames, StackEnd::Complete), stack);
    assert_eq!(second.intern_stack(&frames, StackEnd::Complete), stack);
    assert_ne!(first.intern_stack(&frames, StackEnd::Truncated), stack);

    let ids = recording.stack(stack).unwrap().frames;
    let unresolved = recording.take_unresolved_frames();
    assert_eq!(unresolved, [(ids[0], frames[0]), (ids[1], frames[1])]);
    assert_eq!(recording.symbol(ids[0]), None);
    recording.set_symbol(ids[0], symbol("main"));
    assert_eq!(*recording.symbol(ids[2]).unwrap(), symbol("main"));

    let [a, b] = ["a", "b"].map(|name| symbol(name).frames.remove(0));
    let scripted = [&a, &b, &a].map(|source| first.script_frame(module, source));
    let stack = first.intern_stack(&scripted, StackEnd::Client);
    let ids = recording.stack(stack).unwrap().frames;
    assert_eq!(ids[0], ids[2]);
    assert_eq!(recording.symbol(ids[1]).unwrap().frames, [b]);
    assert_eq!(recording.take_unresolved_frames(), []);
}

#[test]
fn churn_of_threads_stacks_and_places_stays_within_the_buffer() {
    const BUFFER: u64 = 256 << 10;
    let recording = program::recording(BUFFER);
    let mut lane = recording.lane(Source::Kernel);
    let (mut first_stack, mut last_stack) = (None, None);
    for time in 0..20_000 {
        let (process, module) = (add_process(&recording), add_module(&recording));
        let thread = add_thread(&recording, process, "worker");
        let stack = lane.intern_stack(&[Frame { module, offset: 1 }], StackEnd::Complete);
        let location = lane.intern_transient_location(&program::location(time as u32));
        lane.push(&Event::ZoneBegin {
            time,
            thread,
            location,
            stack: Some(stack),
        });
        lane.push(&Event::ZoneEnd { time, thread });
        recording.release(thread);
        recording.release(process);
        recording.release(module);
        if time % 10 == 0 {
            lane.flush();
        }
        assert!(recording.buffered_bytes() < 2 * BUFFER, "at {time}");
        assert!(last_stack < Some(stack), "an id came back");
        (first_stack, last_stack) = (first_stack.or(Some(stack)), Some(stack));
    }
    assert_eq!(recording.stack(first_stack.unwrap()), None);
    assert!(recording.take_unresolved_frames().len() < 1000);
}

#[test]
fn a_reader_and_a_hold_keep_ids_valid_past_eviction() {
    let recording = program::recording(32 << 10);
    let process = add_process(&recording);
    let [read, held] = ["read", "held"].map(|name| add_thread(&recording, process, name));
    let mut lane = recording.lane(Source::Kernel);
    let (time, state) = (1, TaskState::Ready);
    for thread in [read, held] {
        lane.push(&Event::ThreadStart {
            time,
            thread,
            state,
        });
        recording.release(thread);
    }
    recording.release(process);
    lane.flush();
    let mut cursor = recording.cursor();
    assert!(matches!(cursor.next(Duration::ZERO), Next::Batch(_)));
    let hold = recording.hold(held);
    flood(&mut lane, 256 << 10);
    assert!(recording.thread(read).is_some());
    drop(cursor);
    assert!(recording.thread(read).is_none());
    assert!(recording.thread(held).is_some() && recording.process(process).is_some());
    drop(hold);
    assert!(recording.thread(held).is_none() && recording.process(process).is_none());
}

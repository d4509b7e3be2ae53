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

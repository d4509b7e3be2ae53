//! Past each limit on a Tracy client, the rest is counted and the stream goes on.

use tracyd_protocol::{Item, MessageMetadata, PlotValue, Version};
use tracyd_recording::{Loss, Recording};
use tracyd_test_simulation::client::{Client, begin, end, recording, view};
use tracyd_tracy_ingest::decode::AddressSpace;

const LOCATION_BYTES: usize = 32;

/// Each address holds a name of this length, which starts with the address.
struct Names(usize);

impl AddressSpace for Names {
    fn read(&self, address: u64, buffer: &mut [u8]) -> Option<usize> {
        let length = self.0.min(buffer.len());
        buffer[..length].fill(b'x');
        if length > 0 {
            buffer[..8].copy_from_slice(format!("{address:08}").as_bytes());
        } else if buffer.len() == LOCATION_BYTES {
            // A location without any string would count as a fault.
            buffer[0] = 1;
        }
        Some(buffer.len())
    }
}

fn ingest<'a>(items: impl IntoIterator<Item = Item<'a>>) -> Recording {
    ingest_with(Names(0), items)
}

fn ingest_with<'a>(names: Names, items: impl IntoIterator<Item = Item<'a>>) -> Recording {
    let (recording, mut items) = (recording(1 << 28), items.into_iter().peekable());
    let mut client = Client::with(&recording, Version::LATEST, None, Box::new(names));
    while items.peek().is_some() {
        client.send(&Vec::from_iter(items.by_ref().take(10_000)));
        client.wait(1);
    }
    client.finish();
    recording.finish().unwrap();
    recording
}

fn faults(recording: &Recording, words: &str) -> u64 {
    let faults = recording.faults().into_iter();
    faults
        .filter(|it| it.rule.contains(words))
        .map(|it| it.count)
        .sum()
}

fn refused(recording: &Recording) -> u64 {
    recording.totals().lost(Loss::ClientEvents)
}

fn plot(name: u64) -> Item<'static> {
    let (time, value) = (1, PlotValue::Double(1.0));
    Item::Plot { name, time, value }
}

#[test]
fn ever_new_names_share_a_stand_in() {
    let recording = ingest_with(Names(60_000), (1..=2000).map(plot));
    let surplus = faults(&recording, "too many names");
    assert!((1440..1445).contains(&surplus), "{surplus}");
    assert!(recording.buffered_bytes() < 64 << 20);
    let model = view(&recording, Version::LATEST).unwrap();
    assert!(model.plots.values().any(|it| it.name == "[too many names]"));
}

#[test]
fn a_long_name_and_a_deep_stack_keep_their_beginnings() {
    let addresses = vec![2u64.to_le_bytes(); 8150];
    let (time, location, callstack) = (1, 1, true);
    let zone = Item::ZoneBegin {
        time,
        location,
        callstack,
    };
    let recording = ingest([
        Item::CallstackPayload(&addresses),
        Item::Callstack,
        zone,
        end(2),
    ]);
    let model = view(&recording, Version::LATEST).unwrap();
    let stack = model.zones().next().unwrap().stack.as_ref().unwrap();
    assert_eq!(
        (
            stack.frames().count(),
            faults(&recording, "call stack too long")
        ),
        (8127, 1)
    );

    let (literal, color, metadata, callstack) = (Some(1), None, MessageMetadata::PLAIN, false);
    let message = Item::Message {
        time,
        literal,
        color,
        metadata,
        callstack,
    };
    for (length, cuts) in [(65_535, 0), (65_536, 1)] {
        let recording = ingest_with(Names(length), [message]);
        let model = view(&recording, Version::LATEST).unwrap();
        assert!(model.messages.iter().any(|it| it.text.len() == 65_535));
        assert_eq!(faults(&recording, "name too long"), cuts);
    }
}

#[test]
#[ignore = "long: 70,000 threads"]
fn threads_that_cannot_be_asked_for_their_names_are_counted() {
    let zone = |thread| [Item::ThreadContext { thread }, begin(1, 1), end(2)];
    let recording = ingest((1..=70_000).flat_map(zone));
    // Of those that wait, 1,024 have been asked.
    let unasked = 70_000 - 65_536 - 1024;
    assert_eq!(
        (
            recording.totals().zones,
            faults(&recording, "wait for their names")
        ),
        (70_000, unasked)
    );
}

#[test]
#[rustfmt::skip]
fn a_locks_further_holds_and_waiters_are_counted() {
    let (id, time, shared) = (1, 1, false);
    let announce = [Item::LockAnnounce { id, time, location: 9, shared }];
    let holds = [Item::LockObtain { thread: 1, id, time, shared }; 256];
    let releases = [Item::LockRelease { id, time }; 256];
    let recording = ingest([&announce[..], &holds, &releases].concat());
    assert_eq!((faults(&recording, "holds of one lock"), recording.totals().faults), (1, 1));

    let waits = (1..=4097).map(|thread| Item::LockWait { thread, id, time, shared });
    assert_eq!(refused(&ingest(announce.into_iter().chain(waits))), 1);
}

#[test]
#[rustfmt::skip]
fn further_open_gpu_zones_are_counted() {
    let (time, thread, context, serial) = (1, 1, 0, true);
    let created = [Item::GpuNewContext { cpu_time: 0, gpu_time: 0, thread: 0, period: 1.0, context, calibrated: false, api: 2 }];
    let open = |query| Item::GpuZoneBegin { time, thread, query, context, location: Some(3), callstack: false, serial };
    let ends = (4097..8194).map(|query| Item::GpuZoneEnd { time, thread, query, context, serial });
    let times = (0..8194).map(|query| Item::GpuTime { gpu_time: 1, query, context });
    let recording = ingest(created.into_iter().chain((0..4097).map(open)).chain(ends).chain(times));
    assert_eq!((recording.totals().gpu_zones, refused(&recording)), (4096, 1));

    let recording = ingest(created.into_iter().chain((0..=u16::MAX).chain([0]).map(open)));
    assert_eq!(faults(&recording, "too many open GPU zones"), 1);
}

#[test]
#[rustfmt::skip]
fn the_last_kind_of_fault_counts_all_further_ones() {
    let recording = recording(1 << 24);
    let mut client = Client::new(&recording);
    let announce = |location| Item::LockAnnounce { id: 1, time: 1, location, shared: false };
    client.send(&Vec::from_iter((1..=1101).map(announce)));
    client.finish();
    assert_eq!((recording.faults().len(), recording.totals().faults), (1024, 1100));
    assert_eq!(faults(&recording, "too many kinds of fault"), 77);
}

#[test]
#[rustfmt::skip]
fn events_that_are_too_far_from_their_partners_are_faults() {
    let image = Item::FrameImage { frame: 65_537, width: 4, height: 4, flip: false };
    assert_eq!(faults(&ingest([Item::FrameImageData(&[0; 8]), image]), "cannot take one"), 1);

    let addresses = [2u64.to_le_bytes()];
    let stacks = (1..=1025).flat_map(|thread| [Item::ThreadContext { thread }, Item::CallstackPayload(&addresses), Item::Callstack]);
    let zone = Item::ZoneBegin { time: 1, location: 1, callstack: true };
    let zones = (1..=1025).flat_map(|thread| [Item::ThreadContext { thread }, zone, end(2)]);
    let recording = ingest(stacks.chain(zones));
    assert_eq!((recording.totals().zones, faults(&recording, "without the call stack")), (1025, 1));
}

#[test]
#[ignore = "long: half a million zones"]
fn zones_that_never_end_are_counted() {
    let recording = ingest((0..530_000).map(|_| begin(1, 1)));
    let dropped = faults(&recording, "too many open zones");
    assert!(dropped > 0);
    assert_eq!(recording.totals().zones + dropped, 530_000);
}

#[test]
#[ignore = "long: a million fibers"]
#[rustfmt::skip]
fn each_further_fiber_is_one_fault() {
    let (time, thread) = (1, 1);
    let visit = |fiber| [Item::FiberEnter { time, fiber, thread, group: 0 }, Item::FiberLeave { time, thread }];
    let recording = ingest((1..=(1 << 20) + 3).flat_map(visit));
    assert_eq!((faults(&recording, "too many fibers"), recording.totals().faults), (3, 3));
}

#[test]
#[ignore = "long: 14 million allocations"]
#[rustfmt::skip]
fn each_further_allocation_is_one_fault_and_its_free_is_none() {
    let (time, thread, named, callstack) = (1, 1, false, false);
    let allocate = |address| Item::MemAlloc { time, thread, address, size: 1, named, callstack };
    let free = Item::MemFree { time, thread, address: 14_000_003, named, callstack };
    let recording = ingest((1..=14_000_003).map(allocate).chain([free]));
    assert_eq!((faults(&recording, "too many live"), recording.totals().faults), (3, 3));
}

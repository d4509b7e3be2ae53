//! Whatever a client sends, every viewer accepts what tracyd makes of it.

use std::time::Duration;

use proptest::array::uniform2;
use proptest::bool::weighted;
use proptest::collection::vec;
use proptest::prelude::{Strategy, any};
use proptest::sample::{Index, select};
use tracyd_protocol::{Encoder, Item, OnDemand, Version};
use tracyd_recording::{Event, Loss, Next, Recording};
use tracyd_test_simulation::chaos::Chaos;
use tracyd_test_simulation::client::{Client, START, recording, view};
use tracyd_test_support::for_all;
use tracyd_tracy_ingest::decode::Ids;

/// The version of a client, and whether it is an on-demand one.
type Build = (Version, bool);

/// One frame of events from one of two clients.
#[derive(Debug)]
struct Turn {
    client: usize,
    is_answering: bool,
    pause_ns: u64,
}

fn versions() -> impl Strategy<Value = Version> {
    select(Version::ALL.to_vec())
}

fn turns() -> impl Strategy<Value = Vec<Turn>> {
    let turn = (0..2usize, any::<bool>(), 0..1_000_000_000u64);
    let turn = turn.prop_map(|(client, is_answering, pause_ns)| Turn {
        client,
        is_answering,
        pause_ns,
    });
    vec(turn, 1..150)
}

/// The events come from a seed, since the fuzz targets share their generator.
fn record(seed: u64, buffer_bytes: u64, builds: [Build; 2], turns: &[Turn]) -> Recording {
    let (mut chaos, recording) = (Chaos::new(seed), recording(buffer_bytes));
    let mut clients = builds.map(|(version, is_on_demand)| {
        let on_demand = is_on_demand.then_some(OnDemand {
            frames: 2,
            current_time: 0,
        });
        Client::with(&recording, version, on_demand, Box::new(Ids))
    });
    for turn in turns {
        let client = &mut clients[turn.client];
        client.send(&chaos.events(60));
        if turn.is_answering {
            client.answer();
        }
        client.wait(turn.pause_ns);
    }
    clients.into_iter().for_each(Client::finish);
    recording.finish().unwrap();
    recording
}

fn check_arbitrary_events(cases: u32) {
    let (mut whole, mut cut, mut gpu_zones) = (0, 0, 0);
    // A buffer this small most often loses its first chunks.
    let buffer_bytes = 24u64 << 10..160 << 10;
    let builds = uniform2((versions(), weighted(0.25)));
    let sessions = (any::<u64>(), buffer_bytes, builds, turns());
    for_all(cases, sessions, |(seed, buffer_bytes, builds, turns)| {
        let recording = record(seed, buffer_bytes, builds, &turns);
        let refused = recording.totals().lost(Loss::ClientEvents);
        assert_eq!(refused, 0, "the lane refused checked events");
        for version in Version::ALL {
            let model = view(&recording, version)
                .unwrap_or_else(|error| panic!("viewer {version:?}: {error}"));
            gpu_zones += model.counts.gpu_zones;
            match model.counts.zones < recording.totals().zones {
                true => cut += 1,
                false => whole += 1,
            }
        }
    });
    assert!(whole > 0 && cut > 0 && gpu_zones > 0, "{whole} {cut}");
}

#[test]
fn every_viewer_accepts_arbitrary_events_from_an_arbitrary_chunk() {
    check_arbitrary_events(60);
}

#[test]
#[ignore = "long: a thousand seeds"]
fn every_viewer_accepts_arbitrary_events_of_many_seeds() {
    check_arbitrary_events(1000);
}

#[test]
fn damaged_bytes_end_the_connection_and_leave_a_valid_stream() {
    let mut broken = 0;
    let damage = vec(any::<(Index, u8)>(), 1..10);
    let streams = (any::<u64>(), versions(), versions(), damage);
    for_all(200, streams, |(seed, version, viewer, damage)| {
        let (mut chaos, recording) = (Chaos::new(seed), recording(1 << 20));
        let (mut encoder, mut bytes) = (Encoder::new(version), Vec::new());
        for item in chaos.events(200) {
            let _ = encoder.encode(&item, &mut bytes);
        }
        for (place, byte) in damage {
            *place.get_mut(&mut bytes) = byte;
        }
        let mut client = Client::with(&recording, version, None, Box::new(Ids));
        let outcome = client.ingest.receive(&literal_frame(&bytes), START);
        client.ingest.finish(START);
        recording.finish().unwrap();

        let faults = recording.faults();
        let is_reported = faults
            .iter()
            .any(|it| it.rule.contains("cannot be decoded"));
        assert_eq!(outcome.is_err(), is_reported);
        broken += u32::from(is_reported);
        view(&recording, viewer).unwrap();
    });
    assert!((1..200).contains(&broken));
}

/// An LZ4 block of one run of literals, which must be at least 15, behind its length.
fn literal_frame(bytes: &[u8]) -> Vec<u8> {
    let beyond_token = bytes.len() - 15;
    let length = [
        vec![0xff; beyond_token / 255],
        vec![(beyond_token % 255) as u8],
    ]
    .concat();
    let block = [&[0xf0], &length[..], bytes].concat();
    [&(block.len() as u32).to_le_bytes(), &block[..]].concat()
}

/// One thing that a client does, in a stream that is mostly zones.
#[derive(Debug)]
struct Step {
    action: Action,
    ticks: i64,
    /// The event has a time from long before.
    is_early: bool,
    /// The zone's number is missing where its thread sends them, or present where it does not.
    is_mistake: bool,
}

#[derive(Debug)]
enum Action {
    SwitchThread(usize),
    NameZone,
    Begin { location: u64 },
    End,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let action = (0..100u8, 0..3usize, 1..300u64).prop_map(|(kind, thread, location)| match kind {
        0 => Action::SwitchThread(thread),
        1 => Action::NameZone,
        2..50 => Action::Begin { location },
        _ => Action::End,
    });
    // Each magnitude is as likely as any other, since the encoding of a time depends on its size.
    let ticks = (0..1i64 << 19, 0..20u32).prop_map(|(ticks, shift)| ticks >> shift);
    let step = (action, ticks, weighted(0.004), weighted(0.004));
    let step = step.prop_map(|(action, ticks, is_early, is_mistake)| Step {
        action,
        ticks,
        is_early,
        is_mistake,
    });
    vec(step, 0..8000)
}

/// Two of the three threads number their zones, and the first does not.
fn mostly_zones(steps: &[Step]) -> Vec<Item<'static>> {
    let (mut items, callstack) = (Vec::new(), false);
    let (mut thread, mut open, mut ticks) = (0, [const { Vec::new() }; 3], 0);
    for (number, step) in (1..).zip(steps) {
        ticks += step.ticks;
        let time = if step.is_early { ticks / 2 } else { ticks };
        let (id, edge) = match step.action {
            Action::SwitchThread(next) => {
                thread = next;
                let thread = thread as u32;
                items.push(Item::ThreadContext { thread });
                continue;
            }
            Action::NameZone => {
                items.extend([Item::SingleString(b"name"), Item::ZoneName]);
                continue;
            }
            Action::Begin { location } => {
                open[thread].push(number);
                let begin = Item::ZoneBegin {
                    time,
                    location,
                    callstack,
                };
                (number, begin)
            }
            Action::End => (open[thread].pop().unwrap_or(0), Item::ZoneEnd { time }),
        };
        if (thread > 0) != step.is_mistake {
            items.push(Item::ZoneValidation { id });
        }
        items.push(edge);
    }
    items
}

/// Returns the recorded events, having checked that a viewer gets the zones' times.
fn ingest(frames: impl Iterator<Item = Vec<Item<'static>>>, version: Version) -> Vec<String> {
    let recording = recording(1 << 24);
    let mut client = Client::with(&recording, version, None, Box::new(Ids));
    for frame in frames {
        client.send(&frame);
        (0..2).for_each(|_| client.answer());
        client.wait(1);
    }
    client.finish();
    recording.finish().unwrap();

    let (mut cursor, mut events, mut times) = (recording.cursor(), Vec::new(), Vec::new());
    while let Next::Batch(batch) = cursor.next(Duration::ZERO) {
        for event in batch.events {
            events.push(format!("{event:?}"));
            if let Event::ZoneBegin { time, .. } | Event::ZoneEnd { time, .. } = event {
                times.push(Some((time - START) as i64));
            }
        }
    }
    // The repeats of faults are summed up in no order.
    let runs = events.chunk_by_mut(|a, b| a.starts_with("Fault") && b.starts_with("Fault"));
    runs.for_each(<[_]>::sort);
    let model = view(&recording, version).unwrap();
    let shown = model
        .zones()
        .flat_map(|it| [Some(it.time.start), it.time.end]);
    let mut shown = Vec::from_iter(shown);
    shown.sort();
    times.sort();
    assert!(shown == times && times.len() as u64 == 2 * recording.totals().zones);
    events
}

#[test]
fn zones_in_runs_are_recorded_and_shown_as_single_ones_are() {
    let mut events = 0;
    for_all(4, steps(), |steps| {
        let (items, mut context) = (mostly_zones(&steps), Item::ThreadContext { thread: 0 });
        // Naming the thread again ends a run.
        let broken_up = Vec::from_iter(items.chunks(1000).map(|frame| {
            Vec::from_iter(frame.iter().flat_map(|&item| {
                if let Item::ThreadContext { .. } = item {
                    context = item;
                }
                [context, item]
            }))
        }));
        for version in Version::ALL {
            let in_runs = ingest(items.chunks(1000).map(<[_]>::to_vec), version);
            let singly = ingest(broken_up.iter().cloned(), version);
            let difference = in_runs.iter().zip(&singly).find(|(a, b)| a != b);
            assert_eq!(
                (difference, in_runs.len()),
                (None, singly.len()),
                "{version:?}"
            );
            events += in_runs.len();
        }
    });
    assert!(events > 8000 * Version::ALL.len(), "{events}");
}

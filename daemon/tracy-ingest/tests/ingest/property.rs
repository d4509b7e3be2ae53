//! Whatever a client sends, every viewer accepts what tracyd makes of it.

use std::time::Duration;

use fastrand::Rng;
use tracyd_protocol::{Encoder, Item, OnDemand, Version};
use tracyd_recording::{Event, Loss, Next, Recording};
use tracyd_test_simulation::chaos::Chaos;
use tracyd_test_simulation::client::{Client, START, recording, view};
use tracyd_tracy_ingest::decode::Ids;

/// Two clients, in a buffer that most often loses its first chunks.
fn record(seed: u64) -> Recording {
    let mut chaos = Chaos::new(seed);
    let recording = recording(chaos.random.u64(24 << 10..160 << 10));
    let mut clients = [(); 2].map(|()| {
        let on_demand = (chaos.random.u8(..4) == 0).then_some(OnDemand {
            frames: 2,
            current_time: 0,
        });
        Client::with(&recording, chaos.version(), on_demand, Box::new(Ids))
    });
    for _ in 0..chaos.random.usize(1..150) {
        let client = &mut clients[chaos.random.usize(..2)];
        client.send(&chaos.events(60));
        if chaos.random.bool() {
            client.answer();
        }
        client.wait(chaos.random.u64(..1_000_000_000));
    }
    clients.into_iter().for_each(Client::finish);
    recording.finish().unwrap();
    recording
}

fn check_seeds(seeds: std::ops::Range<u64>) {
    let (mut whole, mut cut, mut gpu_zones) = (0, 0, 0);
    for seed in seeds {
        let recording = record(seed);
        let refused = recording.totals().lost(Loss::ClientEvents);
        assert_eq!(refused, 0, "seed {seed}: the lane refused checked events");
        for version in Version::ALL {
            let model = view(&recording, version)
                .unwrap_or_else(|error| panic!("seed {seed}, viewer {version:?}: {error}"));
            gpu_zones += model.counts.gpu_zones;
            match model.counts.zones < recording.totals().zones {
                true => cut += 1,
                false => whole += 1,
            }
        }
    }
    assert!(whole > 0 && cut > 0 && gpu_zones > 0, "{whole} {cut}");
}

#[test]
fn every_viewer_accepts_arbitrary_events_from_an_arbitrary_chunk() {
    check_seeds(0..60);
}

#[test]
#[ignore = "long: a thousand seeds"]
fn every_viewer_accepts_arbitrary_events_of_many_seeds() {
    check_seeds(60..1000);
}

#[test]
fn damaged_bytes_end_the_connection_and_leave_a_valid_stream() {
    let mut broken = 0;
    for seed in 0..200 {
        let mut chaos = Chaos::new(seed);
        let (recording, version) = (recording(1 << 20), chaos.version());
        let (mut encoder, mut bytes) = (Encoder::new(version), Vec::new());
        for item in chaos.events(200) {
            let _ = encoder.encode(&item, &mut bytes);
        }
        for _ in 0..5 {
            let index = chaos.random.usize(..bytes.len());
            bytes[index] = chaos.random.u8(..);
        }
        let mut client = Client::with(&recording, version, None, Box::new(Ids));
        let outcome = client.ingest.receive(&literal_frame(&bytes), START);
        client.ingest.finish(START);
        recording.finish().unwrap();

        let faults = recording.faults();
        let is_reported = faults
            .iter()
            .any(|it| it.rule.contains("cannot be decoded"));
        assert_eq!(outcome.is_err(), is_reported, "seed {seed}");
        broken += u32::from(is_reported);
        view(&recording, chaos.version()).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
    }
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

/// Mostly zones, of two threads that number them and one that does not, with a few mistakes.
fn mostly_zones(seed: u64) -> Vec<Item<'static>> {
    let (mut r, mut items) = (Rng::with_seed(seed), Vec::new());
    let (mut thread, mut open, mut ticks) = (0, [const { Vec::new() }; 3], 0);
    for number in 1..5000 {
        let is_mistake = r.u8(..) == 0;
        let longest_step = 1 << r.u32(..20);
        ticks += r.i64(0..longest_step);
        let time = if r.u8(..) == 0 { ticks / 2 } else { ticks };
        let (location, callstack) = (r.u64(1..300), false);
        let (id, edge) = match r.u8(..100) {
            0 => {
                thread = r.usize(..open.len());
                let thread = thread as u32;
                items.push(Item::ThreadContext { thread });
                continue;
            }
            1 => {
                items.extend([Item::SingleString(b"name"), Item::ZoneName]);
                continue;
            }
            2..50 => {
                open[thread].push(number);
                let begin = Item::ZoneBegin {
                    time,
                    location,
                    callstack,
                };
                (number, begin)
            }
            _ => (open[thread].pop().unwrap_or(0), Item::ZoneEnd { time }),
        };
        if (thread > 0) != is_mistake {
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
    for (seed, version) in (0..21).zip(Version::ALL.into_iter().cycle()) {
        let (items, mut context) = (mostly_zones(seed), Item::ThreadContext { thread: 0 });
        // Naming the thread again ends a run.
        let singly = items.chunks(1000).map(|frame| {
            let pairs = frame.iter().flat_map(|&item| {
                if let Item::ThreadContext { .. } = item {
                    context = item;
                }
                [context, item]
            });
            pairs.collect()
        });
        let in_runs = ingest(items.chunks(1000).map(<[_]>::to_vec), version);
        assert!(in_runs.len() > 4000, "seed {seed}");
        let singly = ingest(singly, version);
        let difference = in_runs.iter().zip(&singly).find(|(a, b)| a != b);
        assert_eq!(
            (difference, in_runs.len()),
            (None, singly.len()),
            "seed {seed}"
        );
    }
}

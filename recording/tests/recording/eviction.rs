//! What a full buffer drops, and how readers learn of it.

use std::cell::Cell;

use proptest::prelude::*;
use tracyd_recording::*;

use crate::program::{self, Program};
use crate::reading::{Reading, is_subsequence};
use crate::runner;

const BUFFER: u64 = 48 << 10;

#[test]
fn an_overtaken_reader_gets_valid_lanes_and_an_exact_count_of_the_rest() {
    let batches = prop::sample::select(vec![0, 0, 0, 0, 1, 1, 2, 30]);
    let successor = prop::option::weighted(0.08, any::<u64>());
    let steps = prop::collection::vec((0..2usize, 0..600usize, successor, batches), 1..80);
    let overtaken = Cell::new(0);
    let outcome = runner(16).run(&(any::<[u64; 2]>(), steps), |(seeds, steps)| {
        let recording = program::recording(BUFFER / 2);
        let mut live = seeds.map(|seed| Program::new(&recording, seed));
        let mut all = Vec::new();
        let mut reading = Reading::new(&recording);
        for (index, count, successor, batches) in steps {
            let program = &mut live[index];
            program.run(count);
            if let Some(seed) = successor {
                let ended = std::mem::replace(program, Program::new(&recording, seed));
                all.push((ended.lane.id(), ended.sent));
            }
            reading.read(batches);
        }
        all.extend(live.map(|program| (program.lane.id(), program.sent)));
        recording.finish().unwrap();
        reading.read(usize::MAX);
        overtaken.set(overtaken.get() + u32::from(!reading.missed.is_empty()));
        for reading in [reading, Reading::all(&recording)] {
            let sent: usize = all.iter().map(|(_, sent)| sent.len()).sum();
            assert_eq!(reading.accounted(), sent);
            assert!(reading.missed.keys().all(|&cause| cause == Loss::History));
            for (lane, sent) in &all {
                assert!(is_subsequence(reading.recorded(*lane), sent));
            }
        }
        Ok(())
    });
    outcome.unwrap();
    assert!(overtaken.get() >= 8, "too few readers were overtaken");
}

pub fn flood(lane: &mut Lane, bytes: usize) {
    let mut rng = fastrand::Rng::with_seed(1);
    let plot = lane.intern_name("noise");
    for time in 0..bytes as u64 / 6 {
        let value = rng.f64();
        lane.push(&Event::Plot { time, plot, value });
    }
    lane.flush();
}

#[test]
fn a_flood_spares_the_other_lanes() {
    let recording = program::recording(8 * BUFFER);
    let [mut live, mut ended] = [1, 2].map(|seed| Program::new(&recording, seed));
    live.run(5000);
    ended.run(2000);
    let ended_id = ended.lane.id();
    drop(ended.lane);
    for _ in 0..2 {
        flood(&mut recording.lane(Source::Daemon), 2 << 20);
        assert!(recording.buffered_bytes() <= 8 * BUFFER);
    }
    let reading = Reading::all(&recording);
    assert!(recording.has_dropped_history());
    assert!(reading.recorded(live.lane.id()) == live.sent);
    assert!(reading.recorded(ended_id) == ended.sent);
}

#[test]
fn thousands_of_ended_lanes_spare_a_live_one() {
    let recording = program::recording(8 * BUFFER);
    let mut live = Program::new(&recording, 1);
    live.run(5000);
    for time in 0..5000 {
        let mut lane = recording.lane(Source::Daemon);
        lane.push(&Event::Note { time, text: "exit" });
    }
    assert!(recording.buffered_bytes() <= 8 * BUFFER);
    let reading = Reading::all(&recording);
    assert!(reading.recorded(live.lane.id()) == live.sent);
    assert!(reading.missed[&Loss::History] > 4000);
    assert_eq!(reading.accounted(), 10_000);
}

#[test]
fn totals_of_losses_and_faults_outlive_their_events() {
    let recording = program::recording(BUFFER);
    let mut program = Program::new(&recording, 1);
    program.run(20_000);
    let sent = |kind| {
        program
            .sent
            .iter()
            .filter(|it| it.starts_with(kind))
            .count() as u64
    };
    assert!(recording.has_dropped_history());
    let totals = recording.totals();
    assert_eq!(totals.lost(Loss::Samples), 3 * sent("Loss"));
    assert_eq!(totals.samples, sent("Sample "));
    assert_eq!(totals.zones, sent("ZoneBegin"));
    let faults = recording.faults();
    assert_eq!(faults.len(), 2 * 6, "one for each rule and place");
    let counted: u64 = faults.iter().map(|fault| fault.count).sum();
    assert_eq!((counted, totals.faults), (2 * sent("Fault"), counted));
}

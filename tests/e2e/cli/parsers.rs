//! Damaged input never gives a panic, or a wrong figure without a warning.

use std::fs;

use proptest::collection::vec;
use proptest::prelude::{Just, Strategy, any};
use proptest::prop_oneof;
use proptest::sample::{Index, select};
use tracyd_recording::Recording;
use tracyd_report::{Export, Format, Report, Scope};
use tracyd_test_support::{PROTOCOLS, Sandbox, StrictViewer, for_all};

use crate::fuzz_targets::input::memory_file;
use crate::fuzz_targets::recording::saved;
use crate::fuzz_targets::{TARGETS, scene};
use crate::helpers::profile::{text, tracyd};
use crate::helpers::refusals::assert_refused;

const MUTANTS: u32 = 400;

/// What is done to a few bytes of an input.
#[derive(Clone, Debug)]
enum Change {
    FlipBit(u8),
    SetFirst(u8),
    Fill(u8),
    Remove,
    CopyTo(Index),
}

/// A place in the input, a length, and the change to the bytes there.
type Mutation = (Index, usize, Change);

fn mutations() -> impl Strategy<Value = Vec<Mutation>> {
    let change = prop_oneof![
        3 => (0..8u8).prop_map(Change::FlipBit),
        1 => any::<u8>().prop_map(Change::SetFirst),
        2 => select(vec![0, 0xff]).prop_map(Change::Fill),
        1 => Just(Change::Remove),
        1 => any::<Index>().prop_map(Change::CopyTo),
    ];
    vec((any::<Index>(), 1..=8usize, change), 1..4)
}

fn mutate(input: &mut Vec<u8>, (place, length, change): Mutation) {
    let start = place.index(input.len());
    let end = input.len().min(start + length);
    match change {
        Change::FlipBit(bit) => input[start] ^= 1 << bit,
        Change::SetFirst(byte) => input[start] = byte,
        Change::Fill(byte) => input[start..end].fill(byte),
        // The first byte stays, so that the input is never empty.
        Change::Remove => _ = input.drain(start.max(1)..end),
        Change::CopyTo(place) => {
            let (copy, to) = (input[start..end].to_vec(), place.index(input.len()));
            input.splice(to..to, copy);
        }
    }
}

#[test]
fn every_fuzz_target_takes_its_seeds_and_their_mutants() {
    for target in TARGETS {
        println!("{}", target.name);
        let (seeds, mut deep) = ((target.seeds)(), 0);
        for seed in &seeds {
            (target.run)(seed);
        }
        for_all(
            MUTANTS,
            (0..seeds.len(), mutations()),
            |(seed, mutations)| {
                let mut input = seeds[seed].clone();
                for mutation in mutations {
                    mutate(&mut input, mutation);
                }
                deep += u32::from((target.run)(&input) > 0);
            },
        );
        assert!(deep > MUTANTS / 20, "{}: only {deep} got deep", target.name);
    }
}

#[test]
fn a_recording_cut_or_flipped_at_any_byte_is_refused_or_reported_with_a_warning() {
    let bytes = saved(&scene::finished(1, 1 << 20));
    let read = |bytes: &[u8]| {
        let recording = Recording::open(memory_file(bytes)).ok()?;
        let scope = Scope::whole(&recording);
        for format in [
            Format::Folded,
            Format::Pprof,
            Format::Perfetto,
            Format::Html,
            Format::Firefox,
        ] {
            let export = Export::new(&scope, format).unwrap();
            export.write(&mut std::io::sink()).unwrap();
        }
        Some(Report::of(&recording))
    };
    let whole = read(&bytes).unwrap();
    assert!(whole.warnings.is_empty() && whole.crashes.len() == 1);
    let (mut refused, mut with_samples) = (0, 0);
    for offset in 0..bytes.len() {
        let mut flipped = bytes.clone();
        flipped[offset] ^= 1 << (offset % 8);
        for broken in [&flipped, &bytes[..offset]] {
            let Some(report) = read(broken) else {
                // Only the header is indispensable.
                assert_eq!(refused / 2, offset);
                refused += 1;
                continue;
            };
            assert!(!report.warnings.is_empty(), "no warning at {offset}");
            assert!(report.text(false).contains(&report.warnings[0][..20]));
            assert!(report.counts.events <= whole.counts.events, "at {offset}");
            with_samples += usize::from(report.samples.total == whole.samples.total);
        }
    }
    assert!(refused < bytes.len() / 2 && with_samples > bytes.len() / 2);
}

#[test]
fn commands_warn_of_a_damaged_recording_and_give_the_rest() {
    let sandbox = Sandbox::enter();
    let (tracyd, path) = (tracyd(&sandbox), sandbox.path("broken.tracyd"));
    let bytes = saved(&scene::finished(150, 16 << 10));
    let flip = |offset: usize| {
        let mut bytes = bytes.clone();
        bytes[offset] ^= 1;
        bytes
    };
    for (broken, warning) in [
        (bytes[..bytes.len() * 3 / 4].to_vec(), "its end is missing"),
        (flip(bytes.len() / 2), "damaged bytes"),
    ] {
        fs::write(&path, broken).unwrap();
        for command in [&["report"][..], &["export", "--format", "folded"]] {
            let output = tracyd.output(&[command, &[text(&path)]].concat());
            assert!(output.status.success(), "{output:?}");
            assert!(output.stderr.contains(warning), "{output:?}");
            assert!(output.stdout.contains("main"), "{output:?}");
        }
        let replay = tracyd.replay(&path);
        let model = StrictViewer::new(PROTOCOLS[0])
            .connect(replay.address)
            .finish();
        assert!(model.counts.zones > 0);
        replay.interrupt();
        assert!(replay.success().stderr.contains(warning));
    }
    fs::write(&path, flip(40)).unwrap();
    for command in ["report", "export", "replay"] {
        assert_refused(&tracyd.output(&[command, text(&path)]), &["cut or damaged"]);
    }
}

//! Damaged input never gives a panic, or a wrong figure without a warning.

use std::fs;

use fastrand::Rng;
use tracyd_recording::Recording;
use tracyd_report::{Export, Format, Report, Scope};
use tracyd_test_support::{PROTOCOLS, Sandbox, StrictViewer};

use crate::fuzz_targets::input::memory_file;
use crate::fuzz_targets::recording::saved;
use crate::fuzz_targets::{TARGETS, scene};
use crate::helpers::profile::{text, tracyd};
use crate::helpers::refusals::assert_refused;

const MUTANTS: u64 = 400;

fn mutate(input: &mut Vec<u8>, random: &mut Rng) {
    let start = random.usize(..input.len());
    let end = input.len().min(start + random.usize(1..=8));
    match random.u8(..8) {
        0 => input[start..end].fill(0xff),
        1 => input[start..end].fill(0),
        2 if start > 0 => _ = input.drain(start..end),
        3 => {
            let (copy, to) = (input[start..end].to_vec(), random.usize(..input.len()));
            input.splice(to..to, copy);
        }
        4 => input[start] = random.u8(..),
        _ => input[start] ^= 1 << random.u8(..8),
    }
}

#[test]
fn every_fuzz_target_takes_its_seeds_and_their_mutants() {
    for target in TARGETS {
        let (seeds, mut deep) = ((target.seeds)(), 0);
        for number in 0..MUTANTS {
            println!("{} {number}", target.name);
            let mut random = Rng::with_seed(number);
            let mut input = seeds[number as usize % seeds.len()].clone();
            if number as usize >= seeds.len() {
                (0..random.u8(1..4)).for_each(|_| mutate(&mut input, &mut random));
            }
            deep += u64::from((target.run)(&input) > 0);
        }
        assert!(deep > MUTANTS / 20, "{}: only {deep} got deep", target.name);
    }
}

#[test]
fn a_recording_cut_or_flipped_at_any_byte_is_refused_or_reported_with_a_warning() {
    let bytes = saved(&scene::finished(1, 1 << 20));
    let read = |bytes: &[u8]| {
        let recording = Recording::open(memory_file(bytes)).ok()?;
        let scope = Scope::whole(&recording);
        for format in [Format::Folded, Format::Pprof, Format::Perfetto] {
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

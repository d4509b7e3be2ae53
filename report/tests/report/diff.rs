//! Comparisons of simulated runs on machines of changing speed.

use fastrand::Rng;
use tracyd_report::{Basis, DEFAULT_NOISE_PERCENT, Diff, Measure, Scope};

use super::*;

const FUNCTIONS: [&str; 3] = ["physics", "render", "audio"];

/// Each function in turn takes about its milliseconds, `rounds` times, in a zone of its name.
#[rustfmt::skip]
fn run(random: &mut Rng, milliseconds: &[f64], rounds: usize, slowness: f64) -> Recording {
    let session = Session::new(16 << 20);
    let thread = session.thread(7, "main", ThreadKind::Profiled);
    let (mut kernel, mut client) = (session.recording.lane(Source::Kernel), session.client());
    let parts = [1, 2, 3].map(|offset| {
        let name = FUNCTIONS[offset as usize - 1];
        let frames: [(u64, &[&str]); 3] = [(8, &["work"]), (offset, &[name]), (9, &["main"])];
        (session.stack(&mut kernel, &frames, StackEnd::Complete), place(&mut client, name, 1))
    });
    let (mut time, mut samples, mut zones) = (0, Vec::new(), Vec::new());
    for _ in 0..rounds {
        for (&(stack, location), ms) in parts.iter().zip(milliseconds) {
            let end = time + (ms * slowness * (0.8 + 0.4 * random.f64()) * 1e6) as u64;
            samples.extend((time.div_ceil(MS)..end.div_ceil(MS)).map(|ms| Event::Sample { time: ms * MS, thread, stack }));
            zones.extend([begin(time, thread, location), Event::ZoneEnd { time: end, thread }]);
            time = end;
        }
    }
    samples.push(Event::ProcessExit { time, process: session.process, status: 0 });
    push_all(&mut kernel, samples);
    push_all(&mut client, zones);
    session.recording.finish().unwrap();
    session.recording
}

fn compare(before: &Recording, after: &Recording) -> Diff {
    Diff::between(
        &Scope::whole(before),
        &Scope::whole(after),
        DEFAULT_NOISE_PERCENT,
    )
}

fn slower(diff: &Diff) -> Vec<(Measure, &str)> {
    let mut found = Vec::from_iter(diff.regressions(10.0).map(|it| (it.measure, &*it.name)));
    found.sort();
    found
}

#[test]
fn a_machine_that_is_slower_or_faster_neither_hides_nor_fakes_a_change() {
    let mut random = Rng::with_seed(1);
    let before = run(&mut random, &[4.0, 3.0, 3.0], 1000, 1.0);
    for slowness in [0.9, 1.0, 1.2] {
        let same = compare(&before, &run(&mut random, &[4.0, 3.0, 3.0], 1000, slowness));
        assert_eq!(
            (same.basis, slower(&same)),
            (Basis::Run, vec![]),
            "{}",
            same.text(false)
        );
        assert!((same.common_percent / 100.0 + 1.0 - slowness).abs() < 0.02);

        let changed = compare(&before, &run(&mut random, &[4.0, 3.6, 3.0], 1000, slowness));
        assert_eq!(slower(&changed)[0], (Measure::FunctionTotal, "render"));
        assert!(
            slower(&changed).iter().all(|it| it.1 == "render"),
            "{}",
            changed.text(false)
        );
        assert_eq!(changed.regressions(25.0).count(), 0);
        assert!(slowness < 1.0 || slower(&changed).contains(&(Measure::Zone, "render")));
    }
}

#[test]
fn a_function_with_most_of_the_time_is_not_taken_for_the_machine() {
    let mut random = Rng::with_seed(2);
    for (before, after) in [(&[7.0, 3.0][..], &[8.4, 3.0][..]), (&[9.0], &[11.25])] {
        let [before, after] = [before, after].map(|it| run(&mut random, it, 1000, 1.0));
        let diff = compare(&before, &after);
        assert!(
            slower(&diff).contains(&(Measure::FunctionTotal, "physics")),
            "{}",
            diff.text(false)
        );
    }
}

#[test]
fn a_program_that_is_slower_all_over_fails() {
    let mut random = Rng::with_seed(3);
    let [before, after] = [1.0, 1.5].map(|it| run(&mut random, &[4.0, 3.0, 3.0], 200, it));
    assert!(slower(&compare(&before, &after)).contains(&(Measure::Everything, "everything")));
}

#[test]
fn short_runs_raise_no_alarm() {
    let mut random = Rng::with_seed(4);
    for _ in 0..40 {
        let speeds = [(); 2].map(|()| 0.93 + 0.14 * random.f64());
        let [before, after] = speeds.map(|it| run(&mut random, &[0.4, 0.3, 0.1], 300, it));
        let diff = compare(&before, &after);
        assert_eq!(diff.regressions(0.0).count(), 0, "{}", diff.text(false));
    }
}

//! Comparisons of simulated runs on machines of changing speed.

use fastrand::Rng;
use tracyd_report::{Basis, DEFAULT_NOISE_PERCENT, Diff, Measure, Scope};

use super::explain::{filter, on, wait};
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

/// Only samples: each call path has its milliseconds, spread evenly over the run.
#[rustfmt::skip]
fn sampled(paths: &[(&str, &str, f64)]) -> Recording {
    let session = Session::new(16 << 20);
    let thread = session.thread(7, "main", ThreadKind::Profiled);
    let mut kernel = session.recording.lane(Source::Kernel);
    let mut turns = Vec::new();
    for (&(caller, leaf, ms), number) in paths.iter().zip(1..) {
        let frames: [(u64, &[&str]); 3] = [(100 + number, &[leaf]), (number, &[caller]), (99, &["main"])];
        let stack = session.stack(&mut kernel, &frames, StackEnd::Complete);
        turns.extend((0..ms as u64).map(|it| (it as f64 / ms, stack)));
    }
    turns.sort_by(|a, b| a.0.total_cmp(&b.0));
    let mut events = Vec::from_iter(turns.iter().zip(0..).map(|(&(_, stack), ms)| Event::Sample { time: ms * MS, thread, stack }));
    events.push(Event::ProcessExit { time: turns.len() as u64 * MS, process: session.process, status: 0 });
    push_all(&mut kernel, events);
    session.recording.finish().unwrap();
    session.recording
}

fn compare(before: &Recording, after: &Recording) -> Diff {
    compare_with_noise(before, after, DEFAULT_NOISE_PERCENT)
}

fn compare_with_noise(before: &Recording, after: &Recording, percent: f64) -> Diff {
    Diff::between(&Scope::whole(before), &Scope::whole(after), percent)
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
fn a_machine_far_beyond_its_noise_leaves_the_verdict_on_each_function_alone() {
    let mut random = Rng::with_seed(5);
    let before = run(&mut random, &[4.0, 3.0, 3.0], 1000, 1.0);
    for slowness in [0.4, 0.5, 0.7, 0.8, 1.0 / 1.2, 1.3, 1.5, 2.0, 2.5] {
        let after = run(&mut random, &[4.0, 3.6, 3.0], 1000, slowness);
        for noise in [DEFAULT_NOISE_PERCENT, 100.0] {
            let diff = compare_with_noise(&before, &after, noise);
            let mut names = Vec::from_iter(slower(&diff).iter().map(|it| it.1));
            names.dedup();
            let expected = match slowness > 1.0 && noise < 100.0 {
                true => &["everything", "render"][..],
                false => &["render"],
            };
            assert_eq!(names, expected, "{}", diff.text(false));
        }
    }
}

#[test]
fn a_function_on_most_paths_is_not_taken_for_the_machine() {
    let names = ["a", "b", "c", "d", "e", "f"];
    for is_leaf in [true, false] {
        let [before, after] = [3000.0, 3900.0].map(|ms| {
            let shared = names.map(|it| match is_leaf {
                true => (it, "shared", ms),
                false => ("shared", it, ms),
            });
            sampled(&[&shared[..], &[("g", "h", 9000.0), ("i", "j", 9000.0)]].concat())
        });
        let diff = compare(&before, &after);
        let is_found = slower(&diff).iter().any(|it| it.1 == "shared");
        assert!(
            is_found && diff.common_percent == 0.0,
            "{}",
            diff.text(false)
        );
    }
}

#[test]
fn a_noisy_machine_may_slow_some_code_more_than_other() {
    let slowness = [("a", 1.5), ("b", 1.6), ("c", 1.7), ("d", 1.8), ("e", 1.9)];
    let before = sampled(&slowness.map(|(name, _)| ("update", name, 9000.0)));
    let after = sampled(&slowness.map(|(name, by)| ("update", name, 9000.0 * by)));
    let diff = compare_with_noise(&before, &after, 100.0);
    assert_eq!(diff.regressions(0.0).count(), 0, "{}", diff.text(false));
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

/// A steady game whose client has marked frames since `first_ms`, and is sampled from 100 s on.
#[rustfmt::skip]
fn attached(first_ms: u64, last_ms: u64, has_frames: bool, buffer_bytes: u64) -> Recording {
    const START_MS: u64 = 100_000;
    let session = Session::starting_at(START_MS * MS, buffer_bytes);
    let thread = session.thread(7, "main", ThreadKind::Profiled);
    let (mut kernel, mut client) = (session.recording.lane(Source::Kernel), session.client());
    let mut random = Rng::with_seed(6);
    for ms in first_ms..last_ms {
        let time = ms * MS + random.u64(..MS);
        if has_frames && ms % 10 == 0 {
            client.push(&Event::Frame { time, set: None, mark: FrameMark::Boundary });
        }
        if ms >= START_MS {
            let stack = session.stack(&mut kernel, &[(1, &["update"])], StackEnd::Complete);
            kernel.push(&Event::Sample { time, thread, stack });
        }
    }
    drop((kernel, client));
    session.recording.advance_to(last_ms * MS);
    session.recording.finish().unwrap();
    session.recording
}

#[test]
fn work_is_counted_only_where_the_samples_are_held() {
    let buffered = [40_000, 90_000].map(|first| attached(first, 110_000, true, 16 << 20));
    let trimmed = |has_frames| [150_000, 200_000].map(|it| attached(0, it, has_frames, 64 << 10));
    assert!(trimmed(false).iter().all(Recording::has_dropped_history));
    for ([before, after], expected_ns) in [
        (buffered, 10 * MS),
        (trimmed(true), 10 * MS),
        (trimmed(false), 1000 * MS),
    ] {
        let diff = compare(&before, &after);
        for ns in [diff.before_ns, diff.after_ns] {
            assert!(
                ns.abs_diff(expected_ns) < expected_ns / 50,
                "{}",
                diff.text(false)
            );
        }
    }
}

/// Frames that wait for a CPU, run for 2 ms, sleep in `vsync`, and wait for a thread in `lock`.
#[rustfmt::skip]
fn waiting(ready_ms: u64, vsync_ms: u64, lock_ms: u64) -> Recording {
    let session = Session::new(16 << 20);
    let [main, other] = [7, 8].map(|tid| session.thread(tid, "game", ThreadKind::Profiled));
    let (mut kernel, mut client) = (session.recording.lane(Source::Kernel), session.client());
    let waits = [(1, "vsync", vsync_ms, None), (2, "lock", lock_ms, Some(other)), (3, "read", 3, None), (4, "poll", 3, None)];
    let (mut time, mut events) = (0, vec![on(0, main)]);
    for _ in 0..2000 {
        client.push(&Event::Frame { time, set: None, mark: FrameMark::Boundary });
        let preempted = Event::Switch { time, cpu: main.0 as u16, from: Some(main), to: None, state: TaskState::Ready };
        events.extend([preempted, on(time + ready_ms * MS, main)]);
        time += (ready_ms + 2) * MS;
        for (offset, name, ms, waker) in waits {
            let stack = session.stack(&mut kernel, &[(offset, &[name])], StackEnd::Complete);
            events.extend(wait(main, [time, time + ms * MS], stack, 1, waker));
            time += ms * MS;
        }
    }
    push_all(&mut kernel, events);
    client.flush();
    session.recording.finish().unwrap();
    session.recording
}

#[test]
fn a_lack_of_cpus_excuses_longer_frames_and_waits_for_threads_but_no_longer_sleep() {
    let (sleep, lock) = (
        (Measure::FunctionSelf, "vsync"),
        (Measure::FunctionSelf, "lock"),
    );
    let frames = (Measure::Frame, "main frames");
    for (ready_ms, in_waits, in_frames) in
        [(0, &[lock, sleep][..], &[frames][..]), (2, &[sleep], &[])]
    {
        let recordings = [waiting(ready_ms, 10, 6), waiting(ready_ms, 14, 8)];
        let off_cpu = filter(|it| it.off_cpu = true);
        let [before, after] = recordings
            .each_ref()
            .map(|it| Scope::new(it, &off_cpu).unwrap());
        let waits = Diff::between(&before, &after, DEFAULT_NOISE_PERCENT);
        assert_eq!(slower(&waits), in_waits, "{}", waits.text(false));
        let whole = compare_with_noise(&recordings[0], &recordings[1], 3.0);
        assert_eq!(slower(&whole), in_frames, "{}", whole.text(false));
    }
}

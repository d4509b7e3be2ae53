//! Comparisons of simulated runs.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ops::Range;

use fastrand::Rng;
use proptest::prelude::{any, prop};
use proptest::test_runner::{Config, RngSeed, TestRunner};
use tracyd_report::{
    Basis, DEFAULT_NOISE_PERCENT, Diff, Measure, Run, Scope, Side, Verdict, Weight,
};

use self::Step::*;
use super::explain::{filter, on, wait};
use super::*;

const FUNCTIONS: [&str; 3] = ["physics", "render", "audio"];
const SIGKILL: i32 = 9;
const SIGSEGV: i32 = 11;
const SIGPIPE: i32 = 13;
const SIGTERM: i32 = 15;

/// What a simulated program does next. The numbers are milliseconds.
#[derive(Clone, Copy)]
enum Step {
    Compute(&'static str, f64),
    /// Computes, and its samples come without a stack.
    Unknown(f64),
    /// Computes, and its samples are only counted as lost.
    Lose(f64),
    WaitForCpu(f64),
    Sleep(&'static str, f64),
    /// Waits until another of its threads wakes it.
    Lock(&'static str, f64),
    MarkFrame,
    /// The steps that follow are those of a new process of this name, until it exits.
    Fork(&'static str),
    /// With a status as `wait` gives it.
    Exit(i32),
    /// Its thread ends, as that is recorded without the probes.
    End,
}

/// One thread runs at a time, and each computation is a zone of its name.
#[rustfmt::skip]
fn simulate(steps: &[Step]) -> Recording {
    let session = Session::new(16 << 20);
    let recording = &session.recording;
    let [main, other] = [7, 8].map(|tid| session.thread(tid, "game", ThreadKind::Profiled));
    let (mut kernel, mut client) = (recording.lane(Source::Kernel), session.client());
    let (mut time, mut process, mut thread, mut offsets) = (0, session.process, main, Vec::new());
    let mut stack = |lane: &mut Lane, name: &'static str| {
        offsets.extend((!offsets.contains(&name)).then_some(name));
        let offset = offsets.iter().position(|&it| it == name).unwrap() as u64;
        session.stack(lane, &[(offset, &[name]), (999, &["main"])], StackEnd::Complete)
    };
    let off = |time, thread: ThreadId, state| Event::Switch { time, cpu: thread.0 as u16, from: Some(thread), to: None, state };
    let start = |time, thread| Event::ThreadStart { time, thread, state: TaskState::Ready };
    let mut events = vec![start(0, main), on(0, main), Event::ThreadStart { time, thread: other, state: TaskState::Ready }, on(0, other), off(0, other, TaskState::Dead)];
    for (&step, pid) in steps.iter().zip(100..) {
        let end = time + match step {
            Compute(_, ms) | Unknown(ms) | Lose(ms) | WaitForCpu(ms) | Sleep(_, ms) | Lock(_, ms) => (ms * 1e6) as u64,
            _ => 0,
        };
        let ticks = time.div_ceil(MS)..end.div_ceil(MS);
        let samples = |stack| ticks.clone().map(move |ms| Event::cpu_sample(ms * MS, thread, stack, None));
        match step {
            Compute(name, _) => {
                events.extend(samples(stack(&mut kernel, name)));
                let location = place(&mut client, name, 1);
                client.push(&begin(time, thread, location));
                client.push(&Event::ZoneEnd { time: end, thread });
            }
            Unknown(_) => events.extend(samples(session.stack(&mut kernel, &[], StackEnd::Unknown))),
            Lose(_) => events.push(Event::Loss { time: end, cause: Loss::Samples, count: ticks.end - ticks.start }),
            WaitForCpu(_) => events.extend([off(time, thread, TaskState::Ready), on(end, thread)]),
            Sleep(name, _) => events.extend(wait(thread, [time, end], stack(&mut kernel, name), 1, None)),
            Lock(name, _) => events.extend(wait(thread, [time, end], stack(&mut kernel, name), 1, Some(other))),
            MarkFrame => _ = client.push(&Event::Frame { time, set: None, mark: FrameMark::Boundary }),
            Fork(name) => {
                events.push(off(time, main, TaskState::Sleeping));
                events.push(Event::WaitStack { time, thread: main, stack: stack(&mut kernel, "waitpid"), weight: 1 });
                process = recording.add_process(Process::new(pid, name.into()));
                thread = recording.add_thread(Thread { process, tid: pid, name: name.into(), kind: ThreadKind::Profiled });
                events.extend([start(time, thread), on(time, thread)]);
            }
            Exit(status) => {
                events.extend([Event::ProcessExit { time, process, status }, off(time, thread, TaskState::Dead)]);
                if thread != main {
                    events.extend([Event::Wakeup { time, cpu: 0, thread: main, waker: Some(thread) }, on(time, main)]);
                }
                (process, thread) = (session.process, main);
            }
            End => events.push(off(time, thread, TaskState::Dead)),
        }
        time = end;
    }
    push_all(&mut kernel, events);
    client.flush();
    recording.advance_to(time + MS);
    recording.finish().unwrap();
    session.recording
}

/// A program that does `round` so many times, and exits.
fn repeat(round: &[Step], rounds: usize) -> Recording {
    simulate(&[round.repeat(rounds), vec![Exit(0)]].concat())
}

/// The three functions take these milliseconds in all, in 50 turns.
fn jobs(milliseconds: [f64; 3]) -> Recording {
    let round = [0, 1, 2].map(|it| Compute(FUNCTIONS[it], milliseconds[it] / 50.0));
    repeat(&round, 50)
}

/// Five runs, in each of which the machine has a speed of its own, and each function one too.
fn five(random: &mut Rng, ms: [f64; 3], machine: Range<f64>, own: Range<f64>) -> Vec<Recording> {
    let mut draw = |range: &Range<f64>| range.start + (range.end - range.start) * random.f64();
    let run = |_| {
        let slowness = draw(&machine);
        jobs(ms.map(|it| it * slowness * draw(&own)))
    };
    (0..5).map(run).collect()
}

fn compare_all(before: &[Recording], after: &[Recording], off_cpu: bool, noise: f64) -> Diff {
    let filter = filter(|it| it.weight = if off_cpu { Weight::OffCpu } else { Weight::Cpu });
    let [before, after] = [before, after].map(|recordings| {
        let read =
            |(it, number)| Run::read(&format!("{number}"), &Scope::new(it, &filter).unwrap());
        Vec::from_iter(recordings.iter().zip(1..).map(read))
    });
    Diff::of(&before, &after, noise)
}

fn compare_sides(before: &[Recording], after: &[Recording]) -> Diff {
    compare_all(before, after, false, DEFAULT_NOISE_PERCENT)
}

fn compare(before: &Recording, after: &Recording) -> Diff {
    let [before, after] = [before, after].map(Scope::whole);
    Diff::between(&before, &after, DEFAULT_NOISE_PERCENT)
}

fn slower(diff: &Diff) -> Vec<(Measure, &str)> {
    let mut found = Vec::from_iter(diff.regressions(10.0).map(|it| (it.measure, &*it.name)));
    found.sort();
    found
}

#[track_caller]
fn assert_fails(diff: &Diff, words: &str) {
    let failure = diff.failure(10.0).unwrap_or_default();
    assert!(failure.contains(words), "{failure}\n{}", diff.text(false));
}

#[track_caller]
fn assert_unchanged(diff: &Diff) {
    let is_unclear = diff.changes.iter().all(|it| it.verdict == Verdict::Unclear);
    assert!(is_unclear, "{}", diff.text(false));
    assert_eq!(diff.failure(0.0), None);
}

#[test]
fn a_new_wait_makes_the_wall_time_slower_and_is_named_before_those_that_wait_for_it() {
    let run = |ms| {
        let round = [Sleep("poll_input", 10.0), Sleep("fsync_log", ms)];
        simulate(&[vec![Fork("worker")], round.repeat(20), vec![Exit(0); 2]].concat())
    };
    for off_cpu in [false, true] {
        let diff = compare_all(&[run(0.0)], &[run(100.0)], off_cpu, DEFAULT_NOISE_PERCENT);
        assert!(slower(&diff).contains(&(Measure::Wall, "wall time")));
        assert_fails(&diff, "waits longer in [worker] fsync_log < main");
        let page = diff.text(false);
        assert!(
            page.contains("Wall time per run: 200 ms before, 2.20 s after"),
            "{page}"
        );
    }
}

#[test]
fn a_rare_wait_that_no_median_shows_makes_the_wall_time_of_a_frame_slower() {
    let frame = [MarkFrame, Compute("draw", 5.0)];
    let run = |ms| repeat(&[frame.repeat(10), vec![Sleep("save", ms)]].concat(), 20);
    let diff = compare(&run(0.0), &run(100.0));
    assert_eq!(diff.basis, Basis::Frame);
    assert_eq!(slower(&diff), [(Measure::Wall, "wall time")]);
    assert_fails(&diff, "waits longer in save");
}

#[test]
fn more_cpu_time_in_a_child_is_not_blamed_on_its_parents_wait() {
    let run = |ms| simulate(&[Fork("cc"), Compute("parse", ms), Exit(0), Exit(0)]);
    let diff = compare(&run(1000.0), &run(3000.0));
    assert!(slower(&diff).contains(&(Measure::Wall, "wall time")));
    assert_eq!(diff.waits, []);
}

#[test]
fn waiting_for_a_cpu_is_no_change_whether_or_not_the_program_makes_up_for_it() {
    let run = |ready, sleep| {
        let round = [WaitForCpu(ready), Compute("mix", 2.0), Sleep("pace", sleep)];
        repeat(&round, 100)
    };
    for (loaded, count) in [
        ((30.0, 8.0), 1),
        ((30.0, 8.0), 3),
        ((7.0, 1.0), 1),
        ((7.0, 1.0), 3),
    ] {
        let [idle, loaded] = [(0.0, 8.0), loaded].map(|it| vec![run(it.0, it.1); count]);
        for off_cpu in [false, true] {
            assert_unchanged(&compare_all(&idle, &loaded, off_cpu, 10.0));
            assert_unchanged(&compare_all(&loaded, &idle, off_cpu, 10.0));
        }
    }
}

#[test]
fn a_longer_sleep_shows_through_a_load_that_varies() {
    let side = |sleep, loads: [f64; 5]| {
        let round = |ready| [WaitForCpu(ready), Compute("mix", 8.0), Sleep("pace", sleep)];
        loads.map(|it| repeat(&round(it), 100))
    };
    let diff = compare_sides(
        &side(2.0, [0.0, 16.0, 9.0, 12.0, 3.0]),
        &side(4.0, [14.0, 0.0, 2.0, 5.0, 10.0]),
    );
    assert_eq!(slower(&diff), [(Measure::Wall, "wall time")]);
}

#[test]
fn a_lack_of_cpus_excuses_longer_frames_and_waits_for_threads_but_no_longer_sleep() {
    let run = |ready, vsync, lock| {
        let waits = [Sleep("vsync", vsync), Lock("lock", lock)];
        let work = [MarkFrame, WaitForCpu(ready), Compute("draw", 2.0)];
        [repeat(&[&work[..], &waits].concat(), 1000)]
    };
    let [lock, sleep] = ["lock", "vsync"].map(|it| (Measure::FunctionSelf, it));
    for ready in [0.0, 2.0] {
        let (before, after) = (run(0.0, 10.0, 6.0), run(ready, 14.0, 8.0));
        let [whole, waits] = [false, true].map(|it| compare_all(&before, &after, it, 3.0));
        assert!(slower(&waits).contains(&sleep), "{}", waits.text(false));
        assert_eq!(slower(&waits).contains(&lock), ready == 0.0);
        let frames = (Measure::Frame, "main frames");
        assert_eq!(slower(&whole).contains(&frames), ready == 0.0);
    }
}

fn ending(ms: f64, steps: &[Step]) -> Recording {
    simulate(&[&[Compute("work", ms)], steps].concat())
}

#[test]
fn a_run_that_failed_is_not_faster_and_is_no_baseline() {
    let whole = ending(1000.0, &[Exit(0)]);
    for (status, reason) in [
        (SIGSEGV, "game died of signal 11"),
        (SIGKILL, "game died of signal 9"),
        (3 << 8, "game exited with status 3"),
    ] {
        let failed = ending(300.0, &[Exit(status)]);
        let diff = compare(&whole, &failed);
        assert_fails(&diff, &format!("after the change failed (after): {reason}"));
        assert!(diff.changes.is_empty() && diff.text(false).contains(reason));
        assert_fails(&compare(&failed, &whole), "record it again");

        let (one, several) = ([whole.clone()], [whole.clone(), failed, whole.clone()]);
        assert_fails(&compare_sides(&one, &several), "(2)");
        assert_fails(&compare_sides(&several, &several), reason);
        let diff = compare_sides(&several, &one);
        assert_unchanged(&diff);
        assert_eq!(
            (diff.before.count, diff.failed_runs[0].side),
            (2, Side::Before)
        );
    }
}

#[test]
fn the_frames_of_a_run_that_crashed_are_compared_but_not_called_faster() {
    let run = |ms, status| {
        let frames = [MarkFrame, Compute("draw", ms)].repeat(100);
        simulate(&[frames, vec![Exit(status)]].concat())
    };
    let diff = compare(&run(10.0, 0), &run(2.0, SIGSEGV));
    assert_fails(&diff, "signal 11");
    assert!(diff.changes.iter().all(|it| it.verdict != Verdict::Faster));
    assert_fails(&compare(&run(2.0, SIGSEGV), &run(10.0, 0)), "slower");
}

#[test]
fn an_ending_that_both_sides_have_is_usual_unless_it_is_a_fault() {
    let both = |status| {
        let [before, after] = [1000.0, 1200.0].map(|ms| ending(ms, &[Exit(status)]));
        compare(&before, &after)
    };
    for (status, basis) in [(1 << 8, Basis::Run), (SIGTERM, Basis::Second)] {
        assert_unchanged(&both(status));
        assert_eq!(both(status).basis, basis);
    }
    assert_fails(&both(SIGSEGV), "after the change failed");
}

#[test]
fn a_descendants_death_fails_only_if_it_is_new() {
    let run = |status| ending(1000.0, &[Fork("yes"), Exit(status), Exit(0)]);
    for (before, after) in [(0, SIGPIPE), (0, 1 << 8), (SIGSEGV, SIGSEGV), (SIGSEGV, 0)] {
        assert_unchanged(&compare(&run(before), &run(after)));
    }
    assert_fails(&compare(&run(0), &run(SIGSEGV)), "yes died of signal 11");
}

#[test]
fn a_program_that_hangs_fails_and_one_that_was_only_recorded_in_part_does_not() {
    let whole = ending(1000.0, &[Exit(0)]);
    let hung = ending(1000.0, &[Sleep("join", 5000.0)]);
    assert_fails(&compare(&whole, &hung), "still running");
    assert_unchanged(&compare(&whole, &ending(500.0, &[])));
}

#[test]
fn an_exit_without_a_status_still_ends_a_run() {
    let diff = compare(&ending(1000.0, &[End]), &ending(3000.0, &[End]));
    assert_eq!((diff.basis, diff.after.without_status), (Basis::Run, 1));
    assert!(slower(&diff).contains(&(Measure::Wall, "wall time")));
}

#[test]
fn lost_samples_make_nothing_slower_or_faster_and_too_many_are_refused() {
    for lose in [Lose, Unknown] {
        let run = |deep: f64, lost| {
            let kept = vec![Compute("deep", deep); ((900.0 - lost) / deep) as usize];
            simulate(&[kept, vec![lose(lost), Compute("flat", 600.0), Exit(0)]].concat())
        };
        for count in [1, 5] {
            let [whole, lossy] = [0.0, 700.0].map(|it| vec![run(10.0, it); count]);
            assert_unchanged(&compare_sides(&lossy, &whole));
            assert_unchanged(&compare_sides(&whole, &lossy));
            assert_eq!(compare_sides(&whole, &lossy).after.unknown_ns, 700 * MS);
        }
        let diff = compare(&run(10.0, 0.0), &run(10.0, 800.0));
        assert_eq!(slower(&diff), []);
        assert_fails(&diff, "cannot be judged");
    }
}

#[test]
fn one_pair_shows_a_doubling_but_not_what_slow_memory_can_do() {
    let before = jobs([4000.0, 3000.0, 300.0]);
    for same in [
        [6000.0, 3000.0, 300.0],
        [6000.0, 4500.0, 450.0],
        [4000.0, 3000.0, 700.0],
    ] {
        let diff = compare(&before, &jobs(same));
        let functions = slower(&diff);
        assert_eq!(functions, [], "{}", diff.text(false));
    }
    assert_fails(
        &compare(&before, &jobs([4000.0, 6000.0, 300.0])),
        "render is 100.0% slower",
    );
    let all_over = compare(&before, &jobs([8000.0, 6000.0, 600.0]));
    assert!(slower(&all_over).contains(&(Measure::Everything, "everything")));

    let quiet = compare_all(&[before], &[jobs([4000.0, 3600.0, 300.0])], false, 3.0);
    assert_fails(&quiet, "render is 20.0% slower");
}

#[test]
fn several_runs_are_judged_by_their_own_spread() {
    let (mut random, usual) = (Rng::with_seed(1), [400.0, 300.0, 300.0]);
    let mut compare = |ms, own: Range<f64>| {
        let [before, after] = [usual, ms].map(|it| five(&mut random, it, 1.0..1.05, own.clone()));
        compare_sides(&before, &after)
    };
    let mut false_alarms = 0;
    for _ in 0..20 {
        assert_eq!(compare(usual, 1.0..1.05).failure(10.0), None);
        assert_fails(&compare([400.0, 360.0, 300.0], 1.0..1.05), "render is ");
        let all_over = compare(usual.map(|it| it * 1.2), 1.0..1.05);
        assert!(slower(&all_over).contains(&(Measure::Everything, "everything")));
        false_alarms += u32::from(compare(usual, 1.0..2.0).failure(10.0).is_some());
    }
    assert!(false_alarms <= 2, "{false_alarms}");
}

#[test]
fn one_disturbed_run_in_five_neither_hides_nor_fakes_a_change() {
    let side = |slowness: [f64; 5]| slowness.map(|it| jobs([1000.0 * it, 0.0, 0.0]));
    let (steady, disturbed) = (side([1.0; 5]), side([1.0, 1.0, 3.0, 1.0, 1.0]));
    assert_unchanged(&compare_sides(&steady, &disturbed));
    assert_fails(&compare_sides(&disturbed, &side([1.2; 5])), "20.0% slower");
}

#[test]
fn the_rest_of_the_program_corrects_for_the_machine_and_the_page_says_so() {
    let side = |render, machine: f64| {
        let speeds = [0.7, 0.85, 1.0, 1.15, 1.3];
        speeds.map(|it| jobs([4000.0, render, 3000.0].map(|ms| ms * it * machine)))
    };
    let before = side(3000.0, 1.0);
    assert_unchanged(&compare_sides(&before, &side(3000.0, 1.1)));
    let diff = compare_sides(&before, &side(3600.0, 1.1));
    assert_eq!(slower(&diff), [(Measure::FunctionSelf, "render")]);
    let page = diff.text(false);
    let words = "as on a slower machine. Without that, render is 20.0% slower.";
    assert!(page.contains("+32.0%") && page.contains(words), "{page}");

    // What did not rise is never slower, however much the rest fell.
    assert_eq!(slower(&compare_sides(&before, &side(3600.0, 0.8))), []);
}

#[test]
fn each_figure_has_the_sign_of_its_times_and_a_verdict_is_beyond_its_noise() {
    let config = Config {
        cases: 20,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    let side = || (prop::array::uniform3(100.0..1000.0), any::<u64>());
    let cases = (prop::sample::select(vec![1, 5]), [side(), side()]);
    let verdicts = RefCell::new(BTreeSet::new());
    let outcome = TestRunner::new(config).run(&cases, |(count, sides)| {
        let [before, after] =
            sides.map(|(ms, seed)| five(&mut Rng::with_seed(seed), ms, 1.0..1.5, 1.0..1.05));
        for it in compare_sides(&before[..count], &after[..count]).changes {
            let difference = it.after_ns as f64 - it.before_ns as f64;
            assert!(it.change_percent * difference >= 0.0, "{it:?}");
            assert!(it.measured_percent * difference >= 0.0, "{it:?}");
            let is_beyond = it.change_percent.abs() >= it.noise_percent;
            assert!(is_beyond || it.verdict == Verdict::Unclear, "{it:?}");
            verdicts.borrow_mut().insert(it.verdict);
        }
        Ok(())
    });
    outcome.unwrap();
    assert_eq!(verdicts.borrow().len(), 3);
}

#[test]
fn a_forked_child_is_told_from_its_parent_and_a_renamed_program_still_matches() {
    let run = |own, name, childs| {
        let child = [Fork(name), Compute("save", childs), Exit(0)];
        simulate(&[&[Compute("save", own)], &child[..], &[Exit(0)]].concat())
    };
    let before = run(1000.0, "game", 5000.0);
    let diff = compare(&before, &run(3000.0, "game", 3000.0));
    assert_fails(&diff, "is 200.0% slower");
    assert!(diff.text(false).contains("self  [game] save"));
    let diff = compare(&before, &run(1000.0, "game", 15000.0));
    let page = diff.text(false);
    let (slower, _) = page.split_once("Within the noise").unwrap();
    assert!(slower.contains("[game, later processes] save") && !slower.contains("[game] save"));
    assert_unchanged(&compare(
        &run(1000.0, "old", 5000.0),
        &run(1000.0, "new", 5000.0),
    ));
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
            kernel.push(&Event::cpu_sample(time, thread, stack, None));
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

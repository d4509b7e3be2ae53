//! How often the gate of `diff` is right on a loaded machine.

use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use tracyd_test_support::{Program, Sandbox, Tracyd};

use crate::measure::{BINARY, Rounds};

/// A batch records the unchanged program twice over, and each of those is compared as "before".
const BATCHES: usize = 10;
const COMPARISONS: usize = 2 * BATCHES;
const RUNS: usize = 5;
const FAIL_OVER: &str = "10";
/// Each with the rounds that take it 1 to 2 s.
const PROGRAMS: [(&str, u32); 2] = [("three_jobs.c", 350), ("memory_jobs.c", 280)];
/// The percentages of all the rounds and of the work in `render`: twice unchanged, with one
/// function slower, and with all slower.
const VARIANTS: [(u32, u32); 4] = [(100, 100), (100, 100), (100, 120), (120, 100)];

pub fn on_a_loaded_machine() {
    let build = |source| Program::new(source).flags(&["-O2"]).build();
    let programs = PROGRAMS.map(|(source, rounds)| (source, build(source), rounds));
    println!(
        "Of {COMPARISONS} comparisons with {RUNS} recordings a side, those that fail \
         `--fail-over {FAIL_OVER}`.\n\n\
         | Program | CPU time, s | Waiting for a CPU, % | Unchanged | `render` 20% slower \
         | All 20% slower | Unchanged, of {} single pairs |\n|---|---|---|---|---|---|---|",
        COMPARISONS * RUNS
    );
    thread::scope(|scope| {
        let rows = (programs.each_ref())
            .map(|(source, program, rounds)| scope.spawn(move || row(source, program, *rounds)));
        // With the two programs, that is one busy process more than there are CPUs.
        let loads = thread::available_parallelism().unwrap().get().max(2) - 1;
        while !rows.iter().all(|it| it.is_finished()) {
            burst(&programs[1].1, loads);
        }
        for row in rows {
            println!("{}", row.join().unwrap());
        }
    });
}

/// Competes for the CPUs and the caches for some seconds, and then pauses.
fn burst(program: &Path, processes: usize) {
    let sandbox = Sandbox::enter();
    let start = |_| sandbox.spawn(program, &[&fastrand::u32(100..1000).to_string(), "100"]);
    for process in Vec::from_iter((0..processes).map(start)) {
        process.wait_within(Duration::from_secs(600));
    }
    thread::sleep(Duration::from_millis(fastrand::u64(..1000)));
}

fn row(name: &str, program: &Path, rounds: u32) -> String {
    let sandbox = Sandbox::enter();
    let tracyd = Tracyd::new(BINARY, &sandbox);
    let (mut failures, mut failed_pairs) = ([0; 3], 0);
    let [mut seconds, mut waiting] = <[Rounds; 2]>::default();
    for _ in 0..BATCHES {
        let mut sides = <[Vec<PathBuf>; VARIANTS.len()]>::default();
        for _ in 0..RUNS {
            for (side, (all, render)) in sides.iter_mut().zip(VARIANTS) {
                let [rounds, render] = [rounds * all / 100, render].map(|it| it.to_string());
                side.push(tracyd.run(&[], program, &[&rounds, &render]).finish());
            }
        }
        let [first, second, one, all] = &sides;
        for (before, same) in [(first, second), (second, first)] {
            for (failures, after) in failures.iter_mut().zip([same, one, all]) {
                *failures += u32::from(fails(&tracyd, before, after));
            }
            let pairs = before.chunks(1).zip(same.chunks(1));
            failed_pairs += pairs.filter(|it| fails(&tracyd, it.0, it.1)).count();
        }
        for recording in first {
            let report = tracyd.report(recording);
            let threads = || report["threads"].as_array().unwrap().iter();
            let [running, ready] = ["running_ns", "ready_ns"]
                .map(|key| threads().map(|it| it[key].as_f64().unwrap()).sum::<f64>());
            seconds.push(running / 1e9);
            waiting.push(100.0 * ready / (running + ready));
        }
    }
    let [unchanged, one, all] = failures;
    format!(
        "| {name} | {seconds:.2} | {waiting:.0} | {unchanged} | {one} | {all} | {failed_pairs} |"
    )
}

fn fails(tracyd: &Tracyd, before: &[PathBuf], after: &[PathBuf]) -> bool {
    let mut args = vec!["diff", "--fail-over", FAIL_OVER];
    for (option, paths) in [("--before", before), ("--after", after)] {
        args.push(option);
        args.extend(paths.iter().map(|it| it.to_str().unwrap()));
    }
    let output = tracyd.output(&args);
    let is_slower = output.stderr.contains("which is over");
    assert!(output.status.success() || is_slower, "{}", output.stderr);
    is_slower
}

//! What the samples of memory cost, beside heaptrack.

use std::process::Command;

use tracyd_test_support::workloads::{PERL_HASHES, SQLITE_INDEX};
use tracyd_test_support::{Process, Program, Sandbox, Tracyd};

use crate::measure::{BINARY, Rounds};

const ROUNDS: usize = 7;
/// It runs a program, and then prints its wall time.
const TIMED: &str =
    r#"start=$(date +%s%N); "$@" >/dev/null; echo "took $(($(date +%s%N) - start))""#;

fn seconds(command: &mut Command, words: &[&str]) -> f64 {
    let output = Process::spawn(command.args(["sh", "-c", TIMED, "sh"]).args(words)).success();
    let line = output
        .stdout
        .lines()
        .find_map(|it| it.strip_prefix("took "));
    line.unwrap().parse::<f64>().unwrap() / 1e9
}

pub fn beside_heaptrack() {
    let sandbox = Sandbox::enter();
    let tracyd = Tracyd::new(BINARY, &sandbox);
    println!("Wall time as a ratio to the plain run, in {ROUNDS} alternating rounds.\n");
    println!("| Program | Alone, s | `run` | `run --heap` | heaptrack |\n|---|---|---|---|---|");
    for words in [PERL_HASHES, SQLITE_INDEX] {
        let mut columns: [Rounds; 4] = Default::default();
        for round in 0..ROUNDS {
            let run = |options: &[&str]| {
                seconds(tracyd.command(&["run", "-o", "ours"]).args(options), words)
            };
            let alone = || seconds(&mut sandbox.command("env"), words);
            let (plain, before, heap, after) = (run(&[]), alone(), run(&["--heap"]), alone());
            columns[0].push(before);
            columns[1].push(plain / before);
            columns[2].push(2.0 * heap / (before + after));
            if round == 0 {
                let theirs = [&["heaptrack", "-o", "theirs"], words].concat();
                columns[3].push(seconds(&mut sandbox.command("env"), &theirs) / after);
            }
        }
        let [alone, plain, heap, theirs] = columns;
        println!(
            "| {} | {:.2} | {plain:.2} | {heap:.2} | {:.1} |",
            words[0],
            alone.median(),
            theirs.median()
        );
    }
}

/// A cost of a percent is below the noise of wall times, so this takes it from the profile itself.
pub fn cost_of_growth() {
    let sandbox = Sandbox::enter();
    let tracyd = Tracyd::new(BINARY, &sandbox);
    let faulting = Program::new("memory.c").flags(&["-O1"]).build();
    let faulting = [
        faulting.to_str().unwrap(),
        "churn_mapped",
        "churn_advised",
        "churn_moved",
    ];
    println!(
        "| Program | Samples in page faults | Samples in the probes for growth |\n|---|---|---|"
    );
    for words in [PERL_HASHES, SQLITE_INDEX, &faulting] {
        let stacks = tracyd.folded(&tracyd.run(&["-F", "5000"], words[0], &words[1..]).finish());
        let count = |names: &[&str]| -> f64 {
            let is_in = |frame: &String| names.iter().any(|it| frame.contains(it));
            stacks
                .iter()
                .filter(|it| it.frames.iter().any(is_in))
                .map(|it| it.count as f64)
                .sum()
        };
        let share = |names| 100.0 * count(names) / count(&[""]);
        let probes = [
            "rss_stat",
            "page_fault_user",
            "page_fault_kernel",
            "vm_unmapped_area",
            "perf_sw_event",
        ];
        let name = words[0].rsplit('/').next().unwrap();
        println!(
            "| {name} | {:.1}% | {:.2}% |",
            share(&["do_user_addr_fault"]),
            share(&probes)
        );
    }
}

pub fn at_ten_times_the_allocations() {
    let sandbox = Sandbox::enter();
    let program = Program::new("memory.c")
        .flags(&["-O1", "-fno-builtin"])
        .build();
    println!(
        "| Allocations | Peak of `run --heap` and its program, MiB | Peak of `report --heap`, MiB | File, KiB |\n|---|---|---|---|"
    );
    for repeats in [30, 300] {
        let peak = |command: &mut Command| {
            let errors = Process::spawn(command).success().stderr;
            errors.lines().last().unwrap().parse::<u64>().unwrap() >> 10
        };
        let timed = || {
            let mut command = sandbox.command("time");
            command.args(["-f", "%M", BINARY]);
            command
        };
        let run = peak(
            timed()
                .args(["run", "--heap", "-o", "out"])
                .arg(&program)
                .arg("leak_small")
                .args(vec!["churn_small"; repeats]),
        );
        let report = peak(timed().args(["report", "--heap", "out"]));
        let file = sandbox.path("out").metadata().unwrap().len() >> 10;
        println!("| {} | {run} | {report} | {file} |", repeats * 16 * 20_000);
    }
}

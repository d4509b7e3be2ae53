//! Runs the quick tests of the program `e2e` in guests: on two kernels, with one CPU and with eight,
//! and on arm64.

#[allow(dead_code, reason = "the other test programs use the rest")]
mod helpers;
#[path = "guest/arm64.rs"]
mod on_arm64;

use std::env;
use std::panic::catch_unwind;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use tracyd_test_support::{Arm64, CACHE_IS_CLOSED, Guest, Kernel, Machine, Output, follow_recipe};

use crate::helpers::guest_plan::{Share, belongs_on, quick_tests, reason_to_leave_out, share};

/// These hold the paths of the program `e2e`, which only cargo knows, for the host and for arm64.
const PROGRAMS: [&str; 2] = ["TRACYD_GUEST_PROGRAM", "TRACYD_ARM64_PROGRAM"];
/// No test needs more entries of the cache than this.
const MAX_ENTRIES: usize = 40;

/// Names the tests to run in place of a machine's share: parts of their names, between spaces.
const ONLY: &str = "TRACYD_GUEST_TESTS";

/// Runs `$test` of `$program`, and then ends whatever it left behind.
const RUN: &str = r#"mkdir -p /sys/fs/cgroup/test
trap 'echo 1 >/sys/fs/cgroup/test/cgroup.kill' EXIT
(echo 0 >/sys/fs/cgroup/test/cgroup.procs; exec timeout -s KILL 1150 "$program" --exact "$test")"#;

fn quoted(path: &Path) -> String {
    format!("'{}'", path.to_str().unwrap().replace('\'', r"'\''"))
}

fn program(is_arm64: bool) -> PathBuf {
    let path = env::var_os(PROGRAMS[usize::from(is_arm64)]);
    path.expect("run this with `make test-guests`").into()
}

/// The `tracyd` that was built with a program `e2e`, quoted for a shell.
fn binary(is_arm64: bool) -> String {
    quoted(&program(is_arm64).ancestors().nth(2).unwrap().join("tracyd"))
}

fn run_in(guest: &mut Guest, is_arm64: bool, test: &str) -> Output {
    let script = format!(
        "cd {}; program={} test={test}\n{RUN}",
        quoted(&env::current_dir().unwrap()),
        quoted(&program(is_arm64)),
    );
    let adapt = |words| {
        if is_arm64 {
            Arm64::fetch().cross(words)
        } else {
            words
        }
    };
    let (mut output, mut has_run_here) = (guest.run(&script), false);
    // The host fills the cache many times faster.
    for _ in 0..MAX_ENTRIES {
        let is_filled = catch_unwind(|| follow_recipe(&output.stdout, adapt));
        match is_filled {
            Ok(true) => {}
            Ok(false) if output.stdout.contains(CACHE_IS_CLOSED) && !has_run_here => {
                let mut on_host = Command::new(program(false));
                has_run_here = on_host.args(["--exact", test]).output().is_ok();
            }
            _ => break,
        }
        output = guest.run(&script);
    }
    output
}

/// Without them, sessions would fall back to perf, and some tests would pass all the same.
fn assert_probes_work(guest: &mut Guest, is_arm64: bool) {
    let doctor = guest.run(&format!("{} doctor", binary(is_arm64)));
    for check in ["ok    eBPF probes", "ok    perf events"] {
        assert!(doctor.stdout.contains(check), "{}", doctor.stdout);
    }
}

fn suite_passes(kernel: Kernel, cpus: u32) {
    let machine = Machine::like_host().kernel(kernel).cpus(cpus);
    tests_pass(machine, false, |test| belongs_on(test, kernel, cpus));
}

fn tests_pass(machine: Machine, is_arm64: bool, is_its_share: impl Fn(&str) -> bool) {
    let mut guest = machine.memory_mib(3072).boot();
    assert_probes_work(&mut guest, is_arm64);
    let label = guest.success("echo $(uname -r) x $(nproc)");
    let label = label.trim();
    let only = env::var(ONLY).unwrap_or_default();
    let only: Vec<_> = only.split_whitespace().collect();

    let (mut passed, mut failed) = (0, Vec::new());
    for test in quick_tests(&program(false)) {
        if !only.is_empty() && !only.iter().any(|part| test.contains(part)) {
            continue;
        }
        if let Some(why) = reason_to_leave_out(&test, is_arm64)
            && !only.contains(&&*test)
        {
            println!("{label}: {test} is left out: {why}");
            continue;
        }
        if only.is_empty() && !is_its_share(&test) {
            continue;
        }
        let start = Instant::now();
        let output = run_in(&mut guest, is_arm64, &test);
        let seconds = start.elapsed().as_secs();
        if output.status.success() && output.stdout.contains(" 1 passed;") {
            println!("{label}: {test} passed in {seconds} s");
            passed += 1;
        } else {
            println!("{label}: {test} FAILED in {seconds} s, {}", output.status);
            println!("{}{}", output.stdout, output.stderr);
            failed.push(test);
        }
    }
    println!("{label}: {passed} passed, {} failed", failed.len());
    assert!(failed.is_empty(), "{failed:#?}");
    assert!(passed > 0, "no test was chosen");
    let taint = guest.success("cat /proc/sys/kernel/tainted");
    assert_eq!(taint, "0\n", "the kernel has warned on its console");
}

#[test]
fn oldest_1() {
    suite_passes(Kernel::Oldest, 1);
}

#[test]
fn oldest_8() {
    suite_passes(Kernel::Oldest, 8);
}

#[test]
fn newest_1() {
    suite_passes(Kernel::Newest, 1);
}

#[test]
fn newest_8() {
    suite_passes(Kernel::Newest, 8);
}

#[test]
fn arm64_1() {
    tests_pass(Machine::arm64(false).cpus(1), true, |test| {
        !matches!(share(test), Share::SeveralCpus)
    });
}

#[test]
fn arm64_2() {
    tests_pass(Machine::arm64(false), true, |test| {
        matches!(share(test), Share::SeveralCpus | Share::AllMachines)
    });
}

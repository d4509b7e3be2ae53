//! Runs the quick tests of the program `e2e` in guests: on two kernels, with one CPU and with eight.

#[allow(dead_code, reason = "the other test programs use the rest")]
mod helpers;

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use tracyd_test_support::{CACHE_IS_CLOSED, Guest, Kernel, Machine, Output};

use crate::helpers::guest_plan::{Share, belongs_on, quick_tests, share};
use crate::helpers::profile::BINARY;

/// Holds the path of the program `e2e`, which only cargo knows.
const PROGRAM: &str = "TRACYD_GUEST_PROGRAM";

/// Names the tests to run in place of a machine's share: parts of their names, between spaces.
const ONLY: &str = "TRACYD_GUEST_TESTS";

/// Runs `$test` of `$program`, and then ends whatever it left behind.
const RUN: &str = r#"mkdir -p /sys/fs/cgroup/test
trap 'echo 1 >/sys/fs/cgroup/test/cgroup.kill' EXIT
(echo 0 >/sys/fs/cgroup/test/cgroup.procs; exec timeout -s KILL 550 "$program" --exact "$test")"#;

fn quoted(path: &Path) -> String {
    format!("'{}'", path.to_str().unwrap().replace('\'', r"'\''"))
}

fn run_in(guest: &mut Guest, program: &Path, test: &str) -> Output {
    let script = format!(
        "cd {}; program={} test={test}\n{RUN}",
        quoted(&env::current_dir().unwrap()),
        quoted(program),
    );
    let output = guest.run(&script);
    if !output.stdout.contains(CACHE_IS_CLOSED) {
        return output;
    }
    // On the host the test builds its programs many times faster.
    let on_host = Command::new(program)
        .args(["--exact", test])
        .output()
        .unwrap();
    print!("{}", String::from_utf8_lossy(&on_host.stdout));
    guest.run(&script)
}

/// Without them, sessions would fall back to perf, and some tests would pass all the same.
fn assert_probes_work(guest: &mut Guest) {
    let doctor = guest.run(&format!("{} doctor", quoted(BINARY.as_ref())));
    for check in ["ok    eBPF probes", "ok    perf events"] {
        assert!(doctor.stdout.contains(check), "{}", doctor.stdout);
    }
}

fn suite_passes(kernel: Kernel, cpus: u32) {
    let program = PathBuf::from(env::var_os(PROGRAM).expect("run this with `make test-guests`"));
    let machine = Machine::like_host().kernel(kernel).cpus(cpus);
    let mut guest = machine.memory_mib(3072).boot();
    assert_probes_work(&mut guest);
    let label = guest.success("echo $(uname -r) x $(nproc)");
    let label = label.trim();
    let only = env::var(ONLY).unwrap_or_default();
    let only: Vec<_> = only.split_whitespace().collect();

    let (mut passed, mut failed) = (0, Vec::new());
    for test in quick_tests(&program) {
        if !only.is_empty() && !only.iter().any(|part| test.contains(part)) {
            continue;
        }
        if let Share::LeftOut(why) = share(&test)
            && !only.contains(&&*test)
        {
            println!("{label}: {test} is left out: {why}");
            continue;
        }
        if only.is_empty() && !belongs_on(&test, kernel, cpus) {
            continue;
        }
        let start = Instant::now();
        let output = run_in(&mut guest, &program, &test);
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

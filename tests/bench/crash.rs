//! How soon a crash is printed, and how much longer the program takes to die.

use std::time::Duration;

use nix::time::{ClockId, clock_gettime};
use tracyd_test_support::{Process, Program, Sandbox, Tracyd};

use crate::measure::{BINARY, Rounds};

const ROUNDS: usize = 11;
/// The shell prints the status as soon as the program is gone, and its own start is not timed.
const SCRIPT: &str = r#"ulimit -c 0; PRINT_TIME=1 "$0" null 200 0.1; echo "status $?""#;

pub fn two_hundred_threads() {
    let program = Program::new("crash.c")
        .flags(&["-O2", "-fomit-frame-pointer"])
        .build();
    let sandbox = Sandbox::enter();
    let tracyd = Tracyd::new(BINARY, &sandbox);
    let args = ["-c", SCRIPT, program.to_str().unwrap()];
    let (mut alone, mut traced, mut printed) =
        (Rounds::default(), Rounds::default(), Rounds::default());
    for _ in 0..ROUNDS {
        let process = sandbox.spawn("sh", &args);
        alone.push(since_fault(&process, || {
            process.stdout().contains("status")
        }));
        let session = tracyd.run(&[], "sh", &args);
        traced.push(since_fault(&session, || {
            session.stdout().contains("status")
        }));
        printed.push(since_fault(&session, || {
            session.stderr().contains("bystander")
        }));
        session.finish();
    }
    println!(
        "A null pointer in a program of 200 threads. Medians of {ROUNDS} alternating rounds.\n"
    );
    println!("| From the fault to | ms |\n|---|---|");
    println!(
        "| The program's end, untraced | {alone} |\n| The program's end, under tracyd | {traced} |"
    );
    println!("| The printed report | {printed} |");
    println!(
        "\ntracyd adds {:.1} ms to the death.",
        traced.median() - alone.median()
    );
}

/// In milliseconds, until `has_happened`.
fn since_fault(process: &Process, has_happened: impl Fn() -> bool) -> f64 {
    while !has_happened() {
        assert!(process.is_running() || has_happened(), "{process}");
        std::thread::sleep(Duration::from_micros(200));
    }
    let now = Duration::from(clock_gettime(ClockId::CLOCK_MONOTONIC).unwrap());
    let fault = Duration::from_nanos(process.wait_for_stdout("dying at ").parse().unwrap());
    (now - fault).as_secs_f64() * 1e3
}

//! How long it takes to print every thread's stack, and what the program notices.

use std::process::{Command, Stdio};
use std::time::Instant;

use tracyd_test_support::{Program, Sandbox};

use crate::measure::{BINARY, Rounds};

const ROUNDS: usize = 7;
/// The main thread and the two in the deadlock.
const OTHER_THREADS: usize = 3;

#[derive(Default)]
struct Figures {
    milliseconds: Rounds,
    interruptions: Rounds,
}

pub fn of_a_deadlock() {
    let program = Program::new("standstill.cpp")
        .flags(&["-O2", "-fomit-frame-pointer"])
        .build();
    let sandbox = Sandbox::enter();
    println!(
        "A deadlocked program, from the command's start to its exit. Medians of {ROUNDS} alternating rounds.\n"
    );
    println!(
        "| Threads | tracyd, ms | gdb, ms | Ratio | EINTR under tracyd | EINTR under gdb |\n|---|---|---|---|---|---|"
    );
    for threads in [4, 200, 2000] {
        let measure = |figures: &mut Figures, command: &mut Command| {
            let idlers = (threads - OTHER_THREADS).to_string();
            let mut target = sandbox.spawn(&program, &["deadlock", &idlers]);
            target.wait_for_stdout("ready");
            command.arg(target.pid().to_string()).stdin(Stdio::null());
            let start = Instant::now();
            let output = command.output().unwrap();
            figures
                .milliseconds
                .push(start.elapsed().as_secs_f64() * 1e3);
            let printed = String::from_utf8_lossy(&output.stdout);
            assert!(printed.contains("deposit"), "{output:?}");
            target.close_stdin();
            let count = target.wait_for_stdout("interruptions: ");
            figures.interruptions.push(count.parse().unwrap());
        };
        let (mut ours, mut gdb) = (Figures::default(), Figures::default());
        for _ in 0..ROUNDS {
            measure(&mut ours, sandbox.command(BINARY).arg("stacks"));
            let args = ["-nx", "-batch", "-ex", "thread apply all bt", "-p"];
            measure(&mut gdb, sandbox.command("gdb").args(args));
        }
        println!(
            "| {threads} | {:.0} | {:.0} | {:.2} | {:.0} | {:.0} |",
            ours.milliseconds,
            gdb.milliseconds,
            ours.milliseconds.median() / gdb.milliseconds.median(),
            ours.interruptions.median(),
            gdb.interruptions.median(),
        );
    }
}

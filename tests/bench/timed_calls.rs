//! What a probed call costs its thread, and how long many probes take to come and go.

use std::thread::sleep;
use std::time::{Duration, Instant};

use tracyd_test_support::{Process, Program, Sandbox, Tracyd};

use crate::measure::{BINARY, Rounds};

const ROUNDS: usize = 21;
/// How many calls the program makes for a line.
const CALLS: u64 = 15 * 50;
/// The kernel takes a moment to remove the last tool's probes.
const SETTLING: Duration = Duration::from_millis(200);

fn nanoseconds_per_call(program: &Process) -> f64 {
    let line = program.stdout().lines().count();
    program.send_line("");
    program
        .wait_for_stdout(&format!("line {line} took "))
        .parse()
        .unwrap()
}

pub fn beside_bpftrace() {
    let binary = Program::new("timed_loop.c").flags(&["-O2"]).build();
    let sandbox = Sandbox::enter();
    let tracyd = Tracyd::new(BINARY, &sandbox);
    let program = sandbox.spawn(&binary, &[]);
    program.wait_for_stdout("ready");
    let under_tracyd = || {
        let session = tracyd.attach(&["--zone-at", "timed"], &[program.pid()]);
        let cost = nanoseconds_per_call(&program);
        session.interrupt();
        assert_eq!(tracyd.report(&session.finish())["zones"][0]["count"], CALLS);
        cost
    };
    let under_bpftrace = |exit: &str| {
        let script = format!(
            "uprobe:{0}:timed {{ @start[tid] = nsecs; }}
             {exit} /@start[tid]/ {{ @ns = stats(nsecs - @start[tid]); delete(@start[tid]); }}
             interval:ms:50 {{ printf(\"attached\\n\"); }}",
            binary.display(),
        );
        let pid = program.pid().to_string();
        let bpftrace = sandbox.spawn("bpftrace", &["-B", "line", "-p", &pid, "-e", &script]);
        bpftrace.wait_for_stdout("attached");
        sleep(SETTLING);
        let cost = nanoseconds_per_call(&program);
        bpftrace.interrupt();
        let printed = bpftrace.success().stdout;
        assert!(printed.contains(&format!("count {CALLS},")), "{printed}");
        cost
    };
    let path = binary.display();
    let modes: [(&str, &dyn Fn() -> f64); 3] = [
        ("tracyd", &under_tracyd),
        ("bpftrace, the same two probes", &|| {
            under_bpftrace(&format!("uprobe:{path}:timed_exit"))
        }),
        ("bpftrace, with a return probe", &|| {
            under_bpftrace(&format!("uretprobe:{path}:timed"))
        }),
    ];
    let (mut costs, mut ratios): ([Rounds; 3], Rounds) = Default::default();
    for _ in 0..ROUNDS {
        let round = modes.map(|(_, mode)| {
            sleep(SETTLING);
            mode()
        });
        (costs.iter_mut().zip(round)).for_each(|(costs, cost)| costs.push(cost / 1e3));
        ratios.push(round[0] / round[1]);
    }
    println!("Medians of {ROUNDS} alternating rounds. Each tool counted every call.\n");
    println!("| | µs for each timed call |\n|---|---|");
    for ((name, _), costs) in modes.iter().zip(costs) {
        println!("| {name} | {costs:.2} |");
    }
    println!("\ntracyd takes {ratios:.2} of bpftrace's time for the same probes.\n");

    let session_ms = |options: &[&str]| {
        let start = Instant::now();
        let session = tracyd.attach(options, &[program.pid()]);
        session.interrupt();
        session.finish();
        start.elapsed().as_secs_f64() * 1e3
    };
    let (mut plain, mut probed): (Rounds, Rounds) = Default::default();
    for _ in 0..ROUNDS {
        plain.push(session_ms(&[]));
        probed.push(session_ms(&["--zone-at", "idle_*"]));
    }
    println!("| `attach`, from its start to its exit | ms |\n|---|---|");
    println!("| Without probed functions | {plain:.0} |\n| With 1,000 of them | {probed:.0} |");
}

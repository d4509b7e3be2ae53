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
    let [program, other] = [(); 2].map(|()| sandbox.spawn(&binary, &[]));
    program.wait_for_stdout("ready");
    other.wait_for_stdout("ready");
    let under_tracyd = |rate: &str| {
        let session = tracyd.attach(&["-F", rate, "--zone-at", "timed"], &[program.pid()]);
        sleep(SETTLING);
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
    let same_probes = || under_bpftrace(&format!("uprobe:{path}:timed_exit"));
    // A session on another process has its tracepoint attached, and reports none of these hits.
    let beside_tracepoint = || {
        let session = tracyd.attach(&["-F", "1", "--zone-at", "idle_1"], &[other.pid()]);
        let cost = same_probes();
        session.interrupt();
        session.finish();
        cost
    };
    let modes: [(&str, &dyn Fn() -> f64); 5] = [
        ("bpftrace, the same two probes", &same_probes),
        ("tracyd, without the timer (1 Hz)", &|| under_tracyd("1")),
        ("tracyd, with its samples at 1 kHz", &|| {
            under_tracyd("1000")
        }),
        (
            "bpftrace, the same two probes, beside tracyd's tracepoint",
            &beside_tracepoint,
        ),
        ("bpftrace, with a return probe", &|| {
            under_bpftrace(&format!("uretprobe:{path}:timed"))
        }),
    ];
    let mut results: [(Rounds, Rounds); 5] = Default::default();
    for _ in 0..ROUNDS {
        let round = modes.map(|(_, mode)| {
            sleep(SETTLING);
            mode()
        });
        for ((costs, ratios), cost) in results.iter_mut().zip(round) {
            costs.push(cost / 1e3);
            ratios.push(cost / round[0]);
        }
    }
    println!("Medians of {ROUNDS} alternating rounds. Each tool counted every call.\n");
    println!("| | µs for each timed call | Ratio to the first row |\n|---|---|---|");
    for ((name, _), (costs, ratios)) in modes.iter().zip(results) {
        println!("| {name} | {costs:.1} | {ratios:.2} |");
    }
    println!();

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

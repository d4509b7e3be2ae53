//! What Python's frames cost, beside py-spy with its native frames.

use std::fs;
use std::process::Command;

use tracyd_test_support::runtimes::py_spy;
use tracyd_test_support::{Program, Sandbox, Tracyd};

use crate::measure::{BINARY, Rounds, cpu_time};

const ROUNDS: usize = 3;
const PYTHON: &str = "/usr/bin/python3";
/// It runs a script, and then prints that script's wall time and the process's CPU time.
const TIMED: &str = "import runpy, sys, time
sys.argv.pop(0)
start = time.perf_counter()
runpy.run_path(sys.argv[0])
print('seconds', time.perf_counter() - start, time.process_time(), flush=True)";

/// Returns the script's wall time, and the CPU time of everything but its process.
fn measure(command: &mut Command, arguments: [&str; 2]) -> (f64, f64) {
    let (all, output) = cpu_time(command.args([PYTHON, "-c", TIMED]).args(arguments));
    let line = output
        .stdout
        .lines()
        .find_map(|it| it.strip_prefix("seconds "))
        .unwrap();
    let (wall, own) = line.split_once(' ').unwrap();
    (
        wall.parse().unwrap(),
        all.as_secs_f64() - own.parse::<f64>().unwrap(),
    )
}

fn under_py_spy(sandbox: &Sandbox, rate: &str) -> Command {
    // py-spy fails if it finds that its child has gone, whatever it has written.
    let mut command = sandbox.command("sh");
    command
        .args(["-c", "rm -f theirs; \"$0\" \"$@\"; test -e theirs"])
        .arg(py_spy())
        .args(["record", "--native", "-r", rate])
        .args(["-f", "raw", "-o", "theirs", "--"]);
    command
}

pub fn beside_py_spy() {
    let sandbox = Sandbox::enter();
    let tracyd = Tracyd::new(BINARY, &sandbox);
    println!("Medians of {ROUNDS} alternating rounds. CPU time is the profiler's own.\n");
    println!(
        "| Program | Hz | Alone, s | tracyd's CPU, s | py-spy's | Ratio | Without the start | tracyd's slowdown | py-spy's | tracyd's samples | py-spy's |"
    );
    println!("|---|---|---|---|---|---|---|---|---|---|---|");
    // At 1000 Hz, py-spy keeps a program paused for most of the time, so those runs do less work.
    for (name, rate, size) in [
        ("asyncio_server.py", "100", "2000"),
        ("numpy_job.py", "100", "150"),
        ("asyncio_server.py", "1000", "150"),
        ("numpy_job.py", "1000", "15"),
    ] {
        let script = Program::new(format!("scripts/{name}"));
        let script = script.source().to_str().unwrap();
        let both = |size| {
            let mut ours = tracyd.command(&["run", "-F", rate, "-o", "ours", "--"]);
            [&mut ours, &mut under_py_spy(&sandbox, rate)].map(|it| measure(it, [script, size]))
        };
        let mut columns: [Rounds; 9] = Default::default();
        for _ in 0..ROUNDS {
            let (alone, _) = measure(&mut sandbox.command("env"), [script, size]);
            let [(_, our_start), (_, their_start)] = both("0");
            let [(our_wall, our_cpu), (their_wall, their_cpu)] = both(size);
            let report = tracyd.report(&sandbox.path("ours"));
            let stacks = fs::read_to_string(sandbox.path("theirs")).unwrap();
            let counts = stacks.lines().map(|it| it.rsplit(' ').next().unwrap());
            let figures = [
                alone,
                our_cpu,
                their_cpu,
                our_cpu / their_cpu,
                (our_cpu - our_start) / (their_cpu - their_start),
                our_wall / alone,
                their_wall / alone,
                report["samples"]["total"].as_f64().unwrap(),
                counts.map(|it| it.parse::<f64>().unwrap()).sum(),
            ];
            (columns.iter_mut().zip(figures)).for_each(|(column, it)| column.push(it));
        }
        let medians = columns.map(|it| format!("{:.2}", it.median()));
        println!("| {name} | {rate} | {} |", medians.join(" | "));
    }
}

//! How soon a profiler answers: after it attaches, and after a profile ends.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tracyd_test_support::large::Ceph;
use tracyd_test_support::model::Stack;
use tracyd_test_support::{Process, Program, Sandbox, StockClient, StrictViewer, Tracyd};

use crate::complete::rust_tests;
use crate::measure::{BINARY, Rounds, serve, stop};
use crate::samply;

const RATE: &str = "1000";
const FIRST_STACK_ROUNDS: usize = 5;
/// The peers show nothing while they record, so they get the shortest recording that has samples.
const CHECKS_MS: [u64; 7] = [10, 20, 40, 80, 160, 320, 640];
/// tracyd treats a program that has just started differently.
const AGE: Duration = Duration::from_secs(5);
const REPORT_ROUNDS: usize = 3;
const PROFILE: Duration = Duration::from_secs(10);
const LISTENING: &str = "viewers can connect to ";

pub fn first_named_stack() {
    let small = Program::new("shares.c").flags(&["-O2", "-fomit-frame-pointer"]);
    let (small, ceph) = (small.build(), Ceph::fetch());
    let client = StockClient::latest().optimized().define("TRACY_ON_DEMAND");
    let with_client = Program::new("zone_load.cpp")
        .flags(&["-O2"])
        .client(client)
        .build();
    let sandbox = Sandbox::enter();
    println!(
        "From the start of the profiler to a stack with its names, in ms. \
         Medians of {FIRST_STACK_ROUNDS} alternating rounds.\n\n\
         | Program | tracyd | Of those, with lines | Through the service | perf | samply |\n|---|---|---|---|---|---|"
    );
    let mut pulses = sandbox.command(with_client);
    pulses
        .args(["pulse", "1000", "100"])
        .env("TRACY_NO_SYS_TRACE", "1");
    for (name, mut command, function) in [
        ("A small C program", sandbox.command(small), "descend"),
        ("A C++ program with a Tracy client", pulses, "pulse"),
        (CEPH, place_objects(&ceph, &sandbox), "OSDMap::"),
    ] {
        let program = start(&mut command);
        program.send_line("");
        sleep(AGE);
        let pid = program.pid().to_string();
        let [mut ours, mut served, mut perf, mut samply] = <[Rounds; 4]>::default();
        let mut with_lines = 0;
        for _ in 0..FIRST_STACK_ROUNDS {
            let (time, stack) = first_in_viewer(&sandbox, &pid, function);
            ours.push(time);
            let mut frames = stack.frames();
            with_lines += u8::from(frames.any(|it| it.function.contains(function) && it.line > 0));
            let service = serve(&sandbox);
            // The first session loads the probes for all later ones.
            first_in_viewer(&sandbox, &pid, function);
            sleep(Duration::from_millis(300));
            served.push(first_in_viewer(&sandbox, &pid, function).0);
            stop(service);
            perf.push(first_of_perf(&sandbox, &pid, function));
            samply.push(first_of_samply(&sandbox, &pid, function));
        }
        println!("| {name} | {ours:.0} | {with_lines} | {served:.0} | {perf:.0} | {samply:.0} |");
    }
}

fn first_in_viewer(sandbox: &Sandbox, pid: &str, function: &str) -> (f64, Stack) {
    let began = Instant::now();
    let (tracyd, address) = attach(sandbox, pid);
    let mut viewer = StrictViewer::new(83).connect(address.parse().unwrap());
    let mut first = None;
    viewer.read_until(|model| {
        let mut stacks = model.samples().map(|sample| &sample.stack);
        first = (stacks.find(|it| it.is_answered() && it.mentions(function))).cloned();
        first.is_some()
    });
    let time = milliseconds(began);
    drop(viewer);
    tracyd.stop();
    (time, first.unwrap())
}

/// The time of the shortest recording that gives a stack.
fn snapshot(mut attempt: impl FnMut(Duration) -> Option<f64>) -> f64 {
    let mut lengths = CHECKS_MS.map(Duration::from_millis).into_iter();
    lengths.find_map(&mut attempt).expect("a stack")
}

fn first_of_perf(sandbox: &Sandbox, pid: &str, function: &str) -> f64 {
    snapshot(|length| {
        let began = Instant::now();
        output(perf_record(sandbox, pid).args(["sleep", &length.as_secs_f64().to_string()]));
        let stacks = perf(sandbox, "script --no-inline -F ip,sym");
        Some(milliseconds(began)).filter(|_| stacks.contains(function))
    })
}

fn first_of_samply(sandbox: &Sandbox, pid: &str, function: &str) -> f64 {
    snapshot(|length| {
        let (samply, began) = samply_attach(sandbox, pid);
        sleep(length);
        samply.stop();
        Some(milliseconds(began)).filter(|_| samply_samples(sandbox, function) > 0)
    })
}

/// Profiles a process, and gives the count of samples and the time to their report.
type Reporter = fn(&Sandbox, &str, &str) -> (u64, f64);

pub fn report_after_a_profile() {
    let ceph = Ceph::fetch();
    let sandbox = Sandbox::enter();
    fs::write(sandbox.path("tests.rs"), rust_tests(300)).unwrap();
    let mut rustc = sandbox.command("sh");
    let script = "exec $(rustc --print sysroot)/bin/rustc -O -C codegen-units=1 --test tests.rs";
    rustc.args(["-c", script]);
    println!(
        "From Ctrl-C, after {PROFILE:?} at {RATE} Hz, to the report. \
         Medians of {REPORT_ROUNDS} alternating rounds.\n\n\
         | Program | Profiler | Samples | ms |\n|---|---|---|---|"
    );
    for (name, mut command, function) in [
        (CEPH, place_objects(&ceph, &sandbox), "crush_"),
        ("rustc, 350 MB of Rust and C++", rustc, "rustc_"),
    ] {
        let profilers: [(_, Reporter); 3] = [
            ("tracyd", report_of_tracyd),
            ("perf", report_of_perf),
            ("samply", report_of_samply),
        ];
        let mut figures = <[(Rounds, Rounds); 3]>::default();
        for _ in 0..REPORT_ROUNDS {
            for ((_, profile), (samples, times)) in profilers.iter().zip(&mut figures) {
                let program = start(&mut command);
                let (count, time) = profile(&sandbox, &program.pid().to_string(), function);
                assert!(program.is_running(), "{program}");
                samples.push(count as f64);
                times.push(time);
            }
        }
        for ((profiler, _), (samples, times)) in profilers.iter().zip(&figures) {
            println!("| {name} | {profiler} | {samples:.0} | {times:.0} |");
        }
        let [ours, perf, samply] = figures.map(|(_, times)| times.median());
        let ratio = ours / perf.min(samply);
        println!("| {name} | tracyd over the faster peer | | {ratio:.2} |");
    }
}

fn report_of_tracyd(sandbox: &Sandbox, pid: &str, function: &str) -> (u64, f64) {
    let tracyd = Tracyd::new(BINARY, sandbox);
    let ended = attach(sandbox, pid).0.stop_after_profile();
    let report = output(&mut tracyd.command(&["report", "ours"]));
    let time = milliseconds(ended);
    assert!(report.contains(function), "{report}");
    let report = tracyd.report(&sandbox.path("ours"));
    (report["samples"]["total"].as_u64().unwrap(), time)
}

/// Without inlined functions, for which it takes minutes.
fn report_of_perf(sandbox: &Sandbox, pid: &str, function: &str) -> (u64, f64) {
    let ended = Profiler::start(&mut perf_record(sandbox, pid)).stop_after_profile();
    let report = perf(sandbox, "report --stdio --no-inline --no-children");
    let time = milliseconds(ended);
    assert!(report.contains(function));
    (
        perf(sandbox, "script -G -F tid").lines().count() as u64,
        time,
    )
}

/// Its report is a web page, which is left out in its favour. It is done when it has saved its names.
fn report_of_samply(sandbox: &Sandbox, pid: &str, function: &str) -> (u64, f64) {
    let time = milliseconds(samply_attach(sandbox, pid).0.stop_after_profile());
    assert!(samply_samples(sandbox, function) > 0);
    (samply_samples(sandbox, ""), time)
}

const CEPH: &str = "Ceph, C++ with 240 MB of DWARF";

/// Runs until it is killed.
fn place_objects(ceph: &Ceph, sandbox: &Sandbox) -> Command {
    let mut command = ceph.command(sandbox, "osdmaptool");
    let line = "map --createsimple 8 --with-default-pool --clobber --mark-up-in --test-crush";
    command.args(line.split(' '));
    command
}

fn start(command: &mut Command) -> Process {
    let program = Process::spawn(command);
    sleep(Duration::from_millis(500));
    program
}

/// Gives the address for viewers too.
fn attach(sandbox: &Sandbox, pid: &str) -> (Profiler, String) {
    let arguments = ["attach", "-F", RATE, "-o", "ours", pid];
    let mut tracyd = Profiler::start(sandbox.command(BINARY).args(arguments));
    let rest = tracyd.wait_for(LISTENING);
    (tracyd, rest.split_whitespace().next().unwrap().into())
}

/// Without the parts that it does not need here, which take it a second.
fn perf_record(sandbox: &Sandbox, pid: &str) -> Command {
    let mut command = sandbox.command("perf");
    let line = "record -o perf.data -B -N --no-bpf-event -m 2M -e cpu-clock --call-graph dwarf";
    command.args(line.split(' ')).args(["-F", RATE, "-p", pid]);
    command
}

fn perf(sandbox: &Sandbox, line: &str) -> String {
    output(
        sandbox
            .command("perf")
            .args(line.split(' '))
            .args(["-i", "perf.data"]),
    )
}

/// Gives the time of its start too.
fn samply_attach(sandbox: &Sandbox, pid: &str) -> (Profiler, Instant) {
    let mut samply = Profiler::start(samply::record(sandbox, RATE).args(["--pid", pid]));
    samply.wait_for(samply::STARTING);
    let began = Instant::now();
    samply.wait_for("Recording process");
    (samply, began)
}

fn samply_samples(sandbox: &Sandbox, function: &str) -> u64 {
    let stacks = samply::stacks(sandbox).into_iter();
    let found = stacks.filter(|stack| stack.iter().any(|name| name.contains(function)));
    found.count() as u64
}

/// Unlike a `Process` it is not polled, so that times are exact.
struct Profiler {
    child: Child,
    said: BufReader<std::process::ChildStderr>,
}

impl Profiler {
    fn start(command: &mut Command) -> Self {
        let command = command.stdin(Stdio::null()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let said = BufReader::new(child.stderr.take().unwrap());
        Self { child, said }
    }

    /// Gives what follows the marker on its line.
    fn wait_for(&mut self, marker: &str) -> String {
        let mut lines = (&mut self.said).lines().map(Result::unwrap);
        let rest = lines.find_map(|line| Some(line.split_once(marker)?.1.to_owned()));
        rest.unwrap_or_else(|| panic!("it ended without saying {marker:?}"))
    }

    /// Gives the time of the profile's end.
    fn stop_after_profile(self) -> Instant {
        sleep(PROFILE);
        let ended = Instant::now();
        self.stop();
        ended
    }

    fn stop(mut self) {
        kill(Pid::from_raw(self.child.id() as i32), Signal::SIGINT).unwrap();
        self.said.read_to_end(&mut Vec::new()).unwrap();
        self.child.wait().unwrap();
    }
}

impl Drop for Profiler {
    fn drop(&mut self) {
        // These fail only when it has ended.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn output(command: &mut Command) -> String {
    let output = command.stdin(Stdio::null()).output().unwrap();
    assert!(output.status.success(), "{command:?}: {output:?}");
    String::from_utf8_lossy(&output.stdout).into()
}

fn milliseconds(since: Instant) -> f64 {
    since.elapsed().as_secs_f64() * 1000.0
}

//! What tracing adds to a context switch.

use std::cell::Cell;
use std::path::PathBuf;
use std::thread::sleep;
use std::time::Duration;

use aya::programs::BtfTracePoint;
use aya::{Btf, Ebpf};
use tracyd_test_support::{Process, Program, Sandbox, Service, Tracyd};

use crate::measure::{BINARY, Rounds};

const ROUNDS: usize = 21;
const BURSTS: usize = 50;
const SETTLING: Duration = Duration::from_millis(100);
const MODES: [&str; 8] = [
    "tracyd, at 1 Hz",
    "Not profiled, beside a session at 1 Hz",
    "Not profiled, beside the service without a session",
    "tracyd, with the sampling timer at 1 kHz",
    "Not profiled, beside a session at 1 kHz",
    "Two probes that do nothing",
    "Two probes that only read the clock",
    "`perf record --switch-events`",
];

pub fn program() -> PathBuf {
    Program::new("ping_pong.c").flags(&["-O2"]).build()
}

/// One process serves all rounds, since its speed also depends on where its memory lies.
struct PingPong {
    process: Process,
    lines: Cell<u32>,
}

struct Passes {
    /// The median burst's, without a switch.
    plain_ns: f64,
    /// The median burst's time with switches, divided by that without.
    ratio: f64,
    switches: u64,
}

impl PingPong {
    fn play(&self) -> Passes {
        self.lines.update(|it| it + 1);
        self.process.send_line(&BURSTS.to_string());
        let marker = format!("line {} switches ", self.lines.get());
        let switches = self.process.wait_for_stdout(&marker).parse().unwrap();
        let (mut plain, mut ratio) = (Rounds::default(), Rounds::default());
        for line in self.process.stdout().lines().rev().skip(1).take(BURSTS) {
            let (with, without) = line.split_once(' ').unwrap();
            let [with, without] = [with, without].map(|it| it.parse::<f64>().unwrap());
            plain.push(without);
            ratio.push(with / without);
        }
        Passes {
            plain_ns: plain.median(),
            ratio: ratio.median(),
            switches,
        }
    }
}

pub fn in_a_ping_pong() {
    let program = program();
    let sandbox = Sandbox::enter();
    let tracyd = Tracyd::new(BINARY, &sandbox);
    let game = PingPong {
        process: sandbox.spawn(program, &[]),
        lines: Cell::new(0),
    };
    let sleeper = sandbox.spawn("sleep", &["infinity"]);
    let in_session = |rate, pid| {
        let session = tracyd.attach(&["-F", rate], &[pid]);
        sleep(SETTLING);
        let passes = game.play();
        session.interrupt();
        (passes, session.finish())
    };
    let profiled = |rate| {
        let (passes, recording) = in_session(rate, game.process.pid());
        let report = tracyd.report(&recording);
        let threads = report["threads"].as_array().unwrap().iter();
        let recorded: u64 = threads.filter_map(|it| it["switches"].as_u64()).sum();
        assert!(
            recorded >= passes.switches,
            "{recorded} of {}",
            passes.switches
        );
        passes
    };
    let beside_session = |rate| in_session(rate, sleeper.pid()).0;
    let under_perf = || {
        let record = "record -N -m 8M -e dummy --switch-events -o perf.data -p";
        let mut command = sandbox.command("perf");
        command
            .args(record.split(' '))
            .arg(game.process.pid().to_string());
        let perf = Process::spawn(command.args(["sh", "-c", "echo ready; exec sleep infinity"]));
        perf.wait_for_stdout("ready");
        game.play()
    };
    let beside_service = || {
        let _service = Service::start(BINARY, &sandbox, "");
        game.play()
    };
    let floor = Program::new("floor.bpf.c");
    let mut clang = sandbox.command("clang");
    clang.args("-target bpf -O2 -g -c -o floor.o".split(' '));
    Process::spawn(clang.arg(floor.source())).success();
    let types = Btf::from_sys_fs().unwrap();
    let beside_floor = |kind: &str| {
        let mut object = Ebpf::load_file(sandbox.path("floor.o")).unwrap();
        for hook in ["sched_switch", "sched_waking"] {
            let probe = object.program_mut(&format!("{kind}_{hook}")).unwrap();
            let probe: &mut BtfTracePoint = probe.try_into().unwrap();
            probe.load(hook, &types).unwrap();
            probe.attach().unwrap();
        }
        sleep(SETTLING);
        game.play()
    };
    let modes: [&dyn Fn() -> Passes; 8] = [
        &|| profiled("1"),
        &|| beside_session("1"),
        &beside_service,
        &|| profiled("1000"),
        &|| beside_session("1000"),
        &|| beside_floor("empty"),
        &|| beside_floor("clock"),
        &under_perf,
    ];
    let (mut untraced, mut added): (Rounds, [Rounds; 8]) = Default::default();
    for _ in 0..ROUNDS {
        for (mode, added) in modes.iter().zip(&mut added) {
            // The kernel takes a moment to remove the last one's probes.
            sleep(SETTLING);
            let (without, with) = (game.play(), mode());
            untraced.push(without.ratio * without.plain_ns / 1e3);
            added.push((with.ratio - without.ratio) * without.plain_ns / 1e3);
        }
        // The kernel leaves perf's hook in the scheduler for a second after its last use.
        sleep(Duration::from_millis(1200));
    }
    println!(
        "A pipe ping-pong on one CPU takes {untraced:.2} µs a switch untraced. tracyd lost no switch."
    );
    println!("Medians of {ROUNDS} alternating rounds.\n");
    println!("| | Added for each switch, µs |\n|---|---|");
    for (name, added) in MODES.iter().zip(&added) {
        println!("| {name} | {added:.3} |");
    }
    let [profiled, beside, .., empty, clock, _] = added.map(|it| it.median());
    println!(
        "\nA profiled switch costs {:.2} of the probes that read the clock, and another {:.2} of the empty ones.",
        profiled / clock,
        beside / empty
    );
}

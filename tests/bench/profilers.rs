//! Runs the `load` program under tracyd and under its peers.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;
use tracyd_test_support::{Program, Sandbox, Tracyd};

use crate::measure::{BINARY, cpu_time};
use crate::samply::{SAMPLY, with_low_paranoia};

/// The profilers that a benchmark compares.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Profiler {
    Nothing,
    /// perf, sampling the instruction pointer alone.
    Floor,
    Tracyd,
    Samply,
    Perf,
}

impl Profiler {
    pub fn name(self) -> &'static str {
        match self {
            Self::Nothing => "None",
            Self::Floor => "perf, instruction pointer alone",
            Self::Tracyd => "tracyd",
            Self::Samply => "samply",
            Self::Perf => "perf, DWARF 8 KiB",
        }
    }

    /// Takes a program and its arguments. It writes the named file, and its peak memory to `peak`.
    pub fn command(self, sandbox: &Sandbox, rate: u32) -> (Command, &'static str) {
        let perf = format!("perf record -N -m 8M -e cpu-clock -F {rate}");
        let (file, prefix) = match self {
            Self::Nothing => ("peak", String::new()),
            Self::Floor => ("perf.data", perf),
            Self::Perf => ("perf.data", format!("{perf} --call-graph dwarf")),
            Self::Tracyd => ("ours", format!("\"$TRACYD\" run -F {rate} -o ours --")),
            Self::Samply => (
                "samply.json.gz",
                format!(
                    "\"$SAMPLY\" record -r {rate} --save-only --unstable-presymbolicate -o samply.json.gz"
                ),
            ),
        };
        let script =
            format!("rm -f perf.data; exec /usr/bin/time -f %M -o peak {prefix} \"$0\" \"$@\"");
        let mut command = with_low_paranoia(sandbox);
        command.args(["sh", "-ec", &script]);
        command.env("TRACYD", BINARY).env("SAMPLY", SAMPLY);
        (command, file)
    }
}

/// The arguments of `load`.
#[derive(Clone, Copy)]
pub struct Load {
    pub processes: u32,
    pub threads: u32,
    pub depth: u32,
    pub branches: u32,
    /// Of about 0.1 ms, in all threads together.
    pub rounds: u32,
}

impl Load {
    pub const ONE_THREAD: Self = Self {
        processes: 1,
        threads: 1,
        depth: 44,
        branches: 0,
        rounds: 10_000,
    };

    pub fn program() -> PathBuf {
        (Program::new("load.c").flags(&["-O2", "-fomit-frame-pointer"])).build()
    }

    pub fn arguments(self) -> [String; 5] {
        let each = self.rounds / self.processes / self.threads;
        [
            self.processes,
            self.threads,
            self.depth,
            self.branches,
            each,
        ]
        .map(|it| it.to_string())
    }
}

/// The measurements from one run of the program under one profiler.
#[derive(Default)]
pub struct Run {
    pub program_seconds: f64,
    pub second_half_seconds: f64,
    /// The profiler's own, up to named frames.
    pub cpu_seconds: f64,
    pub peak_megabytes: f64,
    pub samples: f64,
    pub lost: f64,
    /// The time that stacks stand for, over the CPU time by the program's own clock.
    pub explained_share: f64,
    pub file_bytes: f64,
}

/// With `names`, perf unwinds and names afterwards, as the others always do.
pub fn profile(sandbox: &Sandbox, profiler: Profiler, rate: u32, load: Load, names: bool) -> Run {
    let (mut command, file) = profiler.command(sandbox, rate);
    let (cpu, output) = cpu_time(command.arg(Load::program()).args(load.arguments()));
    let times: Vec<_> = output
        .stdout
        .split(' ')
        .map(|it| number(it) / 1e9)
        .collect();
    let peak_kib = fs::read_to_string(sandbox.path("peak")).unwrap();
    let mut run = Run {
        program_seconds: times[0],
        second_half_seconds: times[1],
        cpu_seconds: cpu.as_secs_f64() - times[2],
        peak_megabytes: number(&peak_kib) * 1024.0 / 1e6,
        file_bytes: fs::metadata(sandbox.path(file)).unwrap().len() as f64,
        ..Run::default()
    };
    match profiler {
        Profiler::Nothing => {}
        Profiler::Tracyd => {
            let report = Tracyd::new(BINARY, sandbox).report(&sandbox.path(file));
            let count = |key: &str| report["samples"][key].as_f64().unwrap();
            assert!(
                count("complete") + count("without_user_context")
                    > 0.9 * (count("total") - count("lost"))
            );
            run.explained_share = (count("total_ns") - count("unknown_ns")) / 1e9 / times[2];
            (run.samples, run.lost) = (count("total"), count("lost"));
        }
        Profiler::Samply => {
            let json = sandbox.spawn("gzip", &["-dc", file]).success().stdout;
            let profile: Value = serde_json::from_str(&json).unwrap();
            let count = |thread: &Value| thread["samples"]["length"].as_f64().unwrap();
            run.samples = profile["threads"]
                .as_array()
                .unwrap()
                .iter()
                .map(count)
                .sum();
        }
        // It says "(N samples)".
        Profiler::Floor | Profiler::Perf => {
            run.samples = number(output.stderr.rsplit_once('(').unwrap().1);
        }
    }
    if names && profiler == Profiler::Perf {
        let script = ["script", "-i", file, "--no-inline", "-F", "ip,sym"];
        let (cpu, output) = cpu_time(sandbox.command("perf").args(script));
        assert!(output.stdout.contains("descend"));
        run.cpu_seconds += cpu.as_secs_f64();
    }
    run
}

fn number(text: &str) -> f64 {
    text.split_whitespace().next().unwrap().parse().unwrap()
}

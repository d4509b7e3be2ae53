//! What it costs to sample one busy thread. For tracyd that includes unwinding and naming.

use std::fs;
use std::path::Path;
use std::time::Duration;

use tracyd_test_support::{Program, Sandbox, Tracyd};

use crate::measure::{BINARY, Rounds, cpu_time};

const ROUNDS: usize = 3;
/// tracyd's start is counted too, and weighs more in a shorter session.
const SECONDS: u32 = 15;

#[derive(Default)]
struct Figures {
    samples: Rounds,
    lost: Rounds,
    percent_of_core: Rounds,
    bytes_per_sample: Rounds,
}

impl Figures {
    fn push(&mut self, samples: u64, lost: u64, cpu: Duration, file: &Path) {
        self.samples.push(samples as f64);
        self.lost.push(lost as f64);
        self.percent_of_core
            .push(100.0 * cpu.as_secs_f64() / f64::from(SECONDS));
        self.bytes_per_sample
            .push(fs::metadata(file).unwrap().len() as f64 / samples as f64);
    }
}

pub fn at_ten_kilohertz() {
    let program = Program::new("shares.c")
        .flags(&["-O2", "-fomit-frame-pointer"])
        .build();
    let sandbox = Sandbox::enter();
    let tracyd = Tracyd::new(BINARY, &sandbox);
    let busy = sandbox.spawn(program, &[]);
    busy.wait_for_stdout("ready");
    let (pid, seconds) = (busy.pid().to_string(), SECONDS.to_string());
    let (mut ours, mut perf) = (Figures::default(), Figures::default());
    for _ in 0..ROUNDS {
        let (cpu, _) = cpu_time(
            &mut tracyd.command(&["attach", "-F", "10000", "-d", &seconds, "-o", "ours", &pid]),
        );
        let report = tracyd.report(&sandbox.path("ours"));
        let count = |key: &str| report["samples"][key].as_u64().unwrap();
        ours.push(count("total"), count("lost"), cpu, &sandbox.path("ours"));

        let record = [
            "record",
            "-N",
            "-e",
            "cpu-clock",
            "-F",
            "10000",
            "--call-graph",
            "dwarf",
            "-p",
            &pid,
            "sleep",
            &seconds,
        ];
        let (recording, output) = cpu_time(sandbox.command("perf").args(record));
        // perf unwinds and names afterwards, which can take minutes, and is left out in its favour.
        // It says "(N samples)", and "lost N chunks" if it did.
        let number = |text: &str| text.split_whitespace().next().unwrap().parse().unwrap();
        let samples = number(output.stderr.rsplit_once('(').unwrap().1);
        let lost = output
            .stderr
            .split_once(" lost ")
            .map_or(0, |(_, rest)| number(rest));
        perf.push(samples, lost, recording, &sandbox.path("perf.data"));
    }
    println!(
        "One busy thread, 44 frames deep, at 10 kHz for {SECONDS} s. Medians of {ROUNDS} alternating rounds.\n"
    );
    println!(
        "| Profiler | Samples | Lost | CPU, % of a core | Bytes per sample |\n|---|---|---|---|---|"
    );
    for (name, it) in [
        ("tracyd", &ours),
        ("perf record, DWARF, before unwinding", &perf),
    ] {
        println!(
            "| {name} | {:.0} | {:.0} | {} | {} |",
            it.samples, it.lost, it.percent_of_core, it.bytes_per_sample
        );
    }
    println!(
        "\ntracyd takes {:.2} of the CPU that perf takes for recording alone.",
        ours.percent_of_core.median() / perf.percent_of_core.median()
    );
}

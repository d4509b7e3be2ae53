//! What a rule for the whole host costs, with an exporter, in a pid namespace of its own.

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use tracyd_test_support::readers::{otlp_packages, reader_file};
use tracyd_test_support::{Process, Program, Sandbox, Service};

use crate::measure::{BINARY, cpu_time};

const CONFIG: &str =
    "[[rule]]\nall = true\nprofile = true\n[otlp]\nendpoint = 'http://127.0.0.1:4318'";
const PERIOD: Duration = Duration::from_secs(30);
const PERIODS: usize = 4;

/// Each copy is a binary of its own.
const COPY: &str = "for n in $(seq 80); do cp crowd c$n; done
    for n in $(seq 15); do cp /usr/bin/perl perl$n; done
    for n in $(seq 5); do cp /usr/bin/python3 python$n; done";
/// Ten processes run each binary, and together they keep more than a core busy. Ten short ones start each second.
const LOAD: &str = r#"for _ in $(seq 10); do
        for it in c[0-9]*; do ./$it 5 4000 >/dev/null & done
        for it in perl*; do ./$it -e 'while (1) { %h = map { $_, "$_" } 1 .. 10000; select undef, undef, undef, rand 8 }' & done
        for it in python*; do ./$it -c 'import random, time
while True: sorted(map(str, range(30000))); time.sleep(random.random() * 8)' & done
    done
    echo started
    while [ ! -e stop ]; do /bin/true; sleep 0.2; done"#;

/// Prints the CPU time in nanoseconds and the resident KiB, in all and at each one's peak, of the service and its workers.
const USAGE: &str = r#"import sys, time
total = [0, 0, 0]
for pid in sys.argv[1:]:
    status = dict(it.split(":", 1) for it in open(f"/proc/{pid}/status"))
    own = [time.clock_gettime_ns(~int(pid) << 3 | 2), *(int(status[it].split()[0]) for it in ["VmRSS", "VmHWM"])]
    total = [sum(it) for it in zip(total, own)]
print(*total)"#;

fn usage(service: &Service) -> Vec<f64> {
    let printed = service.shell(&format!(
        "/usr/bin/python3 -c '{USAGE}' $(pgrep -f '^[^ ]*tracyd (serve|worker)')"
    ));
    printed
        .split_whitespace()
        .map(|it| it.parse().unwrap())
        .collect()
}

pub fn with_a_thousand_processes() {
    let (program, packages) = (
        Program::new("crowd.c").flags(&["-O2"]).build(),
        otlp_packages(),
    );
    let sandbox = Sandbox::enter();
    sandbox.copy(&program);
    sandbox.spawn("sh", &["-ec", COPY]).success();
    let _backend = Process::spawn(
        sandbox
            .command("python3")
            .env("PYTHONPATH", packages)
            .arg("-B")
            .arg(reader_file("otlp.py")),
    );
    let service = Service::start(BINARY, &sandbox, CONFIG);
    let (load, _) = service.spawn(0, "sh", &["-c", LOAD]);
    load.wait_for_stdout("started");
    println!(
        "1,000 processes over 100 binaries, at 20 Hz. The first period has the start of tracyd and of the load.\n"
    );
    println!(
        "| Period of {PERIOD:?} | Share of a core, % | Resident, MB | Sum of the peaks, MB |\n|---|---|---|---|"
    );
    let mut before = 0.0;
    for period in 1..=PERIODS {
        let began = Instant::now();
        sleep(PERIOD);
        let now = usage(&service);
        let percent = (now[0] - before) / 1e7 / began.elapsed().as_secs_f64();
        println!(
            "| {period} | {percent:.2} | {:.0} | {:.0} |",
            now[1] * 1024.0 / 1e6,
            now[2] * 1024.0 / 1e6
        );
        before = now[0];
    }
    service.tracyd(0, &["save", "1", "-o", "saved"]);
    let report = service.json(0, &["report", "saved"]);
    println!(
        "\nSamples: {}, losses: {}, export: {}",
        report["samples"],
        report["losses"],
        service.json(0, &["status"])["export"]
    );
    drop(service);
    beside_perf(&sandbox);
}

/// perf starts the same load, and names its samples afterwards.
fn beside_perf(sandbox: &Sandbox) {
    let script = r#"perf record -q -F 20 -e cpu-clock --call-graph dwarf -o perf.data sh -c "$0" & perf=$!
        until [ -e measure ]; do sleep 0.2; done
        cut -d ' ' -f 1 /proc/$perf/task/*/schedstat | sed 's/^/ns /'; touch stop; wait $perf"#;
    let recorder = sandbox.spawn(
        "unshare",
        &[
            "--pid",
            "--mount-proc",
            "--kill-child",
            "sh",
            "-c",
            script,
            LOAD,
        ],
    );
    recorder.wait_for_stdout("started");
    sleep(PERIOD);
    fs::write(sandbox.path("measure"), "").unwrap();
    let printed = recorder.wait().stdout;
    let recording: f64 = printed
        .lines()
        .filter_map(|it| it.strip_prefix("ns ")?.parse::<f64>().ok())
        .sum();
    let (naming, _) =
        cpu_time(
            sandbox
                .command("perf")
                .args(["script", "--no-inline", "-i", "perf.data"]),
        );
    let percent = |seconds: f64| 100.0 * seconds / PERIOD.as_secs_f64();
    println!(
        "perf, in its first period: {:.2}% to record, and {:.2}% to unwind and name.",
        percent(recording / 1e9),
        percent(naming.as_secs_f64())
    );
}

//! Records what the kernel sends for one CPU, and feeds that to capture for each of 128.

use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use nix::sys::signal::Signal;
use nix::time::{ClockId, clock_gettime};
use tracyd_broker::LocalBroker;
use tracyd_capture::{Capture, CaptureOptions, DebugFiles, MAX_UNWIND_THREADS, Merge, Sampling};
use tracyd_common::notifier::Notifier;
use tracyd_common::options::DebugOptions;
use tracyd_ebpf::{Config, Feeder, Record, Rings, Task};
use tracyd_recording::Recording;
use tracyd_sys::now;
use tracyd_sys::user::Owner;
use tracyd_test_support::{Process, Sandbox};

use crate::measure::Rounds;
use crate::profilers::Load;
use crate::switches;

const CPUS: u16 = 128;
const ROUNDS: usize = 3;
const SECONDS: u64 = 3;
const TICK_NS: u64 = 2_000_000;
const RECORDING_PERIOD_NS: u64 = 100_000;

struct Work {
    name: &'static str,
    program: PathBuf,
    arguments: Vec<String>,
    keeps: fn(&Record) -> bool,
    /// Records a second, on each CPU.
    rate: u64,
    records: usize,
}

pub fn fed_with_recorded_events() {
    let samples = |name, branches, records| Work {
        name,
        program: Load::program(),
        arguments: Load {
            branches,
            rounds: 1_000_000,
            ..Load::ONE_THREAD
        }
        .arguments()
        .into(),
        keeps: |it| matches!(it, Record::Sample { .. }),
        rate: 1000,
        records,
    };
    let works = [
        samples("Samples of 44 frames", 0, 1000),
        samples("The same, on 1,024 call paths", 10, 4000),
        samples("The same, on 50,000 call paths", 30, 50_000),
        Work {
            name: "Switches and wake-ups",
            program: switches::program(),
            arguments: Vec::new(),
            keeps: |it| matches!(it, Record::Switch { .. } | Record::Wakeup { .. }),
            rate: 20_000,
            records: 8000,
        },
    ];
    let sandbox = Sandbox::enter();
    println!("{CPUS} CPUs' rings, fed for {SECONDS} s. Medians of {ROUNDS} rounds.\n");
    println!(
        "| Records | Fed, a second | Refused by a full ring, % | In the merge, µs each | \
         On other threads, µs each | Ceiling with {MAX_UNWIND_THREADS} unwinding threads, a second |\n|---|---|---|---|---|---|"
    );
    for work in &works {
        let [mut refused, mut serial, mut parallel]: [Rounds; 3] = Default::default();
        let recorded = Recorded::of(&sandbox, work);
        for _ in 0..ROUNDS {
            let figures = feed(&sandbox, work, &recorded);
            refused.push(figures[0]);
            serial.push(figures[1]);
            parallel.push(figures[2]);
        }
        let ceiling = 1e6 / (serial.median() + parallel.median() / MAX_UNWIND_THREADS as f64);
        let (name, fed) = (work.name, work.rate * u64::from(CPUS));
        println!("| {name} | {fed} | {refused:.2} | {serial:.2} | {parallel:.2} | {ceiling:.0} |");
    }
}

struct Printed;

impl Notifier for Printed {
    fn tell(&self, text: &str) {
        eprintln!("{text}");
    }

    fn ask(&self, _: &str) -> Option<bool> {
        None
    }
}

struct Recorded {
    /// Stopped, and kept for its mappings.
    program: Process,
    threads: Vec<Task>,
    records: Vec<Vec<u8>>,
}

impl Recorded {
    fn of(sandbox: &Sandbox, work: &Work) -> Self {
        let arguments: Vec<_> = work.arguments.iter().map(String::as_str).collect();
        let program = sandbox.spawn(&work.program, &arguments);
        // The ping-pong waits for a count of bursts.
        program.send_line("100000");
        sleep(Duration::from_millis(100));
        let config = Config::default();
        let (broker, ring_fds) = LocalBroker::open(Some(RECORDING_PERIOD_NS), &config).unwrap();
        let threads = tracyd_capture::follow(&broker, &[program.pid()]).unwrap();
        let records = record(
            Rings::open(ring_fds.rings.try_clone().unwrap()).unwrap(),
            work,
        );
        program.signal(Signal::SIGSTOP);
        Self {
            program,
            threads,
            records,
        }
    }
}

/// Returns the percentage refused, and the microseconds for each record in the merge and elsewhere.
fn feed(sandbox: &Sandbox, work: &Work, recorded: &Recorded) -> [f64; 3] {
    let Recorded {
        program,
        threads,
        records,
    } = recorded;
    let config = Config::default();
    let (broker, ring_fds) = LocalBroker::open(Some(1_000_000_000), &config).unwrap();

    let (mut feeder, rings) = Feeder::new(CPUS).unwrap();
    let start = now();
    let info = tracyd_capture::session_info("load".into(), program.pid(), start, start, 1_000_000);
    let recording = Recording::new(info.unwrap(), 256 << 20);
    let file = File::create(sandbox.path("large.tracyd")).unwrap();
    recording.stream_to(file, 4 << 30).unwrap();
    let twins = (0..CPUS).flat_map(|cpu| threads.iter().map(move |it| it.twin(cpu)));
    let capture = Capture::start(tracyd_capture::CaptureConfig {
        broker: Arc::new(broker),
        merge: Merge::open(ring_fds, start).unwrap().with_rings(rings),
        recording: recording.clone(),
        debug_files: DebugFiles::new(DebugOptions::default(), Owner::of_command().unwrap()),
        notices: Arc::new(Printed),
        tasks: twins.collect(),
        options: CaptureOptions {
            sampling: Sampling::Profile { period_ns: None },
            ..CaptureOptions::default()
        },
    })
    .unwrap();

    let per_tick = work.rate * TICK_NS / 1_000_000_000;
    let (mut sent, mut accepted) = (0, 0);
    let mut run = |seconds: u64| {
        let (began, accepted_before, before) = (now(), accepted, cpu_seconds());
        let ticks = seconds * 1_000_000_000 / TICK_NS;
        for tick in 0..ticks {
            sleep(Duration::from_nanos(
                (began + tick * TICK_NS).saturating_sub(now()),
            ));
            let time = now();
            for cpu in 0..CPUS {
                for step in 0..per_tick {
                    // Each CPU is at another place in the records, and the CPUs take turns in time.
                    let index = (sent + step) as usize
                        + usize::from(cpu) * records.len() / usize::from(CPUS);
                    let time = time + step * u64::from(CPUS) + u64::from(cpu);
                    accepted += u64::from(feeder.push(cpu, time, &records[index % records.len()]));
                }
            }
            sent += per_tick;
        }
        sleep(Duration::from_millis(50));
        let (taken, after) = ((accepted - accepted_before) as f64, cpu_seconds());
        [
            100.0 * (1.0 - taken / (ticks * per_tick * u64::from(CPUS)) as f64),
            1e6 * (after[0] - before[0]) / taken,
            1e6 * (after[1] - before[1]) / taken,
        ]
    };
    // Unlike the probes' rings, these get their pages when first touched.
    run(1);
    let figures = run(SECONDS);
    capture.finish();
    recording.finish().unwrap();
    let totals = recording.totals();
    match Record::parse(&records[0]) {
        Some((_, Record::Sample { .. })) => assert_eq!(totals.samples, accepted),
        _ => assert!(totals.events >= accepted * 99 / 100),
    }
    figures
}

fn record(mut rings: Rings, work: &Work) -> Vec<Vec<u8>> {
    let mut records = Vec::new();
    while records.len() < work.records {
        sleep(Duration::from_millis(10));
        for mut backlog in rings.backlogs() {
            while let Some((_, bytes)) = backlog.peek() {
                if Record::parse(bytes).is_some_and(|(_, it)| (work.keeps)(&it)) {
                    records.push(bytes.to_vec());
                }
                backlog.pop();
            }
        }
    }
    records.truncate(work.records);
    records
}

/// Of the merging thread, and of all others but the one that feeds.
fn cpu_seconds() -> [f64; 2] {
    let clock = |id| Duration::from(clock_gettime(id).unwrap()).as_secs_f64();
    let threads = fs::read_dir("/proc/self/task").unwrap();
    let merging = (threads.map(|it| it.unwrap().path()))
        .find(|it| fs::read_to_string(it.join("comm")).is_ok_and(|name| name == "capture\n"));
    let statistics = fs::read_to_string(merging.unwrap().join("schedstat")).unwrap();
    let merge = statistics
        .split(' ')
        .next()
        .unwrap()
        .parse::<f64>()
        .unwrap()
        / 1e9;
    let all = clock(ClockId::CLOCK_PROCESS_CPUTIME_ID) - clock(ClockId::CLOCK_THREAD_CPUTIME_ID);
    [merge, all - merge]
}

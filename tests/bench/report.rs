//! How the time and the memory of `report` and of the HTML page grow with a recording.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use serde_json::json;
use tracyd_recording::*;
use tracyd_test_support::Sandbox;
use tracyd_test_support::readers::use_page;

use crate::measure::{BINARY, Rounds};

const ROUNDS: usize = 3;
const THREADS: u32 = 4;
const NAMES: u32 = 50;
/// A thread's zones come in runs, as from a Tracy client's queues.
const RUN: u64 = 500;
const TEN_MINUTES: u64 = 600_000_000_000;
const FRAME: u64 = 16_000_000;

/// Returns what the command prints, its seconds and its peak memory in MB.
fn measure(args: &[&str]) -> (String, Rounds, Rounds) {
    let (mut printed, mut seconds, mut megabytes) =
        (String::new(), Rounds::default(), Rounds::default());
    for _ in 0..ROUNDS {
        let start = Instant::now();
        let mut command = Command::new("/usr/bin/time");
        let output = command
            .args(["-f", "%M", BINARY])
            .args(args)
            .output()
            .unwrap();
        seconds.push(start.elapsed().as_secs_f64());
        printed = String::from_utf8_lossy(&output.stdout).into();
        let kib: f64 = String::from_utf8_lossy(&output.stderr)
            .lines()
            .last()
            .unwrap()
            .parse()
            .unwrap();
        megabytes.push(kib * 1024.0 / 1e6);
    }
    (printed, seconds, megabytes)
}

fn megabytes_of(path: &Path) -> f64 {
    fs::metadata(path).unwrap().len() as f64 / 1e6
}

pub fn of_many_zones() {
    report_on(&[(3, NAMES), (10, NAMES), (30, NAMES)]);
}

pub fn of_many_names() {
    report_on(&[(3, 3_000_000)]);
}

fn report_on(sizes: &[(u64, u32)]) {
    let sandbox = Sandbox::enter();
    let path = sandbox.path("zones.tracyd");
    println!("Nested zones on {THREADS} threads. Medians of {ROUNDS} rounds.\n");
    println!(
        "| Zones | Names | File, MB | Seconds | ns for each zone | Peak memory, MB |\n|---|---|---|---|---|---|"
    );
    for &(millions, names) in sizes {
        let zones = millions * 1_000_000;
        write_recording(&path, zones, names, None);
        let (page, seconds, megabytes) = measure(&["report", path.to_str().unwrap()]);
        assert!(page.contains(&format!(" {zones} zones")), "{page}");
        println!(
            "| {millions} million | {names} | {:.0} | {seconds:.2} | {:.0} | {megabytes:.0} |",
            megabytes_of(&path),
            seconds.median() * 1e9 / zones as f64,
        );
    }
}

pub fn merged() {
    let sandbox = Sandbox::enter();
    let paths = ["one", "two", "merged"].map(|it| sandbox.path(it));
    let [one, two, merged] = paths.each_ref().map(|it| it.to_str().unwrap());
    println!("Two recordings of nested zones. Medians of {ROUNDS} rounds.\n");
    println!("| Zones in each | Seconds | Peak memory, MB |\n|---|---|---|");
    for millions in [3, 30] {
        write_recording(&paths[0], millions * 1_000_000, NAMES, None);
        fs::copy(one, two).unwrap();
        let (_, seconds, megabytes) = measure(&["merge", one, two, "-o", merged]);
        println!("| {millions} million | {seconds:.2} | {megabytes:.0} |");
    }
}

pub fn as_a_page() {
    let sandbox = Sandbox::enter();
    let [path, page] = ["game.tracyd", "game.html"].map(|it| sandbox.path(it));
    write_recording(&path, 30_000_000, NAMES, Some(TEN_MINUTES));
    let (_, seconds, megabytes) = measure(&[
        "export",
        path.to_str().unwrap(),
        "-o",
        page.to_str().unwrap(),
    ]);
    let (mut opening, mut selecting) = (Rounds::default(), Rounds::default());
    for _ in 0..ROUNDS {
        let painted = "new Promise((done) => requestAnimationFrame(() => setTimeout(() => done(performance.now()))))";
        let steps = json!([
            ["evaluate", painted],
            ["focus", "#overview"],
            ["evaluate", painted],
            ["press", "+"],
            ["evaluate", painted]
        ]);
        let [opened, before, after] =
            use_page(&sandbox, "game.html", steps).map(|it| it.as_f64().unwrap() / 1e3);
        opening.push(opened);
        selecting.push(after - before);
    }
    println!(
        "| Recording, MB | Export, s | Its peak memory, MB | Page, MB | Opens in, s | Selects a range in, s |\n|---|---|---|---|---|---|"
    );
    println!(
        "| {:.0} | {seconds:.1} | {megabytes:.0} | {:.1} | {opening:.2} | {selecting:.2} |",
        megabytes_of(&path),
        megabytes_of(&page)
    );
}

/// Adds a sample each millisecond and a wait each frame on every thread, with up to 50,000 distinct stacks.
fn add_kernel_events(recording: &Recording, threads: &[ThreadId], duration: u64) {
    let (mut lane, mut random) = (recording.lane(Source::Kernel), fastrand::Rng::with_seed(2));
    let module = recording.add_module(Module {
        path: "/opt/game".into(),
        build_id: Vec::new(),
        kind: ModuleKind::Elf,
    });
    let mut new_stack = || {
        let frames = Vec::from_iter((0..20).rev().map(|depth| Frame {
            module,
            offset: depth * 1000 + random.u64(..=depth * depth / 40),
        }));
        lane.intern_stack(&frames, StackEnd::Complete)
    };
    let stacks = Vec::from_iter((0..50_000).map(|_| new_stack()));
    for time in (0..duration).step_by(1_000_000) {
        for (cpu, &thread) in (0..).zip(threads) {
            let (stack, state) = (stacks[random.usize(..stacks.len())], TaskState::Sleeping);
            let switch = |from, to| Event::Switch {
                time,
                cpu,
                from,
                to,
                state,
            };
            let events = match time % FRAME / 1_000_000 {
                0 => vec![
                    Event::Wakeup {
                        time,
                        cpu,
                        thread,
                        waker: None,
                    },
                    switch(None, Some(thread)),
                ],
                14 => vec![
                    switch(Some(thread), None),
                    Event::WaitStack {
                        time,
                        thread,
                        stack,
                        weight: 1,
                    },
                ],
                15 => Vec::new(),
                _ => vec![Event::cpu_sample(time, thread, stack, None)],
            };
            assert!(events.iter().all(|it| lane.push(it)));
        }
    }
}

/// With a `duration`, the zones are spread over it, beside frames, samples and waits.
fn write_recording(path: &Path, zones: u64, names: u32, duration: Option<u64>) {
    let info = SessionInfo {
        sampling_period_ns: 1_000_000,
        ..SessionInfo::default()
    };
    let recording = Recording::new(info, 4 << 30);
    let process = recording.add_process(Process::new(1, "game".into()));
    let thread = |tid| {
        let (name, kind) = ("worker".into(), ThreadKind::Profiled);
        recording.add_thread(Thread {
            process,
            tid,
            name,
            kind,
        })
    };
    let threads: Vec<_> = (1..=THREADS).map(thread).collect();
    let mut lane = recording.lane(Source::Client {
        process,
        protocol: 83,
    });
    let place = |line| {
        let (name, function, file) = (
            format!("job {line}").into(),
            "run".into(),
            "game.cpp".into(),
        );
        lane.intern_location(&Location {
            name,
            function,
            file,
            line: line % NAMES,
            color: 0,
        })
    };
    let places: Vec<_> = (0..names).map(place).collect();
    let (mut random, mut time) = (fastrand::Rng::with_seed(1), 0);
    let longest_step = duration.map_or(2000, |it| it / zones - 20);
    let (mut next_place, mut next_frame) = (places.iter().cycle(), 0);
    for &thread in threads.iter().cycle().take((zones / RUN) as usize) {
        for step in 0..2 * RUN {
            time += random.u64(20..longest_step);
            if duration.is_some() && time >= next_frame {
                assert!(lane.push(&Event::Frame {
                    time,
                    set: None,
                    mark: FrameMark::Boundary
                }));
                next_frame += FRAME;
            }
            assert!(
                lane.push(&match step % 4 < 2 {
                    true => Event::ZoneBegin {
                        time,
                        thread,
                        location: *next_place
                            .nth(if names == NAMES { random.usize(..8) } else { 0 })
                            .unwrap(),
                        stack: None
                    },
                    false => Event::ZoneEnd { time, thread },
                })
            );
        }
        lane.flush();
    }
    drop(lane);
    if let Some(duration) = duration {
        add_kernel_events(&recording, &threads, duration);
    }
    recording.finish().unwrap();
    recording.save_to(File::create(path).unwrap()).unwrap();
}

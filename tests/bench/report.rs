//! How the time and the memory of `report` grow with a recording.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use tracyd_recording::*;
use tracyd_test_support::Sandbox;

use crate::measure::{BINARY, Rounds};

const ROUNDS: usize = 3;
const THREADS: u32 = 4;
const NAMES: u32 = 50;
/// A thread's zones come in runs, as from a Tracy client's queues.
const RUN: u64 = 500;

pub fn of_many_zones() {
    let sandbox = Sandbox::enter();
    let path = sandbox.path("zones.tracyd");
    println!("Nested zones of {NAMES} names on {THREADS} threads. Medians of {ROUNDS} rounds.\n");
    println!(
        "| Zones | File, MB | Seconds | ns for each zone | Peak memory, MB |\n|---|---|---|---|---|"
    );
    for millions in [3, 10, 30] {
        let zones = millions * 1_000_000;
        write_recording(&path, zones);
        let (mut seconds, mut megabytes) = (Rounds::default(), Rounds::default());
        for _ in 0..ROUNDS {
            let start = Instant::now();
            let mut command = Command::new("/usr/bin/time");
            let output = command
                .args(["-f", "%M", BINARY, "report"])
                .arg(&path)
                .output()
                .unwrap();
            seconds.push(start.elapsed().as_secs_f64());
            let page = String::from_utf8_lossy(&output.stdout);
            assert!(page.contains(&format!(" {zones} zones")), "{output:?}");
            let kib: f64 = String::from_utf8_lossy(&output.stderr)
                .trim()
                .parse()
                .unwrap();
            megabytes.push(kib * 1024.0 / 1e6);
        }
        println!(
            "| {millions} million | {:.0} | {seconds:.2} | {:.0} | {megabytes:.0} |",
            fs::metadata(&path).unwrap().len() as f64 / 1e6,
            seconds.median() * 1e9 / zones as f64,
        );
    }
}

fn write_recording(path: &Path, zones: u64) {
    let recording = Recording::new(SessionInfo::default(), 1 << 30);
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
            line,
            color: 0,
        })
    };
    let places: Vec<_> = (0..NAMES).map(place).collect();
    let (mut random, mut time) = (fastrand::Rng::with_seed(1), 0);
    for &thread in threads.iter().cycle().take((zones / RUN) as usize) {
        for step in 0..2 * RUN {
            time += random.u64(20..2000);
            let (location, stack) = (places[random.usize(..places.len())], None);
            assert!(lane.push(&match step % 4 < 2 {
                true => Event::ZoneBegin {
                    time,
                    thread,
                    location,
                    stack
                },
                false => Event::ZoneEnd { time, thread },
            }));
        }
        lane.flush();
    }
    drop(lane);
    recording.finish().unwrap();
    recording.save_to(File::create(path).unwrap()).unwrap();
}

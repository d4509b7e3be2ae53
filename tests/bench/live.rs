//! From the moment of an event in the program to its arrival at a viewer.

use std::net::SocketAddr;
use std::path::Path;

use tracyd_sys::now;
use tracyd_test_support::model::Model;
use tracyd_test_support::{Process, Sandbox, Service, StrictViewer, Tracyd};

use crate::measure::{BINARY, Rounds};
use crate::zones::{program, spawn_alone};

const ROUNDS: usize = 3;
const SECONDS: usize = 3;
/// The program's main thread has one zone each millisecond.
const PULSES: usize = 1000 * SECONDS;

/// In milliseconds.
#[derive(Default)]
struct Delays {
    median: Rounds,
    p99: Rounds,
}

impl Delays {
    fn push(&mut self, mut nanoseconds: Vec<u64>) {
        nanoseconds.sort_unstable();
        for (rounds, percent) in [(&mut self.median, 50), (&mut self.p99, 99)] {
            rounds.push(nanoseconds[nanoseconds.len() * percent / 100] as f64 / 1e6);
        }
    }
}

/// Starts the pulses of `program`, and gives the delay of each, and of its main thread's samples.
fn watch(program: &Process, address: SocketAddr) -> (Vec<u64>, Vec<u64>) {
    let mut viewer = StrictViewer::new(83).connect(address);
    let (mut zones, mut samples) = (Vec::new(), Vec::new());
    let (start, mut samples_seen) = (now(), 0);
    program.send_line("");
    viewer.read_until(|model: &Model| {
        let arrival = now();
        let mut threads = model.threads.values();
        let main = threads.find(|it| it.zones.first().is_some_and(|zone| !zone.values.is_empty()));
        let Some(main) = main else {
            return false;
        };
        let pulses = main.zones[zones.len()..].iter();
        zones.extend(pulses.map_while(|zone| Some(arrival - zone.values.first()?)));
        // tracyd's ticks are the nanoseconds of the same clock.
        let times = main.samples[samples_seen..].iter();
        let times = times.map(|sample| (model.welcome.init_begin + sample.time) as u64);
        samples.extend(
            times
                .filter(|&time| time > start)
                .map(|time| arrival - time),
        );
        samples_seen = main.samples.len();
        zones.len() == PULSES
    });
    viewer.finish();
    program.success();
    (zones, samples)
}

fn measure(sandbox: &Sandbox, program: &Path, zones_per_ms: u64) {
    let args = ["pulse", &SECONDS.to_string(), &zones_per_ms.to_string()];
    let (mut direct, mut alone, mut served) = <(Delays, [Delays; 2], [Delays; 2])>::default();
    let push = |[zones, samples]: &mut [Delays; 2], delays: (Vec<u64>, Vec<u64>)| {
        zones.push(delays.0);
        samples.push(delays.1);
    };
    for _ in 0..ROUNDS {
        let client = spawn_alone(sandbox, program, &args);
        direct.push(watch(&client, ([127, 0, 0, 1], 8086).into()).0);

        let session = Tracyd::new(BINARY, sandbox).run(&[], program, &args);
        push(&mut alone, watch(&session, session.address));

        let service = Service::start(BINARY, sandbox, "");
        let command = [&[program.to_str().unwrap()], &args[..]].concat();
        let session = service.record(0, "run", "service.tracyd", &command);
        push(&mut served, watch(&session, session.address));
        service.signal("TERM");
        service.process.wait_for_stdout("status ");
    }
    for (name, delays) in [
        ("Zones, straight from the stock client", &direct),
        ("Zones, `tracyd run`", &alone[0]),
        ("Zones, through the service", &served[0]),
        ("Samples, `tracyd run`", &alone[1]),
        ("Samples, through the service", &served[1]),
    ] {
        let load = 1000 * (1 + zones_per_ms);
        println!("| {name} | {load} | {} | {} |", delays.median, delays.p99);
    }
}

pub fn to_a_viewer() {
    let (program, sandbox) = (program(), Sandbox::enter());
    println!("{PULSES} timed zones in {SECONDS} s. Medians of {ROUNDS} alternating rounds.\n");
    println!("| Events | Zones a second | Median, ms | 99th percentile, ms |\n|---|---|---|---|");
    for zones_per_ms in [0, 999] {
        measure(&sandbox, &program, zones_per_ms);
    }
}

//! What a whole session costs, where the program runs for only a moment.

use std::thread::sleep;
use std::time::Duration;

use tracyd_test_support::Sandbox;

use crate::measure::{Rounds, cpu_time_of_children, serve, stop};
use crate::profilers::{Load, Profiler, profile};

const ROUNDS: usize = 7;
const RATE: u32 = 1000;
const LATER_SESSIONS: u32 = 5;
/// The service takes a moment to make an ended session's probes fit for the next.
const PAUSE: Duration = Duration::from_millis(200);

pub fn of_twenty_milliseconds() {
    let sandbox = Sandbox::enter();
    let load = Load {
        rounds: 200,
        ..Load::ONE_THREAD
    };
    let session = |profiler| 1e3 * profile(&sandbox, profiler, RATE, load, true).cpu_seconds;
    // The service's time, with that of its workers, is known once it has been reaped.
    let with_service = |sessions| {
        let service = serve(&sandbox);
        let commands: f64 = (0..sessions)
            .map(|_| (session(Profiler::Tracyd), sleep(PAUSE)).0)
            .sum();
        let before = cpu_time_of_children();
        stop(service);
        commands + 1e3 * (cpu_time_of_children() - before).as_secs_f64()
    };
    let mut figures: [Rounds; 4] = Default::default();
    for _ in 0..ROUNDS {
        let harness = session(Profiler::Nothing);
        let [idle, first, all] = [0, 1, 1 + LATER_SESSIONS].map(with_service);
        let values = [
            session(Profiler::Samply),
            session(Profiler::Tracyd),
            first - idle,
            (all - first) / f64::from(LATER_SESSIONS),
        ];
        (figures.iter_mut().zip(values)).for_each(|(it, value)| it.push(value - harness));
    }
    println!("A program of 20 ms, to named frames. Medians of {ROUNDS} alternating rounds.\n");
    println!("| Profiler | CPU, ms | To samply's |\n|---|---|---|");
    let names = [
        "samply",
        "tracyd",
        "The service's first session",
        "Each later one",
    ];
    for (name, figure) in names.iter().zip(&figures) {
        let ratio = figure.median() / figures[0].median();
        println!("| {name} | {figure:.0} | {ratio:.2} |");
    }
}

//! What sampling costs the profiler and the program, and how that grows.

use tracyd_test_support::{Process, Program, Sandbox};

use crate::measure::Rounds;
use crate::profilers::{Load, Profiler, Run, profile};

const TEN_KILOHERTZ: u32 = 10_000;

/// The difference between a long and a short run leaves out what each profiler takes to start.
pub fn cost_to_the_profiler() {
    const ROUNDS: usize = 3;
    let sandbox = Sandbox::enter();
    // perf's data takes 80 MB a second.
    let profilers = [
        (Profiler::Tracyd, 90_000),
        (Profiler::Samply, 90_000),
        (Profiler::Perf, 15_000),
    ];
    let mut figures: [[Rounds; 5]; 3] = Default::default();
    let mut to_samply = Rounds::default();
    for _ in 0..ROUNDS {
        let mut further = Vec::new();
        for ((profiler, rounds), figures) in profilers.into_iter().zip(&mut figures) {
            let [short, long] = [2000, rounds].map(|rounds| {
                let load = Load {
                    rounds,
                    ..Load::ONE_THREAD
                };
                profile(&sandbox, profiler, TEN_KILOHERTZ, load, true)
            });
            assert_eq!(long.lost, 0.0);
            let values = [
                long.samples,
                long.samples / long.program_seconds,
                1e6 * (long.cpu_seconds - short.cpu_seconds) / (long.samples - short.samples),
                100.0 * long.cpu_seconds / long.program_seconds,
                long.file_bytes / long.samples,
            ];
            figures
                .iter_mut()
                .zip(values)
                .for_each(|(it, value)| it.push(value));
            further.push(values[2]);
        }
        to_samply.push(further[0] / further[1]);
    }
    println!("One busy thread, 44 frames deep, at 10 kHz, to named frames. tracyd lost no sample.");
    println!("Medians of {ROUNDS} alternating rounds.\n");
    println!(
        "| Profiler | Samples | A second | CPU for each further sample, µs | All CPU, % of a core | \
         Bytes per sample |\n|---|---|---|---|---|---|"
    );
    for ((profiler, _), [samples, rate, further, percent, bytes]) in profilers.iter().zip(&figures)
    {
        let name = profiler.name();
        println!("| {name} | {samples:.0} | {rate:.0} | {further:.2} | {percent} | {bytes} |");
    }
    println!("\nFor each further sample tracyd takes {to_samply:.2} of samply's CPU.");
}

/// tracyd reads debug information while the program starts, and its peers after it has ended.
pub fn slowdown_of_the_program() {
    const ROUNDS: usize = 7;
    const PROFILERS: [Profiler; 4] = [
        Profiler::Floor,
        Profiler::Tracyd,
        Profiler::Samply,
        Profiler::Perf,
    ];
    let sandbox = Sandbox::enter();
    let load = Load {
        rounds: 8000,
        ..Load::ONE_THREAD
    };
    println!("One busy thread, 44 frames deep. Medians of {ROUNDS} alternating rounds.\n");
    println!(
        "| Rate | Profiler | Samples a second | Second half, to that of no profiler | \
         To the floor's | With the start, to the floor's |\n|---|---|---|---|---|---|"
    );
    for rate in [1000, TEN_KILOHERTZ] {
        let mut figures: [[Rounds; 4]; 4] = Default::default();
        for _ in 0..ROUNDS {
            let run = |profiler| profile(&sandbox, profiler, rate, load, false);
            let (alone, runs) = (run(Profiler::Nothing), PROFILERS.map(run));
            for (run, [samples, to_alone, to_floor, whole]) in runs.iter().zip(&mut figures) {
                samples.push(run.samples / run.program_seconds);
                to_alone.push(run.second_half_seconds / alone.second_half_seconds);
                to_floor.push(run.second_half_seconds / runs[0].second_half_seconds);
                whole.push(run.program_seconds / runs[0].program_seconds);
            }
        }
        for (profiler, [samples, to_alone, to_floor, whole]) in PROFILERS.iter().zip(figures) {
            let name = profiler.name();
            println!(
                "| {rate} Hz | {name} | {samples:.0} | {to_alone:.3} | {to_floor:.3} | {whole:.3} |"
            );
        }
    }
}

/// The program's longest pauses are its samples, so the middle one of those is a sample's median.
pub fn pause_of_a_sample() {
    const ROUNDS: usize = 7;
    const RATE: u32 = 1000;
    const PROFILERS: [Profiler; 3] = [Profiler::Floor, Profiler::Perf, Profiler::Tracyd];
    let program = Program::new("pauses.c").flags(&["-O2"]).build();
    let sandbox = Sandbox::enter();
    println!("What a thread sees of one sample, in µs. Medians of {ROUNDS} alternating rounds.\n");
    let names = PROFILERS.map(Profiler::name).join(" | ");
    println!("| Stack, KiB | {names} | tracyd to perf with DWARF |\n|---|---|---|---|---|");
    for kibibytes in [8, 64, 1000] {
        let mut figures: [Rounds; 3] = Default::default();
        for _ in 0..ROUNDS {
            for (profiler, figure) in PROFILERS.iter().zip(&mut figures) {
                let (mut command, _) = profiler.command(&sandbox, RATE);
                let arguments = [kibibytes, RATE / 2].map(|it| it.to_string());
                let output = Process::spawn(command.arg(&program).args(arguments)).success();
                figure.push(output.stdout.trim().parse::<f64>().unwrap() / 1e3);
            }
        }
        let [floor, perf, ours] = figures;
        let ratio = ours.median() / perf.median();
        println!("| {kibibytes} | {floor} | {perf} | {ours} | {ratio:.2} |");
    }
}

pub fn at_ten_times_the_size() {
    const ROUNDS: usize = 3;
    const USUAL: Load = Load {
        processes: 10,
        threads: 10,
        depth: 44,
        branches: 10,
        rounds: 10_000,
    };
    let sizes = [
        ("10 processes of 10 threads, 44 frames, 1,024 stacks", USUAL),
        (
            "Ten times as long",
            Load {
                rounds: 100_000,
                ..USUAL
            },
        ),
        (
            "100 threads in each",
            Load {
                threads: 100,
                ..USUAL
            },
        ),
        (
            "100 processes",
            Load {
                processes: 100,
                ..USUAL
            },
        ),
        (
            "440 frames",
            Load {
                depth: 440,
                ..USUAL
            },
        ),
        (
            "16,384 stacks",
            Load {
                branches: 14,
                ..USUAL
            },
        ),
    ];
    let sandbox = Sandbox::enter();
    let round = |_| sizes.map(|(_, load)| profile(&sandbox, Profiler::Tracyd, 5000, load, true));
    let rounds: Vec<_> = (0..ROUNDS).map(round).collect();
    println!("Every core busy, at 5 kHz. Medians of {ROUNDS} alternating rounds.\n");
    println!(
        "| Load | Samples | Lost | Stacks' time over the program's | tracyd's CPU, s | To the first row's | Peak memory, MB |\n\
         |---|---|---|---|---|---|---|"
    );
    for (index, (name, _)) in sizes.iter().enumerate() {
        let figure = |value: fn(&Run, &Run) -> f64| {
            let mut figure = Rounds::default();
            rounds
                .iter()
                .for_each(|runs| figure.push(value(&runs[index], &runs[0])));
            figure
        };
        println!(
            "| {name} | {:.0} | {:.0} | {:.3} | {:.2} | {} | {:.0} |",
            figure(|run, _| run.samples),
            figure(|run, _| run.lost),
            figure(|run, _| run.explained_share),
            figure(|run, _| run.cpu_seconds),
            figure(|run, usual| run.cpu_seconds / usual.cpu_seconds),
            figure(|run, _| run.peak_megabytes),
        );
    }
}

//! What the installed service costs a host on which nothing crashes.

use tracyd_test_support::{Guest, Machine, Package, Program};

use crate::measure::{BINARY, Rounds};

const IDLE_SECONDS: u32 = 20;
const ROUNDS: usize = 25;
const PROCESSES: u32 = 400;

/// Sets `all` to the directories in /proc of the service and its workers.
const FIND_PROCESSES: &str = "service=$(systemctl show --property MainPID --value tracyd)
    all=$(printf '/proc/%s ' $service $(pgrep --parent $service))";

pub fn with_the_packaged_rule() {
    let package = Package::build(BINARY, "0.1");
    let program = Program::new("short_processes.c").flags(&["-O2"]).build();
    let mut guest = Machine::debian()
        .file(&package.file)
        .file(program)
        .boot_container();
    guest.success("dpkg --install 0.1.deb; pgrep --uid tracyd-watcher");
    println!("The service and its crash monitor under systemd-nspawn, keeping every crash.\n");
    at_idle(&mut guest);
    beside_short_processes(&mut guest);
}

/// Adds up one column of a file that the service and each worker have.
fn sum(guest: &mut Guest, file: &str, line: &str, column: u32) -> f64 {
    let script = format!(
        "{FIND_PROCESSES}; for it in $all; do cat $it/{file}; done | awk '/{line}/ {{ print ${column} }}'"
    );
    let numbers = guest.success(&script);
    numbers.lines().map(|it| it.parse::<f64>().unwrap()).sum()
}

fn cpu_seconds(guest: &mut Guest) -> f64 {
    sum(guest, "task/*/schedstat", ".", 1) / 1e9
}

fn megabytes(guest: &mut Guest, kind: &str) -> f64 {
    sum(guest, "smaps_rollup", &format!("^{kind}:"), 2) * 1024.0 / 1e6
}

fn at_idle(guest: &mut Guest) {
    guest.success("sleep 5");
    let before = cpu_seconds(guest);
    guest.success(&format!("sleep {IDLE_SECONDS}"));
    let percent = 100.0 * (cpu_seconds(guest) - before) / f64::from(IDLE_SECONDS);
    println!("| Idle for {IDLE_SECONDS} s | |\n|---|---|");
    println!("| Share of a core | {percent:.3}% |");
    let (resident, proportional) = (megabytes(guest, "Rss"), megabytes(guest, "Pss"));
    println!("| Resident, summed over both processes | {resident:.1} MB |");
    println!("| The same, with shared pages counted once | {proportional:.1} MB |");
}

fn beside_short_processes(guest: &mut Guest) {
    let [mut stopped, mut running, mut added, mut raw, mut own]: [Rounds; 5] = Default::default();
    for _ in 0..ROUNDS {
        guest.success("systemctl stop tracyd.service");
        let without = nanoseconds_per_process(guest);
        guest.success("systemctl reset-failed tracyd.service; systemctl start tracyd.service");
        let before = cpu_seconds(guest);
        let with = nanoseconds_per_process(guest);
        own.push((cpu_seconds(guest) - before) * 1e6 / f64::from(PROCESSES));
        stopped.push(without[0] / 1e3);
        running.push(with[0] / 1e3);
        raw.push(100.0 * (with[0] / without[0] - 1.0));
        added.push(100.0 * ((with[0] / with[1]) / (without[0] / without[1]) - 1.0));
    }
    println!("\nA loop of {PROCESSES} times /bin/true. Medians of {ROUNDS} alternating rounds.\n");
    println!("| For each process | |\n|---|---|");
    println!("| With the service stopped, µs | {stopped} |");
    println!("| With the service running, µs | {running} |");
    println!("| Added, % | {raw} |");
    println!("| Added, at an equal speed of the machine, % | {added} |");
    println!("| The service's own CPU time, µs | {own} |");
    let resident = megabytes(guest, "Rss");
    println!("\nAfter the loop, {resident:.1} MB are resident.");
}

/// With the time of some other work that was done after each.
fn nanoseconds_per_process(guest: &mut Guest) -> Vec<f64> {
    let output = guest.success(&format!("sleep 0.3; ./short_processes {PROCESSES}"));
    output
        .split_whitespace()
        .map(|it| it.parse().unwrap())
        .collect()
}

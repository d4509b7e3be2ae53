//! What the installed service costs a host on which nothing crashes.

use tracyd_test_support::{Guest, Machine, Package};

use crate::measure::{BINARY, Rounds};

const IDLE_SECONDS: u32 = 30;
const ROUNDS: usize = 21;
const PROCESSES: u32 = 2000;

/// Sets `all` to the directories in /proc of the service and its workers.
const FIND_PROCESSES: &str = "service=$(systemctl show --property MainPID --value tracyd)
    all=$(printf '/proc/%s ' $service $(pgrep --parent $service))";

pub fn with_the_packaged_rule() {
    let package = Package::build(BINARY, "0.1");
    let mut guest = Machine::debian().file(&package.file).boot_container();
    guest.success("dpkg --install 0.1.deb; pgrep --uid tracyd-watcher");
    println!("The service and its watcher under systemd-nspawn, keeping every crash.\n");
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
    let [mut stopped, mut running, mut added, mut own]: [Rounds; 4] = Default::default();
    for _ in 0..ROUNDS {
        guest.success("systemctl stop tracyd.service");
        let without = microseconds_per_process(guest);
        guest.success("systemctl reset-failed tracyd.service; systemctl start tracyd.service");
        let before = cpu_seconds(guest);
        let with = microseconds_per_process(guest);
        own.push((cpu_seconds(guest) - before) * 1e6 / f64::from(PROCESSES));
        stopped.push(without);
        running.push(with);
        added.push(100.0 * (with / without - 1.0));
    }
    println!("\nA loop of {PROCESSES} times /bin/true. Medians of {ROUNDS} alternating rounds.\n");
    println!("| For each process | |\n|---|---|");
    println!("| With the service stopped, µs | {stopped} |");
    println!("| With the service running, µs | {running} |");
    println!("| Added, % | {added} |");
    println!("| The service's own CPU time, µs | {own} |");
    let resident = megabytes(guest, "Rss");
    println!("\nAfter the loop, {resident:.1} MB are resident.");
}

fn microseconds_per_process(guest: &mut Guest) -> f64 {
    let nanoseconds = guest.success(&format!(
        "sleep 0.5
        start=$(date +%s%N)
        for _ in $(seq {PROCESSES}); do /bin/true; done
        echo $(($(date +%s%N) - start))"
    ));
    nanoseconds.trim().parse::<f64>().unwrap() / 1e3 / f64::from(PROCESSES)
}

//! An hour of the service under everything at once. `make soak` runs it.

#[allow(dead_code, reason = "the other test programs use the rest")]
mod helpers;

use std::collections::BTreeMap;
use std::fs::File;
use std::thread::sleep;
use std::time::{Duration, Instant};

use tracyd_recording::Recording;
use tracyd_test_support::{
    DEADLINE, Process, Sandbox, Service, StockClient, StrictViewer, wait_for,
};

use crate::helpers::clients::{faults, flooding};
use crate::helpers::ledger::{checked_rounds, ledger};
use crate::helpers::otlp::backend;
use crate::helpers::profile::{BINARY, optimized, tracyd};
use crate::helpers::users::{FIRST_USER, SECOND_USER};

const CONFIG: &str = "[[rule]]\ncrashes = true\n
    [[rule]]\nname = 'ledger'\nprofile = true\nclient = 'on'\nbuffer = '1MiB'\nexport = true\n
    [[rule]]\nall = true\nprofile = true\nbuffer = '1MiB'\n
    [otlp]\nendpoint = 'http://127.0.0.1:4318'\n";
/// The backend is away for the last rounds of each period of so many.
const OUTAGE_PERIOD: usize = 30;
const OUTAGE_ROUNDS: usize = 6;

/// A million zones a second, beside twenty short processes and two crashes a second. The first
/// third so fills the list of a session's latest crashes.
const LOAD: &str = r#"
    until [ -e stop ]; do
        for _ in $(seq 4); do /bin/true; sleep 0.1; done
        ./crash null 20 2>/dev/null; echo >>crashed
    done &
    ./client_cases flood $0; wait"#;

/// Measures the anonymous KiB, descriptors and threads of the service and of each worker.
const USAGE: &str = r#"for pid in $(pgrep -f 'tracyd (serve|worke[r])'); do
    set -- $(awk '/^RssAnon|^Threads/ { print $2 }' /proc/$pid/status 2>/dev/null)
    echo $pid $1 $(ls /proc/$pid/fd 2>/dev/null | wc -l) $2
done"#;

type Usage = [u64; 3];

#[test]
fn the_service_stays_flat_and_accounts_for_every_event() {
    let minutes: u64 = std::env::var("SOAK_MINUTES").map_or(60, |it| it.parse().unwrap());
    let programs = [
        flooding(),
        optimized("crash.c").build(),
        ledger(Some(StockClient::latest())),
    ];
    let sandbox = Sandbox::enter();
    programs.iter().for_each(|it| drop(sandbox.copy(it)));
    let service = Service::start(BINARY, &sandbox, CONFIG);
    let mut receiver = None;
    let seconds = (60 * minutes).to_string();
    let args = [
        "--buffer",
        "8MiB",
        "--max-size",
        "32MiB",
        "sh",
        "-c",
        LOAD,
        &seconds,
    ];
    let session = service.record(FIRST_USER, "run", "soak", &args);

    let (start, mut usage) = (Instant::now(), BTreeMap::<u64, Vec<Usage>>::new());
    let mut rounds = 0;
    while !session
        .stdout()
        .contains(&format!("sent {seconds} million"))
    {
        assert!(session.is_running() && start.elapsed().as_secs() < 120 * minutes);
        receiver = (rounds % OUTAGE_PERIOD < OUTAGE_PERIOD - OUTAGE_ROUNDS)
            .then(|| receiver.take().unwrap_or_else(|| backend(&sandbox, &[])));
        come_and_go(&service, &session, rounds);
        rounds += 1;
        sleep(
            (start + Duration::from_secs(10) * rounds as u32)
                .saturating_duration_since(Instant::now()),
        );
        for line in service.shell(USAGE).lines() {
            let numbers = Vec::from_iter(line.split(' ').flat_map(str::parse::<u64>));
            if let [pid, kibibytes, descriptors, threads] = numbers[..] {
                usage
                    .entry(pid)
                    .or_default()
                    .push([kibibytes, descriptors, threads]);
            }
        }
    }
    File::create(sandbox.path("stop")).unwrap();
    session.send_line("");
    assert!(session.wait_within(5 * DEADLINE).status.success());

    let lasting = Vec::from_iter(usage.iter().filter(|(_, all)| all.len() + 1 >= rounds));
    let are_flat = Vec::from_iter(lasting.iter().map(|(pid, all)| is_flat(**pid, all)));
    let report = tracyd(&sandbox).report(&session.recording);
    let totals = Recording::open(File::open(&session.recording).unwrap())
        .unwrap()
        .totals();
    let crashes = std::fs::read(sandbox.path("crashed")).unwrap().len() as u64;
    println!("{rounds} rounds, {crashes} crashes, {totals:?}");
    println!(
        "in the file: {}, losses: {}",
        report["counts"], report["losses"]
    );

    let export = &service.json(0, &["status"])["export"];
    println!("exported: {export}");

    // The service, the crash monitor, the exporter, three sessions, and the relay of the flood.
    assert_eq!(are_flat, [true; 7]);
    assert!(export["delivered"].as_u64() > Some(rounds as u64));
    assert_eq!([&export["dropped"], &export["rejected"]], [0, 0]);
    assert_eq!(totals.zones, 60_000_000 * minutes);
    assert_eq!((totals.crashes, faults(&report)), (crashes, vec![]));
    let [kept, dropped] = [&report["counts"]["events"], &report["losses"]["history"]];
    assert_eq!(
        kept.as_u64().unwrap() + dropped.as_u64().unwrap(),
        totals.events
    );
    wait_for("the log to have every crash", || {
        (service
            .process
            .stderr()
            .matches("crashed: null pointer")
            .count() as u64
            == crashes)
            .then_some(())
    });
    assert!(!service.process.stderr().contains("its worker"));
}

/// A viewer, a program that a rule profiles, and a short session of another user.
fn come_and_go(service: &Service, session: &tracyd_test_support::Session, round: usize) {
    let protocol = tracyd_test_support::PROTOCOLS[round % 7];
    let mut viewer = StrictViewer::new(protocol)
        .counting()
        .connect(session.address);
    viewer.read_until(|model| model.counts.zones > 300_000);
    drop(viewer);
    let (program, pid) = service.spawn(SECOND_USER, "./ledger", &[]);
    let visit = match round % 3 {
        0 => vec!["attach", "--no-output", "-d", "1", &pid],
        1 => vec!["stacks", &pid],
        _ => vec!["crashes"],
    };
    Process::spawn(service.command(SECOND_USER, &service.binary).args(visit)).success();
    sleep(Duration::from_secs(1));
    program.send_line("");
    checked_rounds(&program);
    program.success();
}

/// Compares the upper quartiles of the last third and of the middle one. The first fills the buffers.
/// A median would jump between the two sizes of a worker that frees its caches now and then.
fn is_flat(pid: u64, all: &[Usage]) -> bool {
    let quartiles = |third: &[Usage]| -> Usage {
        std::array::from_fn(|index| {
            let mut values = Vec::from_iter(third.iter().map(|usage| usage[index]));
            values.sort();
            values[values.len() * 3 / 4]
        })
    };
    let thirds = Vec::from_iter(all.rchunks_exact(all.len() / 3).take(3).map(quartiles));
    println!("process {pid}: KiB, descriptors and threads of each third, latest first: {thirds:?}");
    let course = Vec::from_iter(all.chunks(6).map(|minute| quartiles(minute)[0]));
    println!("process {pid}: KiB by the minute: {course:?}");
    let slack = [thirds[1][0] / 20 + 1024, 4, 2];
    (0..3).all(|index| thirds[0][index] <= thirds[1][index] + slack[index])
}

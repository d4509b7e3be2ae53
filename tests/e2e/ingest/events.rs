//! What becomes of the events of real clients, at their limits and with their faults.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use tracyd_test_support::model::Model;
use tracyd_test_support::{Program, Sandbox, StockClient, StrictViewer, Tracyd};

use crate::helpers::clients::{cases, count, faults, flooding, lean, plain, replay};
use crate::helpers::processes::resident_kib;
use crate::helpers::profile::{start, text, tracyd};

/// Runs a shell line in which "$0", "$1" and so on are the programs.
fn run_shell(tracyd: &Tracyd, line: &str, programs: &[&Path]) -> PathBuf {
    let mut args = vec!["-c", line];
    args.extend(programs.iter().map(|program| program.to_str().unwrap()));
    tracyd.run(&[], "sh", &args).finish()
}

/// Returns by how many KiB tracyd and the program grew over the last two thirds.
fn flood(millions: u64) -> [u64; 2] {
    let sandbox = Sandbox::enter();
    let (program, seconds) = (flooding(), millions.to_string());
    let line = r#"echo pid $$; exec "$0" flood $1"#;
    let args = ["-c", line, text(&program), &seconds];
    let session = tracyd(&sandbox).run(&["--buffer", "1MiB"], "sh", &args);
    let pids = [
        session.pid(),
        session.wait_for_stdout("pid ").parse().unwrap(),
    ];
    let sent = |millions| format!("sent {millions} million");

    session.wait_for_stdout(&sent(millions / 3));
    let before = pids.map(resident_kib);
    let stalled = StrictViewer::new(83).counting().connect(session.address);
    session.wait_for_stdout(&sent(millions));
    let after = pids.map(resident_kib);

    let mut prompt = StrictViewer::new(83).counting().connect(session.address);
    prompt.read_until(|model| model.messages.iter().any(|it| *it.text == sent(millions)));
    drop(prompt);
    let viewer = stalled.finish_in_background();
    session.send_line("");
    let model = viewer.join().unwrap();
    // The sockets may hold all of a short flood.
    let is_told = (model.messages.iter()).any(|it| it.text.contains("left the history"));
    assert_eq!(is_told, model.counts.zones < millions * 1_000_000);
    let report = tracyd(&sandbox).report(&session.finish());
    assert_eq!(count(&report, "zones", "flood"), millions * 1_000_000);
    [0, 1].map(|index| after[index].saturating_sub(before[index]))
}

#[test]
fn a_flood_loses_nothing_beside_a_viewer_that_stops_reading() {
    let [tracyd, _] = flood(6);
    assert!(tracyd < 40_000, "{tracyd} KiB");
}

#[test]
#[ignore = "long: a minute and a half of a million zones a second"]
fn memory_levels_off_in_a_flood() {
    // Zones that piled up in the client would take 64 MB a second.
    let growth = flood(90);
    assert!(growth[0] < 40_000 && growth[1] < 200_000, "{growth:?} KiB");
}

#[test]
fn more_zone_names_than_a_viewer_takes_all_arrive() {
    let one = r#""$0" names 40000 a"#;
    for line in [one, r#""$0" names 20000 a & "$0" names 20000 b; wait"#] {
        let sandbox = Sandbox::enter();
        let tracyd = tracyd(&sandbox);
        let recording = run_shell(&tracyd, line, &[&plain()]);
        let report = tracyd.report(&recording);
        let rows = report["zones"].as_array().unwrap().iter();
        assert_eq!(
            rows.map(|it| it["count"].as_u64().unwrap()).sum::<u64>(),
            40_000
        );
        let model = replay(&tracyd, &recording);
        let names = BTreeSet::from_iter(model.zones().map(|zone| zone.name()));
        assert_eq!((model.counts.zones, names.len()), (40_000, 40_000));
    }
}

#[test]
fn a_fault_is_reported_at_its_place_and_against_its_client_only() {
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let line = r#""$0" misuse & echo $! >culprit; "$0" ticks 5; wait"#;
    let recording = run_shell(&tracyd, line, &[&plain()]);

    let report = tracyd.report(&recording);
    let culprit = std::fs::read_to_string(sandbox.path("culprit")).unwrap();
    for fault in report["faults"].as_array().unwrap() {
        assert_eq!(fault["pid"].to_string(), culprit.trim());
    }
    let source = std::fs::read_to_string(cases(StockClient::latest()).source()).unwrap();
    let line = source.lines().position(|it| it.contains("ends too late"));
    let place = format!("client_cases.cpp:{}", line.unwrap() + 1);
    let mut faults = faults(&report);
    faults.sort_by_key(|fault| fault.contains("free without an allocation"));
    assert!(
        matches!(faults[..], [order, free] if order.contains(&place) && free.contains("free")),
        "{faults:?}"
    );
    let model = replay(&tracyd, &recording);
    assert_eq!(
        model.zone_counts(),
        [("A", 3), ("B", 3), ("tick", 6)].into()
    );
    assert!(model.messages.iter().any(|it| it.text.contains(&place)));
}

/// Asserts that one track has all these zones, and samples in `function`, and switches.
fn assert_own_track(model: &Model, zone: &str, zones: usize, function: &str) {
    let mut tracks = model.threads.values();
    let track = tracks.find(|it| it.zones.iter().any(|it| it.name() == zone));
    let track = track.unwrap();
    assert_eq!(track.zones.len(), zones);
    assert!(track.zones.iter().all(|it| it.name() == zone));
    assert!(track.samples.iter().any(|it| it.stack.mentions(function)));
    // A virtual CPU that stalls for a whole sleep never switches.
    assert!(model.schedules[&track.id].runs.len() >= zones * 9 / 10);
}

/// Two programs whose strings and functions differ, at the same addresses.
fn twins() -> [PathBuf; 2] {
    ["left", "rite"].map(|name| {
        let (label, spin) = (format!("-DLABEL=\"{name}\""), format!("-DSPIN=spin_{name}"));
        let program = cases(StockClient::latest());
        program.flags(&["-no-pie", &label, &spin]).build()
    })
}

fn run_twins(line: &str) {
    let sandbox = Sandbox::enter();
    let (tracyd, [left, rite]) = (tracyd(&sandbox), twins());
    let model = replay(&tracyd, &run_shell(&tracyd, line, &[&left, &rite]));
    assert_own_track(&model, "left", 200, "spin_left");
    assert_own_track(&model, "rite", 200, "spin_rite");
}

#[test]
fn clients_with_overlapping_addresses_keep_their_own_names() {
    run_twins(r#""$0" ticks 200 & "$1" ticks 200; wait"#);
}

#[test]
fn clients_that_are_pid_1_of_their_own_namespaces_get_a_track_each() {
    run_twins(
        r#"for program in "$0" "$1"; do
            unshare -pnf --mount-proc sh -c 'ip link set lo up; exec "$0" ticks 200' "$program" &
        done; wait"#,
    );
}

/// Each zone ends in a sleep, so a switch out in that state must lie inside it.
fn assert_zones_hold_their_sleeps(program: PathBuf, zones: u32) {
    const SLEEPING: Option<u8> = Some(104);
    const TOLERANCE_NS: i64 = 10_000;
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let session = tracyd.run(&["-F", "10"], program, &["ticks", &zones.to_string()]);
    session.wait_within(Duration::from_millis(zones.into()) * 20 + Duration::from_secs(60));
    let model = replay(&tracyd, &session.finish());
    let track = model.threads.values().find(|it| !it.zones.is_empty());
    let track = track.unwrap();
    let (first, last) = (&track.zones[0], &track.zones[zones as usize - 1]);

    // A zone ends right after its thread is back, which shows an error in either direction.
    let mut margins = Vec::new();
    for runs in model.schedules[&track.id].runs.windows(2) {
        let (out, back) = (runs[0].time.end.unwrap(), runs[1].time.start);
        if runs[0].state == SLEEPING && first.time.start < out && Some(out) < last.time.end {
            let begun = (track.zones).partition_point(|it| it.time.start <= out + TOLERANCE_NS);
            let end = track.zones[begun - 1].time.end.unwrap();
            assert!(out <= end + TOLERANCE_NS, "{end} {runs:?}");
            margins.push(end - back);
        }
    }
    assert!(
        margins.len() >= zones as usize * 9 / 10,
        "{}",
        margins.len()
    );
    // Under load the kernel may not report that a thread is back. A wrong clock would move them all.
    let late = margins.iter().filter(|&&it| it < -TOLERANCE_NS).count();
    assert!(late <= margins.len() / 25, "{late}");
    for stretch in margins.chunks_exact(400) {
        let tightest = stretch.iter().map(|margin| margin.abs()).min().unwrap();
        assert!(tightest <= TOLERANCE_NS, "{tightest}");
    }
}

fn compare_clocks(zones: u32) {
    thread::scope(|scope| {
        for program in [plain(), lean()] {
            scope.spawn(move || assert_zones_hold_their_sleeps(program, zones));
        }
    });
}

#[test]
fn switches_lie_inside_their_zones_on_either_timer() {
    compare_clocks(500);
}

#[test]
#[ignore = "long: drift takes minutes to show"]
fn switches_lie_inside_their_zones_for_minutes() {
    compare_clocks(60_000);
}

#[test]
fn gpu_zones_with_allocated_locations_are_grouped_by_content() {
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let recording = tracyd.run(&[], plain(), &["gpu-names"]).finish();
    let report = tracyd.report(&recording);
    assert_eq!(report["gpu_zones"].as_array().unwrap().len(), 81);
    assert_eq!(count(&report, "gpu_zones", "pass 0"), 17);
    let model = replay(&tracyd, &recording);
    let used = model.locations.iter().filter(|it| it.gpu_zones > 0);
    assert_eq!((used.count(), model.counts.gpu_zones), (81, 1303));
}

#[test]
fn gpu_times_may_come_in_any_order_or_never() {
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let recording = tracyd.run(&[], plain(), &["gpu-queues"]).finish();
    let model = replay(&tracyd, &recording);
    for queue in ["graphics", "compute", "transfer"] {
        let zones = model.gpu_context(queue).zones.iter();
        let durations = zones.map(|zone| zone.gpu_time.unwrap().duration());
        assert_eq!(Vec::from_iter(durations), [100; 9]);
    }
    let report = tracyd.report(&recording);
    let is_missing = |fault: &&str| fault.contains("GPU time never arrived");
    assert_eq!(faults(&report).into_iter().filter(is_missing).count(), 3);
}

fn plugin() -> String {
    let flags = StockClient::latest().compile_flags();
    let plugin = Program::new("client_plugin.cpp").flags(&["-shared", "-fPIC", "-fno-gnu-unique"]);
    let plugin = plugin.flags(&Vec::from_iter(flags.iter().map(String::as_str)));
    plugin.build().to_str().unwrap().to_owned()
}

#[test]
fn a_zone_of_a_plugin_that_is_gone_keeps_its_times() {
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let program = start(&sandbox, &plain(), &["plugin", &plugin(), "1"]);
    let session = tracyd.attach(&[], &[program.pid()]);
    session.wait_for_stderr("uses it up");
    program.send_line("");
    program.success();

    let model = replay(&tracyd, &session.finish());
    let zone = model.zones().next().unwrap();
    assert!(zone.name().contains("[unknown name"), "{zone:?}");
    assert!(zone.time.duration() >= 1_000_000);
}

#[test]
fn unloading_plugins_at_any_moment_does_not_crash_the_program() {
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let session = tracyd.run(&[], plain(), &["plugin", &plugin(), "40"]);
    session.send_line("");
    let model = replay(&tracyd, &session.finish());
    assert_eq!(model.zones().filter(|it| it.name() != "tick").count(), 40);
}

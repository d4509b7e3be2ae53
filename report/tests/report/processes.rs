//! Sessions of several processes.

use super::*;

fn main_thread(session: &Session, pid: u32, name: &str) -> ThreadId {
    let (recording, name) = (&session.recording, std::sync::Arc::<str>::from(name));
    let process = recording.add_process(Process::new(pid, name.clone()));
    let (tid, kind) = (pid, ThreadKind::Profiled);
    recording.add_thread(Thread {
        process,
        tid,
        name,
        kind,
    })
}

#[test]
#[rustfmt::skip]
fn a_few_processes_are_apart_and_a_crowd_of_one_name_is_together() {
    let session = Session::new(1 << 20);
    let mut lane = session.recording.lane(Source::Kernel);
    let stack = session.stack(&mut lane, &[(1, &["work"])], StackEnd::Complete);
    let crowd = (100..120).map(|pid| (pid, "cc", if pid == 110 { 30 } else { 1 }));
    for (pid, name, count) in [(10, "server", 2), (11, "server", 40)].into_iter().chain(crowd) {
        let thread = main_thread(&session, pid, name);
        push_all(&mut lane, vec![Event::cpu_sample(1, thread, stack, None); count]);
    }

    let keys = ["process", "pid", "process_count", "self_samples"];
    assert_eq!(columns(&session.report()["functions"], &keys), json!([
        ["server", 11, 1, 40], ["cc", 110, 1, 30], ["cc", 0, 18, 18], ["server", 10, 1, 2], ["cc", 100, 1, 1],
    ]));
    assert_eq!(Vec::from_iter(folded(&session.recording).lines()), [
        "server (server 10);work 2", "server (server 11);work 40",
        "cc (cc 100);work 1", "cc (cc, 18 processes);work 18", "cc (cc 110);work 30",
    ]);
    let page = Report::of(&session.recording).text(false);
    assert!(page.contains("19.8%  cc, 18 processes  work\n"), "{page}");
}

#[test]
#[rustfmt::skip]
fn a_zone_has_figures_for_each_process_and_for_all() {
    let session = Session::new(1 << 20);
    let mut lane = session.client();
    let location = place(&mut lane, "tick", 1);
    for (pid, count, length) in [(10, 3, 100), (11, 2000, 10), (12, 1500, 40)] {
        let thread = main_thread(&session, pid, "server");
        push_all(&mut lane, (0..count).flat_map(|index| [
            begin(index * 100, thread, location), Event::ZoneEnd { time: index * 100 + length, thread },
        ]));
    }

    let (report, keys) = (session.report(), ["count", "total_ns", "min_ns", "p50_ns", "p90_ns", "max_ns"]);
    assert_eq!(columns(&report["zones"], &keys), json!([[3503, 80_300, 10, 10, 40, 100]]));
    assert_eq!(columns(&report["zones"][0]["processes"], &["pid", "count", "p50_ns"]), json!([
        [12, 1500, 40], [11, 2000, 10], [10, 3, 100],
    ]));
    let page = Report::of(&session.recording).text(false);
    assert!(page.contains("100 ns  server 10  tick\n"), "{page}");
}

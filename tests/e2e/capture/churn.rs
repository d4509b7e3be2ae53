//! Programs that start threads and processes by the thousand.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use serde_json::Value;
use tracyd_test_support::{Process, Sandbox, Session, StrictViewer, wait_for};

use crate::helpers::profile::{BINARY, Profile, optimized, start, text, tracyd};

/// The number that a thread of the program took for its name.
fn number(name: &str) -> Option<usize> {
    name.strip_prefix('n')?.parse().ok()
}

/// Has a deadline for each hundred, since all together may take minutes on a busy machine.
fn wait_until_passed(program: &Process, count: usize) {
    for number in (0..count).step_by(100) {
        program.wait_for_stdout(&format!("passed {number}."));
    }
}

/// Lets the program end, and returns how many threads or children it had.
fn let_end(program: &Process) -> usize {
    let count = program.wait_for_stdout("done ").parse().unwrap();
    program.send_line("");
    count
}

#[track_caller]
fn assert_each_is_named(report: &Value, count: usize) {
    let threads = report["threads"].as_array().unwrap();
    let numbers = Vec::from_iter(threads.iter().filter_map(|it| number(it["name"].as_str()?)));
    let distinct = BTreeSet::from_iter(&numbers);
    assert_eq!(
        (numbers.len(), distinct.len()),
        (count, count),
        "{}",
        report["losses"]
    );
}

/// The samples of each numbered thread that reach from `function` to its entry point.
fn samples_in(profile: &Profile, function: &str) -> BTreeMap<usize, u64> {
    let mut samples = BTreeMap::new();
    for stack in profile.stacks.iter().filter(|it| it.has(function)) {
        if let Some(number) = number(&stack.thread).filter(|_| !stack.frames[0].starts_with("[no "))
        {
            *samples.entry(number).or_default() += stack.count;
        }
    }
    samples
}

fn brief_threads(count: usize) {
    let program = optimized("churn.c").build();
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let session = tracyd.run(&[], program, &["brief", &count.to_string()]);
    // A viewer has one deadline for its whole stream.
    wait_until_passed(&session, count.saturating_sub(2000));
    let live = StrictViewer::new(83)
        .connect(session.address)
        .finish_in_background();
    wait_until_passed(&session, count);
    let_end(&session);
    let recording = session.finish();
    assert_each_is_named(&tracyd.report(&recording), count);

    let replay = tracyd.replay(&recording);
    let replayed = StrictViewer::new(83).connect(replay.address).finish();
    for model in [live.join().unwrap(), replayed] {
        assert!(model.threads.len().max(model.schedules.len()) <= u16::MAX.into());
        let schedules = model.schedules.values();
        let own = schedules.filter(|it| it.pid == Some(model.welcome.pid));
        let names = own.map(|it| &*it.thread_name);
        let named = BTreeSet::from_iter(names.filter_map(number)).len();
        // The main thread has one of the 60,000 tracks.
        assert_eq!(named, count.min(59_999));
        let notice = format!("{} threads share tracks", count - named);
        let is_told = model.messages.iter().any(|it| it.text.contains(&notice));
        assert_eq!(is_told, named < count, "{:?}", model.messages);
    }
}

#[test]
fn each_brief_thread_has_its_name() {
    brief_threads(2000);
}

#[test]
#[ignore = "long: 70,000 threads"]
fn more_brief_threads_than_a_viewer_can_number_have_their_names() {
    brief_threads(70_000);
}

fn crowd(early: usize) {
    let program = optimized("churn.c").build();
    let sandbox = Sandbox::enter();
    let process = start(&sandbox, &program, &["crowd", &early.to_string()]);
    let recording = sandbox.path("crowd.tracyd");
    // Enough for what tracyd opens for each CPU, and for nothing that it would for each thread.
    let descriptors = 92 + 8 * std::thread::available_parallelism().unwrap().get();
    let mut command = sandbox.command("prlimit");
    command.args([
        &format!("--nofile={descriptors}"),
        "--memlock=65536",
        BINARY,
    ]);
    command.args(["attach", "-o", text(&recording), &process.pid().to_string()]);
    let session = Session::start(&mut command, recording);
    process.send_line("");
    wait_until_passed(&process, early);
    let count = let_end(&process);
    assert!(count > early, "no thread started during the attach");
    let profile = Profile::read(&tracyd(&sandbox), session.finish());
    assert_each_is_named(&profile.report, count);
    let sampled = samples_in(&profile, "wait_and_work").len();
    // A thread that keeps losing its CPU can slip between all the ticks.
    assert!(
        sampled * 100 >= count * 97,
        "{sampled} of {count} have samples"
    );
    let threads = profile.report["threads"].as_array().unwrap();
    let unseen = Vec::from_iter(threads.iter().filter(|it| it["running_ns"] == 0));
    assert!(unseen.is_empty(), "{unseen:?}");
}

#[test]
fn attach_covers_a_growing_crowd_of_threads_under_low_limits() {
    crowd(100);
}

#[test]
#[ignore = "long: 5,000 threads"]
fn attach_covers_five_thousand_threads_under_low_limits() {
    crowd(5000);
}

/// Counts a process's open descriptors, and its anonymous memory in KiB.
fn footprint(process: &Process) -> (usize, u64) {
    let pid = process.pid();
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let memory = status
        .lines()
        .find_map(|line| line.strip_prefix("RssAnon:"));
    let memory = memory.unwrap().split_whitespace().next().unwrap();
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count();
    (descriptors, memory.parse().unwrap())
}

fn short_children(count: usize) {
    let program = optimized("churn.c").build();
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let session = tracyd.run(
        &["--buffer", "4MiB"],
        program,
        &["children", &count.to_string()],
    );
    wait_until_passed(&session, count / 4 + 100);
    let warm = footprint(&session);
    wait_until_passed(&session, count);
    session.wait_for_stdout("done");
    // The slack is for the children that were alive, and for the buffer and the file's reserve.
    let end = wait_for("the children's descriptors to close", || {
        Some(footprint(&session)).filter(|end| end.0 <= warm.0 + 16)
    });
    let_end(&session);
    let profile = Profile::read(&tracyd, session.finish());
    assert!(
        count < 1000 || end.1 <= warm.1 + (8 << 10),
        "from {warm:?} to {end:?}"
    );

    assert_each_is_named(&profile.report, count);
    let samples = samples_in(&profile, "work_as_child");
    let tenth = count / 10;
    for children in [0..tenth, count - tenth..count] {
        let total: u64 = samples.range(children.clone()).map(|(_, it)| it).sum();
        assert!(total >= 2 * tenth as u64, "{total} samples in {children:?}");
    }
}

#[test]
fn short_children_are_profiled_from_first_to_last() {
    short_children(300);
}

#[test]
#[ignore = "long: 30 s of 200 processes a second"]
fn thousands_of_short_children_leave_memory_and_descriptors_flat() {
    short_children(6000);
}

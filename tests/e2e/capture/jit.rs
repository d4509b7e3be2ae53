//! Generated code has the name of the function that was at its address at the time.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::PathBuf;

use nix::sys::signal::Signal;
use tracyd_recording::*;
use tracyd_test_support::{Sandbox, Session, StrictViewer, few_samples};

use crate::helpers::profile::{Profile, optimized, start, text, tracyd};
use crate::helpers::refusals::assert_refused;
use crate::helpers::sources::frames_of;

/// What stands for a frame without a name.
const NONE: &str = "[anonymous]";

fn program() -> PathBuf {
    optimized("jit_steps.c").build()
}

fn words(steps: &str) -> Vec<&str> {
    steps.split_whitespace().collect()
}

#[track_caller]
fn assert_names(sandbox: &Sandbox, session: &Session, expected: &[&str]) {
    assert_names_in(&Profile::read(&tracyd(sandbox), session.finish()), expected);
}

/// The samples of each run have the name that `expected` gives it, except around its edges.
#[track_caller]
fn assert_names_in(profile: &Profile, expected: &[&str]) {
    for (run, &name) in expected.iter().enumerate() {
        let mut counts = BTreeMap::new();
        for stack in &profile.stacks {
            let callee = stack
                .frames
                .iter()
                .filter(|it| *it != "[by frame pointers]")
                .skip_while(|it| **it != format!("run_{run}"));
            if let Some(callee) = callee.take(2).nth(1) {
                *counts.entry(callee.split('+').next().unwrap()).or_default() += stack.count;
            }
        }
        let (right, total) = (counts.get(name).copied(), counts.values().sum::<u64>());
        assert!(
            total > few_samples(50) && right.unwrap_or(0) * 10 >= total * 9,
            "run {run} should be {name}: {counts:?}"
        );
    }
}

#[track_caller]
fn assert_run(steps: &str, expected: &[&str]) {
    let sandbox = Sandbox::enter();
    let session = tracyd(&sandbox).run(&[], program(), &words(steps));
    assert_names(&sandbox, &session, expected);
}

#[test]
fn a_reused_address_has_the_name_of_its_time() {
    assert_run(
        "list 0 old run 0 list 0 new run 0 run 1 list 1 late list 0 old run 0",
        &["old", "new", "late", "old"],
    );
}

#[test]
fn a_function_keeps_its_frames_while_others_change() {
    let sandbox = Sandbox::enter();
    let steps = "list 0 stays run 0 list 1 a run 0 list 1 b run 0 truncate list 0 stays run 0";
    let session = tracyd(&sandbox).run(&[], program(), &words(steps));
    assert_names(&sandbox, &session, &["stays"; 4]);
    let recording = Recording::open(File::open(&session.recording).unwrap()).unwrap();
    let is_named = |id| {
        let symbol = recording.symbol(id).unwrap_or_default();
        symbol.frames.iter().any(|it| &*it.function == "stays")
    };
    let frames = recording.frames().into_iter().filter(|it| is_named(it.0));
    let offsets = Vec::from_iter(frames.map(|(_, frame)| frame.offset));
    assert!(
        offsets.iter().all(|it| it.abs_diff(offsets[0]) < 64),
        "{offsets:x?}"
    );
}

#[test]
fn a_map_may_be_rewritten_to_any_size_replaced_or_removed() {
    assert_run(
        "list 0 first many 20 run 0 \
         truncate list 0 equal many 20 run 0 \
         truncate list 0 grown many 20 list 1 more run 0 \
         truncate list 0 shrunk run 0 \
         aside list 0 renamed rename run 0 \
         remove list 0 removed run 0",
        &["first", "equal", "grown", "shrunk", "renamed", "removed"],
    );
}

#[test]
fn names_are_right_when_capture_runs_behind() {
    let sandbox = Sandbox::enter();
    let steps = "wait list 0 old run 0 wait run 0 list 0 new run 0 wait";
    let process = start(&sandbox, &program(), &words(steps));
    let session = tracyd(&sandbox).attach(&[], &[process.pid()]);
    process.send_line("");
    process.wait_for_stdout("ready 1");
    session.signal(Signal::SIGSTOP);
    process.send_line("");
    process.wait_for_stdout("ready 3");
    session.signal(Signal::SIGCONT);
    process.send_line("");
    assert_names(&sandbox, &session, &["old", "old", "new"]);
}

#[test]
fn attaching_gets_the_latest_of_all_earlier_lines() {
    let sandbox = Sandbox::enter();
    let steps = "list 0 gone list 1 oldest many 50000 list 0 current many 1 wait run 0 run 1";
    let process = start(&sandbox, &program(), &words(steps));
    let session = tracyd(&sandbox).attach(&[], &[process.pid()]);
    process.send_line("");
    assert_names(&sandbox, &session, &["current", "oldest"]);
}

#[test]
fn the_lines_of_an_earlier_program_are_not_believed() {
    let cases: [(&str, &[&str]); 3] = [
        ("run 0", &[NONE]),
        ("list 1 a list 2 b run 0 run 1 run 2", &[NONE, "a", "b"]),
        ("truncate list 1 a list 2 b run 0 run 1", &[NONE, "a"]),
    ];
    for (steps, expected) in cases {
        let (sandbox, program) = (Sandbox::enter(), program());
        let script = format!(
            "echo 10000000 40 stale > /tmp/perf-$$.map; echo ready; read _; sleep 0.1; exec $0 {steps}"
        );
        let process = start(&sandbox, "sh".as_ref(), &["-c", &script, text(&program)]);
        let session = tracyd(&sandbox).attach(&[], &[process.pid()]);
        process.send_line("");
        assert_names(&sandbox, &session, expected);
    }
}

#[test]
fn an_exec_starts_the_map_anew() {
    assert_run(
        "list 0 before run 0 exec list 1 a list 2 b run 0 run 1",
        &["before", NONE, "a"],
    );
}

#[test]
fn a_forked_child_has_its_parents_code_as_it_was_and_a_map_of_its_own() {
    let sandbox = Sandbox::enter();
    let steps = "list 0 inherited list 1 replaced run 0 fork run 0 list 1 childs run 1 exit \
                 run 0 list 0 parents run 0 wait";
    let mut session = tracyd(&sandbox).run(&[], program(), &words(steps));
    session.wait_for_stdout("ready 5");
    session.close_stdin();
    assert_names(
        &sandbox,
        &session,
        &["inherited", "inherited", "childs", "inherited", "parents"],
    );
}

#[test]
fn a_live_viewer_shows_jit_functions_by_the_time_and_by_process() {
    let sandbox = Sandbox::enter();
    let steps = "list 0 old run 0 list 0 new run 0 fork run 0 exit wait";
    let steps = Vec::from_iter(steps.split(' '));
    let mut session = tracyd(&sandbox).run(&[], optimized("jit_steps.c").build(), &steps);
    let mut viewer = StrictViewer::new(76).connect(session.address);
    viewer.read_until(|model| model.samples().any(|it| it.stack.mentions("new")));
    session.close_stdin();
    let model = viewer.finish();
    let mut times = BTreeMap::new();
    for (path, ns) in model.flame_graph() {
        let is_child = path[0].name.starts_with("jit_steps (");
        *times
            .entry((is_child, path[path.len() - 1].name.clone()))
            .or_insert(0) += ns;
    }
    // Each run takes 150 ms by the program's own clock.
    for (is_child, function) in [(false, "old"), (false, "new"), (true, "new")] {
        let ms = times[&(is_child, function.into())] / 1_000_000;
        assert!((100..200).contains(&ms), "{times:?}");
    }
}

#[test]
fn a_jitdump_names_reused_and_moved_code_on_either_clock() {
    let steps = "load 0 old run 0 load 0 new run 0 move 0 1 run 1 run 0";
    for clock in ["monotonic", "cycles", "wrong"] {
        assert_run(
            &format!("dump {clock} {steps}"),
            &["old", "new", "new", NONE],
        );
    }
}

#[test]
fn a_jitdumps_own_times_hold_when_tracyd_reads_it_late() {
    // In its container, the program has another pid, and a clock that is a day ahead of tracyd's.
    for clock in ["monotonic", "cycles"] {
        let (sandbox, program) = (Sandbox::enter(), program());
        let steps = format!(
            "dump {clock} load 0 gone load 0 old wait run 0 load 0 new run 0 load 0 last run 0 wait"
        );
        let container = [
            "--pid",
            "--time",
            "--monotonic=86400",
            "--fork",
            "--kill-child",
            text(&program),
        ];
        let process = start(
            &sandbox,
            "unshare".as_ref(),
            &[&container[..], &words(&steps)].concat(),
        );
        let session = tracyd(&sandbox).attach(&[], &[process.pid()]);
        session.signal(Signal::SIGSTOP);
        process.send_line("");
        process.wait_for_stdout("ready 3");
        session.signal(Signal::SIGCONT);
        process.send_line("");
        assert_names(&sandbox, &session, &["old", "new", "last"]);
    }
}

#[test]
fn a_record_that_comes_late_leaves_no_wrong_name() {
    // The frames of slot 1 stand for two functions by the time that its second record comes.
    assert_run(
        "dump monotonic load 0 idle load 1 busy run 1 hold load 0 late load 1 other run 0 run 1 flush run 1",
        &[NONE, "late", NONE, "other"],
    );
}

#[test]
fn a_jitdump_gives_lines_and_a_map_names_the_rest() {
    let sandbox = Sandbox::enter();
    let steps = "dump monotonic load 0 dumped list 0 hidden list 1 listed run 0 run 1";
    let session = tracyd(&sandbox).run(&[], program(), &words(steps));
    assert_names(&sandbox, &session, &["dumped", "listed"]);
    let frames = frames_of(&session.recording, "dumped");
    // A sample may catch the first or the last instructions, which have lines of their own.
    let in_loop = frames.iter().filter(|it| it.line == 20).count();
    let is_right = |it: &SourceFrame| &*it.file == "dumped.src" && [10, 20, 30].contains(&it.line);
    assert!(
        (1..=2).contains(&in_loop) && frames.iter().all(is_right),
        "{frames:?}"
    );
}

#[test]
fn symbolize_takes_a_later_map_and_the_recording_shows_no_address() {
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let session = tracyd.run(&[], program(), &words("run 0 run 1"));
    let recording = session.finish();
    assert!(session.stderr().contains("write a perf map or a jitdump"));
    let opened = Recording::open(File::open(&recording).unwrap()).unwrap();
    for (_, frame) in opened.frames() {
        let known = format!("{frame:x?} {:x?}", opened.module(frame.module));
        // These are the address of the program's code, and that of offset 0 in its module.
        let is_secret = |word| ["10000000", "ffff000010000000"].contains(&word);
        assert!(!known.split([' ', ',']).any(is_secret), "{known}");
    }

    let symbolize = |name: &str| {
        // Nothing tells which of its two functions slot 1 had when it ran.
        let lines = "10000000 40 only\n10000040 40 first\n10000040 40 second\n";
        std::fs::write(sandbox.path(name), lines).unwrap();
        tracyd.output(&[
            "symbolize",
            text(&recording),
            "-o",
            "named",
            "--perf-map",
            name,
        ])
    };
    assert_refused(
        &symbolize("perf-1.map"),
        &["perf-PID.map", &opened.info().pid.to_string()],
    );
    assert!(symbolize("any name").status.success());
    assert_names_in(
        &Profile::read(&tracyd, sandbox.path("named")),
        &["only", NONE],
    );
}

#[test]
fn code_without_a_name_has_one_row_for_its_mapping() {
    let sandbox = Sandbox::enter();
    let session = tracyd(&sandbox).run(&[], program(), &words("run 0 run 1 run 2"));
    let report = Profile::read(&tracyd(&sandbox), session.finish()).report;
    let (function, module) = (&report["functions"][0], &report["modules"][0]);
    assert!(
        function["function"].as_str().unwrap().starts_with(NONE),
        "{function}"
    );
    assert_eq!(
        (&module["name"], &module["self_samples"]),
        (&NONE.into(), &function["self_samples"])
    );
}

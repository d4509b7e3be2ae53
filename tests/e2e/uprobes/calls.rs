//! Every call is one zone, however it ends and on whatever stack it runs.

use tracyd_test_support::{Process, Program, Sandbox, StrictViewer};

use crate::helpers::profile::{optimized, tracyd};
use crate::helpers::timed::{ROUNDS, assert_whole, figure, run_mode, timed_calls, zone, zone_at};

const NAP_NS: u64 = 2_000_000;

#[test]
fn methods_give_nested_zones_and_frames_whose_times_are_the_programs_own() {
    let (program, sandbox) = (timed_calls(), Sandbox::enter());
    let tracyd = tracyd(&sandbox);
    let options = [
        "--zone-at",
        "physics::*",
        "--zone-at",
        "main",
        "--frame-at",
        "Game::tick",
    ];
    let session = tracyd.run(&options, program, &["game"]);
    let mut viewer = StrictViewer::new(83).connect(session.address);
    viewer.read_until(|model| !model.frame_marks().is_empty());
    let (model, report) = (viewer.finish(), tracyd.report(&session.finish()));

    let (step, collide) = ("physics::World::step", "physics::World::collide");
    assert_whole(
        &report,
        &[("main", 1), (step, ROUNDS), (collide, 2 * ROUNDS)],
    );
    assert_eq!(report["counts"]["frames"], ROUNDS);
    let [main, step, collide] = ["main", step, collide].map(|name| zone(&report, name));
    assert!(figure(collide, "min_ns") >= NAP_NS);
    assert_eq!(
        figure(step, "self_ns"),
        figure(step, "total_ns") - figure(collide, "total_ns")
    );
    let own_ns: u64 = session.wait_for_stdout("took ").parse().unwrap();
    assert!(
        (own_ns..own_ns * 11 / 10).contains(&figure(main, "total_ns")),
        "{main} {own_ns}"
    );

    assert_eq!(model.frame_marks().len() as u64, ROUNDS);
    let shown = model.zones_named("physics::World::collide");
    assert_eq!(shown.len() as u64, 2 * ROUNDS);
    let location = &shown[0].location;
    assert_eq!(location.function(), "physics::World::collide(int)");
    let source = std::fs::read_to_string(location.file()).unwrap();
    assert!(
        source
            .lines()
            .nth(location.line() as usize - 1)
            .unwrap()
            .contains("void collide")
    );
}

#[test]
fn recursion_gives_one_zone_for_each_depth() {
    assert_whole(
        &run_mode("recursion", &["recurse"]).0,
        &[("recurse", 5 * ROUNDS)],
    );
}

#[test]
fn a_tail_call_ends_its_caller() {
    let (report, _) = run_mode("tail", &["*tail_caller", "leaf"]);
    let counts = [
        ("tail_caller", ROUNDS),
        ("indirect_tail_caller", ROUNDS),
        ("leaf", 2 * ROUNDS),
    ];
    assert_whole(&report, &counts);
    let (_, said) = run_mode("tail", &["tail_caller"]);
    assert!(
        said.contains("tail_caller can end with a tail call to leaf"),
        "{said}"
    );
}

#[test]
fn exceptions_and_longjmp_end_the_zones_that_they_leave() {
    for (mode, inner) in [("exceptions", "thrower"), ("longjmp", "jumper")] {
        let (report, _) = run_mode(mode, &[inner, "passed_through", "leaf"]);
        assert_whole(
            &report,
            &[
                (inner, ROUNDS),
                ("passed_through", ROUNDS),
                ("leaf", ROUNDS),
            ],
        );
        // The later call runs deeper than those that were left, and must not lie within them.
        let inner = zone(&report, inner);
        assert_eq!(inner["self_ns"], inner["total_ns"]);
        assert!(figure(inner, "min_ns") >= NAP_NS, "{inner}");
    }
}

#[test]
fn rusts_panics_end_the_zones_that_they_leave() {
    let program = Program::new("timed_calls.rs").flags(&["-O"]).build();
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let session = tracyd.run(&zone_at(&["timed_calls::jobs::*"]), program, &[]);
    let report = tracyd.report(&session.finish());
    assert_eq!(session.stdout(), "20 panics\n");
    assert_whole(
        &report,
        &[
            ("timed_calls::jobs::outer", ROUNDS),
            ("timed_calls::jobs::inner", ROUNDS),
        ],
    );
}

#[test]
fn calls_on_interleaved_fibers_nest_on_their_own_stacks() {
    let (program, sandbox) = (timed_calls(), Sandbox::enter());
    let tracyd = tracyd(&sandbox);
    let recording = tracyd
        .run(&zone_at(&["fiber_job", "yielder"]), program, &["fibers"])
        .finish();
    let report = tracyd.report(&recording);
    // Each of two threads leaves its three fibers in the middle of a job. The second thread's
    // fibers never end either.
    let (job, yielder) = (zone(&report, "fiber_job"), zone(&report, "yielder"));
    assert_eq!(
        [job, yielder].map(|it| figure(it, "count")),
        [6 * ROUNDS, 12 * ROUNDS]
    );
    assert_eq!([job, yielder].map(|it| figure(it, "partial")), [6, 6]);
    assert_eq!(
        figure(job, "self_ns"),
        figure(job, "total_ns") - figure(yielder, "total_ns"),
        "{job} {yielder}"
    );
    let model = StrictViewer::new(83)
        .connect(tracyd.replay(&recording).address)
        .finish();
    assert_eq!(model.zones_named("yielder").len() as u64, 12 * ROUNDS);
}

#[test]
fn goroutines_keep_their_zones_while_their_stacks_move_and_they_panic() {
    let sandbox = Sandbox::enter();
    let mut go = sandbox.command("go");
    go.args(["build", "-ldflags=-s -w", "-o", "server"])
        .env("GOCACHE", sandbox.path("cache"));
    Process::spawn(go.arg(Program::new("timed_calls.go").source())).success();
    let tracyd = tracyd(&sandbox);
    let names = ["main.(*Server).handle", "main.grow", "main.fail"];
    let recording = tracyd.run(&zone_at(&names), "./server", &[]).finish();
    let report = tracyd.report(&recording);
    assert_whole(&report, &[(names[0], 40), (names[1], 120), (names[2], 40)]);
    assert!(figure(zone(&report, names[1]), "min_ns") >= 30_000_000);
    let model = StrictViewer::new(83)
        .connect(tracyd.replay(&recording).address)
        .finish();
    assert_eq!(model.zones().count(), 200);
}

#[test]
fn each_thread_has_its_own_calls() {
    assert_whole(&run_mode("threads", &["leaf"]).0, &[("leaf", 2 * ROUNDS)]);
}

#[test]
fn a_forked_child_is_timed_from_its_first_instruction() {
    let (report, _) = run_mode("forks", &["leaf"]);
    assert_whole(&report, &[("leaf", ROUNDS)]);
    let groups = zone(&report, "leaf")["processes"]
        .as_array()
        .unwrap()
        .iter();
    assert_eq!(
        groups.map(|it| figure(it, "process_count")).sum::<u64>(),
        ROUNDS
    );
}

#[test]
fn a_static_program_is_timed_through_longjmp() {
    let program = optimized("timed_calls.cpp").flags(&["-static"]).build();
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let recording = tracyd
        .run(&zone_at(&["jumper"]), program, &["longjmp"])
        .finish();
    assert_whole(&tracyd.report(&recording), &[("jumper", ROUNDS)]);
}

#[test]
fn a_crash_names_the_probed_zones_that_were_open() {
    let (program, sandbox) = (timed_calls(), Sandbox::enter());
    let tracyd = tracyd(&sandbox);
    let session = tracyd.run(
        &zone_at(&["passed_through", "doomed", "leaf"]),
        program,
        &["crash"],
    );
    assert_eq!(session.wait().status.code(), Some(139));
    let zones = &tracyd.report(&session.recording)["crashes"][0]["threads"][0]["zones"];
    assert_eq!(*zones, serde_json::json!(["doomed", "passed_through"]));
}

#[test]
fn a_program_behind_a_slow_launcher_is_timed_from_its_first_instruction() {
    let (program, sandbox) = (timed_calls(), Sandbox::enter());
    let tracyd = tracyd(&sandbox);
    let session = tracyd.run(
        &zone_at(&["main", "recurse"]),
        "sh",
        &[
            "-c",
            "sleep 2; exec $0 recursion",
            program.to_str().unwrap(),
        ],
    );
    assert_whole(
        &tracyd.report(&session.finish()),
        &[("main", 1), ("recurse", 5 * ROUNDS)],
    );
}

//! `--event`.

use std::path::Path;

use tracyd_test_support::Sandbox;

use crate::helpers::memory::*;
use crate::helpers::profile::{text, tracyd};

#[test]
fn software_events_clocks_and_tracepoints_have_their_counts_and_stacks() {
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let events = [
        "page-faults",
        "minor-faults/100",
        "cs",
        "syscalls:sys_enter_munmap",
        "task-clock",
    ];
    let options = events.map(|it| ["--event", it]).concat();
    let recording = tracyd
        .run(
            &options,
            plain_memory_program(),
            &["churn_mapped", "slowly"],
        )
        .finish();
    let weighed = |name| Weighed::by(&tracyd, &recording, &["--event", name]);
    let process = &tracyd.report(&recording)["processes"][0];
    let faults = process["faults"].as_u64().unwrap();
    assert_near(weighed("faults").total(), faults, "adaptive");
    // Each CPU may end within a period. That matters where huge pages make the faults few.
    let unfinished = 100 * std::thread::available_parallelism().unwrap().get() as u64;
    let counted = weighed("minor-faults").total();
    assert!(
        counted.abs_diff(faults) <= unfinished.max(faults / 10),
        "{counted} for {faults}"
    );
    assert!(
        weighed("minor-faults")
            .0
            .iter()
            .all(|it| it.count % 100 == 0)
    );
    assert!((16..32).contains(&weighed("context-switches").of("slowly")));
    let calls = weighed("syscalls:sys_enter_munmap");
    assert_eq!(calls.of("churn_mapped"), 16, "{calls:?}");
    let (clock, cpu_ns) = (
        weighed("task-clock").total(),
        process["cpu_ns"].as_u64().unwrap(),
    );
    assert!(
        clock > cpu_ns / 3 && clock < cpu_ns * 3,
        "{clock} for {cpu_ns}"
    );

    let refusal = tracyd.output(&["report", "--event", "cycles", text(&recording)]);
    assert!(
        refusal
            .stderr
            .contains("there are: context-switches, minor-faults"),
        "{refusal:?}"
    );
}

#[test]
fn an_event_that_the_machine_lacks_is_refused_before_the_program_starts() {
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let run = |event| tracyd.output(&["run", "--no-output", "--event", event, "touch", "started"]);
    let doctor = tracyd.output(&["doctor"]).stdout;
    assert!(
        doctor.contains("software events: cpu-clock, task-clock, page-faults"),
        "{doctor}"
    );
    let mut refusals = vec![
        ("sched:no_such", "no such tracepoint"),
        ("cykles", "perf's names"),
        ("cpu-clock/5", "at least"),
    ];
    if doctor.contains("hardware counters: this machine has none") {
        refusals.push(("cycles", "no such counter"));
    }
    for (event, reason) in refusals {
        let output = run(event);
        assert!(
            !output.status.success() && output.stderr.contains(reason),
            "{output:?}"
        );
        assert!(!Path::exists(&sandbox.path("started")));
    }
}

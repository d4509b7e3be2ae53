//! Growth and usage, which every session records.

use std::fs;

use tracyd_test_support::{Sandbox, Service, past_the_start};

use crate::helpers::clients::replay;
use crate::helpers::memory::*;
use crate::helpers::perf_only::run_as_user;
use crate::helpers::profile::{BINARY, text, tracyd};
use crate::helpers::users::FIRST_USER;

/// A figure of `/proc/PID/status`, in bytes.
fn status_bytes(status: &str, key: &str) -> u64 {
    let line = status.lines().find_map(|it| it.strip_prefix(key)).unwrap();
    line.split_whitespace()
        .next()
        .unwrap()
        .parse::<u64>()
        .unwrap()
        << 10
}

#[test]
fn leaks_of_every_kind_are_found_and_churn_is_not_blamed() {
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let session = tracyd.run(
        &[],
        plain_memory_program(),
        &[&LEAKS[..], &CHURNS, &["hold"]].concat(),
    );
    let recording = session.finish();
    let growth = Weighed::by(&tracyd, &recording, &["--growth"]);
    growth.assert_only_leaks(&LEAKS);
    assert_near(growth.of("hold"), LEAK_BYTES * 31 / 32, "hold");
    assert_eq!(
        Weighed::by(&tracyd, &recording, &["--growth=end"]).of("hold"),
        0
    );

    let peak = tracyd.report(&recording)["processes"][0]["peak_bytes"]
        .as_u64()
        .unwrap();
    let truth = status_bytes(&session.stdout(), "VmHWM:");
    assert!(peak.abs_diff(truth) < truth / 50, "{peak} for {truth}");
    assert!(
        session.stderr().contains("peak memory: 2"),
        "{}",
        session.stderr()
    );
    let page = tracyd
        .output(&["report", "--growth", text(&recording)])
        .stdout;
    assert!(
        page.contains("Growth: 2") && page.contains("leak_small  memory.c:"),
        "{page}"
    );
}

#[test]
fn the_growth_of_redis_is_explained_under_attach() {
    let sandbox = Sandbox::enter();
    let server = sandbox.spawn(
        "redis-server",
        &["--enable-debug-command", "yes", "--save", ""],
    );
    server.wait_for_stdout("Ready to accept connections");
    let populate = |prefix| {
        sandbox
            .spawn("redis-cli", &["debug", "populate", "300000", prefix, "200"])
            .success()
    };
    let resident = || {
        status_bytes(
            &fs::read_to_string(format!("/proc/{}/status", server.pid())).unwrap(),
            "RssAnon:",
        )
    };
    populate("old");
    let (tracyd, before) = (tracyd(&sandbox), resident());
    let session = tracyd.attach(&[], &[server.pid()]);
    populate("new");
    let grown = resident() - before;
    session.interrupt();
    assert_near(
        Weighed::by(&tracyd, &session.finish(), &["--growth"]).of("debugCommand"),
        grown,
        "redis",
    );
}

#[test]
fn the_viewer_gets_plots_of_each_resource() {
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let script = "import os, resource, time
kept = b'x' * (64 << 20)
with open(os.environ['TARGET'], 'wb') as file: file.write(kept[:8 << 20])
time.sleep(0.4)
while time.process_time() < 0.6: pass
usage = resource.getrusage(resource.RUSAGE_SELF)
print(usage.ru_minflt + usage.ru_majflt, usage.ru_oublock * 512, time.process_time_ns(), flush=True)
os.remove(os.environ['TARGET'])
os._exit(0)";
    // The directory for temporary files may be in memory.
    let target = format!(
        "TARGET={}/written-{}",
        env!("CARGO_TARGET_TMPDIR"),
        std::process::id()
    );
    let session = tracyd.run(&[], "env", &[&target, "/usr/bin/python3", "-c", script]);
    let recording = session.finish();
    let process = &tracyd.report(&recording)["processes"][0];
    for (key, truth) in ["faults", "written_bytes", "cpu_ns"]
        .into_iter()
        .zip(session.stdout().split_whitespace())
    {
        assert_near(process[key].as_u64().unwrap(), truth.parse().unwrap(), key);
    }
    let model = replay(&tracyd, &recording);
    let values = |name| model.plot(name).points.iter().map(|it| it.1);
    assert_near(
        values("Resident memory").fold(0.0, f64::max) as u64,
        75 << 20,
        "the plot of memory",
    );
    assert!(values("Page faults per second").any(|it| it > 0.0));
    let cpu = || values("CPU use, in percent of a core");
    assert!(
        cpu().any(|it| it == 0.0) && cpu().any(|it| it > 5.0),
        "{:?}",
        Vec::from_iter(cpu())
    );
}

#[test]
fn without_the_probes_there_is_usage_but_no_growth() {
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let pauses = vec!["slowly"; past_the_start(1) as usize];
    // Each spike of 16 MiB is over long before the next reading.
    let scenes = [vec!["churn_mapped"], pauses].concat();
    let recording = run_as_user(&sandbox, &plain_memory_program(), &scenes).finish();
    let process = &tracyd.report(&recording)["processes"][0];
    let peak = process["peak_bytes"].as_u64().unwrap();
    assert!((16 << 20..20 << 20).contains(&peak), "{process}");
    let refusal = tracyd.output(&["report", "--growth", text(&recording)]);
    assert!(
        !refusal.status.success() && refusal.stderr.contains("with the probes"),
        "{refusal:?}"
    );
}

#[test]
fn an_ordinary_user_gets_memory_and_events_through_the_service_but_no_tracepoint() {
    let sandbox = Sandbox::enter();
    let service = Service::start(BINARY, &sandbox, "");
    let program = sandbox.copy(&plain_memory_program());
    let options = [
        "--heap",
        "--event",
        "page-faults",
        "--",
        text(&program),
        "leak_small",
        "churn_mapped",
    ];
    let recording = service.record(FIRST_USER, "run", "out", &options).finish();
    let weighed = |options| Weighed::by(&tracyd(&sandbox), &recording, options);
    weighed(&["--growth"]).assert_only_leaks(&["leak_small"]);
    weighed(&["--heap"]).assert_only_leaks(&["leak_small"]);
    assert!(weighed(&["--event", "faults"]).of("churn_mapped") > 0);
    let refusal = service.tracyd(
        FIRST_USER,
        &[
            "run",
            "--no-output",
            "--event",
            "sched:sched_switch",
            "true",
        ],
    );
    assert!(
        !refusal.status.success() && refusal.stderr.contains("for root and the tracyd group"),
        "{refusal:?}"
    );
}

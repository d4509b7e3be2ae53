//! Profiling without the probes: with no privilege for them, or no BTF.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::Value;
use tracyd_test_support::{
    Machine, Process, Program, Sandbox, Session, StockClient, StrictViewer, few_samples, wait_for,
};

use crate::helpers::clients::count;
use crate::helpers::perf_only::{run_as_user, without_btf};
use crate::helpers::processes::{signal, stop};
use crate::helpers::profile::{BINARY, Profile, optimized, passes_through, start, text, tracyd};

fn attach_without_btf(sandbox: &Sandbox, pid: u32) -> Session {
    let args = ["attach", "-o", "out", &pid.to_string()];
    Session::start(&mut without_btf(sandbox, &args), sandbox.path("out"))
}

fn total(report: &Value, key: &str) -> u64 {
    let threads = report["threads"].as_array().unwrap().iter();
    threads.map(|thread| thread[key].as_u64().unwrap()).sum()
}

#[test]
fn a_user_without_the_service_gets_stacks_switches_and_zones() {
    let program = Program::new("zones.cpp")
        .client(StockClient::latest())
        .build();
    let sandbox = Sandbox::enter();
    let mut session = run_as_user(&sandbox, &program, &["100", "wait"]);
    let gaps = session.wait_for_stderr("Without probes, this profile lacks ");
    assert!(
        gaps.contains("wait stacks, wakers, crash reports"),
        "{gaps}"
    );
    let viewer = StrictViewer::new(83).connect(session.address);
    let viewer = viewer.finish_in_background();
    session.close_stdin();
    let profile = Profile::read(&tracyd(&sandbox), session.finish());
    profile.assert_complete(5, 0.7);
    let in_spin = |stack: &_| {
        passes_through(
            stack,
            &["_start", "main", "game::frame(int)", "game::spin()"],
        )
    };
    assert!(
        profile.count(in_spin) >= few_samples(3),
        "{:#?}",
        profile.stacks
    );
    let (report, main) = (&profile.report, &profile.report["threads"][0]);
    assert_eq!(
        (count(report, "zones", "nap"), &main["name"]),
        (100, &"zones".into())
    );
    assert!(main["switches"].as_u64() >= Some(50) && main["blocked_ns"].as_u64() > Some(0));
    assert!(
        report["notes"][0]["text"]
            .as_str()
            .unwrap()
            .ends_with(&gaps)
    );
    let model = viewer.join().unwrap();
    assert_eq!(model.counts.zones, 300);
    assert!(
        model
            .messages
            .iter()
            .any(|it| it.text.contains("Without probes"))
    );
}

#[test]
fn forks_and_execs_are_followed() {
    let [first, second] =
        ["exec_from.c", "exec_to.c"].map(|it| optimized(it).flags(&["-no-pie"]).build());
    let sandbox = Sandbox::enter();
    let second = sandbox.copy(&second);
    for from in ["main", "thread"] {
        let recording = run_as_user(&sandbox, &first, &[from, text(&second)]).finish();
        let profile = Profile::read(&tracyd(&sandbox), recording);
        profile.assert_complete(40, 0.9);
        for (thread, function) in [("exec_from", "before_exec"), ("exec_to", "after_exec")] {
            let named = profile.count(|stack| stack.has(function) && stack.thread == thread);
            assert!(named > few_samples(10), "{from}: {:#?}", profile.stacks);
            assert_eq!(named, profile.count(|stack| stack.has(function)));
        }
    }
}

#[test]
fn stacks_are_whole_in_epilogues_and_marked_past_the_copy() {
    let framed = Program::new("tiny_calls.c").flags(&["-O2", "-fno-omit-frame-pointer"]);
    let sandbox = Sandbox::enter();
    let read = |session: Session| Profile::read(&tracyd(&sandbox), session.finish());
    read(run_as_user(&sandbox, &framed.build(), &[])).assert_complete(40, 0.97);
    let deep = read(run_as_user(
        &sandbox,
        &optimized("deep.c").build(),
        &["40", "0.2"],
    ));
    assert_eq!(deep.report["samples"]["cut"][0]["reason"], "too_deep");
    assert!(deep.count(|it| passes_through(it, &["[truncated]", "descend", "bottom"])) > 10);
}

#[test]
fn threads_that_start_during_an_attach_are_covered_once() {
    let sandbox = Sandbox::enter();
    let spawner = start(&sandbox, &optimized("spawner.c").build(), &[]);
    let session = attach_without_btf(&sandbox, spawner.pid());
    assert!(session.wait_for_stderr("no BTF").contains("Without probes"));
    spawner.send_line("go");
    let started: u64 = spawner.wait_for_stdout("started ").parse().unwrap();
    let profile = Profile::read(&tracyd(&sandbox), session.finish());
    let mut threads = profile.report["threads"].as_array().unwrap().clone();
    threads.retain(|it| it["name"] != "[unknown]");
    assert_eq!(threads.len() as u64, started + 1);
    profile.assert_complete(started / 4, 0.9);
    // A thread that was covered twice would have two samples for each period that it ran.
    // The kernel also passes a running timer between siblings, which can favour a few.
    let is_doubled = |thread: &&Value| {
        thread["samples"].as_u64().unwrap() > thread["running_ns"].as_u64().unwrap() / 700_000 + 1
    };
    let doubled = Vec::from_iter(threads.iter().filter(is_doubled));
    assert!(doubled.len() <= 2 + threads.len() / 10, "{doubled:?}");
}

#[test]
fn what_a_stopped_tracyd_misses_is_counted_and_it_sees_the_exit() {
    let sandbox = Sandbox::enter();
    let program = start(&sandbox, &optimized("overload.c").build(), &[]);
    let session = attach_without_btf(&sandbox, program.pid());
    stop(session.pid());
    (0..4).for_each(|_| program.send_line("flood"));
    program.send_line("crash");
    program.wait();
    signal(session.pid(), Signal::SIGCONT);
    let report = tracyd(&sandbox).report(&session.finish());
    let [kept, lost] = ["total", "lost"].map(|it| report["samples"][it].as_u64().unwrap());
    assert!(lost > kept && kept > 0, "{}", report["samples"]);
    let running_ns = total(&report, "running_ns");
    assert!(
        kept + lost <= running_ns / 900_000,
        "{kept} + {lost} in {running_ns} ns"
    );
}

#[test]
fn a_service_on_a_kernel_without_btf_leaves_the_session_to_the_command() {
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    fs::write(sandbox.path("empty"), "").unwrap();
    let serve = ["serve", "--config", "empty", "--state-dir", "state"];
    let service = Process::spawn(&mut without_btf(&sandbox, &serve));
    service.wait_for_stderr("tracyd: ready");
    let program = optimized("exec_to.c").build();
    let run = ["run", "-o", "out", text(&program)];
    let said = Process::spawn(&mut without_btf(&sandbox, &run))
        .success()
        .stderr;
    assert!(
        said.contains("CONFIG_DEBUG_INFO_BTF") && said.contains("Without probes"),
        "{said}"
    );
    wait_for("samples", || {
        tracyd
            .folded(&sandbox.path("out"))
            .into_iter()
            .find(|it| it.has("after_exec"))
    });
    let background = tracyd.output(&["run", "--background", "true"]);
    assert!(!background.status.success() && background.stderr.contains("no BTF"));
}

#[test]
#[ignore = "long: boots a guest"]
fn on_debians_kernel_a_user_is_refused_until_perf_is_opened() {
    let machine = Machine::quick().file(BINARY).file("/usr/bin/setpriv");
    let mut guest = machine.file(optimized("exec_to.c").build()).boot();
    guest.success("chmod 777 .; echo 0 >/sys/devices/system/cpu/cpu1/online");
    let run = "./setpriv --reuid=1000 --regid=1000 --clear-groups ./tracyd run -F 199 -o out";
    let refused = guest.run(&format!("{run} ./exec_to"));
    assert!(!refused.status.success(), "{refused:?}");
    let names_both =
        refused.stderr.contains("sudo") && refused.stderr.contains("perf_event_paranoid");
    assert!(names_both, "{refused:?}");
    // The program runs on a CPU that was offline when the session began.
    let report = guest.success(&format!(
        "echo 2 >/proc/sys/kernel/perf_event_paranoid
        {run} sh -c 'touch began; until taskset 2 true; do sleep 0.2; done; taskset 2 ./exec_to' &
        until [ -e began ]; do sleep 0.1; done
        echo 1 >/sys/devices/system/cpu/cpu1/online
        wait $!
        ./tracyd export --format folded out"
    ));
    let mut stacks = report.lines();
    assert!(
        stacks.any(|it| it.contains("_start;") && it.contains("after_exec")),
        "{report}"
    );
}

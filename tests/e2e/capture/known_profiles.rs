//! Programs that time themselves, against what every view says of them.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use serde_json::Value;
use tracyd_test_support::{Process, Program, Sandbox, Session, StockClient, wait_for};

use crate::helpers::clients::replay;
use crate::helpers::perf_only::{run_as_user, without_btf};
use crate::helpers::processes::{signal, stop};
use crate::helpers::profile::{optimized, start, text, tracyd};
use crate::helpers::views::{Views, perfetto_stacks};

const STEPS: [&str; 3] = ["first", "second", "third"];

const UNKNOWN: &str = "[unknown]";

fn known() -> PathBuf {
    optimized("known.c").build()
}

fn truths(program: &Process) -> HashMap<String, u64> {
    let said = program.success().stdout;
    let truths = said.lines().filter_map(|line| {
        let (name, value) = line.strip_prefix("truth ")?.split_once(' ')?;
        Some((name.into(), value.parse().unwrap()))
    });
    truths.collect()
}

#[track_caller]
fn assert_steps(sandbox: &Sandbox, session: &Session) {
    let (truths, views) = (truths(session), Views::of(sandbox, &session.finish()));
    (STEPS.iter()).for_each(|&step| views.assert_time(&[step], None, truths[step]));
}

#[test]
fn no_rate_stays_in_phase_with_a_periodic_program() {
    let (program, sandbox) = (known(), Sandbox::enter());
    for (rate, [period_us, step_us, seconds]) in [
        ("1000", ["4000", "300", "2"]),
        ("1000", ["1000", "100", "1.5"]),
        ("997", ["1003", "100", "1.5"]),
        ("250", ["8000", "1200", "3"]),
        ("4000", ["2000", "70", "1.5"]),
    ] {
        let args = ["periodic", period_us, step_us, seconds];
        let session = tracyd(&sandbox).run(&["-F", rate], &program, &args);
        assert_steps(&sandbox, &session);
    }
}

#[test]
fn nor_does_one_without_probes() {
    let (program, sandbox) = (known(), Sandbox::enter());
    // A thread's own timer stands still while it sleeps, so these loops never do.
    for (rate, period_us, step_us) in [("1000", "1000", "333"), ("500", "1000", "333")] {
        let mut run = without_btf(&sandbox, &["run", "-o", "out", "-F", rate, text(&program)]);
        let run = run.args(["periodic", period_us, step_us, "2.5"]);
        assert_steps(&sandbox, &Session::start(run, sandbox.path("out")));
    }
}

/// Has the program obey a line while tracyd is stopped.
fn unwatched(session: &Session, program: &Process, line: &str) {
    stop(session.pid());
    program.send_line(line);
    program.wait_for_stdout(&format!("did {line}"));
    signal(session.pid(), Signal::SIGCONT);
}

#[test]
fn thinned_and_lost_samples_keep_their_time() {
    let sandbox = Sandbox::enter();
    let mut program = start(&sandbox, &known(), &["obey"]);
    let session = tracyd(&sandbox).attach(&[], &[program.pid()]);
    program.send_line("first 500");
    program.wait_for_stdout("did first");
    // The ring holds a fifth of these stacks, so the probe has to thin them.
    unwatched(&session, &program, "first 800");
    let mut round = 0;
    wait_for("the notice", || {
        round += 1;
        // Even thinned, these stacks fill the ring within 300 ms.
        unwatched(&session, &program, &format!("third 700 deep {round}"));
        std::thread::sleep(Duration::from_millis(50));
        session.stderr().contains("falling behind").then_some(())
    });
    program.send_line("second 1000");
    program.close_stdin();

    let (truths, views) = (truths(&program), Views::of(&sandbox, &session.finish()));
    views.assert_time(&["first"], None, truths["first"]);
    views.assert_time(&["second"], None, truths["second"]);
    views.assert_time(&["third", UNKNOWN], None, truths["third"]);
    let samples = &views.report["samples"];
    let [lost, unknown_ns] = ["lost", "unknown_ns"].map(|it| samples[it].as_u64().unwrap());
    assert!(lost > 200 && unknown_ns >= lost * 1_000_000, "{samples}");
}

#[test]
fn a_burst_after_an_overload_and_a_pause_is_not_thinned() {
    let sandbox = Sandbox::enter();
    let mut program = start(&sandbox, &known(), &["obey"]);
    let session = tracyd(&sandbox).attach(&[], &[program.pid()]);
    for round in 0..3 {
        unwatched(&session, &program, &format!("first 800 shallow {round}"));
        std::thread::sleep(Duration::from_millis(1100));
        program.send_line(&format!("second 20 shallow {round}"));
        program.wait_for_stdout(&format!("did second 20 shallow {round}"));
    }
    program.close_stdin();
    let report = tracyd(&sandbox).report(&session.finish());
    let functions = report["functions"].as_array().unwrap();
    let periods_each = |name| {
        let row = functions.iter().find(|it| it["function"] == name).unwrap();
        row["total_ns"].as_f64().unwrap() / row["total_samples"].as_f64().unwrap() / 1e6
    };
    assert!(periods_each("first") > 1.2, "{functions:?}");
    assert_eq!(periods_each("second"), 1.0, "{functions:?}");
}

#[test]
fn samples_that_are_lost_without_a_trace_keep_their_time() {
    let sandbox = Sandbox::enter();
    let mut program = start(&sandbox, &known(), &["obey"]);
    let session = tracyd(&sandbox).attach(&["-F", "10000"], &[program.pid()]);
    unwatched(&session, &program, "first 4500");
    program.close_stdin();
    let report = tracyd(&sandbox).report(&session.finish());
    let shown = report["samples"]["total_ns"].as_f64().unwrap();
    let ratio = shown / truths(&program)["first"] as f64;
    assert!((0.8..1.2).contains(&ratio), "{}", report["samples"]);
    assert_eq!(report["threads"][1]["name"], UNKNOWN);
    let functions = report["functions"].as_array().unwrap().iter();
    assert_eq!(functions.filter(|it| it["function"] == UNKNOWN).count(), 1);
}

#[test]
fn the_time_of_io_urings_threads_has_a_root_that_says_so() {
    let (program, sandbox) = (known(), Sandbox::enter());
    let session = tracyd(&sandbox).run(&[], program, &["uring"]);
    let views = Views::of(&sandbox, &session.finish());
    views.assert_time(&["[no user context]"], None, truths(&session)["workers"]);
}

#[test]
fn short_threads_keep_their_own_time_with_and_without_probes() {
    let (program, sandbox) = (known(), Sandbox::enter());
    let session = tracyd(&sandbox).run(&[], &program, &["short"]);
    let (truth, views) = (truths(&session), Views::of(&sandbox, &session.finish()));
    views.assert_time(&["first"], None, truth["first"]);
    views.assert_time(&["second"], None, truth["second"]);

    let session = run_as_user(&sandbox, &program, &["short"]);
    let (truth, views) = (truths(&session), Views::of(&sandbox, &session.finish()));
    views.assert_time(&["first"], None, truth["first"]);
    let threads = views.report["threads"].as_array().unwrap().iter();
    let running_ns: u64 = threads.map(|it| it["running_ns"].as_u64().unwrap()).sum();
    assert!(running_ns > truth["first"] + truth["second"] * 9 / 10);
    views.assert_time(&["second", UNKNOWN], None, truth["all"] - truth["first"]);
}

#[test]
fn the_time_of_switches_and_exits_is_kept_without_probes() {
    let (program, sandbox) = (known(), Sandbox::enter());
    for mode in ["pingpong", "exits"] {
        let session = run_as_user(&sandbox, &program, &[mode]);
        let truth = truths(&session)["all"] as f64;
        let samples = &tracyd(&sandbox).report(&session.finish())["samples"];
        let missing = truth - samples["total_ns"].as_f64().unwrap();
        // The kernel's totals are rounded down, and leave out what a hypervisor takes.
        let is_near = (-0.15 * truth..0.02 * truth + 40e6).contains(&missing);
        assert!(is_near, "{mode} took {truth} ns: {samples}");
    }
}

#[test]
fn nobody_runs_or_waits_for_a_cpu_through_lost_switches() {
    let (program, sandbox) = (known(), Sandbox::enter());
    for (has_probes, line) in [(true, "yield 200000"), (false, "yield 60000")] {
        let mut program = start(&sandbox, &program, &["obey"]);
        let pid = program.pid();
        let session = if has_probes {
            tracyd(&sandbox).attach(&[], &[pid])
        } else {
            let args = ["attach", "-o", "out", &pid.to_string()];
            Session::start(&mut without_btf(&sandbox, &args), sandbox.path("out"))
        };
        let began = Instant::now();
        stop(session.pid());
        program.send_line(line);
        program.wait_for_stdout("did yield");
        let busy_ns = began.elapsed().as_nanos() as u64;
        std::thread::sleep(Duration::from_secs(2));
        signal(session.pid(), Signal::SIGCONT);
        std::thread::sleep(Duration::from_millis(200));
        program.close_stdin();

        let report = tracyd(&sandbox).report(&session.finish());
        assert!(report["losses"]["switches"].as_u64() > Some(0));
        for thread in report["threads"].as_array().unwrap() {
            let [running, ready] =
                ["running_ns", "ready_ns"].map(|it| thread[it].as_u64().unwrap());
            assert!(running + ready < busy_ns + 300_000_000, "{thread}");
        }
        let shown = report["samples"]["total_ns"].as_f64().unwrap();
        let ratio = shown / truths(&program)["all"] as f64;
        assert!((0.8..1.2).contains(&ratio), "{}", report["samples"]);
    }
}

#[test]
fn a_forked_child_has_rows_of_its_own() {
    let (program, sandbox) = (known(), Sandbox::enter());
    let tracyd = tracyd(&sandbox);
    let session = tracyd.run(&[], program, &["fork"]);
    let (truths, views) = (truths(&session), Views::of(&sandbox, &session.finish()));
    let page = tracyd.output(&["report", text(&session.recording)]).stdout;
    for process in ["parent", "child"] {
        let pid = truths[&format!("{process}-pid")];
        views.assert_time(&["first"], Some(pid), truths[process]);
        assert!(page.contains(&format!("known {pid}  first\n")), "{page}");
    }
}

#[test]
fn perfetto_weighs_waits_by_their_time_also_where_stacks_were_thinned() {
    let (program, sandbox) = (known(), Sandbox::enter());
    let tracyd = tracyd(&sandbox);
    let recording = (tracyd.run(&[], program, &["periodic", "500", "10", "1"])).finish();
    let report = tracyd.report(&recording);
    let [blocked_ns, estimated_ns] =
        ["blocked_ns", "estimated_ns"].map(|it| report["threads"][0][it].as_u64().unwrap());
    assert!(estimated_ns > 0);
    let export = ["export", text(&recording), "--off-cpu", "-o", "it.pftrace"];
    Process::spawn(&mut tracyd.command(&export)).success();
    let stacks = perfetto_stacks(&sandbox, "it.pftrace");
    let samples: u64 = stacks.iter().map(|it| it.count).sum();
    assert!(samples.abs_diff(blocked_ns / 1_000_000) <= 5, "{stacks:?}");
    let asleep = stacks.iter().filter(|it| it.has("periodic"));
    assert!(asleep.map(|it| it.count).sum::<u64>() > samples * 8 / 10);
}

/// The report lists competing threads by name, so each test uses a name of its own.
fn rival(sandbox: &Sandbox, name: &str) -> Process {
    start(sandbox, &known(), &[name, "0"])
}

fn ready_behind(breakdown: &Value, thread: &str) -> f64 {
    let mut rivals = breakdown["ready"].as_array().unwrap().iter();
    let rival = rivals.find(|it| it["name"] == thread);
    rival.map_or(0.0, |it| it["total_ns"].as_f64().unwrap())
}

#[test]
fn each_rival_is_charged_with_what_it_ran() {
    let program = Program::new("contended.cpp").client(StockClient::latest());
    let (program, sandbox) = (program.build(), Sandbox::enter());
    let tracyd = tracyd(&sandbox);
    let names = ["hog_one", "hog_two", "ticker"];
    let rivals = names.map(|name| rival(&sandbox, name));
    let pids = rivals.each_ref().map(|it| it.pid().to_string());
    let session = tracyd.run(&[], program, &["0", &pids[0], &pids[1], &pids[2]]);
    let (truths, recording) = (truths(&session), session.finish());
    drop(rivals);

    let explain = |zone| -> Value {
        let output = tracyd.output(&["report", "--json", "--zone", zone, text(&recording)]);
        serde_json::from_str::<Value>(&output.stdout).unwrap()["zone"]["all"].take()
    };
    let busy = explain("busy");
    for (name, pid) in names.iter().zip(&pids) {
        let (shown, truth) = (ready_behind(&busy, name), truths[pid] as f64);
        let is_near = (shown - truth).abs() < 0.25 * truth + 10e6;
        assert!(is_near, "{name} ran {truth} ns: {}", busy["ready"]);
    }
    // No switch tells who had the CPU at a wake-up.
    let naps = explain("naps");
    let unnamed = ready_behind(&naps, UNKNOWN) + ready_behind(&naps, "[other programs]");
    assert!(unnamed < 0.3 * naps["ready_ns"].as_f64().unwrap(), "{naps}");

    let model = replay(&tracyd, &recording);
    let mut schedules = model.schedules.values();
    let hog = schedules.find(|it| it.thread_name == "hog_one");
    assert_eq!(hog.unwrap().process_name, "known");
}

#[test]
fn a_cpu_that_other_programs_fill_is_not_idle_in_the_viewer() {
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let _hogs = ["filler", "stuffer"].map(|name| rival(&sandbox, name));
    let recording = tracyd.run(&[], "sleep", &["1"]).finish();
    let model = replay(&tracyd, &recording);
    let runs = model.schedules.values().flat_map(|it| &it.runs);
    let busy_ns: i64 = (runs.filter(|it| it.cpu == 0).map(|it| it.time.duration())).sum();
    assert!(busy_ns > 900_000_000, "{busy_ns}");
}

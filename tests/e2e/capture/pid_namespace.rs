//! Ids are those of tracyd's own pid namespace, on whichever side of one the program runs.

use std::fs;
use std::process::Command;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tracyd_test_support::{Process, Sandbox, Service, Session, few_samples};

use crate::helpers::crashes::{assert_whole, functions, threads};
use crate::helpers::profile::{BINARY, Profile, optimized, passes_through, start, text, tracyd};
use crate::helpers::stacks::Stacks;

const THREADS: usize = 3;

/// A command line of tracyd in the service's namespace, which goes through the service or not.
fn inside(service: &Service, is_served: bool, args: &[&str]) -> Command {
    let mut command = service.command(0, &service.binary);
    if !is_served {
        command.env("TRACYD_SOCKET", "absent.sock");
    }
    command.args(args);
    command
}

fn ids(threads: &[Value], key: &str) -> Vec<u64> {
    let mut ids = Vec::from_iter(threads.iter().map(|it| it[key].as_u64().unwrap()));
    ids.sort();
    ids
}

#[track_caller]
fn only_crash(profile: &Profile, pid: u64) -> &Value {
    let [crash] = &profile.report["crashes"].as_array().unwrap()[..] else {
        panic!("{}", profile.report["crashes"]);
    };
    assert_eq!(crash["pid"], pid);
    assert_whole(crash, THREADS);
    crash
}

/// This checks a recording of `crash null`, which works for a while and then crashes.
#[track_caller]
fn assert_worked_and_crashed(profile: &Profile, pid: u64) {
    let crashed = &threads(only_crash(profile, pid))[0];
    assert_eq!(crashed["tid"], pid);
    assert_eq!(functions(crashed)[0], "write_to_null");
    assert!(profile.count(|it| passes_through(it, &["_start", "warm_up"])) >= few_samples(10));
    let threads = profile.report["threads"].as_array().unwrap();
    let own = Vec::from_iter(
        threads
            .iter()
            .filter(|it| it["pid"] == pid && it["name"] == "crash"),
    );
    assert_eq!(own.len(), THREADS, "{threads:#?}");
    assert!(own.iter().all(|it| it["switches"].as_u64() > Some(0)));
}

#[test]
fn run_inside_gives_the_inner_ids() {
    let program = optimized("crash.c").build();
    let sandbox = Sandbox::enter();
    let service = Service::start(BINARY, &sandbox, "");
    for (is_served, file) in [(false, "alone"), (true, "served")] {
        let script = r#"echo "pid $$"; exec "$0" null 3 0.2"#;
        let args = ["run", "-o", file, "--", "sh", "-c", script, text(&program)];
        let session = Session::start(&mut inside(&service, is_served, &args), sandbox.path(file));
        let pid = session.wait_for_stdout("pid ").parse().unwrap();
        assert_eq!(session.wait().status.code(), Some(139));
        assert_worked_and_crashed(&Profile::read(&tracyd(&sandbox), sandbox.path(file)), pid);
    }
}

#[test]
fn run_outside_gives_the_outer_ids_of_a_namespaces_first_process() {
    let program = optimized("crash.c").build();
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    // This /proc is still the outer one.
    let script = r#"read pid rest </proc/self/stat; echo "pid $pid"; exec "$0" null 3 0.2"#;
    // With `--fork`, `unshare` would die of its child's signal too.
    let start = r#"sh -c "$0" "$1"; exit 0"#;
    let args = ["--pid", "sh", "-c", start, script, text(&program)];
    let session = tracyd.run(&[], "unshare", &args);
    let pid = session.wait_for_stdout("pid ").parse().unwrap();
    assert_worked_and_crashed(&Profile::read(&tracyd, session.finish()), pid);
}

fn an_outsider_with_the_same_id_is_not_followed(is_served: bool) {
    let [program, busy] = ["crash.c", "qsort_chain.c"].map(|it| optimized(it).build());
    let sandbox = Sandbox::enter();
    let service = Service::start(BINARY, &sandbox, "");
    let outsider = start(&sandbox, &busy, &[]);
    let (pid, id) = (outsider.pid().to_string(), u64::from(outsider.pid()));
    let script = r#"echo $(($1 - 1)) >/proc/sys/kernel/ns_last_pid
        "$0" wait 3 & echo "pid $!"; wait"#;
    let mut command = service.command(0, "sh");
    let insider = Process::spawn(command.args(["-ec", script, text(&program), &pid]));
    assert_eq!(insider.wait_for_stdout("pid "), pid);
    insider.wait_for_stdout("ready");
    let tids = Vec::from_iter((id..).take(THREADS));

    let mut stacks = inside(&service, is_served, &["stacks", &pid, "--json"]);
    let stacks = Stacks::parse(&Process::spawn(&mut stacks).success().stdout);
    assert_eq!(ids(stacks.threads(), "tid"), tids);
    assert!(functions(&stacks.threads()[0]).contains(&"wait_for_signal"));

    let mut attach = inside(&service, is_served, &["attach", "-o", "inner", &pid]);
    let session = Session::start(&mut attach, sandbox.path("inner"));
    outsider.signal(Signal::SIGABRT);
    outsider.wait();
    let child_of = |pid: u32| -> u32 {
        let children = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children"));
        children.unwrap().trim().parse().unwrap()
    };
    let outer_pid = child_of(child_of(insider.pid()));
    kill(Pid::from_raw(outer_pid as i32), Signal::SIGTERM).unwrap();

    let profile = Profile::read(&tracyd(&sandbox), session.finish());
    let crash = only_crash(&profile, id);
    assert_eq!(crash["signal"], "SIGTERM");
    assert_eq!(ids(threads(crash), "tid"), tids);
    assert!(session.stderr().contains("outside this pid namespace"));
    let threads = profile.report["threads"].as_array().unwrap();
    assert_eq!(ids(threads, "tid"), tids);
    assert!(threads.iter().all(|it| it["name"] == "crash"));
}

#[test]
fn attach_and_stacks_inside_pass_over_an_outsider_with_the_same_id() {
    an_outsider_with_the_same_id_is_not_followed(false);
}

#[test]
fn the_service_inside_passes_over_an_outsider_with_the_same_id() {
    an_outsider_with_the_same_id_is_not_followed(true);
}

#[test]
fn a_rule_inside_keeps_no_crash_from_outside() {
    let program = optimized("crash.c").build();
    let sandbox = Sandbox::enter();
    let service = Service::start(BINARY, &sandbox, "[[rule]]\ncrashes = true\n");
    sandbox.spawn(&program, &["abort"]).wait();
    let (_insider, pid) = service.spawn(0, &program, &["null", "3"]);
    let [crash] = &service.crashes(0, 1)[..] else {
        panic!("{}", service.process);
    };
    assert_eq!(crash["pid"].to_string(), pid);
    assert_eq!(crash["signal"], "SIGSEGV");
    assert_whole(crash, THREADS);
}

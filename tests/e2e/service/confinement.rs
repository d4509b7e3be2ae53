//! What the service keeps from confined callers, and from its own workers.

use std::fs;

use tracyd_test_support::{Output, Process, Sandbox, Service};

use crate::helpers::perf_only::is_perf_open_to_users;
use crate::helpers::profile::{BINARY, Profile, optimized, tracyd};
use crate::helpers::refusals::assert_fails_with;
use crate::helpers::users::FIRST_USER;

const CONFINED: &str = "does not serve a confined program";

const OUTSIDE: &str = "outside this program's sandbox";

fn landlocked(service: &Service, user: u32, script: &str) -> Output {
    let mut command = service.command(user, "./landlocked");
    Process::spawn(command.args(["sh", "-c", script])).wait()
}

#[test]
fn a_confined_caller_reaches_no_other_process_of_its_user() {
    let program = optimized("landlocked.c").build();
    let sandbox = Sandbox::enter();
    sandbox.copy(&program);
    let service = Service::start(BINARY, &sandbox, "");
    let (_sleeper, pid) = service.spawn(FIRST_USER, "sleep", &["1000"]);
    let session = service.tracyd(FIRST_USER, &["attach", "--background", &pid]);
    let id = session.stdout.trim();
    // A session reads only this file of a cgroup, and takes in whatever appears in it later.
    fs::create_dir(sandbox.path("group")).unwrap();
    service.shell("install -m 666 /dev/null group/cgroup.procs");
    // Recent kernels let CAP_PERFMON read any process.
    let powerless = "setpriv --bounding-set=-all";
    let attach = "./tracyd attach --background";
    let of_group = |member| format!("echo {member} >group/cgroup.procs; {attach} --cgroup group");
    for (user, script, words) in [
        (FIRST_USER, format!("{attach} {pid}"), OUTSIDE),
        (FIRST_USER, format!("{attach} --name sleep"), OUTSIDE),
        (FIRST_USER, format!("./tracyd stacks {pid}"), OUTSIDE),
        (FIRST_USER, of_group(&*pid), OUTSIDE),
        (FIRST_USER, of_group("$$"), CONFINED),
        (FIRST_USER, format!("./tracyd save {id} -o copy"), CONFINED),
        (FIRST_USER, format!("./tracyd detach {id}"), CONFINED),
        (FIRST_USER, "./tracyd crashes".into(), CONFINED),
        (0, format!("{powerless} ./tracyd stacks {pid}"), CONFINED),
    ] {
        assert_fails_with(&landlocked(&service, user, &script), words);
    }
    assert_eq!(service.sessions(0).len(), 1);
    assert_eq!(service.shell("pgrep -f 'tracyd-referenc[e]' || :"), "");
}

#[test]
fn a_confined_caller_profiles_its_own_child_without_the_service() {
    let program = optimized("landlocked.c").build();
    let sandbox = Sandbox::enter();
    sandbox.copy(&program);
    let service = Service::start(BINARY, &sandbox, "");
    let run = landlocked(&service, FIRST_USER, "./tracyd run -o own -- true");
    assert!(run.stderr.contains(CONFINED), "{run:?}");
    assert!(!service.process.stderr().contains("profiles"));
    match is_perf_open_to_users() {
        true => assert!(
            run.status.success() && sandbox.path("own").exists(),
            "{run:?}"
        ),
        false => assert_fails_with(&run, "perf_event_paranoid"),
    }
}

#[test]
fn every_worker_has_one_more_seccomp_filter_than_the_service() {
    let sandbox = Sandbox::enter();
    let service = Service::start(BINARY, &sandbox, "[[rule]]\ncrashes = true");
    let _session = service.record(FIRST_USER, "run", "own", &["cat"]);
    let filters = |pid: &str| -> u32 {
        let script = format!("sed -n 's/^Seccomp_filters://p' /proc/{pid}/status");
        service.shell(&script).trim().parse().unwrap()
    };
    let inherited = filters(&service.process.wait_for_stdout("service "));
    let workers = service.shell("pgrep -f 'tracyd worke[r]'");
    assert_eq!(
        Vec::from_iter(workers.lines().map(filters)),
        [inherited + 1; 2]
    );
}

#[test]
fn a_sessions_worker_holds_no_perf_event_and_still_names_short_programs() {
    let program = optimized("exec_to.c").build();
    let sandbox = Sandbox::enter();
    sandbox.copy(&program);
    let service = Service::start(BINARY, &sandbox, "");
    let script = "read line; ./exec_to; for n in $(seq 100); do /bin/true; done";
    let session = service.record(FIRST_USER, "run", "own", &["sh", "-c", script]);
    let worker = &service.sessions(FIRST_USER)[0]["worker_pid"];
    let held = service.shell(&format!(
        "ls -l /proc/{worker}/fd/ || :; cat /proc/{worker}/maps"
    ));
    assert!(
        held.contains("bpf-map") && !held.contains("perf_event"),
        "{held}"
    );
    session.send_line("");
    let profile = Profile::read(&tracyd(&sandbox), session.finish());
    profile.assert_complete(10, 0.9);
    assert!(profile.count(|stack| stack.thread == "exec_to" && stack.has("main")) > 0);
}

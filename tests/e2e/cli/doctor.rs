//! `doctor`, and what each command says when it lacks a capability.

use std::fs;
use std::net::TcpListener;
use std::process::Command;

use tracyd_test_support::{Output, Process, Sandbox, Service, StockClient};

use crate::helpers::perf_only::is_perf_open_to_users;
use crate::helpers::profile::{BINARY, optimized, text, tracyd};
use crate::helpers::users::NOBODY;

/// tracyd as root, less some capabilities.
fn without(sandbox: &Sandbox, capabilities: &str, args: &[&str]) -> Command {
    let mut command = sandbox.command("setpriv");
    command.args(["--inh-caps=-all", "--bounding-set", capabilities, BINARY]);
    command.args(args);
    command
}

fn output(command: &mut Command) -> Output {
    Process::spawn(command).wait()
}

#[track_caller]
fn assert_line(text: &str, words: &[&str]) {
    let has_all = |line: &str| words.iter().all(|word| line.contains(word));
    assert!(text.lines().any(has_all), "no line has {words:?}:\n{text}");
}

#[test]
fn doctor_names_each_missing_capability_and_what_needs_it() {
    let sandbox = Sandbox::enter();
    let healthy = Process::spawn(&mut tracyd(&sandbox).command(&["doctor"])).success();
    assert!(!healthy.stdout.contains("CAP_") && !healthy.stdout.contains('\x1b'));
    assert_line(&healthy.stdout, &["warn", "service", "systemctl"]);
    assert_line(&healthy.stdout, &["ok", "8086 is free"]);
    assert_line(
        &healthy.stdout,
        &["ok", "timed functions", "a uprobe takes"],
    );

    let _taken = TcpListener::bind("127.0.0.1:8086").unwrap();
    // The kernel takes CAP_SYS_ADMIN or CAP_DAC_OVERRIDE in place of several others.
    for (removed, words) in [
        ("-bpf,-sys_admin", ["warn", "eBPF probes", "CAP_BPF"]),
        (
            "-perfmon,-sys_admin",
            ["warn", "eBPF probes", "CAP_PERFMON"],
        ),
        (
            "-sys_ptrace",
            ["warn", "users' processes", "CAP_SYS_PTRACE"],
        ),
        (
            "-dac_read_search,-dac_override",
            ["warn", "users' files", "CAP_DAC_READ_SEARCH"],
        ),
        (
            "-checkpoint_restore,-sys_admin",
            ["warn", "deleted", "CAP_CHECKPOINT_RESTORE"],
        ),
        ("-sys_admin", ["warn", "containers", "CAP_SYS_ADMIN"]),
        ("-setuid", ["warn", "as their user", "CAP_SETUID"]),
        ("-setgid", ["warn", "as their user", "CAP_SETGID"]),
        ("-kill", ["warn", "stuck worker", "CAP_KILL"]),
        ("-chown", ["warn", "to their user", "CAP_CHOWN"]),
    ] {
        let Output { status, stdout, .. } = output(&mut without(&sandbox, removed, &["doctor"]));
        assert_line(&stdout, &words);
        assert_line(&stdout, &["warn", "8086 is taken", "ss -ltnp"]);
        assert_eq!(status.success(), !stdout.contains("FAIL"), "{stdout}");
    }
}

#[test]
fn doctor_tells_a_user_to_use_sudo_unless_the_service_does_the_work() {
    let sandbox = Sandbox::enter();
    let service = Service::start(BINARY, &sandbox, "");
    let served = service.tracyd(NOBODY, &["doctor"]);
    assert!(served.status.success(), "{served:?}");
    assert_line(&served.stdout, &["ok", "profiling through the service"]);

    let mut alone = service.command(NOBODY, &service.binary);
    let alone = output(alone.arg("doctor").env("TRACYD_SOCKET", "none"));
    assert_line(&alone.stdout, &["warn", "eBPF probes", "sudo"]);
    let verdict = if is_perf_open_to_users() {
        "ok"
    } else {
        "FAIL"
    };
    assert_line(&alone.stdout, &[verdict, "profiling without probes"]);
    assert_eq!(alone.status.success(), verdict == "ok");
}

#[test]
fn run_and_attach_name_each_missing_capability() {
    let sandbox = Sandbox::enter();
    for (removed, capability) in [
        ("-bpf,-sys_admin", "CAP_BPF"),
        ("-perfmon,-sys_admin", "CAP_PERFMON"),
        ("-setuid", "CAP_SETUID"),
        ("-setgid", "CAP_SETGID"),
        ("-chown", "CAP_CHOWN"),
    ] {
        let mut run = without(&sandbox, removed, &["run", "--", "true"]);
        run.envs(["SUDO_UID", "SUDO_GID"].map(|name| (name, NOBODY.to_string())));
        assert_line(&output(&mut run).stderr, &[capability]);
    }

    let program = sandbox.copy(&optimized("shares.c").build());
    let mut command = sandbox.command("setpriv");
    command.args([
        "--reuid=65534",
        "--regid=65534",
        "--clear-groups",
        // A process's executable needs no capability, so the program is loaded as a library is.
        crate::helpers::profile::LOADER,
        text(&program),
    ]);
    let other = Process::spawn(&mut command);
    other.wait_for_stdout("ready");
    fs::remove_file(program).unwrap();
    let attach = [
        "attach",
        "--no-output",
        "-d",
        "300ms",
        &other.pid().to_string(),
    ];
    for (removed, capability) in [
        ("-sys_ptrace", "CAP_SYS_PTRACE"),
        ("-dac_read_search,-dac_override", "CAP_DAC_READ_SEARCH"),
        ("-checkpoint_restore,-sys_admin", "CAP_SYS_ADMIN"),
    ] {
        assert_line(
            &output(&mut without(&sandbox, removed, &attach)).stderr,
            &[capability],
        );
    }
}

#[test]
fn a_client_in_a_container_is_reported_as_out_of_reach() {
    let sandbox = Sandbox::enter();
    let program = optimized("zones.cpp").client(StockClient::latest()).build();
    let contained = sandbox.spawn("unshare", &["--net", text(&program), "1", "wait"]);
    contained.wait_for_stdout("done");
    let attach = ["attach", "--no-output", &contained.pid().to_string()];
    Process::spawn(&mut without(&sandbox, "-sys_admin", &attach)).wait_for_stderr("CAP_SYS_ADMIN");
}

#[test]
fn a_service_that_lacks_a_capability_tells_its_caller() {
    let sandbox = Sandbox::enter();
    let binary = sandbox.copy(BINARY.as_ref());
    fs::write(sandbox.path("empty.toml"), "").unwrap();
    for (removed, capability) in [
        ("-bpf,-sys_admin", "CAP_BPF"),
        ("-perfmon,-sys_admin", "CAP_PERFMON"),
        ("-sys_ptrace", "CAP_SYS_PTRACE"),
        ("-setuid", "CAP_SETUID"),
        ("-setgid", "CAP_SETGID"),
    ] {
        let serve = ["serve", "--config", "empty.toml", "--state-dir", "state"];
        let service = Process::spawn(&mut without(&sandbox, removed, &serve));
        service.wait_for_stderr("tracyd: ready");
        let mut doctor = sandbox.command("setpriv");
        doctor.args([
            "--reuid=65534",
            "--regid=65534",
            "--clear-groups",
            text(&binary),
            "doctor",
        ]);
        assert_line(
            &output(&mut doctor).stdout,
            &["FAIL", "through the service", capability],
        );
    }
}

#[test]
fn a_user_whose_locked_memory_is_used_up_is_told_of_the_capability() {
    // The kernel's allowance is for each user, and holds one session.
    let user = (1_000_000 + std::process::id()).to_string();
    let sandbox = Sandbox::enter();
    let binary = sandbox.copy(BINARY.as_ref());
    let limited = |args: &[&str]| {
        let held = "+bpf,+perfmon,+sys_admin";
        let mut command = sandbox.command("prlimit");
        command.args(["--memlock=0", "setpriv", "--reuid", &user]);
        command.args(["--inh-caps", held, "--ambient-caps", held, text(&binary)]);
        Process::spawn(command.args(args))
    };
    let run = ["run", "--no-output", "--", "cat"];
    let first = limited(&run);
    first.wait_for_stderr("viewers can connect");
    assert_line(&limited(&run).wait().stderr, &["ulimit -l", "CAP_IPC_LOCK"]);
    assert_line(
        &limited(&["doctor"]).wait().stdout,
        &["FAIL", "without probes", "CAP_IPC_LOCK"],
    );
}

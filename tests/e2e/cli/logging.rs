//! The log that `-v` and `TRACYD_LOG` turn on.

use std::fs;
use std::io::{self, Write};
use std::process::Stdio;

use nix::fcntl::{FcntlArg, fcntl};
use tracyd_test_support::{Output, Process, Sandbox, Service, wait_for};

use crate::helpers::clients::plain;
use crate::helpers::profile::{BINARY, text, tracyd};
use crate::helpers::users::FIRST_USER;

/// A name that would clear the screen and start a line of its own.
const RAW_NAME: &str = "a\x1b[2J\nb";
const ESCAPED_NAME: &str = r"a\u{1b}[2J\nb";

fn logged(stderr: &str) -> Vec<&str> {
    Vec::from_iter(stderr.lines().filter(|line| line.starts_with("tracyd[")))
}

#[track_caller]
fn assert_logged(stderr: &str, phrases: &[&str]) {
    for phrase in phrases {
        let is_logged = logged(stderr).iter().any(|line| line.contains(phrase));
        assert!(is_logged, "no line of the log has {phrase:?}:\n{stderr}");
    }
}

fn with_filter(sandbox: &Sandbox, filter: &str, args: &[&str]) -> Output {
    Process::spawn(tracyd(sandbox).command(args).env("TRACYD_LOG", filter)).wait()
}

#[test]
fn a_verbose_run_tells_each_step() {
    let (program, sandbox) = (plain(), Sandbox::enter());
    let args = [
        "-v",
        "run",
        "-o",
        "out.tracyd",
        text(&program),
        "ticks",
        "3",
    ];
    let process = Process::spawn(&mut tracyd(&sandbox).command(&args));
    process.success();
    // The exit helper outlives the command.
    let stderr = wait_for("the exit helper's last line", || {
        Some(process.stderr()).filter(|it| it.contains("the exit helper ends"))
    });
    assert_logged(
        &stderr,
        &[
            "no service listens",
            "standalone",
            "sampling with probes",
            "following processes",
            "recording to out.tracyd",
            "found a Tracy client",
            "connected to the Tracy client",
            "the session ends",
        ],
    );
    assert!(!stderr.contains(" TRACE "), "{stderr}");
}

#[test]
fn the_option_may_follow_the_command_but_not_the_program() {
    let (program, sandbox) = (plain(), Sandbox::enter());
    let run = |args: &[&str]| Process::spawn(&mut tracyd(&sandbox).command(args)).success();
    let traced = run(&["run", "-vv", text(&program), "ticks", "3"]);
    assert_logged(&traced.stderr, &[" DEBUG ", " TRACE "]);

    for words in [&["run", "echo", "-v"][..], &["run", "--", "echo", "-v"]] {
        let quiet = run(words);
        assert_eq!((&*quiet.stdout, logged(&quiet.stderr)), ("-v\n", vec![]));
    }
    let environment = run(&["-v", "run", "env"]).stdout;
    assert!(!environment.contains("TRACYD_LOG"), "{environment}");
}

#[test]
fn the_variable_chooses_modules_and_overrides_the_option() {
    let sandbox = Sandbox::enter();
    let run = |filter| with_filter(&sandbox, filter, &["-v", "run", "true"]).stderr;
    let stderr = run("tracyd::session=debug,warn");
    assert_logged(&stderr, &["sampling with probes"]);
    assert!(!stderr.contains(" DEBUG tracyd::cli"), "{stderr}");
    assert_eq!(logged(&run("off")), [""; 0]);
    assert_logged(&run(""), &[" DEBUG tracyd::cli"]);
}

#[test]
fn a_bad_filter_is_an_error_that_names_the_variable() {
    let sandbox = Sandbox::enter();
    for filter in ["tracyd=loud", "debgu", "info,a=b=c"] {
        let output = with_filter(&sandbox, filter, &["run", "echo", "started"]);
        assert_eq!((output.status.code(), &*output.stdout), (Some(1), ""));
        assert!(output.stderr.contains("TRACYD_LOG"), "{}", output.stderr);
    }
}

#[test]
fn a_programs_name_is_escaped() {
    let sandbox = Sandbox::enter();
    let program = sandbox.path(RAW_NAME);
    std::os::unix::fs::symlink("/bin/true", &program).unwrap();
    let output = tracyd(&sandbox).output(&["-vv", "run", text(&program)]);
    assert_logged(&output.stderr, &[&format!("profiling {ESCAPED_NAME}")]);
    assert!(!output.stderr.contains('\x1b'), "{:?}", output.stderr);
}

#[test]
fn a_verbose_service_logs_for_its_workers_too() {
    let sandbox = Sandbox::enter();
    let service = Service::start_with(BINARY, &sandbox, "", &["-v"]);
    let program = sandbox.path(RAW_NAME);
    std::os::unix::fs::symlink("/bin/true", &program).unwrap();
    let args = ["-v", "run", "--no-output", text(&program)];
    let output = service.tracyd(FIRST_USER, &args);
    assert!(output.status.success(), "{}", output.stderr);
    assert_logged(&output.stderr, &["runs in the service as number 1"]);

    service.process.wait_for_stderr("its worker has ended");
    let log = service.process.stderr();
    let as_user = format!("this worker now runs as user {FIRST_USER}");
    assert_logged(&log, &["calls Record", &as_user, "sampling with probes"]);
    let ordinary = format!("tracyd: session 1: user {FIRST_USER} profiles {ESCAPED_NAME} (");
    assert!(log.contains(&ordinary) && !log.contains('\x1b'), "{log:?}");
}

#[test]
fn a_log_that_nobody_reads_stalls_nothing() {
    let sandbox = Sandbox::enter();
    let recording = tracyd(&sandbox).run(&[], "true", &[]).finish();
    let (_reader, mut full) = io::pipe().unwrap();
    let capacity = fcntl(&full, FcntlArg::F_GETPIPE_SZ).unwrap();
    full.write_all(&vec![b'\n'; capacity as usize]).unwrap();

    let mut command = tracyd(&sandbox).command(&["-vv", "report", "--json", text(&recording)]);
    let report = fs::File::create(sandbox.path("report.json")).unwrap();
    let mut child = command
        .stdin(Stdio::null())
        .stdout(report)
        .stderr(full)
        .spawn()
        .unwrap();
    wait_for("the report", || child.try_wait().unwrap());
    assert!(child.wait().unwrap().success());
}

#[test]
fn a_log_keeps_no_pipeline_open_for_a_program_that_lives_on() {
    let sandbox = Sandbox::enter();
    let daemon = "timeout 200 sh -c 'until [ -e go ]; do sleep 0.1; done' >/dev/null 2>&1 &";
    let script = r#""$0" -v run --no-output -- sh -c "$1" 2>&1 | cat; touch go; sleep 0.5"#;
    let printed = sandbox
        .spawn("sh", &["-c", script, BINARY, daemon])
        .success();
    assert_logged(&printed.stdout, &["the session ends"]);
}

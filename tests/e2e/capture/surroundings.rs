//! Settings of the kernel, of systemd and of a process that are rare, and easily forgotten.

use tracyd_test_support::{Machine, Process, Sandbox, Service, Session, wait_for};

use crate::helpers::clients::{count, faults, lean, plain};
use crate::helpers::profile::{BINARY, Profile, optimized, start, text, tracyd};
use crate::helpers::users::FIRST_USER;

#[test]
fn tracyd_works_inside_a_time_namespace() {
    let sandbox = Sandbox::enter();
    let program = lean();
    for offset in ["--monotonic=-5", "--monotonic=100000"] {
        let mut command = sandbox.command("unshare");
        command.args(["--time", "--fork", offset, BINARY, "run", "-o", "shifted"]);
        command.args([text(&program), "ticks", "300"]);
        let session = Session::start(&mut command, sandbox.path("shifted"));
        let profile = Profile::read(&tracyd(&sandbox), session.finish());
        assert!(profile.count(|stack| stack.has("spin")) > 0);
        assert_eq!(count(&profile.report, "zones", "tick"), 300);
        assert_eq!(faults(&profile.report), [""; 0]);
        assert!(!session.stderr().contains("a clock of its own"));
    }
}

#[test]
fn run_gives_the_status_and_passes_on_an_ignored_sigchld() {
    let sandbox = Sandbox::enter();
    let run = |program: &[&str]| {
        let mut command = sandbox.command("env");
        command.args(["--ignore-signal=CHLD", BINARY, "run", "--no-output", "--"]);
        Process::spawn(command.args(program)).wait()
    };
    let output = run(&["env", "--list-signal-handling", "false"]);
    assert!(output.stderr.contains("CHLD"), "{output:?}");
    assert!(!output.stderr.contains("exit status"), "{output:?}");
    assert_eq!(run(&["sh", "-c", "exit 7"]).status.code(), Some(7));
}

#[test]
#[ignore = "alone: it makes the kernel skip the probes of other sessions too"]
fn a_thread_whose_probe_was_skipped_is_counted_as_lost() {
    let sandbox = Sandbox::enter();
    let session = tracyd(&sandbox).run(&[], optimized("preempted.c").build(), &[]);
    let report = tracyd(&sandbox).report(&session.finish());
    let started: u64 = session.wait_for_stdout("threads ").parse().unwrap();
    let recorded = report["threads"].as_array().unwrap().len() as u64;
    let lost = report["losses"]["lifecycle_events"].as_u64().unwrap_or(0);
    assert!(
        recorded + lost >= started,
        "{recorded} and {lost} of {started}"
    );
}

#[test]
fn a_signal_past_the_limit_of_pending_ones_names_its_sender() {
    let program = optimized("crash.c").build();
    let sandbox = Sandbox::enter();
    let limited = ["--sigpending=0", text(&program), "wait", "2"];
    let victim = start(&sandbox, "prlimit".as_ref(), &limited);
    let session = tracyd(&sandbox).attach(&[], &[victim.pid()]);
    let killer = sandbox.spawn(
        "kill",
        &["-s", "ABRT", "-q", "1", &victim.pid().to_string()],
    );
    killer.success();
    let report = tracyd(&sandbox).report(&session.finish());
    assert_eq!(report["crashes"][0]["killer"]["pid"], killer.pid());
}

#[test]
fn a_user_gets_the_zones_of_a_process_whose_first_thread_has_exited() {
    let program = plain();
    let sandbox = Sandbox::enter();
    let service = Service::start(BINARY, &sandbox, "");
    let (program, pid) = service.spawn(FIRST_USER, sandbox.copy(&program), &["leaderless"]);
    program.wait_for_stdout("ready");
    let session = service.record(FIRST_USER, "attach", "leaderless", &[&pid]);
    wait_for("zones", || {
        (service.sessions(FIRST_USER).last()?["zones"].as_u64() > Some(0)).then_some(())
    });
    program.send_line("");
    program.success();
    session.success();
}

#[test]
#[ignore = "long: boots a guest"]
fn the_oldest_kernel_serves_a_leaderless_process_and_has_its_lockdown_named() {
    let program = optimized("standstill.cpp").build();
    let mut guest = Machine::quick().file(BINARY).file(program).boot();
    let stacks = guest.success(
        r#"mkdir -p /etc; echo user:x:1000:1000::/:/bin/sh >>/etc/passwd
        ./tracyd serve --state-dir state 2>serve.err &
        until grep -qs ready serve.err; do sleep 0.1; done
        sleep 1000 | su user -c 'exec ./standstill leaderless' >out &
        until grep -qs ') Z' /proc/$!/stat; do sleep 0.1; done
        su user -c "./tracyd stacks $!""#,
    );
    assert!(stacks.contains("standstill.cpp"), "{stacks}");

    let doctor = guest.success(
        "mount -t securityfs none /sys/kernel/security
        echo confidentiality >/sys/kernel/security/lockdown
        TRACYD_SOCKET=none ./tracyd doctor || true",
    );
    assert!(doctor.contains("lockdown=integrity"), "{doctor}");
}

#[test]
#[ignore = "long: boots a guest"]
fn the_oldest_kernel_gives_names_for_a_program_that_overlayfs_has_copied_up() {
    let program = optimized("clock_loop.c").build();
    let mut guest = Machine::quick().file(BINARY).file(program).boot();
    let stacks = guest.success(
        "mkdir layers merged
        mount -t tmpfs none layers
        mkdir layers/lower layers/upper layers/work
        cp clock_loop layers/lower
        mount -t overlay -o lowerdir=layers/lower,upperdir=layers/upper,workdir=layers/work none merged
        touch merged/clock_loop
        ./tracyd run -F 199 -o clock -- merged/clock_loop
        ./tracyd export --format folded -o - clock",
    );
    assert!(stacks.contains("main;read_clock"), "{stacks}");
}

#[test]
#[ignore = "long: builds a Debian root"]
fn a_unit_is_found_by_an_alias_and_behind_an_escaped_name() {
    let mut guest = Machine::debian().file(BINARY).boot_container();
    guest.success(
        r"cd /etc/systemd/system
        printf '[Service]\nType=exec\nExecStart=sleep 1000\n' >memory.service
        ln -s memory.service cache.service
        systemctl daemon-reload
        systemctl start memory
        for name in memory cache; do /work/tracyd attach --no-output -d 100ms --unit $name; done",
    );
    let absent = guest.run("./tracyd attach --unit absent");
    assert!(absent.stderr.contains("is not running"), "{absent:?}");
}

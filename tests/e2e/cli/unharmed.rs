//! Under `run`, a program starts as it does alone, and a session spoils nothing around it.

use std::os::unix::process::CommandExt;
use std::process::Command;

use tracyd_test_support::{Process, Program, Sandbox, Service, StockClient, past_the_start};

use crate::helpers::clients::{cases, count, plain, without_loader};
use crate::helpers::perf_only::is_perf_open_to_users;
use crate::helpers::profile::{BINARY, text, tracyd};
use crate::helpers::refusals::assert_refused;
use crate::helpers::users::NOBODY;

/// Shell lines for the programs of `awkward_programs`.
const AWKWARD: [&str; 19] = [
    "./client ignored-pipe",
    "./client fatal-pipe",
    "./client recover",
    "./client fault",
    "./client masked",
    "./client queries",
    "./bundled-client undumpable",
    "unshare -Urn ./client ticks 1",
    "./static-client ignored-pipe",
    "./static-client undumpable; unshare -Urn ./static-client ticks 1",
    "./static; ./musl; ./sanitized; ./32-bit; ./setuid",
    "./no-libc",
    "grep -zc '^$' /proc/self/environ",
    "./script; env -i env",
    "mkdir -p root$$; cp static root$$; unshare -Ur chroot root$$ /static",
    "unshare -Urm sh -c 'mount -t tmpfs none /proc; exec ./musl'",
    "LD_PRELOAD=libm.so.6 printenv LD_PRELOAD; printenv LD_PRELOAD",
    "ulimit -f 0; ./musl | cat",
    "ls /proc/self/fd; yes | head -n 1",
];

fn awkward_programs(sandbox: &Sandbox) {
    let shown = || Program::new("inherited.c");
    let bundled = ["-static-libgcc", "-static-libstdc++"];
    let narrow = ["-m32", "-nostdlib", "-static", "-DBARE"];
    for (name, binary) in [
        ("client", plain()),
        ("static-client", without_loader()),
        (
            "bundled-client",
            cases(StockClient::latest()).flags(&bundled).build(),
        ),
        (
            "no-libc",
            shown().flags(&["-nostdlib", "-pie", "-DBARE"]).build(),
        ),
        ("static", shown().flags(&["-static"]).build()),
        ("musl", shown().compiler("musl-gcc").build()),
        ("sanitized", shown().flags(&["-fsanitize=address"]).build()),
        ("32-bit", shown().flags(&narrow).build()),
        ("setuid", shown().build()),
    ] {
        sandbox.spawn("cp", &[text(&binary), name]).success();
    }
    let finish = "chmod u+s setuid; echo '#!./musl' >script; chmod +x script";
    sandbox.spawn("sh", &["-ec", finish]).success();
}

#[test]
fn awkward_programs_print_and_end_as_they_do_alone() {
    let sandbox = Sandbox::enter();
    awkward_programs(&sandbox);
    // The service makes its own copy under the usual name.
    let binary = sandbox.path("command");
    std::fs::rename(sandbox.copy(BINARY.as_ref()), &binary).unwrap();
    let run = [text(&binary), "run", "--no-output", "--"];
    // Only the programs' own errors go to the standard output, and tracyd's stay apart.
    let lines = AWKWARD.map(|it| format!("({it}; echo status $?) 2>&1"));
    let script = format!("ulimit -c 0; {}", lines.join("\n"));
    let compare = |how: &str, env: &dyn Fn() -> Command| {
        let [alone, profiled] = [&[][..], &run].map(|prefix| {
            let program = Process::spawn(env().args(prefix).args(["sh", "-c", &script]));
            program.success().stdout
        });
        assert!(
            alone.contains("status 141") && alone.contains("status 139"),
            "{alone}"
        );
        assert_eq!(profiled, alone, "{how}");
    };
    compare("as root", &|| sandbox.command("env"));
    if is_perf_open_to_users() {
        compare("as a user", &|| {
            let mut command = sandbox.command("env");
            command.uid(NOBODY).gid(NOBODY);
            command
        });
    }
    let service = Service::start(BINARY, &sandbox, "");
    compare("through the service", &|| service.command(NOBODY, "env"));
}

#[test]
fn a_program_that_ignores_sigpipe_survives_with_all_its_zones() {
    let stock = [66, 69, 76, 83].map(|it| cases(StockClient::new(it)).build());
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    for program in stock.into_iter().chain([without_loader()]) {
        let recording = tracyd.run(&[], program, &["ignored-pipe"]).finish();
        assert_eq!(count(&tracyd.report(&recording), "zones", "tick"), 100);
    }
}

#[test]
fn a_users_client_in_namespaces_of_its_own_gives_its_zones() {
    if !is_perf_open_to_users() {
        return;
    }
    let sandbox = Sandbox::enter();
    let [binary, program] = [BINARY.into(), without_loader()].map(|it| sandbox.copy(&it));
    sandbox.spawn("chmod", &["777", "."]).success();
    let mut run = sandbox.command(&binary);
    run.args([
        "run",
        "-o",
        "out.tracyd",
        "unshare",
        "-Urn",
        text(&program),
        "ticks",
        "3",
    ]);
    Process::spawn(run.uid(NOBODY).gid(NOBODY)).success();
    let report = tracyd(&sandbox).report(&sandbox.path("out.tracyd"));
    assert_eq!(count(&report, "zones", "tick"), 3);
}

#[test]
fn a_second_session_for_one_file_is_refused_before_its_program_starts() {
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let mut first = tracyd.run(&[], "cat", &[]);
    let second = tracyd.output(&["run", "-o", text(&first.recording), "touch", "ran"]);
    assert_refused(&second, &["another session is writing it", "-o"]);
    assert!(!sandbox.path("ran").exists());
    let other = tracyd.run(&[], "true", &[]).finish();
    let export = [
        "export",
        "--format=folded",
        text(&other),
        "-o",
        text(&first.recording),
    ];
    assert_refused(&tracyd.output(&export), &["another session is writing it"]);
    first.close_stdin();
    assert_eq!(tracyd.report(&first.finish())["session"]["name"], "cat");
    Process::spawn(&mut tracyd.command(&["run", "-o", text(&first.recording), "true"])).success();
}

#[test]
fn routine_deaths_of_descendants_take_one_line_and_stay_in_the_recording() {
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    // A child of `timeout` that has not reached its exec would exit, and not die of the signal.
    let seconds = 0.2 * past_the_start(1) as f64;
    let script =
        format!("yes | head -n 1; timeout {seconds} sleep 100; sh -c 'kill -SEGV $$'; true");
    let session = tracyd.run(&[], "env", &["--default-signal", "sh", "-c", &script]);
    let (recording, said) = (session.finish(), session.stderr());
    let lines = |text: &str, word: &str| text.lines().filter(|it| it.contains(word)).count();
    assert_eq!(
        (lines(&said, "SIGPIPE"), lines(&said, "SIGTERM")),
        (0, 1),
        "{said}"
    );
    assert!(
        said.contains("and 1 more such death") && lines(&said, "modules, with") == 1,
        "{said}"
    );
    assert_eq!(
        tracyd.report(&recording)["crashes"]
            .as_array()
            .unwrap()
            .len(),
        3
    );
    let page = |options: &[&str]| {
        tracyd
            .output(&[&["report", text(&recording)], options].concat())
            .stdout
    };
    assert_eq!(lines(&page(&[]), "SIGPIPE"), 1);
    assert!(page(&["--process", "yes"]).contains("ignore SIGPIPE"));
}

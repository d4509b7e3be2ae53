//! Real programs go past tracyd's limits, while its memory is capped. docs/reference/limits.md
//! lists those that a user can hit.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpListener;
use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::Value;
use tracyd_test_support::{Process, Program, Sandbox, Session, last_sample_in, wait_for};

use crate::helpers::crashes::{functions, threads};
use crate::helpers::processes::{signal, stop};
use crate::helpers::profile::{BINARY, Profile, optimized, passes_through, start, text, tracyd};
use crate::helpers::refusals::assert_fails_with;
use crate::helpers::rlimits::{FEW_DESCRIPTORS, MEMORY_CAP};
use crate::helpers::stripped::{assert_named, named, run_named, shell};
use crate::helpers::unwinding::{assert_all_in, run};

fn capped(sandbox: &Sandbox, limits: &[&str], args: &[&str]) -> Command {
    let mut command = sandbox.command("prlimit");
    command.arg(MEMORY_CAP).args(limits).arg(BINARY).args(args);
    command
}

/// `limits.c`, with a session attached.
struct Trial<'a> {
    sandbox: &'a Sandbox,
    program: Process,
    session: Session,
}

impl<'a> Trial<'a> {
    fn start(sandbox: &'a Sandbox, limits: &[&str]) -> Self {
        let program = start(sandbox, &optimized("limits.c").build(), &[]);
        let args = ["attach", "-o", "recording", &program.pid().to_string()];
        let session = Session::start(
            &mut capped(sandbox, limits, &args),
            sandbox.path("recording"),
        );
        Self {
            sandbox,
            program,
            session,
        }
    }

    fn order(&self, line: &str) {
        self.program.send_line(line);
        self.program.wait_for_stdout(&format!("did {line}"));
    }

    fn finish(mut self) -> Profile {
        self.program.close_stdin();
        Profile::read(&tracyd(self.sandbox), self.session.finish())
    }
}

fn has_note(report: &Value, words: &str) -> bool {
    report["notes"].to_string().contains(words)
}

#[test]
fn options_out_of_range_are_refused() {
    let sandbox = Sandbox::enter();
    for (args, words) in [
        ("run -F 25001 -- true", "25000"),
        ("run --buffer 1023K -- true", "1MiB"),
        ("run --max-size 1023K -- true", "1MiB"),
        ("report none --slowest-frames 101", "100"),
    ] {
        let args = Vec::from_iter(args.split(' '));
        assert_fails_with(
            &Process::spawn(&mut capped(&sandbox, &[], &args)).wait(),
            words,
        );
    }
}

#[test]
fn a_session_without_a_free_port_is_refused() {
    let sandbox = Sandbox::enter();
    let _taken =
        Vec::from_iter((8086..8286).map(|port| TcpListener::bind(("127.0.0.1", port)).unwrap()));
    let mut command = capped(&sandbox, &[], &["run", "--no-output", "--", "true"]);
    assert_fails_with(&Process::spawn(&mut command).wait(), "--listen");
}

#[test]
fn later_crashes_get_only_a_line() {
    let program = optimized("crash.c").build();
    let sandbox = Sandbox::enter();
    let script = r#"ulimit -c 0; for n in $(seq 12); do "$0" null; done 2>/dev/null; true"#;
    let args = [
        "run",
        "--no-output",
        "--",
        "sh",
        "-c",
        script,
        text(&program),
    ];
    let said = Process::spawn(&mut capped(&sandbox, &[], &args))
        .success()
        .stderr;
    assert_eq!(said.matches("(crashed):").count(), 10, "{said}");
}

#[test]
fn the_files_of_unmapped_code_are_closed_and_the_rest_keeps_its_stacks() {
    let sandbox = Sandbox::enter();
    let trial = Trial::start(&sandbox, &[]);
    let holds = |name: &str| {
        let descriptors = fs::read_dir(format!("/proc/{}/fd", trial.session.pid())).unwrap();
        let mut paths = descriptors
            .flatten()
            .flat_map(|it| fs::read_link(it.path()));
        paths.any(|path| path.ends_with(name))
    };
    trial.order("load 1");
    trial.order("unload 1");
    wait_for("the file to be opened", || holds("plugin-1.").then_some(()));
    trial.order("unload 600");
    wait_for("the file to be closed", || {
        (!holds("plugin-1.")).then_some(())
    });
    assert!(holds("plugin-0."));
    trial.order("huge");
    let profile = trial.finish();
    assert!(profile.count(|it| it.has("huge") && it.has("_start")) > 0);
}

#[test]
fn a_lack_of_descriptors_is_named_with_its_fix() {
    let sandbox = Sandbox::enter();
    let trial = Trial::start(&sandbox, &[FEW_DESCRIPTORS]);
    trial.order("load 900");
    trial.session.wait_for_stderr("raise `ulimit -Hn`");
    assert!(has_note(&trial.finish().report, "Too many open files"));
}

#[test]
fn large_stacks_of_fibers_and_signals_are_marked_as_cut() {
    for place in ["fiber", "signal"] {
        let sandbox = Sandbox::enter();
        let trial = Trial::start(&sandbox, &[]);
        trial.order(place);
        let profile = trial.finish();
        let large = Vec::from_iter(profile.stacks.iter().filter(|it| it.has("on_large_stack")));
        assert!(
            large.iter().any(|it| it.frames[0] == "[truncated]"),
            "{place}: {large:?}"
        );
    }
}

#[test]
fn code_and_sources_that_are_too_large_for_the_symbol_view_are_named() {
    let sandbox = Sandbox::enter();
    let source = fs::read_to_string(Program::new("limits.c").source()).unwrap();
    fs::write(sandbox.path("long.c"), source + &"\n".repeat(256 << 10)).unwrap();
    for header in ["burn.h", "machine_code.h"] {
        sandbox.copy(Program::new(header).source());
    }
    sandbox
        .spawn("gcc", &["-g", "-O2", "-pthread", "long.c"])
        .success();
    let mut command = capped(&sandbox, &[], &["run", "-o", "recording", "--", "./a.out"]);
    let mut session = Session::start(&mut command, sandbox.path("recording"));
    ["huge", "signal"]
        .iter()
        .for_each(|line| session.send_line(line));
    let notes = [
        "huge, which is over 128 KiB",
        "long.c, which is over 256 KiB",
    ];
    // A session's end gives listings little time, so this waits for the file to have them.
    wait_for("the notes", || {
        let report = tracyd(&sandbox)
            .output(&["report", "--json", "recording"])
            .stdout;
        notes.iter().all(|note| report.contains(note)).then_some(())
    });
    session.close_stdin();
    session.finish();
}

#[test]
fn an_oversized_debug_file_is_not_fetched() {
    let sandbox = Sandbox::enter();
    sandbox.copy(&optimized("deep.c").flags(&["-Wl,--build-id"]).build());
    sandbox.spawn("strip", &["--strip-debug", "deep"]).success();
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", server.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut socket in server.incoming().flatten() {
            let _ = socket.read(&mut [0; 4096]);
            let _ = socket.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 3000000000\r\n\r\n");
        }
    });
    let mut command = capped(
        &sandbox,
        &[],
        &["run", "--no-output", "--", "./deep", "1", "0.05"],
    );
    command.envs([("DEBUGINFOD_URLS", &*url), ("NO_PROXY", "127.0.0.1")]);
    command.env("XDG_CACHE_HOME", sandbox.path("cache"));
    let said = Process::spawn(&mut command).success().stderr;
    assert!(
        said.contains("3000000000 bytes is over the limit"),
        "{said}"
    );
}

#[test]
#[ignore = "long: fills every ring"]
fn what_full_rings_lose_is_counted_by_cause() {
    let sandbox = Sandbox::enter();
    let trial = Trial::start(&sandbox, &[]);
    stop(trial.session.pid());
    ["switch 500000", "threads 60000", "remap 20000"]
        .iter()
        .for_each(|line| trial.order(line));
    signal(trial.session.pid(), Signal::SIGCONT);
    // The kernel tells of lost mappings only with the next one that fits.
    let mut rounds = 0;
    wait_for("the losses", || {
        rounds += 1;
        trial.order(&format!("remap 1 {rounds}."));
        let report = tracyd(&sandbox)
            .output(&["report", "--json", "recording"])
            .stdout;
        report.contains(r#""mappings":"#).then_some(())
    });
    let losses = &trial.finish().report["losses"];
    for cause in ["switches", "lifecycle_events", "mappings"] {
        assert!(losses[cause].as_u64() > Some(0), "{cause}: {losses}");
    }
}

#[test]
#[ignore = "long: fills a ring"]
fn a_program_whose_exec_was_lost_gets_stacks_again() {
    let sandbox = Sandbox::enter();
    let trial = Trial::start(&sandbox, &[]);
    stop(trial.session.pid());
    trial.order("threads 60000");
    trial.order("exec");
    signal(trial.session.pid(), Signal::SIGCONT);
    let mut rounds = 0;
    wait_for("a named stack", || {
        rounds += 1;
        trial.order(&format!("huge {rounds}."));
        last_sample_in(&trial.session.recording, "huge")
    });
    assert!(trial.finish().report["losses"]["lifecycle_events"].as_u64() > Some(0));
}

#[test]
#[ignore = "long: 50 MB of stacks"]
fn a_crash_that_overfills_its_ring_lists_every_thread() {
    let sandbox = Sandbox::enter();
    let trial = Trial::start(&sandbox, &[]);
    stop(trial.session.pid());
    trial.program.send_line("crash 100");
    trial.program.wait();
    signal(trial.session.pid(), Signal::SIGCONT);
    let report = trial.finish().report;
    let threads = report["crashes"][0]["threads"].as_array().unwrap();
    let whole = threads
        .iter()
        .filter(|it| it["stack_end"] == "complete")
        .count();
    assert!(
        threads.len() == 101 && (10..100).contains(&whole),
        "{whole} of {}",
        threads.len()
    );
    assert!(threads.iter().all(|it| it["frames"][0].is_object()));
}

#[test]
#[ignore = "long: thousands of threads"]
fn faults_that_the_probes_have_forgotten_still_show_in_their_threads_stacks() {
    let sandbox = Sandbox::enter();
    let trial = Trial::start(&sandbox, &[]);
    trial.program.send_line("fault 2500");
    trial.program.wait();
    let report = trial.finish().report;
    let threads = threads(&report["crashes"][0]).iter();
    assert_eq!(
        threads
            .filter(|it| functions(it).contains(&"fault"))
            .count(),
        2500
    );
}

#[test]
fn large_stacks_are_whole_up_to_the_cap_and_marked_past_it() {
    let program = optimized("deep.c").build();
    let sandbox = Sandbox::enter();
    assert_all_in(
        &run(&sandbox, text(&program), &["500", "0.2"]),
        "bottom",
        |stack| {
            let levels = stack.frames.iter().filter(|it| *it == "descend").count();
            stack.frames[0] == "_start" && levels == 500
        },
    );
    assert_all_in(
        &run(&sandbox, text(&program), &["wide", "0.2"]),
        "bottom",
        |stack| passes_through(stack, &["_start", "main", "wide", "bottom"]),
    );
    let too_deep = run(&sandbox, text(&program), &["2000", "0.2"]);
    assert_all_in(&too_deep, "bottom", |stack| {
        stack.frames[0] == "[truncated]"
    });
    let cut = &too_deep.report["samples"]["cut"][0];
    assert_eq!(cut["reason"], "too_deep");
    let mut functions = too_deep.report["functions"].as_array().unwrap().iter();
    let bottom = functions.find(|it| it["function"] == "bottom").unwrap();
    assert!(cut["count"].as_u64().unwrap() >= bottom["total_samples"].as_u64().unwrap());
}

#[test]
#[ignore = "long: waits out the limits on a session's end"]
fn the_end_of_a_session_limits_the_wait_for_a_server() {
    let sandbox = Sandbox::enter();
    sandbox.copy(&named("exported"));
    shell(&sandbox, "strip --strip-debug named");
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", silent.local_addr().unwrap());
    let environment = [("DEBUGINFOD_URLS", &*url), ("DEBUGINFOD_TIMEOUT", "1000")];
    let (profile, said) = run_named(&sandbox, &[], &environment);
    assert_named(&profile, "exported");
    assert!(said.contains("debuginfod was not done in time"), "{said}");
}

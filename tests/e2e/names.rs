//! Names from the right file, wherever it is.

use std::fs;
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::time::Instant;

use tracyd_test_support::{FoldedStack, Process, Program, Sandbox, Session, few_samples, wait_for};

use crate::profile::{BINARY, Profile, optimized, passes_through, start, text, tracyd};

/// All have one build id.
fn named(function: &str) -> PathBuf {
    let flags = [&*format!("-DNAME={function}"), "-Wl,--build-id=0x7e57ab1e"];
    optimized("named.c").flags(&flags).build()
}

fn shell(sandbox: &Sandbox, script: &str) {
    sandbox.spawn("sh", &["-ec", script]).success();
}

/// Leaves the program as `named`, and its debug information in `debug/`.
pub fn strip(sandbox: &Sandbox) {
    sandbox.copy(&named("hidden"));
    shell(
        sandbox,
        "mkdir debug; objcopy --only-keep-debug named debug/named.debug; strip named",
    );
}

/// Runs the program to its end. Returns also what tracyd said.
pub fn run(sandbox: &Sandbox, options: &[&str], environment: &[(&str, &str)]) -> (Profile, String) {
    let (tracyd, recording) = (tracyd(sandbox), sandbox.path("recording"));
    let mut command = tracyd.command(&["run", "-o", text(&recording)]);
    command
        .args(options)
        .arg("./named")
        .envs(environment.iter().copied());
    command
        .env("XDG_CACHE_HOME", sandbox.path("cache"))
        .env("NO_PROXY", "127.0.0.1");
    let session = Session::start(&mut command, recording);
    session.send_line("");
    (Profile::read(&tracyd, session.finish()), session.stderr())
}

/// Attaches to a program that waits for its line, and follows it to its end.
fn attach(sandbox: &Sandbox, process: &Process) -> Profile {
    let tracyd = tracyd(sandbox);
    let session = tracyd.attach(&[], &[process.pid()]);
    process.send_line("");
    Profile::read(&tracyd, session.finish())
}

#[track_caller]
fn assert_named(profile: &Profile, function: &str) {
    let count = profile.count(|stack| passes_through(stack, &["_start", "main", function]));
    assert!(count > few_samples(50), "{:?}", profile.stacks);
}

#[test]
fn a_debug_directory_serves_at_once_or_later() {
    let sandbox = Sandbox::enter();
    strip(&sandbox);
    assert_named(&run(&sandbox, &["--debug-dir", "debug"], &[]).0, "hidden");
    let (bare, _) = run(&sandbox, &[], &[]);
    assert_eq!(bare.count(|stack| stack.has("hidden")), 0);

    shell(
        &sandbox,
        "mkdir wrong; cp /bin/true wrong/named.debug; rm named",
    );
    let tracyd = tracyd(&sandbox);
    let symbolize = |directory, output| {
        tracyd
            .output(&[
                "symbolize",
                "recording",
                "--debug-dir",
                directory,
                "-o",
                output,
            ])
            .stderr
    };
    assert!(symbolize("wrong", "later").contains("from another build"));
    assert!(symbolize("absent", "later").contains("absent is not a directory"));
    assert!(symbolize("debug", "recording").contains("the recording itself"));
    symbolize("debug", "later");
    let later = Profile::read(&tracyd, sandbox.path("later"));
    assert_named(&later, "hidden");
    assert_eq!(later.report["samples"], bare.report["samples"]);
}

#[test]
fn debuginfod_names_a_stripped_program_and_the_cache_outlasts_it() {
    let sandbox = Sandbox::enter();
    strip(&sandbox);
    let server = sandbox.spawn(
        "debuginfod",
        &["-p", "8002", "-d", ":memory:", "-F", "debug"],
    );
    let url = "http://127.0.0.1:8002";
    wait_for("the server's scan", || {
        TcpStream::connect("127.0.0.1:8002").ok()?;
        let mut wget = sandbox.command("wget");
        wget.args([
            "-q",
            "--no-proxy",
            &format!("{url}/buildid/7e57ab1e/debuginfo"),
        ]);
        wget.status().unwrap().success().then_some(())
    });
    assert_named(&run(&sandbox, &[], &[("DEBUGINFOD_URLS", url)]).0, "hidden");
    drop(server);
    assert_named(&run(&sandbox, &[], &[("DEBUGINFOD_URLS", url)]).0, "hidden");
}

#[test]
fn a_silent_server_costs_only_what_it_would_have_sent() {
    let sandbox = Sandbox::enter();
    sandbox.copy(&named("exported"));
    shell(&sandbox, "strip --strip-debug named");
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", silent.local_addr().unwrap());
    let (profile, said) = run(
        &sandbox,
        &[],
        &[("DEBUGINFOD_URLS", &url), ("DEBUGINFOD_TIMEOUT", "2")],
    );
    assert_named(&profile, "exported");
    assert_eq!(profile.samples("lost"), 0);
    assert!(
        said.contains(&format!("debuginfod at {url} failed: timeout")),
        "{said}"
    );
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
    let (profile, said) = run(&sandbox, &[], &environment);
    assert_named(&profile, "exported");
    assert!(said.contains("debuginfod was not done in time"), "{said}");
}

#[test]
fn a_program_that_was_replaced_keeps_its_names() {
    let sandbox = Sandbox::enter();
    let process = start(&sandbox, &sandbox.copy(&named("running")), &[]);
    shell(
        &sandbox,
        &format!("cp {} new; mv new named", text(&named("newer"))),
    );
    assert_named(&attach(&sandbox, &process), "running");
}

#[test]
fn a_containers_own_program_and_debug_file_are_used() {
    let sandbox = Sandbox::enter();
    fs::create_dir(sandbox.path("bin")).unwrap();
    strip(&sandbox);
    shell(
        &sandbox,
        &format!("cp {} bin/named", text(&named("outside"))),
    );
    let script = "mount -t tmpfs none bin; cp named debug/named.debug bin; exec bin/named";
    let process = start(
        &sandbox,
        "unshare".as_ref(),
        &["--mount", "sh", "-ec", script],
    );
    assert_named(&attach(&sandbox, &process), "hidden");
}

#[test]
fn programs_with_one_build_id_keep_their_own_names() {
    let sandbox = Sandbox::enter();
    let script = format!(
        "echo | {}; echo | {}",
        text(&named("first")),
        text(&named("second"))
    );
    let tracyd = tracyd(&sandbox);
    let profile = Profile::read(&tracyd, tracyd.run(&[], "sh", &["-c", &script]).finish());
    assert_named(&profile, "first");
    assert_named(&profile, "second");
}

#[test]
fn a_jit_in_a_container_is_named_as_its_map_grows() {
    let sandbox = Sandbox::enter();
    let program = optimized("jit.c").build();
    let script = "exec 3<$0; mount -t tmpfs none /tmp; exec /dev/fd/3";
    let args = [
        "--mount",
        "--pid",
        "--fork",
        "--kill-child",
        "sh",
        "-ec",
        script,
        text(&program),
    ];
    let process = sandbox.spawn("unshare", &args);
    let page = process.wait_for_stdout("ready ");
    let profile = attach(&sandbox, &process);
    assert_named(&profile, "early");
    assert_named(&profile, "late");
    assert!(profile.samples("by_frame_pointers") > few_samples(100));
    let shown = format!("{:?}", profile.stacks);
    assert!(
        shown.contains("[anonymous]+0x") && !shown.contains(page.trim()),
        "{shown}"
    );
}

#[test]
#[ignore = "long: links and reads 300 MB of debug information"]
fn large_debug_information_delays_no_name_and_may_not_fit() {
    let sandbox = Sandbox::enter();
    let sources = ["named.c", "large_debug_info.s"].map(Program::new);
    let [code, filler] = sources.each_ref().map(|it| text(it.source()));
    sandbox
        .spawn(
            "gcc",
            &["-O2", "-g", "-DNAME=large", "-o", "named", code, filler],
        )
        .success();
    let tracyd = tracyd(&sandbox);
    let session = tracyd.run(&[], "sh", &["-c", "echo | ./named; read _"]);
    let started = Instant::now();
    let has_inlined = |stack: &FoldedStack| passes_through(stack, &["large", "spin"]);
    let first = wait_for("the first names", || {
        Some(tracyd.folded(&session.recording)).filter(|all| all.iter().any(|it| it.has("large")))
    });
    let with_lines = first.iter().any(has_inlined);
    println!(
        "first names in the file after {:?}; with lines: {with_lines}",
        started.elapsed()
    );
    session.send_line("");
    let profile = Profile::read(&tracyd, session.finish());
    assert!(profile.count(has_inlined) > 50 && profile.samples("lost") == 0);

    let limited = format!("echo | prlimit --data=500000000 {BINARY} run -o cramped ./named");
    let said = sandbox.spawn("sh", &["-c", &limited]).success().stderr;
    assert!(said.contains("do not fit the memory limit"), "{said}");
    assert_named(&Profile::read(&tracyd, sandbox.path("cramped")), "large");
}

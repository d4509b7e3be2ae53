//! Names from the right file, wherever it is.

use std::fs;
use std::net::{TcpListener, TcpStream};
use std::time::Instant;

use tracyd_test_support::{FoldedStack, Process, Program, Sandbox, few_samples, wait_for};

use crate::helpers::profile::{BINARY, Profile, optimized, passes_through, start, text, tracyd};
use crate::helpers::stripped::{assert_named, named, run_named, shell, strip};

/// Attaches to a program that waits for its line, and follows it to its end.
fn attach(sandbox: &Sandbox, process: &Process) -> Profile {
    let tracyd = tracyd(sandbox);
    let session = tracyd.attach(&[], &[process.pid()]);
    process.send_line("");
    Profile::read(&tracyd, session.finish())
}

#[track_caller]
#[test]
fn a_debug_directory_serves_at_once_or_later() {
    let sandbox = Sandbox::enter();
    strip(&sandbox);
    assert_named(
        &run_named(&sandbox, &["--debug-dir", "debug"], &[]).0,
        "hidden",
    );
    let (bare, _) = run_named(&sandbox, &[], &[]);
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
    assert_named(
        &run_named(&sandbox, &[], &[("DEBUGINFOD_URLS", url)]).0,
        "hidden",
    );
    drop(server);
    assert_named(
        &run_named(&sandbox, &[], &[("DEBUGINFOD_URLS", url)]).0,
        "hidden",
    );
}

#[test]
fn a_silent_server_costs_only_what_it_would_have_sent() {
    let sandbox = Sandbox::enter();
    sandbox.copy(&named("exported"));
    shell(&sandbox, "strip --strip-debug named");
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", silent.local_addr().unwrap());
    let (profile, said) = run_named(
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

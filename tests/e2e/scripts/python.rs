//! Python's frames, in samples, waits, crashes and `stacks`.

use std::fs;
use std::path::PathBuf;

use serde_json::Value;
use tracyd_test_support::runtimes::conda_package;
use tracyd_test_support::{FoldedStack, Process, Sandbox, Service, StrictViewer, is_in_guest};

use super::checks::{Scenes, has_in_order, script};
use crate::helpers::crashes::{functions, threads};
use crate::helpers::perf_only::without_btf;
use crate::helpers::profile::{BINARY, Profile, optimized, passes_through, start, text, tracyd};
use crate::helpers::users::FIRST_USER;

/// Debian's is stripped, and has the interpreter linked in.
const PYTHON: &str = "/usr/bin/python3";

fn scenes(interpreter: impl Into<PathBuf>) -> Scenes {
    Scenes {
        interpreter: interpreter.into(),
        script: script("scenes.py"),
        library: Some(
            optimized("scripts/native_calls.c")
                .flags(&["-shared", "-fPIC"])
                .build(),
        ),
    }
}

fn assert_tracebacks(scenes: &Scenes, sandbox: &Sandbox) {
    let stacks = scenes.assert_parked_stacks(sandbox);
    let mut through_c = vec![
        "<lambda>",
        "called_back",
        "call_back",
        "ffi_call",
        "in_callback",
        "start_thread",
    ];
    // A guest has no debug files for libc.
    if is_in_guest() {
        through_c.retain(|&it| it != "start_thread");
    }
    // `ffi_call` ends in a tail call there.
    if cfg!(target_arch = "aarch64") {
        through_c.retain(|&it| it != "ffi_call");
    }
    assert!(
        stacks
            .threads()
            .iter()
            .any(|it| has_in_order(it, &through_c)),
        "{}",
        stacks.0
    );
    scenes.assert_wait_stacks(sandbox);
    scenes.assert_crash(sandbox);
}

fn assert_split(scenes: &Scenes, sandbox: &Sandbox, scene: &str) {
    let profile = scenes.assert_split(sandbox, scene);
    let in_place = |it: &FoldedStack| {
        passes_through(
            it,
            &["split", "ffi_call", "call_back", "called_back", "light"],
        )
    };
    assert_eq!(profile.count(|it| it.has("light") && !in_place(it)), 0);
    assert_eq!(
        profile.count(|it| it.has("heavy") && it.has("_PyEval_EvalFrameDefault")),
        0
    );
    let hottest = &profile.report["functions"][0];
    assert_eq!(
        (&hottest["function"], &hottest["file"]),
        (&"heavy".into(), &text(&scenes.script).into())
    );
}

fn assert_gil(scenes: &Scenes, sandbox: &Sandbox) {
    let (profile, printed) = scenes.run(sandbox, &[], "gil");
    let holder = format!(
        " ({}) in hog]",
        printed.trim().strip_prefix("holder ").unwrap()
    );
    let waits = profile.report["waits"].as_array().unwrap().iter();
    let for_holder =
        waits.filter(|it| has_in_order(it, &[&holder, "[waiting for the GIL]", "gil"]));
    let waited: u64 = for_holder.map(|it| it["total_ns"].as_u64().unwrap()).sum();
    // In a guest, the waiter spends much of that time waiting for its emulated CPU.
    let least_ms = if is_in_guest() { 100 } else { 450 };
    assert!(
        waited > least_ms * 1_000_000,
        "the holder ran for 500 ms: {:#}",
        profile.report["waits"]
    );
}

#[test]
fn stacks_waits_and_crashes_agree_with_the_interpreters_tracebacks() {
    assert_tracebacks(&scenes(PYTHON), &Sandbox::enter());
}

#[test]
fn shares_agree_with_the_programs_clock_also_in_a_forked_child() {
    let (scenes, sandbox) = (scenes(PYTHON), Sandbox::enter());
    assert_split(&scenes, &sandbox, "split");
    assert_split(&scenes, &sandbox, "fork");
}

#[test]
fn a_wait_for_the_gil_names_the_holder_and_its_function() {
    assert_gil(&scenes(PYTHON), &Sandbox::enter());
}

#[test]
fn a_reused_address_never_gives_an_earlier_name() {
    let (scenes, sandbox) = (scenes(PYTHON), Sandbox::enter());
    let (profile, printed) = scenes.run(&sandbox, &["-F", "4000"], "reuse");
    let addresses: u32 = printed
        .trim()
        .strip_prefix("addresses ")
        .unwrap()
        .parse()
        .unwrap();
    assert!(addresses < 20, "the scene has to reuse addresses");
    let samples = (100..300).map(|number| {
        let [outer, inner] = ["outer", "inner"].map(|it| format!("{it}_{number}"));
        assert_eq!(profile.count(|it| it.has(&inner) && !it.has(&outer)), 0);
        profile.count(|it| it.has(&inner))
    });
    // Each function runs for the time of eight samples.
    assert!(samples.filter(|it| (4..=16).contains(it)).count() >= 180);
}

#[test]
fn a_run_of_milliseconds_has_its_names_and_its_crash_line() {
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let code = "import ctypes\ndef work(): return sum(range(500000))\nwork()\nctypes.string_at(0)";
    let session = tracyd.run(&["-F", "4000"], "env", &[PYTHON, "-S", "-c", code]);
    session.wait();
    let profile = Profile::read(&tracyd, session.recording.clone());
    assert!(profile.count(|it| it.has("work")) > 0);
    let crashed = &threads(&profile.report["crashes"][0])[0];
    let frames = crashed["frames"].as_array().unwrap();
    let is_in_ffi = |it: &serde_json::Value| {
        it["module"]
            .as_str()
            .is_some_and(|it| it.contains("libffi"))
    };
    let mut inner = frames.iter().take_while(|it| it["function"] != "string_at");
    assert!(inner.any(is_in_ffi), "{crashed}");
    assert!(
        has_in_order(crashed, &["string_at", "<module>"]),
        "{crashed}"
    );
    assert_eq!(
        frames
            .iter()
            .find(|it| it["function"] == "<module>")
            .unwrap()["line"],
        4
    );
}

#[test]
fn frames_are_found_beyond_a_deep_native_recursion_and_at_its_overflow() {
    let (scenes, sandbox) = (scenes(PYTHON), Sandbox::enter());
    let (profile, printed) = scenes.run(&sandbox, &[], "overflow");
    assert!(profile.count(|it| it.has("spin")) > 20);
    assert_eq!(profile.count(|it| it.has("spin") && !it.has("overflow")), 0);
    scenes.assert_tracebacks(&printed, threads(&profile.report["crashes"][0]));
}

#[test]
fn an_embedded_interpreter_folds_away_and_its_program_stays() {
    let sandbox = Sandbox::enter();
    let ask = "import sysconfig; print(sysconfig.get_config_var('INCLUDEPY'), sysconfig.get_config_var('LIBPL'), sysconfig.get_python_version())";
    let config = sandbox.spawn(PYTHON, &["-c", ask]).success().stdout;
    let [headers, libraries, version] = Vec::from_iter(config.split_whitespace())[..] else {
        panic!("{config}")
    };
    let shared = format!("-lpython{version}");
    let whole = format!("{libraries}/libpython{version}.a -no-pie -rdynamic -lm -lz -lexpat");
    for linking in [shared, whole] {
        let flags = format!("-I{headers} {linking}");
        let engine = optimized("scripts/python_engine.c")
            .flags(&Vec::from_iter(flags.split(' ')))
            .build();
        let stacks = scenes(engine).assert_parked_stacks(&sandbox);
        let main = functions(&stacks.threads()[0]).join(" ");
        assert!(
            main.contains("points <module> run_script main"),
            "{linking}: {main}"
        );
    }
}

#[test]
fn an_option_shows_the_interpreters_frames_and_a_deep_stack_is_cut() {
    let (scenes, sandbox) = (scenes(PYTHON), Sandbox::enter());
    let (profile, _) = scenes.run(&sandbox, &["--interpreter-frames"], "endless");
    let deep = Vec::from_iter(profile.stacks.iter().filter(|it| it.has("spin")));
    assert!(!deep.is_empty());
    for stack in deep {
        assert!(passes_through(
            stack,
            &["[truncated]", "endless", "_PyEval_EvalFrameDefault", "spin"]
        ));
        assert_eq!(
            stack.frames.iter().filter(|it| *it == "endless").count(),
            2048
        );
    }
}

#[test]
fn the_viewer_gets_the_file_and_the_line_also_from_a_container() {
    let sandbox = Sandbox::enter();
    let source = "import sys\nprint('ready', flush=True)\ndef hot():\n    while True: sum(range(9999))\nhot()\n";
    fs::create_dir(sandbox.path("app")).unwrap();
    let path = sandbox.path("app/main.py");
    let inside = format!(
        "mount -t tmpfs none app; printf %s \"$0\" >{0}; touch -d '-1 hour' {0}; exec {PYTHON} {0}",
        text(&path)
    );
    let process = start(
        &sandbox,
        "unshare".as_ref(),
        &["--mount", "sh", "-ec", &inside, source],
    );
    let tracyd = tracyd(&sandbox);
    let session = tracyd.attach(&["--embed-source", "-d", "500ms"], &[process.pid()]);
    let replay = tracyd.replay(&session.finish());
    let model = StrictViewer::new(83).connect(replay.address).finish();
    let mut frames = model.samples().flat_map(|it| it.stack.frames());
    let hot = frames.find(|it| it.function == "hot").unwrap();
    assert_eq!((&*hot.file, hot.line), (text(&path), 4));
    assert_eq!(model.sources[text(&path)].as_deref(), Some(source));
    assert!(model.samples().all(|it| it.stack.mentions("<module>")));
}

#[test]
fn an_ordinary_user_gets_frames_through_the_service_and_in_a_stored_crash() {
    let (mut scenes, sandbox) = (scenes(PYTHON), Sandbox::enter());
    (scenes.script, scenes.library) = (
        sandbox.copy(&scenes.script),
        scenes.library.map(|it| sandbox.copy(&it)),
    );
    let service = Service::start(BINARY, &sandbox, "[[rule]]\ncrashes = true\n");
    let (parked, pid) = service.spawn(FIRST_USER, PYTHON, &scenes.arguments("points"));
    parked.wait_for_stdout("ready");
    let stacks = service.json(FIRST_USER, &["stacks", &pid]);
    scenes.assert_tracebacks(&parked.stdout(), threads(&stacks));
    let (crasher, _) = service.spawn(FIRST_USER, PYTHON, &scenes.arguments("crash"));
    scenes.assert_tracebacks(
        &crasher.wait().stdout,
        threads(&service.crashes(FIRST_USER, 1)[0]),
    );
}

fn assert_only_native(sandbox: &Sandbox, command: &mut std::process::Command, notice: &str) {
    let code =
        "import time\ndef work():\n    while time.process_time() < 0.6: sum(range(9999))\nwork()";
    let said = Process::spawn(command.args(["-c", code])).success().stderr;
    assert_eq!(said.matches(notice).count(), 1, "{said}");
    let profile = Profile::read(&tracyd(sandbox), sandbox.path("out"));
    assert_eq!(profile.count(|it| it.has("work")), 0);
    assert!(profile.share(|it| it.has("_PyEval_EvalFrameDefault")) > 0.5);
}

#[test]
fn an_unknown_version_or_a_lack_of_probes_gives_native_stacks_and_a_notice() {
    let sandbox = Sandbox::enter();
    let version = sandbox
        .spawn(PYTHON, &["-c", "import sys; print(sys.hexversion)"])
        .success()
        .stdout;
    let version = version.trim().parse::<u64>().unwrap().to_le_bytes();
    let future = sandbox.copy(&fs::canonicalize(PYTHON).unwrap());
    let mut bytes = fs::read(&future).unwrap();
    for word in bytes
        .as_chunks_mut()
        .0
        .iter_mut()
        .filter(|it| **it == version)
    {
        word[2] = 99;
    }
    fs::write(&future, bytes).unwrap();
    let mut command = tracyd(&sandbox).command(&["run", "-o", "out", "--", text(&future)]);
    assert_only_native(&sandbox, &mut command, "is Python 3.99.");
    let mut command = without_btf(&sandbox, &["run", "-o", "out", "--", PYTHON]);
    assert_only_native(&sandbox, &mut command, "stacks have no Python functions");
}

#[test]
fn functions_of_one_name_have_a_row_each() {
    let sandbox = Sandbox::enter();
    let code = "a = lambda: sum(range(9000000))\nb = lambda: sum(range(3000000))\na(), b()";
    let tracyd = tracyd(&sandbox);
    let report = tracyd.report(&tracyd.run(&[], PYTHON, &["-c", code]).finish());
    let rows = report["functions"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|it| it["function"] == "<lambda>");
    assert_eq!(
        Value::from_iter(rows.map(|it| it["line"].clone())),
        serde_json::json!([1, 2])
    );
}

#[test]
#[ignore = "it installs nine interpreters from conda-forge, and takes minutes"]
fn every_version_agrees_with_its_tracebacks_and_its_clock() {
    let sandbox = Sandbox::enter();
    let free_threaded = ["3.13.*=*_cp313t", "3.14.*=*_cp314t"];
    let with_gil = [
        "3.10",
        "3.11",
        "3.12",
        "3.13.*=*_cp313",
        "3.14.*=*_cp314",
        "3.15.*=*_cp315",
    ];
    let python = |version| conda_package(&format!("python={version}")).join("bin/python3");
    for version in with_gil.into_iter().chain(free_threaded) {
        println!("{version}");
        let scenes = scenes(python(version));
        assert_tracebacks(&scenes, &sandbox);
        assert_split(&scenes, &sandbox, "split");
        assert_split(&scenes, &sandbox, "fork");
        if with_gil.contains(&version) {
            assert_gil(&scenes, &sandbox);
        }
    }
    let mut command = tracyd(&sandbox).command(&["run", "-o", "out", "--", text(&python("3.9"))]);
    assert_only_native(&sandbox, &mut command, "is Python of an earlier version");
}

//! The frames of Lua and LuaJIT, standalone and linked into a program.

use std::path::PathBuf;

use tracyd_test_support::readers::install_program;
use tracyd_test_support::runtimes::conda_package;
use tracyd_test_support::{FoldedStack, Sandbox, StrictViewer};

use super::checks::{Scenes, has_in_order, script};
use crate::helpers::crashes::functions;
use crate::helpers::profile::{optimized, text, tracyd};
use crate::helpers::unwinding::run;

fn scenes(interpreter: impl Into<PathBuf>) -> Scenes {
    Scenes {
        interpreter: interpreter.into(),
        script: script("scenes.lua"),
        library: None,
    }
}

fn engine(headers: &str, library: &str) -> Scenes {
    scenes(
        optimized("scripts/lua_engine.c")
            .flags(&[&format!("-I{headers}"), library, "-lm", "-ldl"])
            .build(),
    )
}

/// Returns the name of the function whose definition has this text.
fn function(definition: &str) -> String {
    let source = std::fs::read_to_string(script("scenes.lua")).unwrap();
    let line = source
        .lines()
        .position(|it| it.contains(definition))
        .unwrap()
        + 1;
    format!("{}:{line}", text(&script("scenes.lua")))
}

fn assert_engine(scenes: &Scenes, sandbox: &Sandbox) {
    let stacks = scenes.assert_parked_stacks(sandbox);
    let mut main = functions(&stacks.threads()[0]);
    // A shared library shows the functions through which it was entered.
    main.retain(|it| !it.starts_with("lua_call") && !it.starts_with("lua_pcall"));
    let main = main.join(" ");
    let around_c = [
        function("local function nested"),
        function("  dispatch(function()"),
        "engine_dispatch".into(),
        function("function scenes.points"),
        format!("{}:0", text(&scenes.script)),
        "main".into(),
    ];
    assert!(main.contains(&around_c.join(" ")), "{main}");
    scenes.assert_crash(sandbox);
    let (profile, _) = scenes.run(sandbox, &[], "native");
    let calls_spin = |it: &FoldedStack| {
        it.frames
            .array_windows()
            .any(|[a, b]| *a == function("function in_script") && b == "lua_spin")
    };
    assert!(profile.count(calls_spin) > 0, "{:?}", profile.stacks);
    assert_eq!(profile.count(|it| it.has("spin") && !calls_spin(it)), 0);
}

#[test]
fn debians_interpreters_agree_with_their_tracebacks() {
    let sandbox = Sandbox::enter();
    for name in ["lua5.1", "lua5.2", "lua5.3", "lua5.4", "luajit"] {
        scenes(name).assert_parked_stacks(&sandbox);
        scenes(name).assert_wait_stacks(&sandbox);
    }
}

#[test]
fn shares_agree_with_the_programs_clock() {
    let sandbox = Sandbox::enter();
    for name in ["lua5.1", "lua5.2", "lua5.3", "lua5.4", "luajit"] {
        scenes(name).assert_split(&sandbox, "split");
    }
    scenes("luajit").assert_split(&sandbox, "interpreted_split");
}

#[test]
fn a_built_in_that_calls_the_c_library_has_its_script() {
    let (sandbox, code) = (
        Sandbox::enter(),
        "jit.off() while os.clock() < 0.2 do for i = 1, 99999 do math.sin(i) end end",
    );
    let profile = run(&sandbox, "luajit", &["-e", code]);
    let in_sine = |it: &FoldedStack| it.frames.iter().any(|it| it.starts_with("__sin"));
    assert!(profile.count(in_sine) > 10, "{:?}", profile.stacks);
    assert_eq!(
        profile.count(|it| in_sine(it) && !it.has("(command line):0")),
        0
    );
}

#[test]
fn arithmetic_has_its_own_line_and_not_that_of_the_last_call() {
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let code = "if jit then jit.off() end local a, nothing = 1.5, function() end while os.clock() < 0.25 do nothing()
        for i = 1, 9999 do a = (a + i % 7) ^ 0.3 end end";
    for name in ["lua5.1", "lua5.2", "lua5.3", "lua5.4", "luajit"] {
        let replay = tracyd.replay(&tracyd.run(&[], name, &["-e", code]).finish());
        let model = StrictViewer::new(83).connect(replay.address).finish();
        let frames = model.samples().flat_map(|it| it.stack.frames());
        let lines = Vec::from_iter(
            frames
                .filter(|it| it.function == "(command line):0")
                .map(|it| it.line),
        );
        let in_loop = lines.iter().filter(|&&it| it == 2).count();
        assert!(
            in_loop > 100 && in_loop * 10 > lines.len() * 9,
            "{name}: {lines:?}"
        );
    }
}

#[test]
fn a_chunk_from_a_string_keeps_its_text_out_of_the_recording() {
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let code = "load(\"local key = 'se\" .. \"cret' while os.clock() < 0.1 do end\")()";
    let stacks = format!(
        "{:?}",
        tracyd.folded(&tracyd.run(&[], "lua5.4", &["-e", code]).finish())
    );
    assert!(
        stacks.contains("[string ") && !stacks.contains("secret"),
        "{stacks}"
    );
}

#[test]
fn a_program_with_lua_linked_in_has_its_own_frames_between_the_scripts() {
    let sandbox = Sandbox::enter();
    assert_engine(&engine("/usr/include/lua5.4", "-llua5.4"), &sandbox);
    assert_engine(
        &engine("/usr/include/luajit-2.1", "-l:libluajit-5.1.a"),
        &sandbox,
    );
    let mut linked = engine("/usr/include/lua5.4", "-l:liblua5.4.a");
    assert_engine(&linked, &sandbox);
    linked.interpreter = sandbox.copy(&linked.interpreter);
    sandbox
        .spawn("strip", &[text(&linked.interpreter)])
        .success();
    let stacks = linked.assert_parked_stacks(&sandbox);
    assert!(has_in_order(
        &stacks.threads()[0],
        &["read", ":0", "__libc_start_main"]
    ));
    linked.assert_split(&sandbox, "split");
}

#[test]
#[ignore = "it installs interpreters from Debian and conda-forge"]
fn every_version_works_linked_in() {
    let sandbox = Sandbox::enter();
    let mut engines = Vec::from_iter(["5.1", "5.2", "5.3"].map(|version| {
        let headers = format!("/usr/include/lua{version}");
        install_program(&format!("{headers}/lua.h"), &format!("liblua{version}-dev"));
        engine(&headers, &format!("-l:liblua{version}.a"))
    }));
    for (package, program, headers, library) in [
        ("lua=5.5", "bin/lua", "include", "lib/liblua.so"),
        (
            "luajit",
            "bin/luajit",
            "include/luajit-2.1",
            "lib/libluajit-5.1.so",
        ),
    ] {
        let prefix = conda_package(package);
        let standalone = scenes(prefix.join(program));
        standalone.assert_wait_stacks(&sandbox);
        standalone.assert_split(&sandbox, "split");
        let linking = format!(
            "-Wl,{},-rpath,{}",
            text(&prefix.join(library)),
            text(&prefix.join("lib"))
        );
        engines.push(engine(text(&prefix.join(headers)), &linking));
    }
    for engine in engines {
        assert_engine(&engine, &sandbox);
        engine.assert_split(&sandbox, "split");
    }
}

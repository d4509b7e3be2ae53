//! Whole stacks in the libraries and engines that scripts really run in.

use tracyd_test_support::readers::install_program;
use tracyd_test_support::{FoldedStack, Sandbox};

use super::checks::script;
use crate::helpers::display::{run_on, x_server};
use crate::helpers::profile::{Profile, text, tracyd};

/// A stack is whole if it reaches its thread's entry, and has script frames wherever the
/// interpreter's own frames show that it runs a script.
fn assert_whole(profile: &Profile, runs_script: impl Fn(&FoldedStack) -> bool, root: &str) {
    let unread = profile.count(|it| runs_script(it) && !it.has(root));
    let total = profile.samples("total");
    let whole = profile.samples("complete") - unread;
    println!("{whole} of {total} stacks are whole");
    assert!(profile.count(|it| it.has(root)) > 100);
    assert!(
        whole as f64 >= 0.995 * total as f64,
        "{whole} of {total}: {}",
        profile.report["samples"]
    );
    // A sample in a compiler's large header gives a note, which says nothing of the stacks.
    let mut notes = profile.report["notes"].as_array().unwrap().iter();
    let is_of_source = |it: &str| it.starts_with("the symbol view lacks");
    assert_eq!(
        notes.find(|it| !is_of_source(it["text"].as_str().unwrap())),
        None
    );
}

fn assert_python_whole(name: &str, size: &str, functions: &[&str]) {
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let session = tracyd.run(
        &["-F", "2000"],
        "/usr/bin/python3",
        &[text(&script(name)), size],
    );
    let profile = Profile::read(&tracyd, session.finish());
    // With script frames, this one is folded away.
    assert_whole(
        &profile,
        |it| it.has("_PyEval_EvalFrameDefault"),
        "<module>",
    );
    for function in functions {
        assert!(
            profile.count(|it| it.has(function) && it.has("<module>")) > 0,
            "{function}"
        );
    }
}

#[test]
fn a_numpy_job_has_whole_stacks() {
    assert_python_whole(
        "numpy_job.py",
        "15",
        &["cluster", "analyse.<locals>.<lambda>"],
    );
}

#[test]
fn an_asyncio_server_has_whole_stacks() {
    assert_python_whole("asyncio_server.py", "200", &["serve", "render", "client"]);
}

#[test]
#[ignore = "it installs LÖVE"]
fn a_love_game_has_whole_stacks() {
    install_program("love", "love");
    let sandbox = Sandbox::enter();
    let (_server, display) = x_server(&sandbox);
    let home = format!("HOME={}", text(sandbox.dir()));
    let game = script("game");
    let session = run_on(
        &display,
        &sandbox,
        &["env", &home, "ALSOFT_DRIVERS=null", "love", text(&game)],
    );
    let profile = Profile::read(&tracyd(&sandbox), session.finish());
    let is_lua = |it: &String| it.contains(".lua");
    // The main thread runs Lua from its start until it closes the state.
    let in_lua = |it: &FoldedStack| {
        it.has("main")
            && !it.has("lua_close")
            && it.frames.iter().any(|it| it.starts_with("libluajit"))
    };
    let in_lua = |it: &FoldedStack| in_lua(it) && !it.frames.iter().any(is_lua);
    assert_whole(&profile, in_lua, "main.lua:17");
    assert!(profile.count(|it| it.has("main.lua:17") && it.has("main.lua:7")) > 0);
}

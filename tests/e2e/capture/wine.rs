//! Windows programs have their names and their callers.

use tracyd_test_support::{FoldedStack, Process, Sandbox, Wine, checkout, wait_for};

use crate::helpers::profile::{passes_through, text};
use crate::helpers::stacks::Stacks;
use crate::helpers::unwinding::{assert_all_in, run};

const ROOT: &str = "RtlUserThreadStart";

#[test]
fn an_image_that_is_loaded_as_wine_does_it_has_whole_stacks() {
    let sandbox = Sandbox::enter();
    let programs = checkout().join("symbolize/tests/symbolize/programs");
    let build = "gcc -O2 $0/pe_loader.c -o ntdll.so
        x86_64-w64-mingw32-gcc -O2 -nostdlib -Wl,-e,RtlUserThreadStart $0/windows.c -o windows.exe";
    sandbox
        .spawn("sh", &["-ec", build, text(&programs)])
        .success();
    let profile = run(&sandbox, "./ntdll.so", &["windows.exe", "10000000"]);
    assert_all_in(&profile, "large", |it| it.frames[0] == ROOT);
    assert!(profile.share(|it| it.has(ROOT)) > 0.9);
}

#[test]
#[ignore = "it installs Wine"]
fn a_program_under_wine_has_whole_stacks_on_both_sides() {
    let sandbox = Sandbox::enter();
    let _wine = Wine::start(&sandbox, "windows_game.c");
    let profile = run(&sandbox, "./wine", &["windows_game.exe", "2"]);
    profile.assert_complete(100, 0.995);
    let in_callback = [ROOT, "main", "CreateWindowExA", "on_message", "play"];
    let in_worker = [ROOT, "worker", "play"];
    let is_whole =
        |it: &FoldedStack| passes_through(it, &in_callback) || passes_through(it, &in_worker);
    assert_all_in(&profile, "compare", |it| {
        is_whole(it) && passes_through(it, &["sort", "qsort", "compare"])
    });

    let parked = Process::spawn(sandbox.command("./wine").arg("windows_game.exe"));
    wait_for("both threads", || {
        (parked.stdout().matches("ready").count() == 2).then_some(())
    });
    let stacks = wait_for("both to sleep", || {
        let stacks = Stacks::of(&sandbox, parked.pid());
        let is_asleep = |it: &serde_json::Value| it["state"] == "sleeping";
        stacks.threads().iter().all(is_asleep).then_some(stacks)
    });
    for (thread, callers) in stacks.threads().iter().zip([&in_callback[..], &in_worker]) {
        let mut frames = thread["frames"].as_array().unwrap().iter().rev();
        let mut expected = callers.iter().chain(&["NtDelayExecution"]);
        let has_all = expected.all(|name| frames.any(|it| it["function"] == *name));
        assert!(has_all && thread["stack_end"] == "complete", "{thread:#}");
    }
}

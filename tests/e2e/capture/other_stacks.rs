//! Stacks that continue in other memory, or that the probe cannot read in full.

use tracyd_test_support::{FoldedStack, Process, Program, Sandbox};

use crate::helpers::crashes::{functions, threads};
use crate::helpers::profile::{optimized, passes_through, text, tracyd};
use crate::helpers::unwinding::{assert_all_in, run};

#[test]
fn callers_are_found_beyond_a_switch_a_huge_frame_and_a_disarmed_signal_stack() {
    let (program, sandbox) = (optimized("other_stacks.c").build(), Sandbox::enter());
    let tracyd = tracyd(&sandbox);
    for mode in ["switched", "huge", "autodisarm"] {
        println!("{mode}");
        let profile = run(&sandbox, text(&program), &[mode, "0.15"]);
        assert_all_in(&profile, "work", |it| {
            passes_through(it, &["caller", "work"])
        });
        assert!(profile.count(|it| passes_through(it, &["_start", "main", "work"])) > 0);
        // Without its debug file, glibc has no name for a thread's first function.
        let in_thread = profile.count(|it| {
            it.has("work") && (it.has("start_thread") || it.frames[0].contains("libc.so"))
        });
        assert!(in_thread > 0);
        let session = tracyd.run(&[], "env", &["CRASH=1", text(&program), mode, "0"]);
        session.wait();
        let report = tracyd.report(&session.recording);
        let crashed = functions(&threads(&report["crashes"][0])[0]);
        assert!(
            crashed.contains(&"caller") && crashed.contains(&"main"),
            "{crashed:?}"
        );
    }
}

#[test]
fn pages_that_the_probe_cannot_read_are_fetched() {
    let (program, sandbox) = (optimized("other_stacks.c").build(), Sandbox::enter());
    for mode in ["hidden", "unmapped"] {
        let profile = run(&sandbox, text(&program), &[mode, "0.4"]);
        let is_whole =
            |it: &FoldedStack| passes_through(it, &["start_thread", "caller", "padding", "work"]);
        let (whole, all) = (profile.count(is_whole), profile.count(|it| it.has("work")));
        // The last samples are unwound after the thread has gone.
        assert!(
            all > 100 && whole * 10 > all * 8,
            "{mode}: {whole} of {all}"
        );
        assert_eq!(
            profile.count(|it| it.has("work") && it.has("start_thread") && !is_whole(it)),
            0
        );
    }
}

#[test]
fn c_code_and_gos_system_stack_have_their_goroutines_callers() {
    let sandbox = Sandbox::enter();
    let (source, cache) = (Program::new("cgo.go"), sandbox.path("cache"));
    let mut build = sandbox.command("go");
    build
        .args(["build", "-o", "cgo"])
        .arg(source.source())
        .env("GOCACHE", cache);
    Process::spawn(&mut build).success();
    let profile = run(&sandbox, "./cgo", &["80"]);
    assert_all_in(&profile, "c_work", |it| {
        passes_through(it, &["main.main", "main.callsC", "c_work"])
    });
    let through_c = |it: &FoldedStack| {
        passes_through(
            it,
            &[
                "main.callsThroughC",
                "c_caller",
                "main.calledBack",
                "c_work",
            ],
        )
    };
    assert!(profile.count(through_c) > 10, "{:?}", profile.stacks);
    // Spans for stacks and for the collector take another path. The last check bounds the cut stacks.
    let in_allocation =
        |it: &FoldedStack| it.has("runtime.(*mheap).alloc.func1") && !it.frames[0].starts_with('[');
    assert_eq!(
        profile.count(|it| in_allocation(it) && !it.has("runtime.mallocgc")),
        0
    );
    profile.assert_complete(200, 0.99);
}

//! How names are found, and what is said about those that are not.

use tracyd_test_support::{Process, Program, Sandbox};

use crate::helpers::perf_only::without_btf;
use crate::helpers::profile::{optimized, start, text, tracyd};
use crate::helpers::stripped::shell;
use crate::helpers::timed::{ROUNDS, assert_whole, run_mode, timed_calls, zone_at};

#[test]
fn a_name_that_matches_nothing_is_an_error_that_offers_near_ones() {
    let (program, sandbox) = (timed_calls(), Sandbox::enter());
    let tracyd = tracyd(&sandbox);
    let server = start(&sandbox, &program, &["serve"]);
    let pid = server.pid().to_string();
    for command in [
        &[
            "run",
            "--zone-at",
            "physics::World::stpe",
            text(&program),
            "game",
        ][..],
        &["run", "--frame-at", "World::step", text(&program), "game"],
        &[
            "attach",
            "--zone-at",
            "leaf",
            "--zone-at",
            "physics::world::step",
            &pid,
        ],
        // A shell may start anything, so this is known only at the end.
        &[
            "run",
            "-o",
            "late",
            "--zone-at",
            "physics::World::stpe",
            "sh",
            "-c",
            "$0 recursion >/dev/null",
            text(&program),
        ],
    ] {
        let output = tracyd.output(command);
        let error = output.stderr.lines().last().unwrap();
        assert!(
            error.contains("no function matches") && error.contains("physics::World::step"),
            "{output:?}"
        );
        assert_eq!((output.status.code(), &*output.stdout), (Some(1), ""));
    }
    assert!(!sandbox.path("timed_calls.tracyd").exists());
}

#[test]
fn inlined_calls_are_reported() {
    let (_, said) = run_mode("inlined", &["sometimes_inlined"]);
    assert!(said.contains("sometimes_inlined is also inlined"), "{said}");
    let (program, sandbox) = (timed_calls(), Sandbox::enter());
    let output = tracyd(&sandbox).output(&[
        "run",
        "--zone-at",
        "always_inlined",
        text(&program),
        "inlined",
    ]);
    assert!(
        !output.status.success() && output.stderr.contains("is inlined wherever"),
        "{output:?}"
    );
}

#[test]
fn a_stripped_program_is_timed_by_its_debug_file_and_so_is_libc() {
    let (program, sandbox) = (timed_calls(), Sandbox::enter());
    sandbox.copy(&program);
    shell(
        &sandbox,
        "objcopy --only-keep-debug timed_calls calls.debug; objcopy --strip-all --add-gnu-debuglink=calls.debug timed_calls",
    );
    let tracyd = tracyd(&sandbox);
    let recording = tracyd
        .run(
            &zone_at(&["recurse", "usleep"]),
            "./timed_calls",
            &["recursion"],
        )
        .finish();
    assert_whole(
        &tracyd.report(&recording),
        &[("recurse", 5 * ROUNDS), ("usleep", ROUNDS)],
    );
}

#[test]
fn a_library_is_probed_when_it_is_loaded_and_again_when_it_is_rewritten() {
    let plugin = |flags: &[&str]| {
        optimized("timed_plugin.c")
            .flags(&["-shared", "-fPIC"])
            .flags(flags)
            .build()
    };
    let (first, second) = (plugin(&[]), plugin(&["-DSECOND"]));
    let host = optimized("timed_plugin.c").flags(&["-DHOST"]).build();
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let session = tracyd.run(
        &zone_at(&["plugin_update"]),
        host,
        &[text(&first), text(&second)],
    );
    let report = tracyd.report(&session.finish());
    assert_eq!(session.stdout(), "sum 45\nsum 10\n");
    assert_eq!(report["zones"][0]["count"], 20, "{}", report["zones"]);
    assert!(
        session
            .stderr()
            .contains("any calls in that time are not timed")
    );
}

#[test]
fn a_function_that_does_not_decode_is_refused_and_so_are_too_many() {
    let sandbox = Sandbox::enter();
    let functions = String::from_iter((0..2001).map(|it| format!("FUNCTION many_{it}, 0x90\n")));
    let source = ".macro FUNCTION name, byte\n.globl \\name\n.type \\name, @function\n\\name: .byte \\byte; ret\n\
                  .size \\name, .-\\name\n.endm\nFUNCTION main, 0x90\nFUNCTION garbled, 0x06\n";
    std::fs::write(sandbox.path("odd.s"), source.to_owned() + &functions).unwrap();
    shell(&sandbox, "gcc -z noexecstack odd.s -o odd");
    for (pattern, words) in [
        ("garbled", "cannot be probed safely"),
        ("many_*", "at most 2000"),
    ] {
        let output = tracyd(&sandbox).output(&["run", "--zone-at", pattern, "./odd"]);
        assert!(output.stderr.contains(words), "{output:?}");
        assert!(!output.stderr.contains("viewers can connect"), "{output:?}");
    }
}

#[test]
fn without_the_probes_a_name_is_refused() {
    let (program, sandbox) = (
        Program::new("named.c").flags(&["-DNAME=f"]).build(),
        Sandbox::enter(),
    );
    let mut command = without_btf(&sandbox, &["run", "--zone-at", "main", text(&program)]);
    let output = Process::spawn(&mut command).wait();
    assert!(
        !output.status.success() && output.stderr.contains("need the eBPF probes"),
        "{output:?}"
    );
}

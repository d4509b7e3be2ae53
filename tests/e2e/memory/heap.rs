//! `run --heap`.

use nix::sys::signal::Signal;
use tracyd_test_support::{Process, Program, Sandbox, Session};

use crate::helpers::clients::replay;
use crate::helpers::memory::*;
use crate::helpers::profile::{passes_through, text, tracyd};

const ALLOCATORS: [&str; 3] = ["", "libjemalloc.so.2", "libmimalloc.so.2"];

#[test]
fn leaks_of_every_kind_are_found_over_each_allocator() {
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    for allocator in ALLOCATORS {
        let mut command = tracyd.command(&["run", "--heap", "-o", "out", "--"]);
        command
            .env("LD_PRELOAD", allocator)
            .arg(plain_memory_program())
            .args(LEAKS)
            .args(CHURNS)
            .arg("hold");
        let session = Session::start(&mut command, sandbox.path("out"));
        let recording = session.finish();
        assert!(
            !session.stderr().contains("preload"),
            "{}",
            session.stderr()
        );
        let weighed = |option| Weighed::by(&tracyd, &recording, &[option]);
        let held = weighed("--heap");
        held.assert_only_leaks(&LEAKS);
        assert_near(held.total(), LEAKS.len() as u64 * LEAK_BYTES, allocator);
        assert_near(
            weighed("--heap=peak").of("hold"),
            LEAK_BYTES * 31 / 32,
            allocator,
        );
        assert_near(
            weighed("--heap=total").of("churn_mapped"),
            256 << 20,
            allocator,
        );
    }
}

#[test]
fn the_report_and_the_viewer_agree_and_the_error_is_shown() {
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let recording = tracyd
        .run(
            &["--heap", "--client", "off"],
            plain_memory_program(),
            &["leak_small", "churn_small", "leak_huge"],
        )
        .finish();
    let json = tracyd
        .output(&["report", "--json", "--heap", text(&recording)])
        .stdout;
    let profiles = &serde_json::from_str::<serde_json::Value>(&json).unwrap()["profiles"];
    let functions = profiles[0]["functions"].as_array().unwrap();
    let leak = functions
        .iter()
        .find(|it| it["function"] == "leak_small")
        .unwrap();
    let [bytes, error] = ["self", "self_error"].map(|key| leak[key].as_u64().unwrap());
    assert!(
        error < LEAK_BYTES / 8 && bytes.abs_diff(LEAK_BYTES) < (2 * error).min(LEAK_BYTES / 5),
        "{leak}"
    );
    assert_eq!(profiles[2]["functions"][0]["function"], "churn_small");

    let model = replay(&tracyd, &recording);
    let live = model
        .pool("Heap (sampled)")
        .allocations
        .iter()
        .filter(|it| it.lifetime.end.is_none());
    assert_eq!(
        live.clone().map(|it| it.size).sum::<u64>(),
        profiles[0]["total"]
    );
    let leaked = live.filter(|it| it.stack.as_ref().unwrap().functions()[0] == "leak_small");
    assert_eq!(leaked.map(|it| it.size).sum::<u64>(), bytes);
}

#[test]
fn each_form_of_new_counts_once() {
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let program = Program::new("memory_new.cpp").flags(&["-O1"]);
    let library = program.clone().flags(&["-shared", "-fPIC"]).build();
    let program = program.build();
    let as_plugin = format!(
        "import ctypes; exit(ctypes.CDLL('{}').run(1))",
        library.display()
    );
    let preloads = ALLOCATORS.map(|it| format!("LD_PRELOAD={it}"));
    for words in [
        &[&preloads[0], text(&program), "fail"][..],
        &[&preloads[1], text(&program), "fail"],
        // mimalloc aborts where `new` fails.
        &[&preloads[2], text(&program)],
        &["/usr/bin/python3", "-c", &as_plugin],
    ] {
        let recording = tracyd.run(&["--heap"], "env", words).finish();
        Weighed::by(&tracyd, &recording, &["--heap"]).assert_only_leaks(&["leak_small"]);
    }
}

#[test]
fn rust_musl_and_python_have_their_stacks() {
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let held = |program: &str, args: &[&str]| {
        Weighed::by(
            &tracyd,
            &tracyd.run(&["--heap"], program, args).finish(),
            &["--heap"],
        )
    };
    let rust = Program::new("memory_boxes.rs").flags(&["-O"]).build();
    held(text(&rust), &[]).assert_only_leaks(&["leak_small", "leak_resized"]);
    let musl = memory_program().compiler("musl-gcc").build();
    held(text(&musl), &["leak_relatives", "churn_small"]).assert_only_leaks(&["leak_relatives"]);
    let script = "import os
def leak_small(): return [bytes(4000) for _ in range(8192)]
def main(): kept = leak_small(); os._exit(0)
main()";
    let python = held("/usr/bin/python3", &["-c", script]);
    let in_script = python
        .0
        .iter()
        .filter(|it| passes_through(it, &["<module>", "main", "leak_small"]));
    assert_near(in_script.map(|it| it.count).sum(), LEAK_BYTES, "Python");
}

#[test]
fn threads_signals_children_and_locked_memory_change_nothing() {
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    for (scenes, leakers) in [
        (["thread", "alarms"], 1),
        (["leak_small", "children"], 4),
        (["locked", "leak_small"], 1),
        (["locked_on_fault", "leak_small"], 1),
    ] {
        let recording = tracyd
            .run(&["--heap"], plain_memory_program(), &scenes)
            .finish();
        for view in ["--heap", "--growth"] {
            let weighed = Weighed::by(&tracyd, &recording, &[view]);
            // Locked memory is resident before the program touches it, but still under that call of malloc.
            assert_near(
                weighed.of("leak_small"),
                leakers * LEAK_BYTES,
                &format!("{view} of {scenes:?}"),
            );
        }
    }
}

#[test]
fn the_program_outlives_a_killed_tracyd() {
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let script = r#"echo ready; read _; "$0" thread children; echo "status $?""#;
    let session = tracyd.run(
        &["--heap"],
        "sh",
        &["-c", script, text(&plain_memory_program())],
    );
    session.wait_for_stdout("ready");
    session.signal(Signal::SIGKILL);
    session.send_line("");
    tracyd_test_support::wait_for("the program's end", || {
        session.stdout().contains("status").then_some(())
    });
    assert!(
        session.stdout().contains("status 0"),
        "{}",
        session.stdout()
    );
}

#[test]
fn a_static_program_is_pointed_to_growth() {
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let session = tracyd.run(
        &["--heap"],
        memory_program().flags(&["-static"]).build(),
        &["leak_small"],
    );
    let recording = session.finish();
    let page = Process::spawn(tracyd.command(&["report", "--heap"]).arg(&recording))
        .success()
        .stdout;
    for output in [session.stderr(), page] {
        assert!(
            output.contains("static") && output.contains("--growth"),
            "{output}"
        );
    }
    Weighed::by(&tracyd, &recording, &["--growth"]).assert_only_leaks(&["leak_small"]);
}

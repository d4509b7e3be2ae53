//! The message with which a program dies.

use serde_json::Value;
use tracyd_test_support::{Program, Sandbox, Service};

use crate::helpers::clients::replay;
use crate::helpers::profile::{BINARY, optimized, text, tracyd};
use crate::helpers::users::FIRST_USER;

const REFUSED_CALL: &str = match cfg!(target_arch = "aarch64") {
    true => "getppid (system call 173)",
    false => "getppid (system call 110)",
};
const ASSERTION: &str = "Assertion `lives == 77' failed.";
const RUNTIME_ERROR: &str = "std::runtime_error: level 7 is missing";

/// Each mode of `crash_message.cpp`, with the kind of its message and the end of the text.
const MODES: [(&str, &str, &str); 14] = [
    ("assert", "abort", ASSERTION),
    ("thread", "abort", ASSERTION),
    ("handler", "abort", ASSERTION),
    ("free", "abort", "double free detected in tcache 2"),
    ("throw", "exception", RUNTIME_ERROR),
    ("noexcept", "exception", RUNTIME_ERROR),
    ("rethrow", "exception", "std::out_of_range: slot 9"),
    (
        "own",
        "exception",
        "SaveError: the disk has no room for slot 0",
    ),
    ("constant", "exception", "std::bad_alloc: std::bad_alloc"),
    ("plain", "exception", "Plain"),
    ("int", "exception", "int"),
    ("seccomp", "seccomp", REFUSED_CALL),
    // What these two find in memory is not why they abort.
    ("survived", "", ""),
    ("caught", "", ""),
];

/// Runs the program once in each mode, in one session, and checks the message of each crash.
#[track_caller]
fn check(program: Program, modes: &[(&str, &str, &str)]) {
    let (program, sandbox) = (program.build(), Sandbox::enter());
    let tracyd = tracyd(&sandbox);
    let mut args = vec!["-c", r#"for mode; do "$0" $mode; done"#, text(&program)];
    args.extend(modes.iter().map(|it| it.0));
    let session = tracyd.run(&[], "sh", &args);
    session.wait();
    let report = tracyd.report(&session.recording);
    let crashes = report["crashes"].as_array().unwrap();
    assert_eq!(crashes.len(), modes.len());
    let is_right = |crash: &Value, kind: &str, end: &str| match crash["message"]["text"].as_str() {
        Some(text) => crash["message"]["kind"] == kind && text.ends_with(end),
        None => kind.is_empty(),
    };
    let wrong = (crashes.iter().zip(modes)).filter(|(crash, it)| !is_right(crash, it.1, it.2));
    let wrong = Vec::from_iter(wrong.map(|(crash, it)| format!("{}: {}", it.0, crash["message"])));
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn each_kind_of_abort_has_its_message_and_no_other() {
    check(optimized("crash_message.cpp"), &MODES);
}

#[test]
fn other_builds_have_the_same_messages() {
    check(Program::new("crash_message.cpp"), &MODES);
    check(optimized("crash_message.cpp").flags(&["-static"]), &MODES);
    check(optimized("crash_message.cpp").flags(&["-s"]), &MODES[..7]);
}

#[test]
fn musls_assertion_is_read_from_its_call() {
    let program = Program::new("crash_assert.c").compiler("musl-gcc");
    let modes = [(
        "",
        "abort",
        "crash_assert.c:9: main: Assertion `lives == 77' failed.",
    )];
    check(program.clone(), &modes);
    check(program.flags(&["-O2", "-static"]), &modes);
}

#[test]
fn a_rust_panic_has_its_text() {
    let program = |source| Program::new(source).flags(&["-O", "-Cpanic=abort"]);
    check(program("crash_rust.rs"), &[("", "panic", "no way on")]);
    let formatted = ("panic", "panic", "level 7 is missing\nfrom the disk");
    check(program("crash_values.rs"), &[formatted]);
    let stripped = program("crash_values.rs").flags(&["-Cstrip=symbols", "-Clto"]);
    check(stripped, &[formatted]);
}

#[test]
fn the_message_is_printed_and_reaches_the_viewer() {
    let (program, sandbox) = (optimized("crash_message.cpp").build(), Sandbox::enter());
    let tracyd = tracyd(&sandbox);
    let session = tracyd.run(&[], &program, &["throw"]);
    let sentence = format!("uncaught exception: {RUNTIME_ERROR}");
    let printed = session.wait().stderr;
    assert!(printed.contains(&sentence), "{printed}");
    let shown = replay(&tracyd, &session.recording).crash.unwrap();
    assert!(shown.text.contains(&sentence), "{shown:?}");
}

#[test]
fn the_service_groups_repeats_and_keeps_their_messages_and_values() {
    let sandbox = Sandbox::enter();
    sandbox.copy(&optimized("crash_message.cpp").build());
    sandbox.copy(&Program::new("crash_values.c").build());
    let service = Service::start(BINARY, &sandbox, "[[rule]]\ncrashes = true\n");
    service.shell(&format!(
        "ulimit -c 0; as='setpriv --reuid {FIRST_USER} --regid {FIRST_USER} --clear-groups'
        for mode in assert assert assert assert assert assert assert throw assert; do
            $as ./crash_message $mode || :
        done
        $as ./crash_values || :"
    ));
    let count_of = |crashes: &[Value], part: &str| {
        let crash = crashes.iter().find(|it| it.to_string().contains(part))?;
        crash["group"]["count"].as_u64()
    };
    let crashes = tracyd_test_support::wait_for("all crashes to be counted", || {
        let crashes = service.crashes(FIRST_USER, 6);
        let counts = [ASSERTION, RUNTIME_ERROR, "SIGSEGV"].map(|it| count_of(&crashes, it));
        (counts == [8, 1, 1].map(Some)).then_some(crashes)
    });
    let list = service.tracyd(FIRST_USER, &["crashes"]).stdout;
    let row = list.lines().find(|it| it.contains("Assertion")).unwrap();
    assert_eq!(
        (list.lines().count(), row.split_whitespace().nth(1)),
        (4, Some("8")),
        "{list}"
    );
    let all = service.tracyd(FIRST_USER, &["crashes", "--all"]).stdout;
    assert_eq!(all.lines().count(), crashes.len() + 1, "{all}");
    let fault = crashes.iter().find(|it| it["signal"] == "SIGSEGV").unwrap();
    let shown = service.tracyd(FIRST_USER, &["crashes", fault["id"].as_str().unwrap()]);
    assert!(
        shown.stdout.contains("damage = 4, mood = GONE"),
        "{shown:?}"
    );
}

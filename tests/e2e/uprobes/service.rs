//! Probed functions through the service: for an ordinary user, and in a rule.

use std::fs;

use tracyd_test_support::{Sandbox, Service, wait_for};

use crate::helpers::profile::{BINARY, text};
use crate::helpers::stripped::shell;
use crate::helpers::timed::{ROUNDS, assert_whole, timed_calls};
use crate::helpers::users::FIRST_USER;

#[test]
fn an_ordinary_user_times_their_own_program_and_its_libraries() {
    let (program, sandbox) = (timed_calls(), Sandbox::enter());
    let program = sandbox.copy(&program);
    let service = Service::start(BINARY, &sandbox, "");
    let args = [
        "--zone-at",
        "thrower",
        "--zone-at",
        "leaf",
        "--zone-at",
        "__cxa_throw",
        text(&program),
        "exceptions",
    ];
    service.record(FIRST_USER, "run", "own", &args).finish();
    let report = service.json(FIRST_USER, &["report", "own"]);
    assert_whole(
        &report,
        &[
            ("thrower", ROUNDS),
            ("leaf", ROUNDS),
            ("__cxa_throw", ROUNDS / 2),
        ],
    );
}

#[test]
fn the_configuration_can_deny_ordinary_users_their_uprobes() {
    let (program, sandbox) = (timed_calls(), Sandbox::enter());
    let program = sandbox.copy(&program);
    let service = Service::start(BINARY, &sandbox, "[limits]\nuprobes = false");
    let args = ["run", "--zone-at", "leaf", text(&program), "exceptions"];
    let output = service.tracyd(FIRST_USER, &args);
    assert!(!output.status.success(), "{output:?}");
    assert!(output.stderr.contains("`uprobes = false`"), "{output:?}");
    service
        .record(FIRST_USER, "run", "plain", &args[3..])
        .finish();
}

#[test]
fn a_forged_debug_file_cannot_put_an_ordinary_users_probe_inside_an_instruction() {
    let sandbox = Sandbox::enter();
    // The debug file is of a twin, which has a function where the library has a constant.
    let library =
        |body: &str| format!(".globl whole\nwhole: .cfi_startproc\n{body}\nret\n.cfi_endproc\n");
    let forgery =
        ".byte 0x48, 0xb8\n.type forged, @function\nforged: nop; ret\n.size forged, 2\n.skip 6";
    fs::write(sandbox.path("real.s"), library("movabs $0xc390, %rax")).unwrap();
    fs::write(sandbox.path("twin.s"), library(forgery)).unwrap();
    shell(
        &sandbox,
        "for name in real twin; do gcc -g -shared -z noexecstack -Wl,--build-id=0x7e57 $name.s -o $name.so; done
         objcopy --only-keep-debug twin.so forged.debug
         objcopy --strip-all --add-gnu-debuglink=forged.debug real.so",
    );
    let service = Service::start(BINARY, &sandbox, "");
    let preload = format!("LD_PRELOAD={}", text(&sandbox.path("real.so")));
    let (_sleeper, pid) = service.spawn(FIRST_USER, "env", &[&preload, "sleep", "1000"]);
    wait_for("the library", || {
        service
            .shell(&format!("cat /proc/{pid}/maps"))
            .contains("real.so")
            .then_some(())
    });
    let output = service.tracyd(
        FIRST_USER,
        &["attach", "-d", "1", "--zone-at", "forged", &pid],
    );
    assert!(!output.status.success(), "{output:?}");
    assert!(
        output
            .stderr
            .contains("cannot tell from the file alone that each probe is safe"),
        "{output:?}"
    );
}

#[test]
fn a_rule_saves_a_slow_call_of_an_unmodified_program() {
    let (program, sandbox) = (timed_calls(), Sandbox::enter());
    let program = sandbox.copy(&program);
    let rule = "[[rule]]\nname = 'timed_calls'\nprofile = true\nzone_at = ['call_leaf', 'leaf']\n\
                save_when = { zone_over = { name = 'call_leaf', time = '1ms' } }";
    let service = Service::start(BINARY, &sandbox, rule);
    let (server, _) = service.spawn(FIRST_USER, &program, &["serve"]);
    let mut line = 0;
    wait_for("the rule's probes", || {
        line += 1;
        server.send_line("");
        (server.wait_for_stdout(&format!("line {line} probed ")) == "1").then_some(())
    });
    server.send_line("");
    let headline = service.process.wait_for_stderr("the zone call_leaf took ");
    assert!(headline.contains("; saved "), "{headline}");
    let saved = &service.json(FIRST_USER, &["status"])["saved"][0]["recording"];
    assert!(fs::metadata(saved.as_str().unwrap()).is_ok());
    let report = service.json(
        FIRST_USER,
        &["report", saved.as_str().unwrap(), "--zone", "call_leaf"],
    );
    assert!(
        report["zone"]["all"]["count"].as_u64() >= Some(1),
        "{}",
        report["zone"]
    );
}

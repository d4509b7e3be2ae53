//! `tracyd stacks`.

use std::fs;
use std::os::unix::process::CommandExt;

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tracyd_test_support::{Process, Sandbox, wait_for};

use crate::helpers::profile::{BINARY, optimized, start, text, tracyd};
use crate::helpers::refusals::assert_refused;
use crate::helpers::stacks::Stacks;
use crate::helpers::users::NOBODY;

fn standstill(sandbox: &Sandbox, args: &[&str]) -> Process {
    start(sandbox, &optimized("standstill.cpp").build(), args)
}

/// Waits until the letters of the threads' states, as `ps` shows them, satisfy `are_reached`.
fn wait_for_states(pid: u32, are_reached: impl Fn(&str) -> bool) {
    wait_for("the threads to settle", || {
        let states = fs::read_dir(format!("/proc/{pid}/task"))
            .unwrap()
            .map(|task| {
                let stat = fs::read_to_string(task.ok()?.path().join("stat")).ok()?;
                stat.rsplit_once(") ")?.1.chars().next()
            });
        are_reached(&states.collect::<Option<String>>()?).then_some(())
    });
}

fn wait_until_all(pid: u32, state: char) {
    wait_for_states(pid, |states| states.chars().all(|it| it == state));
}

#[test]
fn a_deadlock_is_named_and_the_program_notices_nothing() {
    let sandbox = Sandbox::enter();
    let mut program = standstill(&sandbox, &["deadlock", "200"]);
    wait_until_all(program.pid(), 'S');
    let stacks = Stacks::of(&sandbox, program.pid());
    stacks.assert_deadlocked();
    assert_eq!(stacks.threads().len(), 203);
    for thread in stacks.threads() {
        assert_eq!(thread["stack_end"], "complete", "{thread:#}");
    }

    let output = tracyd(&sandbox).output(&["stacks", &program.pid().to_string()]);
    let printed = output.stdout.to_lowercase();
    for word in [
        "deadlock",
        "teller",
        "auditor",
        "deposit",
        "standstill.cpp:",
    ] {
        assert!(printed.contains(word), "no {word} in {output:?}");
    }
    program.close_stdin();
    assert_eq!(program.wait_for_stdout("interruptions: "), "0");
}

#[test]
fn every_kind_of_mutex_has_its_owner_and_no_other_futex_has_one() {
    let sandbox = Sandbox::enter();
    let program = standstill(&sandbox, &["locks"]);
    let check = |state: &str| {
        let stacks = Stacks::of(&sandbox, program.pid());
        assert_eq!(stacks.threads().len(), 17);
        for thread in stacks.threads() {
            let (name, wait) = (thread["name"].as_str().unwrap(), &thread["waits_for"]);
            let owner = match name {
                "abandoned" => Some(Value::Null),
                _ => name.starts_with("mutex-").then(|| program.pid().into()),
            };
            assert_eq!(wait.get("owner"), owner.as_ref(), "{thread:#}");
            assert_eq!(thread["state"], state, "{thread:#}");
        }
        assert_eq!(stacks.0["deadlocks"], json!([]));
    };
    wait_until_all(program.pid(), 'S');
    check("sleeping");
    program.signal(Signal::SIGSTOP);
    wait_until_all(program.pid(), 'T');
    check("stopped");
    program.signal(Signal::SIGCONT);
    wait_until_all(program.pid(), 'S');
    check("sleeping");
}

#[test]
fn running_waking_and_blocked_threads_all_have_stacks() {
    let sandbox = Sandbox::enter();
    let program = standstill(&sandbox, &["states"]);
    wait_for_states(program.pid(), |it| {
        it.ends_with("DS") && it.starts_with('S')
    });
    for _ in 0..3 {
        Stacks::of(&sandbox, program.pid()).assert_all_states();
    }
}

#[test]
fn a_process_whose_first_thread_has_exited_shows_the_rest() {
    let sandbox = Sandbox::enter();
    let program = standstill(&sandbox, &["leaderless"]);
    wait_for_states(program.pid(), |states| states == "ZS");
    Stacks::of(&sandbox, program.pid()).assert_in("idler", "idle");
}

#[test]
fn owners_are_found_from_outside_and_inside_a_container() {
    let sandbox = Sandbox::enter();
    let program = optimized("standstill.cpp").build();
    let args = [
        "--pid",
        "--fork",
        "--mount-proc",
        text(&program),
        "deadlock",
    ];
    let container = start(&sandbox, "unshare".as_ref(), &args);
    let children = format!("/proc/{0}/task/{0}/children", container.pid());
    let pid = fs::read_to_string(children).unwrap();
    let pid = pid.trim();
    wait_until_all(pid.parse().unwrap(), 'S');

    let outside = Stacks::of(&sandbox, pid.parse().unwrap());
    outside.assert_deadlocked();
    assert_eq!(outside.thread("standstill")["tid"].to_string(), pid);

    let args = [
        "-t", pid, "--pid", "--mount", BINARY, "stacks", "1", "--json",
    ];
    let inside = Stacks::parse(&sandbox.spawn("nsenter", &args).success().stdout);
    inside.assert_deadlocked();
    assert_eq!(inside.thread("teller")["tid"], 2);
}

#[test]
fn what_is_no_readable_process_is_refused() {
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let refuses = |pid: &str, words| assert_refused(&tracyd.output(&["stacks", pid]), words);
    refuses("4194303", &["no process 4194303"]);
    refuses("0", &["no process 0"]);
    refuses("4294967295", &["no process 4294967295"]);

    let zombie = sandbox.spawn("true", &[]);
    zombie.success();
    refuses(&zombie.pid().to_string(), &["has exited"]);

    let program = standstill(&sandbox, &["deadlock"]);
    let pid = program.pid().to_string();
    let mut threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap();
    let thread = threads.nth(1).unwrap().unwrap().file_name();
    refuses(thread.to_str().unwrap(), &["is a thread of process"]);

    let mut command = sandbox.command(sandbox.copy(BINARY.as_ref()));
    command.args(["stacks", &pid]).uid(NOBODY).gid(NOBODY);
    assert_refused(&Process::spawn(&mut command).wait(), &["sudo"]);

    let output = tracyd.output(&["stacks", "game"]);
    assert!(!output.status.success() && output.stderr.contains("'game'"));
}

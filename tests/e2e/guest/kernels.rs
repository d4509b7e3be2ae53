//! Sampling, stacks and crashes on other kernels, and events that affect the whole host.

use tracyd_test_support::{Guest, Kernel, Machine};

use crate::helpers::crashes::{assert_whole, functions, threads};
use crate::helpers::guest::{WAITS, profile, with_programs};
use crate::helpers::profile::passes_through;
use crate::helpers::stacks::Stacks;

fn stacks_of(guest: &mut Guest, mode: &str, running: u32) -> Stacks {
    Stacks::parse(&guest.success(&format!(
        "{WAITS}
        sleep 1000 | ./standstill {mode} >{mode}.out &
        await ready {mode}.out
        settle $! {running}
        ./tracyd stacks $! --json
        kill $!"
    )))
}

fn run_and_stacks_work(machine: Machine) -> String {
    let mut guest = with_programs(machine, &["clock_loop.c", "standstill.cpp"]).boot();
    guest.success("./tracyd run -F 199 -o clock -- ./clock_loop");
    let profile = profile(&mut guest, "clock");
    profile.assert_complete(20, 0.9);
    assert!(profile.count(|stack| passes_through(stack, &["_start", "main", "read_clock"])) >= 20);
    assert!(profile.report["threads"][0]["switches"].as_u64().unwrap() > 0);

    stacks_of(&mut guest, "deadlock", 0).assert_deadlocked();
    stacks_of(&mut guest, "states", 2).assert_all_states();
    // This kind of mutex takes real-time priority, which a host may refuse.
    let stacks = stacks_of(&mut guest, "ceiling", 0);
    let owner = &stacks.thread("mutex-ceiling")["waits_for"]["owner"];
    assert_eq!(*owner, stacks.thread("standstill")["tid"]);
    guest.success("uname -r")
}

#[test]
#[ignore = "long: boots a guest"]
fn run_and_stacks_work_on_the_oldest_kernel() {
    let release = run_and_stacks_work(Machine::quick());
    assert!(release.starts_with("6.1."), "{release}");
}

#[test]
#[ignore = "long: boots a guest"]
fn run_and_stacks_work_on_the_newest_kernel_with_one_cpu() {
    let release = run_and_stacks_work(Machine::quick().kernel(Kernel::Newest).cpus(1));
    assert!(!release.starts_with("6.1."), "{release}");
}

#[test]
#[ignore = "long: boots a guest"]
fn run_and_attach_work_without_probes_on_linux_5_10() {
    let machine = Machine::quick().kernel(Kernel::WithoutProbes);
    let mut guest = with_programs(machine, &["clock_loop.c", "shares.c"]).boot();
    let doctor = guest.success("./tracyd doctor");
    println!("{doctor}");
    for text in [
        "Linux 5.10.",
        "eBPF lacks",
        "dynamic pointers",
        "ok    profiling without probes",
    ] {
        assert!(doctor.contains(text), "{doctor}");
    }
    guest.success("./tracyd run -F 199 -o clock -- ./clock_loop");
    let ran = profile(&mut guest, "clock");
    ran.assert_complete(20, 0.9);
    assert!(ran.count(|stack| passes_through(stack, &["_start", "main", "read_clock"])) >= 20);
    assert!(ran.report["threads"][0]["switches"].as_u64().unwrap() > 0);

    // A stopped tracyd loses samples, which this kernel reports only in the ring.
    guest.success(&format!(
        "{WAITS}./shares >ready & program=$!
        await ready ready
        ./tracyd attach -F 999 -o attached $program 2>said & session=$!
        await 'viewers can connect' said
        sleep 2; kill -STOP $session; sleep 10; kill -CONT $session; sleep 3
        kill $program; wait $session"
    ));
    let attached = profile(&mut guest, "attached");
    assert!(
        attached.samples("complete") > 100 && attached.samples("lost") > 0,
        "{}",
        attached.report["samples"]
    );
}

fn crashes_are_whole(kernel: Kernel) {
    let mut guest = with_programs(Machine::quick().kernel(kernel), &["crash.c"]).boot();
    guest.success(
        "cd /sys/fs/cgroup
        echo +memory >cgroup.subtree_control
        mkdir small
        echo 64M >small/memory.max",
    );
    let mut die = |mode: &str, status: i32| {
        let output = guest.run(&format!(
            "./tracyd run -F 199 -o {mode} -- \
                sh -c 'echo $$ >/sys/fs/cgroup/small/cgroup.procs; exec ./crash {mode} 200 0.5'"
        ));
        assert_eq!(output.status.code(), Some(status), "{}", output.stderr);
        let profile = profile(&mut guest, mode);
        assert!(profile.count(|stack| stack.has("warm_up")) >= 20);
        let crashes = profile.report["crashes"].as_array().unwrap();
        assert_eq!(crashes.len(), 1, "{}", output.stderr);
        assert_whole(&crashes[0], 200);
        (crashes[0].clone(), output.stderr)
    };

    let (crash, printed) = die("oom", 137);
    assert_eq!(crash["signal"], "SIGKILL");
    assert_eq!(crash["killer"]["kind"], "out_of_memory", "{printed}");
    assert!(
        printed.contains("OOM killer") && printed.contains("fill_memory"),
        "{printed}"
    );

    for (mode, status, function) in [
        ("overflow", 139, "recurse"),
        ("handler-exit", 3, "write_to_null"),
    ] {
        let (crash, printed) = die(mode, status);
        assert_eq!(crash["signal"], "SIGSEGV");
        assert_eq!(functions(&threads(&crash)[0])[0], function, "{printed}");
    }
}

#[test]
#[ignore = "long: boots a guest"]
fn an_oom_kill_and_faults_are_reported_on_the_oldest_kernel() {
    crashes_are_whole(Kernel::Oldest);
}

#[test]
#[ignore = "long: boots a guest"]
fn an_oom_kill_and_faults_are_reported_on_the_newest_kernel() {
    crashes_are_whole(Kernel::Newest);
}

#[test]
#[ignore = "long: boots a guest"]
fn a_step_gives_its_output_and_status() {
    let mut guest = Machine::quick().cpus(3).boot();
    let output = guest.run("nproc; printf 'no\\r\\nnewline' >&2; exit 7");
    assert_eq!(output.status.code(), Some(7));
    assert_eq!((&*output.stdout, &*output.stderr), ("3\n", "no\r\nnewline"));
    assert_eq!(guest.success("ls /sys/class/net"), "lo\n");
}

#[test]
#[ignore = "long: boots a guest"]
fn a_session_waits_for_a_faulted_thread_that_takes_seconds_to_exit() {
    let mut guest = with_programs(Machine::quick().cpus(1), &["crash.c"]).boot();
    // Beside its rival, the program gets a seventieth of the CPU.
    let said = guest.success(&format!(
        "{WAITS}mkfifo go; (read line <go; exec ./crash handler-exit-last 3) &
        renice 19 $!
        ./tracyd attach -F 10 -o out $! 2>said & session=$!
        await 'viewers can connect' said
        (while :; do :; done) & echo >go; wait $session; cat said"
    ));
    assert!(said.contains("null pointer"), "{said}");
    assert_whole(&profile(&mut guest, "out").report["crashes"][0], 3);
}

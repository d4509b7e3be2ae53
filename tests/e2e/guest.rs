//! Other kernels, real systemd, and all that is host-wide.

use std::collections::BTreeSet;

use tracyd_test_support::{Guest, Kernel, Machine, Sandbox};

use crate::crash::{assert_whole, functions, threads};
use crate::profile::{BINARY, Profile, optimized, passes_through, tracyd};
use crate::stacks::Stacks;

/// Shell functions that wait: `await TEXT FILE` for some output, `settle PID N` until at most N
/// threads are running, and `burn PID` until a process has had 2 s of CPU.
pub const WAITS: &str = r#"
await() { until grep -qs "$1" "$2"; do sleep 0.1; done; }
settle() { until [ "$(cat /proc/$1/task/*/stat | grep -c ') R')" -le "$2" ]; do sleep 0.1; done; }
burn() { until [ "$(cut -d ' ' -f 14 /proc/$1/stat)" -ge 200 ]; do sleep 0.2; done; }
"#;

/// Starts an idle unit, and sets `$cgroup` to its directory.
const START_UNIT: &str = "systemd-run --unit=game --service-type=exec sleep 1000
cgroup=$(find /sys/fs/cgroup/unified /sys/fs/cgroup -name game.service 2>/dev/null | head -n 1)";

pub fn with_programs(machine: Machine, sources: &[&str]) -> Machine {
    let programs = sources.iter().map(|source| optimized(source).build());
    programs.fold(machine.file(BINARY), Machine::file)
}

/// Reads a recording of the guest's on the host.
pub fn profile(guest: &mut Guest, recording: &str) -> Profile {
    let sandbox = Sandbox::enter();
    let copy = sandbox.path(recording);
    guest.fetch(recording, &copy);
    Profile::read(&tracyd(&sandbox), copy)
}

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

/// `start` leaves an idle process in `cgroup`, and a busy one enters it once tracyd is attached.
fn a_newcomer_joins(guest: &mut Guest, start: &str, subject: &str, cgroup: &str) {
    let printed = guest.success(&format!(
        "{WAITS}
        {start}
        ./tracyd attach -F 199 -o joined {subject} 2>attach.err &
        tracyd=$!
        await 'viewers can connect' attach.err
        sh -c 'echo $$ >$0/cgroup.procs; exec ./qsort_chain' {cgroup} &
        newcomer=$!
        cp qsort_chain outsider; ./outsider &
        burn $newcomer
        kill $! $(cat {cgroup}/cgroup.procs)
        trap 'cat attach.err' EXIT
        wait $tracyd"
    ));
    let profile = profile(guest, "joined");
    let samples_of = |name: &str| profile.count(|it| it.thread == name && it.has("main"));
    assert!(
        samples_of("qsort_chain") >= 20,
        "{printed}{:#?}",
        profile.stacks
    );
    assert_eq!(samples_of("outsider"), 0);
}

#[test]
#[ignore = "long: boots a guest"]
fn attach_to_a_cgroup_takes_in_a_newcomer() {
    let mut guest = with_programs(Machine::quick(), &["qsort_chain.c"]).boot();
    let start = "mkdir /sys/fs/cgroup/game; sleep 1000 & echo $! >/sys/fs/cgroup/game/cgroup.procs";
    a_newcomer_joins(&mut guest, start, "--cgroup /game", "/sys/fs/cgroup/game");
}

fn attach_to_a_unit(mut guest: Guest) {
    assert_eq!(guest.success("cat /proc/1/comm"), "systemd\n");
    a_newcomer_joins(&mut guest, START_UNIT, "--unit game", "$cgroup");
}

#[test]
#[ignore = "long: builds a Debian root, and boots it in a guest"]
fn attach_to_a_unit_takes_in_a_newcomer() {
    attach_to_a_unit(with_programs(Machine::debian(), &["qsort_chain.c"]).boot());
}

#[test]
#[ignore = "long: builds a Debian root"]
fn attach_to_a_unit_works_inside_a_container() {
    attach_to_a_unit(with_programs(Machine::debian(), &["qsort_chain.c"]).boot_container());
}

#[test]
#[ignore = "long: builds a Debian root"]
fn newcomers_that_exec_as_they_join_have_stacks() {
    let mut guest = with_programs(Machine::debian(), &["exec_to.c"]).boot_container();
    guest.success(&format!(
        "{WAITS}
        {START_UNIT}
        ./tracyd attach -o joined --unit game 2>attach.err &
        await 'viewers can connect' attach.err
        for name in $(seq 30); do
            cp exec_to $name
            sh -c 'echo $$ >$0/cgroup.procs; exec ./$1' $cgroup $name
        done
        systemctl stop game
        wait $!"
    ));
    let stacks = profile(&mut guest, "joined").stacks.into_iter();
    let seen: BTreeSet<_> = stacks
        .filter(|it| it.has("after_exec"))
        .map(|it| it.thread)
        .collect();
    // On a busy host, one may be over before tracyd has noticed it.
    assert!(seen.len() >= 28, "{seen:?}");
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
fn a_cgroup_that_is_too_deep_for_rules_is_logged() {
    let mut guest = with_programs(Machine::quick(), &["crash.c"]).boot();
    let log = guest.success(&format!(
        r#"{WAITS}mkdir groups; mount -t cgroup2 none groups
        printf '[[rule]]\ncrashes = true\ncgroup = "/1"\n' >rules.toml
        ./tracyd serve --config rules.toml --state-dir state 2>log &
        until ./tracyd status --json | grep -q '"watching": true'; do sleep 0.5; done
        for depth in 16 17; do
            group=groups/$(seq -s / $depth); mkdir -p $group
            (echo 0 >$group/cgroup.procs; exec ./crash null 1) || :
        done
        await 'tracyd crashes ' log; await 'so deep' log; cat log"#
    ));
    assert_eq!(log.matches("crashed: null pointer").count(), 1, "{log}");
    assert!(log.contains("rules see only /…/2/3/"), "{log}");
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

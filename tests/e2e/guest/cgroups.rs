//! Sessions and rules that cover a cgroup or a systemd unit.

use std::collections::BTreeSet;

use tracyd_test_support::{Guest, Machine};

use crate::helpers::guest::{WAITS, profile, with_programs};

/// Starts an idle unit, and sets `$cgroup` to its directory.
const START_UNIT: &str = "systemd-run --unit=game --service-type=exec sleep 1000
cgroup=$(find /sys/fs/cgroup/unified /sys/fs/cgroup -name game.service 2>/dev/null | head -n 1)";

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

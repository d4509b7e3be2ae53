//! A whole machine under mixed load, against what its cgroups have counted.

use std::collections::HashSet;

use serde_json::Value;
use tracyd_test_support::readers::{otlp_packages, reader_file};
use tracyd_test_support::{Machine, Sandbox};

use crate::helpers::guest::{WAITS, with_programs};
use crate::helpers::otlp::{profiles, requests_in, samples, sum};
use crate::helpers::profile::{Profile, tracyd};

const POD: &str = "6f1c2d3e-0000-4abc-8def-0123456789ab";
const CONFIG: &str =
    "[[rule]]\nall = true\nprofile = true\nrate = 99\n[otlp]\nendpoint = \"http://127.0.0.1:4318\"";

/// Each load has a cgroup, named as systemd and Kubernetes name theirs, and a weight of its own.
const LOAD: &str = r#"echo +cpu >/sys/fs/cgroup/cgroup.subtree_control
    start() {
        group=/sys/fs/cgroup/$1; mkdir -p $group; echo $2 >/sys/fs/cgroup/${1%%/*}/cpu.weight; shift 2
        sh -c 'echo $$ >$0/cgroup.procs; exec "$@"' $group "$@" >/dev/null 2>&1 &
    }
    echo 'def spin():
        while True: sum(it * it for it in range(1000))
spin()' >job.py
    echo 'int twice(int x) { return 2 * x; }' >unit.c
    mkdir box; cp shares box/server
    start redis.service 300 sh -c 'redis-server --save "" & while :; do redis-benchmark -q -P 50 -t set,lpush,lpop; done'
    start model.service 200 /usr/bin/python3 job.py
    start build.scope 300 sh -c 'while :; do gcc -O2 -c unit.c; done'
    start $container 100 unshare --pid --fork --mount sh -c 'mount --bind box /root; exec /root/server'"#;

#[test]
#[ignore = "long: minutes in a guest"]
fn each_load_has_the_share_that_its_cgroup_reports_also_over_otlp() {
    let id = "0a".repeat(32);
    let container = format!("kubepods/pod{POD}/{id}");
    let backend = format!(
        "PYTHONPATH={} python3 -B {} >backend.log 2>&1 & echo $! >backend.pid; await ready backend.log",
        otlp_packages().display(),
        reader_file("otlp.py").display()
    );
    // With several emulated CPUs, most ticks of the timer never come.
    let mut guest = with_programs(Machine::like_host(), &["shares.c"])
        .cpus(1)
        .memory_mib(2048)
        .boot();
    guest.success(&format!(
        "{WAITS}{backend}; echo '{CONFIG}' >rules.toml
        ./tracyd serve --config rules.toml --state-dir state 2>log & echo $! >service.pid
        until ./tracyd status --json | grep -q '\"samples\": [1-9]'; do sleep 1; done
        container={container}; {LOAD}
        sleep 30; until [ -s requests ]; do sleep 1; done; kill $(cat backend.pid); rm backend.log
        await 'cannot send profiles' log; sleep 15
        {backend}; await 'answers again' log"
    ));
    let groups = ["redis.service", "model.service", "build.scope", &container];
    let counted = guest.success(&format!(
        "cd /sys/fs/cgroup; groups='{}'
        for group in $groups; do echo 1 >$group/cgroup.kill; done; sleep 5
        for group in $groups; do awk '/^usage_usec/ {{ print $2 }}' $group/cpu.stat; done
        cd /work; ./tracyd save 1 -o saved
        until ./tracyd status --json | grep -q '\"queued\": 0'; do sleep 1; done
        kill $(cat service.pid); while [ -e /proc/$(cat service.pid)/exe ]; do sleep 1; done",
        groups.join(" ")
    ));
    let sandbox = Sandbox::enter();
    for name in ["saved", "requests"] {
        guest.fetch(name, &sandbox.path(name));
    }
    let (profile, requests) = (
        Profile::read(&tracyd(&sandbox), sandbox.path("saved")),
        requests_in(&sandbox.path("requests")),
    );
    let group = |label: &str, name: &str| -> &Value {
        let all = &profile.report["groups"][label];
        all.as_array()
            .unwrap()
            .iter()
            .find(|it| it["name"] == name)
            .unwrap_or_else(|| panic!("{name}: {all}"))
    };
    let found = groups.map(|it| group("cgroup", &format!("/{it}")));
    let truths = Vec::from_iter(counted.lines().map(|it| it.parse::<f64>().unwrap()));
    let total = |key: &str| {
        found
            .iter()
            .map(|it| it[key].as_f64().unwrap())
            .sum::<f64>()
    };
    for (found, truth) in found.iter().zip(&truths) {
        let (share, truth) = (
            found["cpu_ns"].as_f64().unwrap() / total("cpu_ns"),
            truth / truths.iter().sum::<f64>(),
        );
        let error = (truth * (1.0 - truth) / total("samples")).sqrt();
        println!(
            "{}: {share:.3} of the samples, {truth:.3} by its cgroup, with a standard error of {error:.3}",
            found["name"]
        );
        assert!((share - truth).abs() < 4.0 * error && error < 0.015);
        // A backend that is killed before it answers gets the request again.
        let mut ids = HashSet::new();
        let exported = profiles(&requests, "cpu")
            .filter(|it| it["process.linux.cgroup"] == found["name"])
            .filter(|it| ids.insert(it["id"].as_str()));
        assert_eq!(sum(exported.flat_map(samples)), found["cpu_ns"]);
    }
    for (label, name, same) in [
        ("unit", "redis.service", 0),
        ("container", &id, 3),
        ("pod", POD, 3),
    ] {
        assert_eq!(group(label, name)["cpu_ns"], found[same]["cpu_ns"]);
    }
    assert!(
        profiles(&requests, "cpu").any(|it| it["container.id"] == id && it["k8s.pod.uid"] == POD)
    );
    for function in ["aeMain", "spin", "sixty", "kthread"] {
        assert!(profile.count(|it| it.has(function)) > 0, "{function}");
    }
    assert!(profile.share(|it| it.thread == "cc1") > 0.05);
}

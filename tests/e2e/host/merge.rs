//! `tracyd merge`.

use std::path::PathBuf;

use serde_json::Value;
use tracyd_test_support::{Everything, Process, Sandbox, Session};

use crate::helpers::clients::replay;
use crate::helpers::profile::{BINARY, Profile, optimized, text, tracyd};

/// Records a program on a host of this name, where it has the same pid as on any other.
fn record_on(sandbox: &Sandbox, host: &str, program: &[&str]) -> PathBuf {
    let script = r#"echo $1 >/proc/sys/kernel/hostname; host=$1; shift; "$0" run -o $host "$@"; :"#;
    let mut command = sandbox.command("unshare");
    command.args([
        "--uts",
        "--pid",
        "--mount-proc",
        "--kill-child",
        "sh",
        "-c",
        script,
        BINARY,
        host,
    ]);
    Session::start(command.args(program), sandbox.path(host)).finish()
}

fn merge(sandbox: &Sandbox, args: &[&str]) -> Profile {
    let tracyd = tracyd(sandbox);
    Process::spawn(tracyd.command(&["merge", "-o", "merged"]).args(args)).success();
    Profile::read(&tracyd, sandbox.path("merged"))
}

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap()
}

#[test]
fn two_hosts_keep_their_samples_and_are_placed_by_their_clocks_or_an_offset() {
    let program = optimized("three_jobs.c").build();
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let [east, west] = [("east", "100"), ("west", "300")].map(|(host, percent)| {
        Profile::read(
            &tracyd,
            record_on(&sandbox, host, &[text(&program), "50", percent]),
        )
    });
    let merged = merge(&sandbox, &["east", "west"]);
    for (host, alone) in [("east", &east), ("west", &west)] {
        let part =
            Process::spawn(&mut tracyd.command(&["report", "--json", "--host", host, "merged"]))
                .success();
        let part: Value = serde_json::from_str(&part.stdout).unwrap();
        assert_eq!(part["groups"]["host"], alone.report["groups"]["host"]);
        for key in ["running_ns", "blocked_ns", "switches"] {
            assert_eq!(
                part["threads"][0][key], alone.report["threads"][0][key],
                "{key}"
            );
        }
    }
    let render = |it: &Profile| it.count(|it| it.has("render") && it.has("main"));
    assert_eq!(render(&merged), render(&east) + render(&west));
    assert_eq!(
        merged.samples("complete"),
        east.samples("complete") + west.samples("complete")
    );
    assert!(merged.report["notes"].to_string().contains("host's clock"));
    let model = replay(&tracyd, &sandbox.path("merged"));
    assert_eq!(
        model
            .threads
            .values()
            .filter(|it| it.samples.len() > 10)
            .count(),
        2
    );

    let [start, duration] = ["start_unix_ns", "duration_ns"]
        .map(|key| move |it: &Profile| number(&it.report["session"][key]));
    let by_clocks = start(&west) - start(&east) + duration(&west);
    assert_eq!(duration(&merged), by_clocks);
    assert_eq!(
        duration(&merge(&sandbox, &["east", "west", "--offset", "west=2s"])),
        by_clocks + 2_000_000_000
    );
    assert_eq!(
        duration(&merge(&sandbox, &["west", "east", "--align", "start"])),
        duration(&east).max(duration(&west))
    );
    assert!(replay(&tracyd, &sandbox.path("merged")).counts.samples >= model.counts.samples);

    for (args, cause) in [
        (["east", "./east"], "twice"),
        (["east", "merged"], "merged"),
        (["east", BINARY], "not a"),
    ] {
        let output = Process::spawn(tracyd.command(&["merge", "-o", "merged"]).args(args)).wait();
        assert!(
            !output.status.success() && output.stderr.contains(cause),
            "{output:?}"
        );
    }
    assert_eq!(
        tracyd.report(&sandbox.path("merged"))["samples"],
        merged.report["samples"]
    );
}

#[test]
fn every_kind_of_event_and_a_crash_survive() {
    let everything = Everything {
        protocol: 83,
        fibers: true,
    };
    let [program, crash] = [everything.program().build(), optimized("crash.c").build()];
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let one = tracyd.report(&record_on(&sandbox, "one", &[text(&program)]));
    merge(&sandbox, &["one"]);
    everything.check(&replay(&tracyd, &sandbox.path("merged")), 83);

    record_on(&sandbox, "two", &[text(&program)]);
    let crashed = tracyd.report(&record_on(&sandbox, "three", &[text(&crash), "null", "3"]));
    let merged = merge(&sandbox, &["--align", "start", "one", "two", "three"]).report;
    for key in ["frames", "locks", "lock_acquisitions", "faults"] {
        assert_eq!(
            number(&merged["counts"][key]),
            2 * number(&one["counts"][key]),
            "{key}"
        );
    }
    assert_eq!(
        merged["crashes"][0]["threads"],
        crashed["crashes"][0]["threads"]
    );
    assert_eq!(
        replay(&tracyd, &sandbox.path("merged")).counts.zones,
        2 * everything.captured().zones
    );
}

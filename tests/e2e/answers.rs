//! `report` and `diff` on real programs.

use std::path::{Path, PathBuf};

use serde_json::Value;
use tracyd_test_support::{Output, Sandbox, StockClient, Tracyd};

use crate::profile::{optimized, text, tracyd};

fn succeed(tracyd: &Tracyd, args: &[&str]) -> String {
    let output = tracyd.output(args);
    assert!(output.status.success(), "{}", output.stderr);
    output.stdout
}

#[test]
fn one_slow_frame_in_300_names_its_wait_its_stack_and_the_loader() {
    let program = optimized("held_lock.cpp")
        .client(StockClient::latest())
        .build();
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let recording = tracyd.run(&[], program, &[]).finish();
    let report =
        |options: &[&str]| succeed(&tracyd, &[&["report", text(&recording)], options].concat());

    let json: Value = serde_json::from_str(&report(&["--slowest-frames", "1", "--json"])).unwrap();
    assert_eq!(json["frames"][0]["count"], 300);
    let frame = &json["slowest_frames"]["slowest"][0];
    assert_eq!(
        (&frame["number"], &frame["tid"]),
        (&200.into(), &json["session"]["pid"])
    );
    let wait = &frame["waits"][0];
    assert_eq!(wait["waker"], "loader", "{frame:#}");
    assert!(wait["total_ns"].as_u64().unwrap() > 300_000_000);
    assert!(
        wait["frames"].to_string().contains("draw_scene"),
        "{wait:#}"
    );

    let hostile = "load \"<b>;\\n\\u{1b}[2J\u{fffd}";
    for options in [
        &["--slowest-frames", "1"][..],
        &["--zone", "draw"],
        &["--off-cpu"],
    ] {
        let page = report(options);
        println!("{page}");
        let (_, after_waker) = page.split_once("woken by loader").expect(&page);
        assert!(
            after_waker
                .lines()
                .take(6)
                .any(|it| it.contains("draw_scene")),
            "{page}"
        );
        assert!(page.contains(hostile) && !page.contains('\x1b'), "{page}");
        assert!(
            options == ["--off-cpu"] || page.contains("unpack_textures"),
            "{page}"
        );
    }

    let unknown = tracyd.output(&["report", text(&recording), "--zone", "Draw"]);
    assert_eq!(unknown.status.code(), Some(1));
    assert!(
        unknown
            .stderr
            .contains(&format!("there are: draw, {hostile}")),
        "{}",
        unknown.stderr
    );
}

fn record_jobs(tracyd: &Tracyd, program: &Path, rounds: &str, percent: &str) -> PathBuf {
    tracyd
        .run(&["-F", "5000"], program, &[rounds, percent])
        .finish()
}

fn diff(tracyd: &Tracyd, before: &Path, after: &Path, options: &[&str]) -> Output {
    tracyd.output(&[&["diff", text(before), text(after)], options].concat())
}

#[test]
fn a_function_made_a_fifth_slower_fails_the_diff() {
    let program = optimized("three_jobs.c").build();
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let [before, after] = ["100", "120"].map(|it| record_jobs(&tracyd, &program, "1000", it));
    // Without this, a machine that slowed down by a third between the runs would count against the
    // whole program. What is beside this test may do that.
    let over = |percent| ["--noise", "100", "--fail-over", percent];

    let failed = diff(&tracyd, &before, &after, &over("10"));
    println!("{}", failed.stdout);
    assert_eq!(failed.status.code(), Some(1), "{}", failed.stdout);
    assert!(
        failed.stderr.starts_with("tracyd: render is "),
        "{}",
        failed.stderr
    );
    let json = diff(&tracyd, &before, &after, &["--json"]).stdout;
    let json: Value = serde_json::from_str(&json).unwrap();
    let changes = json["changes"].as_array().unwrap().iter();
    let is_large = |it: &&Value| it["change_percent"].as_f64().unwrap().abs() > 10.0;
    let flagged = changes
        .filter(is_large)
        .filter(|it| it["verdict"] != "unclear");
    let names = flagged
        .map(|it| &it["name"])
        .filter(|&it| it != "everything");
    assert_eq!(Vec::from_iter(names), ["render"], "{json:#}");
    for (before, after, percent) in [(&before, &after, "40%"), (&after, &before, "10")] {
        let passed = diff(&tracyd, before, after, &over(percent));
        assert!(passed.status.success(), "{}", passed.stdout);
    }
}

#[test]
#[ignore = "long: forty recordings"]
fn nineteen_of_twenty_unchanged_pairs_pass() {
    let program = optimized("three_jobs.c").build();
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let compare = |_| {
        let [before, after] = [(); 2].map(|()| record_jobs(&tracyd, &program, "300", "100"));
        let output = diff(&tracyd, &before, &after, &["--fail-over", "0"]);
        println!("{}", output.stdout);
        output.status.success()
    };
    let passed = (0..20).map(compare).filter(|&it| it).count();
    assert!(passed >= 19, "{passed} passed");
}

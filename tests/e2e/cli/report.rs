//! `report` on real programs.

use serde_json::Value;
use tracyd_test_support::{Sandbox, StockClient, Tracyd};

use crate::helpers::profile::{optimized, text, tracyd};
use crate::helpers::refusals::assert_refused;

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

#[test]
fn a_session_has_its_real_programs_name_and_the_summary_has_the_reports_figures() {
    let sandbox = Sandbox::enter();
    let (tracyd, program) = (tracyd(&sandbox), optimized("three_jobs.c").build());
    let name = program.file_name().unwrap().to_str().unwrap();
    let run = tracyd.output(&[
        "run",
        "env",
        "A=1",
        "taskset",
        "-c",
        "0",
        text(&program),
        "200",
        "100",
    ]);
    assert!(run.status.success(), "{run:?}");
    let file = sandbox.path(&format!("{name}.tracyd"));
    let json = tracyd.report(&file);
    assert_eq!(json["session"]["name"], name);
    let waits = json["waits"].as_array().unwrap();
    assert!(
        waits
            .iter()
            .all(|it| it["waker"] != "tracyd" && it["frames"] != serde_json::json!([])),
        "{waits:#?}"
    );

    let page = succeed(&tracyd, &["report", text(&file)]);
    let (_, hottest) = run.stderr.split_once("hottest functions:\n").unwrap();
    let shares = Vec::from_iter(hottest.lines().map_while(|it| it.trim().split_once("%  ")));
    assert!(!shares.is_empty(), "{run:?}");
    for (share, function) in shares {
        let is_row =
            |line: &str| line.trim().starts_with(&format!("{share}%")) && line.ends_with(function);
        assert!(
            page.lines().any(is_row),
            "{share}% {function} is not in:\n{page}"
        );
    }
}

#[test]
fn a_recording_is_not_written_to_a_file_named_dash() {
    let sandbox = Sandbox::enter();
    assert_refused(
        &tracyd(&sandbox).output(&["run", "-o", "-", "true"]),
        &["standard output"],
    );
    assert!(!sandbox.path("-").exists());
}

#[test]
fn a_stripped_program_has_a_row_for_each_function() {
    let sandbox = Sandbox::enter();
    let (tracyd, built) = (tracyd(&sandbox), optimized("three_jobs.c").build());
    sandbox
        .spawn("strip", &[text(&built), "-o", "game"])
        .success();
    let symbols = sandbox
        .spawn("nm", &["--defined-only", text(&built)])
        .success()
        .stdout;
    let starts = Vec::from_iter(
        symbols
            .lines()
            .map(|it| format!("game+{:#x}", u64::from_str_radix(&it[..16], 16).unwrap())),
    );
    let json = tracyd.report(
        &tracyd
            .run(&[], sandbox.path("game"), &["200", "100"])
            .finish(),
    );
    let names = json["functions"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| it["function"].as_str().unwrap().to_owned());
    let unnamed = Vec::from_iter(names.filter(|it| it.starts_with("game+")));
    assert!(
        unnamed.iter().filter(|it| starts.contains(it)).count() >= unnamed.len().max(4) - 1,
        "{unnamed:?} in {symbols}"
    );
    assert_eq!(json["modules"][0]["name"], "game");
}

//! The HTML page, in a real browser. Every use of it also checks that it logs nothing and makes no request.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use serde_json::{Value, json};
use tracyd_test_support::readers::use_page;
use tracyd_test_support::{Process, Sandbox, StockClient};

use crate::helpers::profile::{optimized, text, tracyd};
use crate::helpers::recorded::{Recorded, SHOWN};
use crate::helpers::refusals::assert_fails_with;
use crate::helpers::users::NOBODY;

const RANGE: &str = "['from', 'to'].map((it) => Number(document.getElementById(it).value))";
const FOCUSED: &str = "document.activeElement.ariaLabel";

fn strings(list: &Value) -> Vec<&str> {
    Vec::from_iter(
        list.as_array()
            .unwrap()
            .iter()
            .map(|it| it.as_str().unwrap()),
    )
}

/// The cells of the row that ends in `name`.
#[track_caller]
fn row<'a>(rows: &'a Value, name: &str) -> Vec<&'a str> {
    let mut all = rows.as_array().unwrap().iter().map(strings);
    all.find(|it| it.last() == Some(&name))
        .unwrap_or_else(|| panic!("no {name} in {rows}"))
}

fn report(it: &Recorded, options: &[&str]) -> String {
    let mut command = tracyd(it.sandbox).command(&["report", text(&it.file)]);
    Process::spawn(command.args(options)).success().stdout
}

/// Asserts that a line of the text report ends in the row's name, and has each of these cells.
#[track_caller]
fn assert_reported(report: &str, row: &[&str], columns: &[usize]) {
    let mut lines = report
        .lines()
        .filter(|it| it.ends_with(&format!(" {}", row[row.len() - 1])));
    let has_cells = |line: &str| {
        columns
            .iter()
            .all(|&it| line.contains(&format!(" {} ", row[it])))
    };
    assert!(lines.any(has_cells), "{row:?} is not in:\n{report}");
}

#[test]
fn a_click_on_a_slow_frame_leads_to_its_cause() {
    let program = optimized("held_lock.cpp")
        .client(StockClient::latest())
        .build();
    let sandbox = Sandbox::enter();
    let it = Recorded::of(&sandbox, &program, &[]);
    it.export(&["-o", "it.html"]);
    let explained: Value =
        serde_json::from_str(&report(&it, &["--slowest-frames", "1", "--json"])).unwrap();
    let frame = &explained["slowest_frames"]["slowest"][0];
    let seconds = |value: &Value| value.as_f64().unwrap() / 1e9;
    let (start, length) = (seconds(&frame["start_ns"]), seconds(&frame["total_ns"]));
    let middle = (start + length / 2.0) / seconds(&it.report["session"]["duration_ns"]);

    let [titles, range, cause, weight, boxes, zones, afterwards] = use_page(
        &sandbox,
        "it.html",
        json!([
            ["texts", "#findings h3"],
            ["clickAt", "canvas[aria-label='Frame times']", middle],
            ["evaluate", RANGE],
            ["texts", "#explanation"],
            ["texts", "#profiles [aria-pressed=true]"],
            ["labels", "#flame button"],
            ["rows", "#zones"],
            ["click", "#whole"],
            ["texts", "#explanation"],
        ]),
    );
    assert!(strings(&titles)[1].starts_with("Frame 200"), "{titles}");
    for (shown, expected) in [(&range[0], start), (&range[1], start + length)] {
        assert!(
            (shown.as_f64().unwrap() - expected).abs() < 1e-8,
            "{range} for {frame}"
        );
    }
    for words in [
        "Frame 200",
        "woken by loader",
        "draw_scene",
        "unpack_textures",
    ] {
        assert!(strings(&cause)[0].contains(words), "{cause}");
    }
    assert!(strings(&weight)[0].contains("Blocked"), "{weight}");
    let wait = strings(&boxes)
        .into_iter()
        .find(|it| it.starts_with("draw_scene"))
        .unwrap();
    let share: f64 = wait
        .rsplit('(')
        .next()
        .unwrap()
        .trim_end_matches("%)")
        .parse()
        .unwrap();
    assert!(share > 80.0, "{boxes}");
    assert_eq!(row(&zones, "draw")[2], "1");
    assert_eq!(afterwards, json!([""]));
}

#[test]
fn the_tables_have_the_reports_figures_also_in_a_dragged_range() {
    let sandbox = Sandbox::enter();
    let it = Recorded::with_odd_names(&sandbox);
    it.export(&["-o", "it.html"]);
    let [functions, zones, range, dragged, sorted, detail] = use_page(
        &sandbox,
        "it.html",
        json!([
            ["rows", "#functions"],
            ["rows", "#zones"],
            ["drag", "canvas[aria-label='CPU use']", 0.05, 0.5],
            ["evaluate", RANGE],
            ["rows", "#functions"],
            ["click", "#functions th:last-child button"],
            ["texts", "#functions td:last-child"],
            ["click", "#whole"],
            ["click", "#flame button[aria-label^='plain:']"],
            ["rows", "#function"],
        ]),
    );
    let whole = report(&it, &[]);
    assert_reported(&whole, &row(&functions, "plain"), &[0, 2]);
    assert_reported(&whole, &row(&zones, "outer"), &[0, 1, 2]);

    let [from, to] = [0, 1].map(|at| format!("{:.0}ns", range[at].as_f64().unwrap() * 1e9));
    let part = report(&it, &["--from", &from, "--to", &to]);
    assert_reported(&part, &row(&dragged, "plain"), &[0, 2]);
    assert_ne!(row(&dragged, "plain")[1], row(&functions, "plain")[1]);
    assert!(
        strings(&sorted).len() > 3 && strings(&sorted).is_sorted(),
        "{sorted}"
    );

    assert_eq!(row(&detail, "main")[1], "100.0%");
    assert_reported(
        &report(&it, &["--function", "plain"]),
        &row(&detail, "main"),
        &[0, 1],
    );
}

#[test]
fn the_keyboard_searches_zooms_and_moves_in_a_dark_narrow_window() {
    let sandbox = Sandbox::enter();
    let it = Recorded::with_odd_names(&sandbox);
    it.export(&["-o", "it.html"]);
    let background = "getComputedStyle(document.body).backgroundColor";
    let [
        light,
        dark,
        overflow,
        matched,
        marked,
        listed,
        stepped,
        zoomed,
        whole,
        half,
        later,
        inverted,
    ] = use_page(
        &sandbox,
        "it.html",
        json!([
            ["evaluate", background],
            ["theme", "dark"],
            ["evaluate", background],
            ["resize", 380],
            [
                "evaluate",
                "document.documentElement.scrollWidth - innerWidth"
            ],
            ["press", "/"],
            ["type", "PLAIN"],
            ["texts", "#matched"],
            ["labels", "#flame .match"],
            ["texts", "#functions td:last-child"],
            ["press", "Tab"],
            ["press", "ArrowDown"],
            ["evaluate", FOCUSED],
            ["press", "Enter"],
            ["evaluate", "document.activeElement.style.width"],
            ["focus", "#overview"],
            ["evaluate", RANGE],
            ["press", "+"],
            ["evaluate", RANGE],
            ["press", "ArrowRight"],
            ["evaluate", RANGE],
            ["press", "Escape"],
            ["focus", "#inverted"],
            ["press", "Space"],
            ["labels", "#flame button"],
        ]),
    );
    assert_ne!(light, dark);
    assert!(overflow.as_i64() <= Some(0), "{overflow}");
    let figures = strings(&matched)[0].strip_suffix(" match").unwrap();
    assert_eq!(marked, json!([format!("plain: {figures}")]));
    assert_eq!(listed, json!(["plain"]));
    assert!(stepped.as_str().unwrap().starts_with("game"), "{stepped}");
    assert_eq!(zoomed, "100%");
    let [whole, half, later] =
        [whole, half, later].map(|it| [0, 1].map(|at| it[at].as_f64().unwrap()));
    assert!(
        ((half[1] - half[0]) / (whole[1] - whole[0]) - 0.5).abs() < 0.05,
        "{half:?} of {whole:?}"
    );
    assert!(
        later[0] > half[0] && later[1] > half[1],
        "{later:?} after {half:?}"
    );
    assert!(strings(&inverted)[1].starts_with("plain: "), "{inverted}");
}

#[test]
fn odd_names_stay_text() {
    let sandbox = Sandbox::enter();
    let it = Recorded::with_odd_names(&sandbox);
    it.export(&["-o", "it.html"]);
    let [functions, zones, boxes, chosen, scripts] = use_page(
        &sandbox,
        "it.html",
        json!([
            ["texts", "#functions td:last-child"],
            ["texts", "#zones td:last-child"],
            ["labels", "#flame button"],
            ["click", "#flame button[aria-label*='alert(1)']"],
            ["texts", "#function h2"],
            ["evaluate", "document.scripts.length"],
        ]),
    );
    assert!(strings(&functions).contains(&SHOWN), "{functions}");
    assert!(strings(&zones).contains(&SHOWN), "{zones}");
    assert!(
        strings(&boxes).iter().any(|it| it.starts_with(SHOWN)),
        "{boxes}"
    );
    assert_eq!((chosen, scripts), (json!([SHOWN]), json!(2)));
}

#[test]
fn an_empty_recording_is_a_page_that_says_so() {
    let sandbox = Sandbox::enter();
    let recording = tracyd_recording::Recording::new(Default::default(), 1 << 20);
    recording.finish().unwrap();
    recording
        .save_to(fs::File::create(sandbox.path("empty.tracyd")).unwrap())
        .unwrap();
    Process::spawn(&mut tracyd(&sandbox).command(&["export", "empty.tracyd", "-o", "it.html"]))
        .success();
    let [flame] = use_page(
        &sandbox,
        "it.html",
        json!([
            ["drag", "#overview canvas", 0.2, 0.6],
            ["focus", "#overview"],
            ["press", "+"],
            ["click", "#inverted"],
            ["texts", "#flame"],
        ]),
    );
    assert!(strings(&flame)[0].contains("nothing"), "{flame}");
}

#[test]
fn a_crash_leads_and_has_source_text_only_from_the_recording() {
    let program = optimized("crash_assert.c").build();
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    for options in [&[][..], &["--embed-source"]] {
        let session = tracyd.run(options, &program, &[]);
        session.wait();
        Process::spawn(&mut tracyd.command(&["export", text(&session.recording), "-o", "it.html"]))
            .success();
        let [cards] = use_page(&sandbox, "it.html", json!([["texts", "#findings article"]]));
        assert!(strings(&cards)[0].contains("SIGABRT"), "{cards}");
        let page = fs::read_to_string(sandbox.path("it.html")).unwrap();
        assert_eq!(page.contains("assert("), !options.is_empty(), "{cards}");
    }
}

#[test]
fn a_comparison_shows_what_is_new() {
    let sandbox = Sandbox::enter();
    let (tracyd, program) = (
        tracyd(&sandbox),
        optimized("exported.cpp")
            .client(StockClient::latest())
            .build(),
    );
    let before = tracyd.run(&[], program, &["plain name"]).finish();
    let after = Recorded::with_odd_names(&sandbox);
    let output = tracyd.output(&["diff", text(&before), text(&after.file), "-o", "it.html"]);
    assert!(output.status.success(), "{output:?}");
    let [boxes] = use_page(&sandbox, "it.html", json!([["labels", "#flame button"]]));
    let label = |name: &str| {
        strings(&boxes)
            .into_iter()
            .find(|it| it.starts_with(name))
            .unwrap()
    };
    assert!(
        label(SHOWN).ends_with("(new)") && !label("plain:").ends_with("(new)"),
        "{boxes}"
    );
}

#[test]
fn open_starts_the_browser_as_the_user_who_typed_sudo() {
    let sandbox = Sandbox::enter();
    let browser = sandbox.path("browser");
    fs::write(&browser, "#!/bin/sh\necho \"$(id -u) $*\" >> opened\n").unwrap();
    fs::set_permissions(&browser, fs::Permissions::from_mode(0o755)).unwrap();
    fs::write(sandbox.path("my_game.html"), "precious").unwrap();
    let sudo = |browser: &str, args: &[&str]| {
        let mut command = tracyd(&sandbox).command(args);
        Process::spawn(command.envs([
            ("SUDO_UID", "65534"),
            ("SUDO_GID", "65534"),
            ("BROWSER", browser),
        ]))
        .wait()
    };
    let run = sudo("", &["run", "-o", "my game.tracyd", "true"]);
    for hint in [
        "tracyd replay 'my game.tracyd'",
        "tracyd report --open 'my game.tracyd'",
    ] {
        assert!(run.stderr.contains(hint), "{run:?}");
    }
    let open = ["report", "--open", "my game.tracyd"];
    for _ in 0..2 {
        let output = sudo(&format!("missing:{} --new-tab %s", text(&browser)), &open);
        assert!(output.status.success(), "{output:?}");
    }
    let page = sandbox.path("my_game-2.html");
    assert_eq!(
        fs::read_to_string(sandbox.path("opened")).unwrap(),
        format!("{NOBODY} --new-tab {}\n", text(&page)).repeat(2)
    );
    assert_eq!(fs::metadata(page).unwrap().uid(), NOBODY);
    assert_eq!(fs::read(sandbox.path("my_game.html")).unwrap(), b"precious");
    assert_fails_with(&sudo("false", &open), "open my_game-2.html yourself");
}

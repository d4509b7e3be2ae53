//! Exports, as the tools that they are for read them.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use serde_json::{Value, json};
use tracyd_report::UsagePlot;
use tracyd_test_support::readers::{
    firefox_profiler, install_program, perfetto_engine, perfetto_script, reader_file,
};
use tracyd_test_support::{CaptureTool, Process, Sandbox, StockClient};

use crate::helpers::profile::{BINARY, optimized, text, tracyd};
use crate::helpers::recorded::{ODD_NAME, Recorded, SHOWN};
use crate::helpers::refusals::assert_refused;

impl Recorded<'_> {
    fn decoded_trace(&self, options: &[&str]) -> Value {
        self.export(&[&["-o", "it.pftrace"], options].concat());
        let mut decode = perfetto_script(self.sandbox, "perfetto_schema.py");
        serde_json::from_str(&stdout(decode.arg("it.pftrace"))).unwrap()
    }

    /// Runs each query, which gives one value, in Perfetto's trace processor.
    fn query<const N: usize>(&self, queries: [&str; N]) -> [Value; N] {
        const ERRORS: &str = "select group_concat(name) from stats
            where severity in ('error', 'data_loss') and value > 0";
        self.export(&["-o", "it.pftrace"]);
        let sql = format!("select json_array(({}), ({ERRORS}))", queries.join("), ("));
        let mut load = perfetto_script(self.sandbox, "perfetto_query.py");
        load.arg(perfetto_engine()).args(["it.pftrace", &sql]);
        let mut values: Vec<Value> = serde_json::from_str(&stdout(&mut load)).unwrap();
        assert_eq!(values.pop(), Some(Value::Null));
        values.try_into().unwrap()
    }

    fn pprof(&self, options: &[&str], pprof_options: &[&str]) -> String {
        install_program("go", "golang-go");
        self.export(&[&["-o", "it.pb.gz"], options].concat());
        let mut pprof = self.sandbox.command("go");
        stdout(
            pprof
                .args(["tool", "pprof"])
                .args(pprof_options)
                .arg("it.pb.gz"),
        )
    }
}

fn stdout(command: &mut Command) -> String {
    Process::spawn(command).success().stdout
}

#[test]
fn folded_stacks_follow_the_filters_and_add_up_to_the_report() {
    let sandbox = Sandbox::enter();
    let it = Recorded::with_odd_names(&sandbox);
    assert_eq!(it.folded_total(&[]), it.periods());
    assert_eq!(
        it.folded_total(&["--off-cpu"]),
        it.sum("threads", "blocked_ns")
    );
    let halves = [["--to", "300ms"], ["--from", "300ms"]].map(|half| it.folded_total(&half));
    assert_eq!(halves[0] + halves[1], it.periods());

    let inner = it.export(&["--zone", "inner"]);
    assert!(
        inner.contains(";main;plain") && !inner.contains("script"),
        "{inner}"
    );
    let waits = it.export(&["--zone", "outer", "--off-cpu", "-o", "-"]);
    assert!(
        waits.contains(";main;nap;") && !waits.contains("join"),
        "{waits}"
    );

    let script = r#""$0" export it.tracyd --format perfetto | true"#;
    assert_eq!(
        sandbox
            .spawn("sh", &["-c", script, BINARY])
            .success()
            .stderr,
        ""
    );
    fs::write(sandbox.path("old.svg"), "precious").unwrap();
    let refused =
        |options: &[&str]| tracyd(&sandbox).output(&[&["export", "it.tracyd"], options].concat());
    assert_refused(&refused(&["-o", "it.png"]), &["it.png", "--format"]);
    assert_refused(&refused(&["-o", "old.svg", "--zone", "none"]), &["inner"]);
    assert_refused(&refused(&["-o", "old.svg", "--to", "1ns"]), &["no samples"]);
    assert_eq!(fs::read(sandbox.path("old.svg")).unwrap(), b"precious");
}

#[test]
fn odd_names_stay_text_in_every_format() {
    let sandbox = Sandbox::enter();
    let it = Recorded::with_odd_names(&sandbox);
    let folded = it.export(&[]);
    assert!(
        folded.contains(&format!(";{}", SHOWN.replace(';', ":"))),
        "{folded}"
    );
    assert!(folded.chars().all(|c| c == '\n' || !c.is_control()));

    it.export(&["-o", "it.SVG"]);
    let titles = "import sys, xml.etree.ElementTree as tree
for title in tree.parse('it.SVG').iterfind('.//{*}title'): print(title.text)";
    let titles = stdout(
        sandbox
            .command("python3")
            .args(["-X", "utf8", "-c", titles]),
    );
    assert!(
        titles.contains("'\"<&]]><script>alert(1)</script>\u{fffd}\u{a0}12 ("),
        "{titles}"
    );
    assert!(
        titles
            .replace(',', "")
            .contains(&format!("all ({} samples", it.periods())),
        "{titles}"
    );

    it.export(&["-o", "it.pprof"]);
    let profile = sandbox
        .spawn("sh", &["-c", "gunzip < it.pprof"])
        .success()
        .stdout;
    assert!(profile.contains(SHOWN) && !profile.contains("\x1b[2J"));

    assert_eq!(it.decoded_trace(&[])["slices"][SHOWN], 1);
    let inner = it.decoded_trace(&["--zone", "inner"]);
    assert_eq!(inner["slices"], json!({"outer": 1, "inner": 1}));
    assert_eq!(
        inner["kinds"]["samples"],
        it.folded_total(&["--zone", "inner"])
    );
}

#[test]
fn perfettos_schema_decodes_every_kind_of_event() {
    let sandbox = Sandbox::enter();
    let it = Recorded::of_everything(&sandbox);
    let trace = it.decoded_trace(&[]);
    let lists = ["zones", "gpu_zones"].map(|list| it.report[list].as_array().unwrap());
    for zone in lists
        .into_iter()
        .flatten()
        .filter(|zone| zone["name"] != "frame")
    {
        assert_eq!(
            trace["slices"][zone["name"].as_str().unwrap()],
            zone["count"],
            "{trace}"
        );
    }
    let (kinds, counts) = (&trace["kinds"], &it.report["counts"]);
    assert_eq!(kinds["TYPE_SLICE_BEGIN"], kinds["TYPE_SLICE_END"]);
    let points = trace["points"].as_object().unwrap().iter();
    let own = points.filter(|(name, _)| UsagePlot::ALL.iter().all(|it| it.name() != *name));
    assert_eq!(
        own.map(|it| it.1.as_u64().unwrap()).sum::<u64>(),
        counts["plots"]
    );
    assert_eq!(kinds["samples"], it.periods());
    assert!(kinds["sched_switch"].as_u64() > Some(20) && kinds["sched_waking"].as_u64() > Some(10));
}

#[test]
fn mozillas_reader_finds_the_samples_markers_and_counters() {
    let sandbox = Sandbox::enter();
    let it = Recorded::with_odd_names(&sandbox);
    it.export(&["-o", "it.json.gz"]);
    // The reader keeps a daemon between its commands.
    let script = r#"cli() { node "$0" "$@"; }; trap 'cli stop --all >&2' EXIT; cli load it.json.gz >&2 &&
        cli thread samples --json && cli thread markers --json && cli counter list --json"#;
    let mut read = sandbox.command("sh");
    read.args(["-c", script])
        .arg(firefox_profiler())
        .env("HOME", sandbox.dir());
    let printed = stdout(&mut read);
    let answers = serde_json::Deserializer::from_str(&printed).into_iter::<Value>();
    let [samples, markers, counters]: [Value; 3] = Vec::from_iter(answers.map(Result::unwrap))
        .try_into()
        .unwrap();
    let pid = it.report["session"]["pid"].to_string();
    assert_eq!(
        samples["categoryBreakdown"]["totalSamples"],
        it.folded_total(&["--thread", &pid])
    );
    assert_eq!(
        samples["heaviestStack"]["frames"]
            .as_array()
            .unwrap()
            .last()
            .unwrap()["name"],
        "plain"
    );
    let find = |list: &Value, key: &str, name: &str| {
        list.as_array()
            .unwrap()
            .iter()
            .find(|it| it[key] == name)
            .unwrap()
            .clone()
    };
    for name in ["outer", "inner"] {
        let read_ms = find(&markers["byType"], "markerName", name)["durationStats"]["max"]
            .as_f64()
            .unwrap();
        let total_ns = find(&it.report["zones"], "name", name)["total_ns"]
            .as_f64()
            .unwrap();
        assert!((read_ms * 1e6 - total_ns).abs() < 10.0, "{markers}");
    }
    let memory = find(&counters["counters"], "name", "Resident memory");
    let [highest, peak] = [
        &memory["stats"][0]["value"],
        &it.report["processes"][0]["peak_bytes"],
    ];
    assert!(
        (1 << 20..=peak.as_u64().unwrap()).contains(&highest.as_u64().unwrap()),
        "{memory}"
    );
    assert_eq!(
        find(&counters["counters"], "name", SHOWN)["category"],
        "Plot"
    );
}

#[test]
fn a_tracy_file_takes_one_step_with_the_capture_tool_and_is_refused_without() {
    let sandbox = Sandbox::enter();
    let it = Recorded::of_everything(&sandbox);
    let tool = CaptureTool::new(83).iree_program("iree-tracy-capture");
    let export = |path: &OsStr| {
        let mut command = tracyd(&sandbox).command(&["export", "it.tracyd", "-o", "game.tracy"]);
        Process::spawn(command.env("PATH", path)).wait()
    };
    assert_refused(&export(sandbox.dir().as_ref()), &["tracy-capture", ".html"]);
    assert!(!sandbox.path("game.tracy").exists());

    let output = export(tool.parent().unwrap().as_ref());
    assert!(output.status.success(), "{output:?}");
    let file = fs::read(sandbox.path("game.tracy")).unwrap();
    // A Tracy file starts with this mark. Its samples alone take more than a byte each.
    assert!(
        file.starts_with(b"tr\xfdP") && file.len() as u64 > it.periods(),
        "{:?}",
        &file[..8]
    );
}

#[test]
#[ignore = "long: installs Node and Perfetto's trace processor"]
fn perfettos_trace_processor_finds_the_reports_totals() {
    let sandbox = Sandbox::enter();
    for record in [Recorded::of_everything, Recorded::with_odd_names] {
        let it = record(&sandbox);
        let threads = it.report["threads"].as_array().unwrap().iter();
        let tids = Vec::from_iter(threads.map(|it| it["tid"].to_string())).join(", ");
        let [samples, running, zones, gpu_zones, woken, unfinished] = it.query([
            "select count(*) from perf_sample join stack_profile_callsite c on c.id = callsite_id",
            &format!("select sum(dur) from sched join thread using (utid) where tid in ({tids})"),
            "select sum(dur) from slice where extract_arg(arg_set_id, 'source.line_number') is not null
                or extract_arg(arg_set_id, 'source_location.line_number') is not null",
            "select count(*) from slice join track on track.id = track_id where track.name glob 'GPU: *'",
            "select count(*) from thread_state where waker_utid is not null",
            "select count(*) from slice where dur < 0",
        ]);
        assert_eq!(samples, it.periods());
        assert_eq!(running, it.sum("threads", "running_ns"));
        assert_eq!(zones, it.sum("zones", "total_ns"));
        assert_eq!(gpu_zones, it.sum("gpu_zones", "count"));
        assert!(woken.as_u64() > Some(0));
        assert_eq!(unfinished, 0);
    }
}

#[test]
#[ignore = "long: installs Go"]
fn pprof_finds_the_reports_totals() {
    const TOP: [&str; 3] = ["-top", "-sample_index=0", "-nodefraction=0"];
    let sandbox = Sandbox::enter();
    let program = optimized("exported.cpp")
        .client(StockClient::latest())
        .build();
    let it = Recorded::of(&sandbox, &program, &[OsStr::from_bytes(ODD_NAME)]);
    let top = it.pprof(&[], &TOP);
    assert!(top.contains(&format!("of {} total", it.periods())), "{top}");
    let rows: Vec<Vec<_>> = top
        .lines()
        .map(|it| it.split_whitespace().collect())
        .collect();
    for name in ["spin(unsigned long)", "plain", "main", "to_be_renamed"] {
        let mut functions = it.report["functions"].as_array().unwrap().iter();
        let function = functions.find(|it| it["function"] == name).unwrap();
        let is_its_row = |row: &&Vec<_>| row.get(5).copied() == name.split(' ').next();
        let row = rows.iter().find(is_its_row).unwrap();
        let figures = ["self_ns", "total_ns"].map(|key| it.periods_in(&function[key]).to_string());
        assert_eq!([row[0], row[3]], figures, "{top}");
    }
    assert!(
        top.contains("spin(unsigned long) (inline)") && top.contains("File: exported"),
        "{top}"
    );

    let inner = it.pprof(&[], &[&TOP[..], &["-tagfocus=zone=^inner$"]].concat());
    let expected = it.folded_total(&["--zone", "inner"]);
    assert!(
        inner.contains(&format!("accounting for {expected},")),
        "{inner}"
    );
    let waits = it.pprof(&["--off-cpu"], &["-top", "-unit=ns"]);
    let blocked = it.sum("threads", "blocked_ns");
    assert!(waits.contains(&format!("of {blocked}ns total")), "{waits}");

    let notes = stdout(sandbox.command("readelf").arg("-n").arg(&program));
    let build_id = notes
        .split("Build ID: ")
        .nth(1)
        .unwrap()
        .lines()
        .next()
        .unwrap();
    let raw = it.pprof(&[], &["-raw"]);
    assert!(
        raw.contains(&format!("{} {build_id}", text(&program))),
        "{raw}"
    );
    assert!(
        raw.contains(&format!("zone:[{SHOWN}]")) && raw.contains("thread:["),
        "{raw}"
    );
}

#[test]
#[ignore = "long: installs Chromium"]
fn the_flame_graph_zooms_and_searches_in_a_browser() {
    install_program("chromium", "chromium");
    let sandbox = Sandbox::enter();
    let it = Recorded::with_odd_names(&sandbox);
    it.export(&["-o", "flame.svg"]);
    fs::copy(reader_file("flame.html"), sandbox.path("flame.html")).unwrap();
    let browser = sandbox.spawn(
        "chromium",
        &[
            "--headless",
            "--no-sandbox",
            "--disable-gpu",
            "--user-data-dir=browser",
            "--allow-file-access-from-files",
            "--virtual-time-budget=5000",
            "--dump-dom",
            text(&sandbox.path("flame.html")),
        ],
    );
    let seen: Value = serde_json::from_str(&browser.wait_for_stdout("seen ")).unwrap();
    let share = 100.0 * it.folded_total(&["--zone", "inner"]) as f64 / it.periods() as f64;
    let matched = seen["matched"]
        .as_str()
        .unwrap()
        .trim_matches(|c: char| !c.is_ascii_digit());
    for width in [seen["before"].as_f64().unwrap(), matched.parse().unwrap()] {
        assert!((width - share).abs() < 1.0, "{share}: {seen}");
    }
    assert_eq!(
        (&seen["zoomed"], &seen["after"]),
        (&json!(100), &seen["before"])
    );
    assert_eq!(seen["scripts"], 0);
    assert!(
        seen["titles"]
            .to_string()
            .contains("<script>alert(1)</script>"),
        "{seen}"
    );
}

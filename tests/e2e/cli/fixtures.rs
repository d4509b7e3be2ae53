//! What a release stored opens whole in every later one. The stored files never change.

use std::fmt::Write;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::Value;
use tracyd_recording::{CrashDetails, FORMAT_VERSION, Next, Recording};
use tracyd_test_support::{Sandbox, Service};

use crate::helpers::clients::replay;
use crate::helpers::profile::{BINARY, text, tracyd};

fn fixture(name: &str) -> PathBuf {
    tracyd_test_support::checkout()
        .join("tests/fixtures")
        .join(name)
}

/// Later releases may add keys.
#[track_caller]
fn assert_covers(now: &Value, then: &Value, path: &str) {
    match (now, then) {
        (_, Value::Object(then)) => {
            (then.iter())
                .for_each(|(key, it)| assert_covers(&now[key], it, &format!("{path}.{key}")));
        }
        (Value::Array(now), Value::Array(then)) if now.len() == then.len() => {
            (now.iter().zip(then)).for_each(|(now, then)| assert_covers(now, then, path));
        }
        _ => assert_eq!(now, then, "at {path}"),
    }
}

fn json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// Each event, crash and listing, as the library gives it.
fn contents(path: &Path) -> String {
    let recording = Recording::open(File::open(path).unwrap()).unwrap();
    let (mut cursor, mut lines) = (recording.cursor(), String::new());
    while let Next::Batch(batch) = cursor.next(Duration::ZERO) {
        batch
            .events
            .iter()
            .for_each(|event| writeln!(lines, "{event:?}").unwrap());
    }
    recording
        .crashes()
        .iter()
        .for_each(|crash| writeln!(lines, "{crash:?}").unwrap());
    let mut frames = recording.frames();
    frames.sort_by_key(|&(id, _)| id);
    for (id, frame) in frames {
        writeln!(lines, "{frame:?} {:?}", recording.symbol(id)).unwrap();
        if let Some(listing) = recording.listing(frame.module, frame.offset & !0xff) {
            writeln!(
                lines,
                "{:?} {:?}",
                listing.code(),
                listing.symbol(frame.offset)
            )
            .unwrap();
        }
    }
    if let Some(source) = recording.source_file("/src/game.cpp") {
        lines += str::from_utf8(source.text().unwrap()).unwrap();
    }
    lines
}

/// Completes a line of version 1 with the fields that were added since.
fn with_defaults(line: &str) -> String {
    if let Some(crash) = line
        .strip_suffix("] }")
        .filter(|it| it.starts_with("Crash {"))
    {
        return format!("{crash}], details: {:?} }}", CrashDetails::default());
    }
    if line.contains("Some(Symbol {") {
        return line.replace("] })", "], definitions: [] })");
    }
    match line.starts_with("Sample {") && !line.contains("kind:") {
        true => line.replace(" }", ", kind: CpuTime, weight: 1, cpu: None }"),
        false => line.into(),
    }
}

#[test]
fn a_recording_of_each_format_version_opens_whole() {
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    for version in 1..=FORMAT_VERSION {
        let path = |extension| fixture(&format!("recording-{version}.{extension}"));
        let recording = path("tracyd");
        let expected = fs::read_to_string(path("txt")).unwrap();
        let expected = Vec::from_iter(expected.lines().map(|it| {
            if version == 1 {
                with_defaults(it)
            } else {
                it.into()
            }
        }));
        assert_eq!(Vec::from_iter(contents(&recording).lines()), expected);
        assert_covers(&tracyd.report(&recording), &json(&path("json")), "report");
        let model = replay(&tracyd, &recording);
        assert!(model.counts.samples > 0 && model.counts.switches > 0);
        if version == 1 {
            assert_eq!(model.zone_counts(), [("job", 2), ("work", 2)].into());
            assert!(model.crash.is_some());
        }
    }
}

#[test]
fn a_stored_crash_is_listed_shown_and_replayed() {
    let sandbox = Sandbox::enter();
    let state = fixture("state-1");
    sandbox
        .spawn("cp", &["-r", text(&state), "state"])
        .success();
    let service = Service::start(BINARY, &sandbox, "[store]\nmax_age = '36500d'");
    let listed = service.json(0, &["crashes"]);
    assert_covers(&listed, &json(&fixture("state-1.json")), "crashes");
    let shown = service.tracyd(0, &["crashes", listed[0]["id"].as_str().unwrap()]);
    assert!(shown.stdout.contains("write_to_null"), "{shown:?}");
    let recording = Path::new(listed[0]["recording"].as_str().unwrap());
    let tracyd = tracyd(&sandbox);
    assert_covers(
        &tracyd.report(recording)["crashes"][0]["threads"],
        &listed[0]["threads"],
        "threads",
    );
    let crash = replay(&tracyd, recording).crash.unwrap();
    assert_eq!(crash.stack.unwrap().functions()[0], "write_to_null");
}

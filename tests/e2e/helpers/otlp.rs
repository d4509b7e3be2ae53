//! An OTLP backend, and what it has received.

use std::fs;
use std::path::Path;

use serde_json::Value;
use tracyd_test_support::readers::{otlp_packages, reader_file};
use tracyd_test_support::{Process, Sandbox, wait_for};

pub const EXPORT: &str = "[otlp]\nendpoint = 'http://127.0.0.1:4318'\ninterval = '1s'\n";
pub const METRICS: &str = "[metrics]\nlisten = '127.0.0.1:9464'\n";

fn script(sandbox: &Sandbox, args: &[&str]) -> Process {
    let mut command = sandbox.command("python3");
    command
        .env("PYTHONPATH", otlp_packages())
        .arg("-B")
        .arg(reader_file("otlp.py"));
    Process::spawn(command.args(args))
}

/// Starts a backend that first gives these answers. `tests/readers/otlp.py` says how they are written.
pub fn backend(sandbox: &Sandbox, answers: &[&str]) -> Process {
    fs::write(sandbox.path("answers"), answers.join("\n")).unwrap();
    let process = script(sandbox, &[]);
    process.wait_for_stdout("ready");
    process
}

/// Reads a file of `export --format otlp`.
pub fn decoded(sandbox: &Sandbox, file: &str) -> Value {
    serde_json::from_str(&script(sandbox, &[file]).success().stdout).unwrap()
}

/// Reads a backend's file of requests, without a line that is still being written.
pub fn requests_in(file: &Path) -> Vec<Value> {
    let text = fs::read_to_string(file).unwrap_or_default();
    let lines = text.split_inclusive('\n').filter(|it| it.ends_with('\n'));
    lines.map(|it| serde_json::from_str(it).unwrap()).collect()
}

#[track_caller]
pub fn requests(sandbox: &Sandbox, at_least: usize) -> Vec<Value> {
    wait_for("requests", || {
        Some(requests_in(&sandbox.path("requests"))).filter(|it| it.len() >= at_least)
    })
}

/// The profiles of one type in the requests that were not turned down.
pub fn profiles<'a>(requests: &'a [Value], kind: &'a str) -> impl Iterator<Item = &'a Value> {
    let accepted = requests
        .iter()
        .filter(|it| it["status"].is_null() || it["status"] == "200");
    accepted
        .flat_map(|it| it["profiles"].as_array().unwrap())
        .filter(move |it| it["type"] == kind)
}

pub fn samples(profile: &Value) -> &[Value] {
    profile["samples"].as_array().unwrap()
}

pub fn frame<'a>(sample: &'a Value, function: &str) -> Option<&'a Value> {
    sample["frames"]
        .as_array()
        .unwrap()
        .iter()
        .find(|it| it["function"] == function)
}

pub fn sum<'a>(samples: impl IntoIterator<Item = &'a Value>) -> u64 {
    samples
        .into_iter()
        .map(|it| it["value"].as_u64().unwrap())
        .sum()
}

/// Returns the text of the service's metrics.
pub fn metrics(sandbox: &Sandbox) -> String {
    let args = [
        "--quiet",
        "--no-proxy",
        "--tries=1",
        "--output-document=-",
        "http://127.0.0.1:9464/metrics",
    ];
    sandbox.spawn("wget", &args).success().stdout
}

#[track_caller]
pub fn metric(sandbox: &Sandbox, name: &str) -> u64 {
    let text = metrics(sandbox);
    let value = text.lines().find_map(|it| {
        it.strip_prefix("tracyd_")?
            .strip_prefix(name)?
            .trim()
            .parse()
            .ok()
    });
    value.unwrap_or_else(|| panic!("no {name} in {text}"))
}

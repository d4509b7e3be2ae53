//! What the tests of real clients share. Few distinct builds keep a fresh machine quick.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use tracyd_test_support::model::Model;
use tracyd_test_support::{Program, StockClient, StrictViewer, Tracyd};

pub fn cases(client: StockClient) -> Program {
    // Plugins use the program's client.
    let program = Program::new("client_cases.cpp").flags(&["-rdynamic"]);
    program.client(client)
}

pub fn plain() -> PathBuf {
    cases(StockClient::latest()).build()
}

/// A static build, into which nothing can be preloaded.
pub fn without_loader() -> PathBuf {
    cases(StockClient::latest()).flags(&["-static"]).build()
}

pub fn on_demand() -> PathBuf {
    cases(StockClient::latest().define("TRACY_ON_DEMAND")).build()
}

/// Without a crash handler or call stacks, and on the fallback timer.
pub fn lean() -> PathBuf {
    let defines = [
        "TRACY_NO_CRASH_HANDLER",
        "TRACY_NO_CALLSTACK",
        "TRACY_TIMER_FALLBACK",
        "TRACY_DISALLOW_HW_TIMER",
    ];
    cases((defines.into_iter()).fold(StockClient::latest(), StockClient::define)).build()
}

pub fn flooding() -> PathBuf {
    let program = cases(StockClient::latest().optimized());
    program.flags(&["-O2"]).build()
}

/// What a viewer shows that opens the recording afterwards.
pub fn replay(tracyd: &Tracyd, recording: &Path) -> Model {
    let session = tracyd.replay(recording);
    StrictViewer::new(83).connect(session.address).finish()
}

pub fn count(report: &Value, list: &str, name: &str) -> u64 {
    let mut entries = report[list].as_array().unwrap().iter();
    let entry = entries.find(|entry| entry["name"] == name);
    entry.map_or(0, |entry| entry["count"].as_u64().unwrap())
}

pub fn faults(report: &Value) -> Vec<&str> {
    let faults = report["faults"].as_array().unwrap().iter();
    faults.map(|it| it["message"].as_str().unwrap()).collect()
}

/// Empty once the process is gone.
pub fn status(pid: u32, key: &str) -> String {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let mut lines = status.lines();
    let value = lines.find_map(|line| line.strip_prefix(key)?.strip_prefix(':'));
    value.unwrap_or_default().trim().to_owned()
}

pub fn resident_kib(pid: u32) -> u64 {
    let resident = status(pid, "RssAnon");
    resident.trim_end_matches(" kB").parse().unwrap()
}

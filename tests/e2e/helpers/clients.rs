//! What the tests of real clients share. Few distinct builds keep a fresh machine quick.

use std::path::{Path, PathBuf};

use serde_json::Value;
use tracyd_test_support::model::Model;
use tracyd_test_support::{Process, Program, StockClient, StrictViewer, Tracyd, wait_for};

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

/// A build that has no crash handler and no call stacks, and uses Tracy's fallback timer.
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

/// Replays the recording, and returns what a viewer shows of it.
pub fn replay(tracyd: &Tracyd, recording: &Path) -> Model {
    let session = tracyd.replay(recording);
    StrictViewer::new(83).connect(session.address).finish()
}

/// The count of the entry with this name in one of the report's lists, or 0.
pub fn count(report: &Value, list: &str, name: &str) -> u64 {
    let mut entries = report[list].as_array().unwrap().iter();
    let entry = entries.find(|entry| entry["name"] == name);
    entry.map_or(0, |entry| entry["count"].as_u64().unwrap())
}

pub fn faults(report: &Value) -> Vec<&str> {
    let faults = report["faults"].as_array().unwrap().iter();
    faults.map(|it| it["message"].as_str().unwrap()).collect()
}

/// Waits until the shell around a program prints that the program has exited with 0.
pub fn wait_for_exit_status(process: &Process) {
    let has_ended = || process.stdout().contains("status 0").then_some(());
    wait_for("the program's exit", has_ended);
}

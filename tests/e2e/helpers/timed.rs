//! Runs programs with probed functions, and reads their zones.

use std::path::PathBuf;

use serde_json::Value;
use tracyd_test_support::Sandbox;

use super::profile::{optimized, tracyd};

/// How often `timed_calls.cpp` does what its argument says.
pub const ROUNDS: u64 = 40;

pub fn timed_calls() -> PathBuf {
    optimized("timed_calls.cpp").build()
}

pub fn zone_at<'a>(patterns: &[&'a str]) -> Vec<&'a str> {
    patterns.iter().flat_map(|&it| ["--zone-at", it]).collect()
}

/// Returns the report of one mode of `timed_calls.cpp`, and what tracyd said.
pub fn run_mode(mode: &str, patterns: &[&str]) -> (Value, String) {
    let (program, sandbox) = (timed_calls(), Sandbox::enter());
    let tracyd = tracyd(&sandbox);
    let session = tracyd.run(&zone_at(patterns), program, &[mode]);
    (tracyd.report(&session.finish()), session.stderr())
}

#[track_caller]
pub fn zone<'a>(report: &'a Value, name: &str) -> &'a Value {
    let mut zones = report["zones"].as_array().unwrap().iter();
    let found = zones.find(|zone| zone["name"] == name);
    found.unwrap_or_else(|| panic!("no {name} in {} {}", report["zones"], report["notes"]))
}

pub fn figure(zone: &Value, key: &str) -> u64 {
    zone[key].as_u64().unwrap()
}

/// Asserts the counts of zones, and that each one has its true begin and end.
#[track_caller]
pub fn assert_whole(report: &Value, counts: &[(&str, u64)]) {
    for &(name, count) in counts {
        let zone = zone(report, name);
        let found = (figure(zone, "count"), figure(zone, "partial"));
        assert_eq!(found, (count, 0), "{zone} {}", report["notes"]);
    }
}

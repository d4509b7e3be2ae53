//! Starts samply, and reads what it saves.

use std::fs;
use std::process::Command;

use serde_json::Value;
use tracyd_test_support::Sandbox;

pub const SAMPLY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../target/peers/bin/samply");
/// The line on stderr just before samply itself starts.
pub const STARTING: &str = "starting";

/// Runs its arguments where perf_event_paranoid reads 1. Without hardware counters samply refuses a
/// higher setting, even as root.
pub fn with_low_paranoia(sandbox: &Sandbox) -> Command {
    fs::write(sandbox.path("paranoid"), "1").unwrap();
    let script = format!(
        r#"mount --bind paranoid /proc/sys/kernel/perf_event_paranoid; echo {STARTING} >&2; exec "$0" "$@""#
    );
    let mut command = sandbox.command("unshare");
    command.args(["--mount", "sh", "-ec", &script]);
    command
}

/// `samply record`, which saves its profile and its names in the sandbox.
pub fn record(sandbox: &Sandbox, rate: &str) -> Command {
    let mut command = with_low_paranoia(sandbox);
    command.args([SAMPLY, "record"]);
    command.args(["--rate", rate, "--save-only", "-o", "samply.json"]);
    command.arg("--unstable-presymbolicate");
    command
}

/// The functions of each sample, outermost first. A frame without a name has an empty one.
pub fn stacks(sandbox: &Sandbox) -> Vec<Vec<String>> {
    let read = |name| serde_json::from_slice::<Value>(&fs::read(sandbox.path(name)).unwrap());
    let (profile, symbols) = (
        read("samply.json").unwrap(),
        read("samply.syms.json").unwrap(),
    );
    let mut stacks = Vec::new();
    for thread in profile["threads"].as_array().unwrap() {
        let at = |table: &str, column: &str, row: u64| thread[table][column][row as usize].as_u64();
        let name = |frame| {
            let resource = at("funcTable", "resource", at("frameTable", "func", frame)?)?;
            let library = &profile["libs"][at("resourceTable", "lib", resource)? as usize];
            name(&symbols, library, at("frameTable", "address", frame)?)
        };
        let frames = 0..thread["frameTable"]["length"].as_u64().unwrap();
        let names: Vec<_> = frames.map(|it| name(it).unwrap_or_default()).collect();
        for sample in 0..thread["samples"]["length"].as_u64().unwrap() {
            // It also makes up samples for the time off the CPU.
            if at("samples", "threadCPUDelta", sample) == Some(0) {
                continue;
            }
            let leaf = at("samples", "stack", sample);
            let nodes = std::iter::successors(leaf, |&it| at("stackTable", "prefix", it));
            let frames = nodes.map(|it| at("stackTable", "frame", it).unwrap());
            let mut stack: Vec<_> = frames.map(|it| names[it as usize].into()).collect();
            stack.reverse();
            stacks.push(stack);
        }
    }
    stacks
}

fn name<'a>(symbols: &'a Value, library: &Value, address: u64) -> Option<&'a str> {
    let tables = symbols["data"].as_array()?;
    let table = (tables.iter()).find(|it| it["debug_name"] == library["debugName"])?;
    let symbol = table["symbol_table"].as_array()?.iter().find(|it| {
        let start = it["rva"].as_u64().unwrap();
        (start..start + it["size"].as_u64().unwrap_or(1)).contains(&address)
    })?;
    symbols["string_table"][symbol["symbol"].as_u64()? as usize].as_str()
}

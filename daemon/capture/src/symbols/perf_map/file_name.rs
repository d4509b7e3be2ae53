//! The names that runtimes give their perf maps and jitdumps.

use std::path::Path;

/// Returns the pid in the name `perf-PID.map` or `jit-PID.dump`.
pub fn pid_in(path: &Path) -> Option<u32> {
    between(path, "perf-", ".map").or_else(|| pid_of_dump(path))
}

pub fn pid_of_dump(path: &Path) -> Option<u32> {
    between(path, "jit-", ".dump")
}

fn between(path: &Path, prefix: &str, suffix: &str) -> Option<u32> {
    let name = path.file_name()?.to_str()?;
    name.strip_prefix(prefix)?
        .strip_suffix(suffix)?
        .parse()
        .ok()
}

//! Brings programs into a guest, and recordings out of it.

use tracyd_test_support::{Guest, Machine, Sandbox};

use super::profile::{BINARY, Profile, optimized, tracyd};

/// Shell functions that wait: `await TEXT FILE` for some output, `settle PID N` until at most N
/// threads are running, and `burn PID` until a process has had 2 s of CPU.
pub const WAITS: &str = r#"
await() { until grep -qs "$1" "$2"; do sleep 0.1; done; }
settle() { until [ "$(cat /proc/$1/task/*/stat | grep -c ') R')" -le "$2" ]; do sleep 0.1; done; }
burn() { until [ "$(cut -d ' ' -f 14 /proc/$1/stat)" -ge 200 ]; do sleep 0.2; done; }
"#;

pub fn with_programs(machine: Machine, sources: &[&str]) -> Machine {
    let programs = sources.iter().map(|source| optimized(source).build());
    programs.fold(machine.file(BINARY), Machine::file)
}

/// Reads a recording of the guest's on the host.
pub fn profile(guest: &mut Guest, recording: &str) -> Profile {
    let sandbox = Sandbox::enter();
    let copy = sandbox.path(recording);
    guest.fetch(recording, &copy);
    Profile::read(&tracyd(&sandbox), copy)
}

//! Runs tracyd in perf-only mode: as an ordinary user, or with the kernel's BTF hidden.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::Path;

use tracyd_test_support::{Sandbox, Session};

use super::profile::BINARY;
use super::users::NOBODY;

pub const WITHOUT_BTF: &str = r#"mount -t tmpfs none /sys/kernel/btf; exec "$0" "$@""#;

/// Debian's kernels close perf to ordinary users. A guest then covers what this host cannot.
pub fn is_perf_open_to_users() -> bool {
    let level = fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").unwrap();
    let is_open = level.trim().parse::<i32>().unwrap() <= 2;
    if !is_open {
        eprintln!("this host closes perf to users, so root without BTF stands in for one");
    }
    is_open
}

pub fn without_btf(sandbox: &Sandbox, args: &[&str]) -> std::process::Command {
    let mut command = sandbox.command("unshare");
    command
        .args(["--mount", "sh", "-ec", WITHOUT_BTF, BINARY])
        .args(args);
    command
}

pub fn run_as_user(sandbox: &Sandbox, program: &Path, args: &[&str]) -> Session {
    let mut command = without_btf(sandbox, &[]);
    if is_perf_open_to_users() {
        // An earlier run's exit helper may still be running the copy.
        let copy = Some(sandbox.path("tracyd")).filter(|copy| copy.exists());
        command = sandbox.command(copy.unwrap_or_else(|| sandbox.copy(BINARY.as_ref())));
        command.uid(NOBODY).gid(NOBODY);
    }
    command
        .args(["run", "-o", "out"])
        .arg(sandbox.copy(program))
        .args(args);
    Session::start(&mut command, sandbox.path("out"))
}

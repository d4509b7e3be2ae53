//! What a recording says of the session and its machine.

use std::fs;

use anyhow::Result;
use nix::sys::utsname::uname;
use tracyd_recording::{Arch, Cpu, SessionInfo, Time};
use tracyd_sys::clock::unix_ns_at;
use tracyd_sys::host::{CPUS, online_cpus};

/// Describes a session that has just started, over processes no older than `origin`.
pub fn session_info(
    name: String,
    pid: u32,
    origin: Time,
    start: Time,
    sampling_period_ns: u64,
) -> Result<SessionInfo> {
    let system = uname()?;
    let (host, kernel) = (system.nodename().display(), system.release().display());
    Ok(SessionInfo {
        name,
        pid,
        start,
        origin,
        start_unix_ns: unix_ns_at(start),
        clock_error_ns: None,
        sampling_period_ns,
        host: format!(
            "OS: Linux {kernel}\nHost: {host}\nArch: {}\n",
            system.machine().display()
        ),
        arch: Arch::NATIVE,
        cpus: online_cpus()?.into_iter().map(topology).collect(),
        sampled: Default::default(),
    })
}

fn topology(id: u32) -> Cpu {
    let number = |name: &str| {
        let text = fs::read_to_string(format!("{CPUS}/cpu{id}/topology/{name}")).ok()?;
        text.trim().parse().ok()
    };
    Cpu {
        id,
        package: number("physical_package_id").unwrap_or(0),
        die: number("die_id").unwrap_or(0),
        core: number("core_id").unwrap_or(id),
    }
}

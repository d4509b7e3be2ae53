//! Facts about the machine.

use std::fs;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use nix::sys::utsname::uname;
use tracyd_recording::{Cpu, SessionInfo, Time};

pub fn online_cpus() -> Result<Vec<u32>> {
    tracyd_ebpf::online_cpus().context("cannot list the CPUs; mount sysfs at /sys")
}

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
        start_unix_ns: SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default()
            .as_nanos() as u64,
        sampling_period_ns,
        host: format!(
            "OS: Linux {kernel}\nHost: {host}\nArch: {}\n",
            system.machine().display()
        ),
        cpus: online_cpus()?.into_iter().map(topology).collect(),
    })
}

fn topology(id: u32) -> Cpu {
    let number = |name: &str| {
        let text =
            fs::read_to_string(format!("/sys/devices/system/cpu/cpu{id}/topology/{name}")).ok()?;
        text.trim().parse().ok()
    };
    Cpu {
        id,
        package: number("physical_package_id").unwrap_or(0),
        die: number("die_id").unwrap_or(0),
        core: number("core_id").unwrap_or(id),
    }
}

//! Reads the machine's CPUs and its limit on the sampling rate.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::time::{ClockId, clock_getres};

/// The directory in which sysfs describes the CPUs.
pub const CPUS: &str = "/sys/devices/system/cpu";

pub fn online_cpus() -> Result<Vec<u32>> {
    let list = fs::read_to_string(format!("{CPUS}/online"))
        .context("cannot list the CPUs; mount sysfs at /sys")?;
    parse_cpu_list(&list)
}

/// Parses a list such as `0-3,8`.
pub(crate) fn parse_cpu_list(list: &str) -> Result<Vec<u32>> {
    let mut cpus = Vec::new();
    for range in list.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        cpus.extend(first.parse::<u32>()?..=last.parse()?);
    }
    Ok(cpus)
}

/// Lists each online CPU with a number that changes whenever it comes online. That is the inode of
/// a directory that the kernel creates anew each time.
pub fn cpu_lives() -> Vec<(u32, u64)> {
    let life = |cpu| fs::metadata(format!("{CPUS}/cpu{cpu}/topology")).map_or(0, |it| it.ino());
    let cpus = online_cpus().unwrap_or_default().into_iter();
    cpus.map(|cpu| (cpu, life(cpu))).collect()
}

/// The value of `kernel.perf_event_max_sample_rate`, which the kernel also lowers by itself. The
/// kernel throttles a timer that has used its share of one tick until the next tick.
#[derive(Clone, Copy, PartialEq)]
pub struct RateLimit {
    pub hertz: u64,
    pub ticks_per_second: u64,
}

impl RateLimit {
    pub const SETTING: &str = "kernel.perf_event_max_sample_rate";

    pub fn current() -> Result<Self> {
        const PATH: &str = "/proc/sys/kernel/perf_event_max_sample_rate";
        let text = fs::read_to_string(PATH)
            .with_context(|| format!("the kernel needs CONFIG_PERF_EVENTS, as it has no {PATH}"))?;
        let tick = Duration::from(clock_getres(ClockId::CLOCK_MONOTONIC_COARSE)?);
        Ok(Self {
            hertz: text.trim().parse()?,
            ticks_per_second: Duration::from_secs(1).div_duration_f64(tick).round() as u64,
        })
    }

    /// Returns the highest rate that leaves a margin of two samples in each tick. A session that
    /// asks for more gets this rate and a notice.
    pub fn safe_rate(self) -> u64 {
        let with_room = self.hertz.saturating_sub(2 * self.ticks_per_second);
        with_room.max(self.hertz / 2).max(1)
    }

    pub fn shortest_period_ns(self) -> u64 {
        1_000_000_000 / self.safe_rate()
    }

    pub fn may_stop(self, period_ns: u64) -> bool {
        period_ns < self.shortest_period_ns() || self.hertz <= self.ticks_per_second
    }
}

/// Returns the nearest sampling period that the kernel allows now.
pub fn allowed_period(period_ns: u64) -> u64 {
    RateLimit::current().map_or(period_ns, |limit| period_ns.max(limit.shortest_period_ns()))
}

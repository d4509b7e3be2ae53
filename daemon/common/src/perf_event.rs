//! Perf events, by the names that `perf` gives them.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// A session samples at most this many events, since the probes keep counts for each.
pub const MAX_EVENTS: usize = 8;

/// These are in the order of the kernel's numbers. The first name of each is the one that is shown.
const HARDWARE_EVENTS: [&[&str]; 10] = [
    &["cycles", "cpu-cycles"],
    &["instructions"],
    &["cache-references"],
    &["cache-misses"],
    &["branches", "branch-instructions"],
    &["branch-misses"],
    &["bus-cycles"],
    &["stalled-cycles-frontend", "idle-cycles-frontend"],
    &["stalled-cycles-backend", "idle-cycles-backend"],
    &["ref-cycles"],
];
const SOFTWARE_EVENTS: [&[&str]; 12] = [
    &["cpu-clock"],
    &["task-clock"],
    &["page-faults", "faults"],
    &["context-switches", "cs"],
    &["cpu-migrations", "migrations"],
    &["minor-faults"],
    &["major-faults"],
    &["alignment-faults"],
    &["emulation-faults"],
    &[],
    &[],
    &["cgroup-switches"],
];
const CACHES: [&str; 7] = [
    "L1-dcache",
    "L1-icache",
    "LLC",
    "dTLB",
    "iTLB",
    "branch",
    "node",
];
const CACHE_OPERATIONS: [[&str; 2]; 3] = [
    ["loads", "load-misses"],
    ["stores", "store-misses"],
    ["prefetches", "prefetch-misses"],
];
const MAX_NAME_BYTES: usize = 128;

/// A value of `--event`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct PerfEvent {
    /// All the names of one event give the same name here. It includes a modifier such as `:u`.
    pub name: String,
    pub kind: EventKind,
    pub in_user: bool,
    pub in_kernel: bool,
    /// A sample is taken of one in so many occurrences. Without it, tracyd adapts to their rate.
    pub period: Option<u32>,
}

/// The kind of a perf event, with the kernel's number for it within that kind.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum EventKind {
    Hardware(u64),
    Cache(u64),
    Raw(u64),
    /// Its occurrences are nanoseconds.
    Clock(u64),
    Software(u64),
    Tracepoint {
        group: String,
        name: String,
    },
}

/// Lists every event that has a fixed name and number.
pub fn named_events() -> impl Iterator<Item = (Vec<String>, EventKind)> {
    let listed = |table: &'static [&[&str]], kind: fn(u64) -> EventKind| {
        let events = table.iter().zip(0..).filter(|(names, _)| !names.is_empty());
        events
            .map(move |(names, number)| (names.iter().map(|&it| it.into()).collect(), kind(number)))
    };
    let software = |number| match number {
        0 | 1 => EventKind::Clock(number),
        _ => EventKind::Software(number),
    };
    let of_caches = CACHES.iter().zip(0..).flat_map(|(cache, number)| {
        (CACHE_OPERATIONS.as_flattened().iter().zip(0..)).map(
            move |(operation, index): (_, u64)| {
                let config = number | (index / 2) << 8 | (index % 2) << 16;
                (
                    vec![format!("{cache}-{operation}")],
                    EventKind::Cache(config),
                )
            },
        )
    });
    listed(&SOFTWARE_EVENTS, software)
        .chain(listed(&HARDWARE_EVENTS, EventKind::Hardware))
        .chain(of_caches)
}

/// Returns the event's usual name and its kind.
fn find(name: &str) -> Option<(String, EventKind)> {
    let is_word = |text: &str| {
        !text.is_empty()
            && text
                .bytes()
                .all(|it| it.is_ascii_alphanumeric() || b"_-".contains(&it))
    };
    if let Some((group, own)) = name.split_once(':') {
        let kind = EventKind::Tracepoint {
            group: group.into(),
            name: own.into(),
        };
        return (is_word(group) && is_word(own)).then(|| (name.into(), kind));
    }
    let mut events = named_events();
    let named = events.find(|(names, _)| names.iter().any(|it| it.eq_ignore_ascii_case(name)));
    named
        .map(|(mut names, kind)| (names.swap_remove(0), kind))
        .or_else(|| {
            let config = u64::from_str_radix(name.strip_prefix('r')?, 16).ok()?;
            Some((format!("r{config:x}"), EventKind::Raw(config)))
        })
}

impl FromStr for PerfEvent {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, period) = text
            .split_once('/')
            .map_or((text, None), |it| (it.0, Some(it.1.trim())));
        let period = period.map(|it| {
            it.parse().ok().filter(|&it| it > 0).ok_or(format!(
                "expected a period from 1 to {} after the slash, as in page-faults/100",
                u32::MAX
            ))
        });
        let (name, modifier) = match name.trim().rsplit_once(':') {
            Some((name, modifier @ ("u" | "k"))) if !name.contains(':') => (name, modifier),
            _ => (name.trim(), ""),
        };
        let (name, kind) = find(name).filter(|_| name.len() <= MAX_NAME_BYTES).ok_or(
            "expected one of perf's names, such as page-faults, cycles, cache-misses or \
             syscalls:sys_enter_write; `tracyd doctor` lists what this machine has",
        )?;
        Ok(Self {
            name: if modifier.is_empty() {
                name
            } else {
                format!("{name}:{modifier}")
            },
            kind,
            in_user: modifier != "k",
            in_kernel: modifier != "u",
            period: period.transpose()?,
        })
    }
}

impl fmt::Display for PerfEvent {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.name)?;
        self.period
            .map_or(Ok(()), |period| write!(out, "/{period}"))
    }
}

impl TryFrom<String> for PerfEvent {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<PerfEvent> for String {
    fn from(event: PerfEvent) -> Self {
        event.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_has_one_name_and_the_kernels_number() {
        for (typed, clean, kind) in [
            (" CS ", "context-switches", EventKind::Software(3)),
            (
                "cgroup-switches",
                "cgroup-switches",
                EventKind::Software(11),
            ),
            (
                "task-clock/ 100000",
                "task-clock/100000",
                EventKind::Clock(1),
            ),
            ("cpu-cycles:u/5", "cycles:u/5", EventKind::Hardware(0)),
            ("branch-misses", "branch-misses", EventKind::Hardware(5)),
            (
                "l1-dcache-load-misses",
                "L1-dcache-load-misses",
                EventKind::Cache(0x1_0000),
            ),
            ("dTLB-stores", "dTLB-stores", EventKind::Cache(0x103)),
            ("r01C2", "r1c2", EventKind::Raw(0x1c2)),
        ] {
            let event: PerfEvent = typed.parse().unwrap();
            assert_eq!((event.to_string(), &event.kind), (clean.into(), &kind));
            assert_eq!(clean.parse(), Ok(event));
        }
        for text in [
            "",
            "cycle",
            "cycles/0",
            "cycles/",
            "sched:",
            "..:id",
            "a:b:c",
            "sched:*",
            "cpu/event=1/",
        ] {
            assert!(text.parse::<PerfEvent>().is_err(), "{text}");
        }
    }
}

//! Lists the perf events that `--event` can sample on this machine.

use anyhow::{Result, anyhow, ensure};
use tracyd_broker::has_event;
use tracyd_common::perf_event::{EventKind, named_events};
use tracyd_sys::event_sources::open_tracepoints;

use super::check::{Check, Need};

pub fn checks() -> [Check; 3] {
    let is_software =
        |kind: &EventKind| matches!(kind, EventKind::Clock(_) | EventKind::Software(_));
    let tracepoints =
        open_tracepoints().map(|_| "name one as GROUP:NAME, such as sched:sched_switch".into());
    let tracepoints = tracepoints.map_err(|error| {
        anyhow!("tracefs cannot be read ({error}); use sudo, or mount it at /sys/kernel/tracing")
    });
    [
        Check::new("software events", Need::Optional, available(is_software)),
        Check::new(
            "hardware counters",
            Need::Optional,
            available(|it| !is_software(it)),
        ),
        Check::new("tracepoints", Need::Optional, tracepoints),
    ]
}

fn available(is_wanted: impl Fn(&EventKind) -> bool) -> Result<String> {
    let names = named_events()
        .filter(|(_, kind)| is_wanted(kind))
        .map(|(mut names, _)| names.swap_remove(0));
    let names = Vec::from_iter(names.filter(|name| name.parse().is_ok_and(|it| has_event(&it))));
    ensure!(
        !names.is_empty(),
        "this machine has none; a virtual machine needs its host to pass them on"
    );
    Ok(names.join(", "))
}

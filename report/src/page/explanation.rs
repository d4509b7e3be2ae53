//! The pages of `report --zone` and `report --slowest-frames`.

use tracyd_common::text::counted;

use super::report::remark;
use super::{Page, Tone, percent, spread, time, woken_by};
use crate::summary::shortened;
use crate::{Breakdown, Explanation, Instance, Part};

const ENTRIES: usize = 5;
/// What takes less than this part of the time is left to the JSON.
const MIN_SHOWN_DIVISOR: u64 = 50;

impl Page {
    pub(super) fn zone(&mut self, zone: &Explanation, only_waits: bool) {
        self.overview(&format!("Zone {}", shortened(&zone.name)), zone);
        if zone.all.count == 0 {
            return;
        }
        self.heading("Where the time of all went");
        self.parts(1, &zone.all, ENTRIES, only_waits);
        if !zone.slow.excess.is_empty() {
            self.heading("What the slow ones did that the typical ones did not, for each");
            self.excess(1, &zone.slow);
        }
        // With one slow instance, this would say the same again.
        for instance in zone.slowest.iter().take(zone.slow.count as usize) {
            self.instance("Instance", instance, zone.slow.count > 1);
        }
    }

    pub(super) fn frames(&mut self, frames: &Explanation) {
        let title = match &*frames.name {
            "" => "Frames".into(),
            name => format!("Frames of {}", shortened(name)),
        };
        self.overview(&title, frames);
        for instance in &frames.slowest {
            self.instance("Frame", instance, true);
        }
    }

    fn overview(&mut self, title: &str, subject: &Explanation) {
        let [p50, p90, p99, max] = spread(&subject.lengths);
        let count = subject.all.count;
        self.heading(&format!(
            "{title}: {count}, median {p50}, p90 {p90}, p99 {p99}, max {max}"
        ));
        let groups = [
            (&subject.all, "all"),
            (&subject.typical, "typical"),
            (&subject.slow, "slow"),
        ];
        let rows = groups
            .into_iter()
            .filter(|(it, _)| it.count > 0)
            .map(|(it, name)| {
                let times = [
                    it.total_ns,
                    it.running_ns,
                    it.ready_ns,
                    it.blocked_ns,
                    it.unknown_ns,
                ];
                let [mean, running, ready, blocked, unknown] = times.map(|ns| time(ns / it.count));
                (
                    Tone::Plain,
                    [
                        it.count.to_string(),
                        mean,
                        running,
                        ready,
                        blocked,
                        unknown,
                        name.into(),
                    ],
                )
            });
        self.table(
            [
                "count", "mean", "running", "ready", "blocked", "unknown", "",
            ],
            rows,
        );
    }

    fn instance(&mut self, noun: &str, instance: &Instance, with_excess: bool) {
        let Instance {
            number, time: own, ..
        } = instance;
        let (seconds, thread) = (instance.start_ns as f64 / 1e9, shortened(&instance.thread));
        let length = time(own.total_ns);
        self.heading(&format!(
            "{noun} {number}: {length}, at {seconds:.3} s on {thread} ({})",
            instance.tid
        ));
        self.line(1, Tone::Plain, &split(own));
        if with_excess && own.excess.is_empty() {
            self.parts(1, own, ENTRIES, false);
        } else if with_excess {
            self.line(1, Tone::Heading, "Beyond a typical one:");
            self.excess(1, own);
        }
        let waited_for = instance.waited_for.as_ref();
        if let Some(other) = waited_for.filter(|it| it.time.total_ns >= own.total_ns / 10) {
            let (thread, length) = (shortened(&other.thread), time(other.time.total_ns));
            self.line(
                1,
                Tone::Heading,
                &format!(
                    "What {thread} ({}) did during that wait of {length}:",
                    other.tid
                ),
            );
            self.line(1, Tone::Plain, &split(&other.time));
            self.parts(1, &other.time, 2, false);
        }
    }

    fn excess(&mut self, depth: usize, group: &Breakdown) {
        let (zones, others): (Vec<_>, Vec<_>) =
            group.excess.iter().partition(|it| it.part == Part::Zone);
        for it in others
            .iter()
            .take(ENTRIES)
            .chain(zones.iter().take(ENTRIES))
        {
            let extra = format!("+{}", time(it.mean_ns - it.typical_ns));
            let what = format!(
                "{} (typically {})",
                activity(it.part, &it.name, it.process.as_deref()),
                time(it.typical_ns)
            );
            self.entry(depth, &extra, &what, it.stack.as_ref());
        }
    }

    fn parts(&mut self, depth: usize, group: &Breakdown, most: usize, only_waits: bool) {
        let mut entry = |ns: u64, what: String, stack| {
            if ns >= group.total_ns / MIN_SHOWN_DIVISOR {
                self.entry(depth, &time(ns), &what, stack);
            }
        };
        for (part, shares) in [(Part::Running, &group.running), (Part::Ready, &group.ready)] {
            for it in shares.iter().take(if only_waits { 0 } else { most }) {
                let what = activity(part, &it.name, it.process.as_deref());
                entry(it.total_ns, what, it.stack.as_ref());
            }
        }
        for it in group.waits.iter().take(most) {
            let what = format!(
                "blocked {}, {}{}",
                counted(it.count, "time"),
                woken_by(&it.waker),
                remark(it)
            );
            entry(it.total_ns, what, Some(&it.stack));
        }
        for it in group.zones.iter().take(most) {
            entry(it.total_ns, activity(Part::Zone, &it.name, None), None);
        }
    }
}

fn activity(part: Part, name: &str, process: Option<&str>) -> String {
    match part {
        Part::Running => format!("running {}", shortened(name)),
        Part::Ready => match process.map(shortened) {
            None => "waiting for a CPU, for an unknown reason".into(),
            Some(process) if process == name => format!("waiting for a CPU, behind {process}"),
            Some(process) => format!("waiting for a CPU, behind {} of {process}", shortened(name)),
        },
        Part::Blocked => format!("blocked, {}", woken_by(name)),
        Part::Zone => format!("in zone {}", shortened(name)),
    }
}

fn split(group: &Breakdown) -> String {
    let parts = [
        ("running", group.running_ns),
        ("waiting for a CPU", group.ready_ns),
        ("blocked", group.blocked_ns),
        ("unknown", group.unknown_ns),
    ];
    let parts = parts.into_iter().filter(|&(_, ns)| ns > 0);
    let texts =
        parts.map(|(what, ns)| format!("{what} {} ({})", time(ns), percent(ns, group.total_ns)));
    texts.collect::<Vec<_>>().join(", ")
}

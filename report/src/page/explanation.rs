//! The pages of `report --zone` and `report --slowest-frames`.

use tracyd_common::text::counted;

use super::waits::remark;
use super::{Page, Tone, percent, spread, time, woken_by};
use crate::summary::shortened;
use crate::{Breakdown, Explanation, Instance, Part, ZoneFigures};

const ENTRIES: usize = 5;
/// What takes less than this part of the time is left to the JSON.
const MIN_SHOWN_DIVISOR: u64 = 50;
/// An instance's hot path is shown if it ran for this part of the time in which it did not queue.
const MIN_RUNNING_DIVISOR: u64 = 5;

impl Page {
    pub(super) fn zone(
        &mut self,
        zone: &Explanation,
        figures: Option<&ZoneFigures>,
        only_waits: bool,
    ) {
        self.overview(&Self::zone_title(zone), zone);
        if figures.is_some_and(|it| it.calls_missing) {
            let text = "partial: some calls were not timed, so the count is too low and the slowest may be missing";
            self.line(1, Tone::Bad, text);
        }
        if let Some(count @ 1..) = figures.map(|it| it.partial) {
            let count = counted(count, "instance");
            let text = format!(
                "partial: {count} without a begin or an end, of which only the known part counts"
            );
            self.line(1, Tone::Plain, &text);
        }
        if zone.all.count == 0 {
            return;
        }
        self.heading("Where the time of all went");
        self.parts(1, &zone.all, ENTRIES, only_waits);
        if !zone.slow.excess.is_empty() {
            self.heading("What the slow ones did that the typical ones did not, for each");
            self.excess(1, &zone.slow);
        }
        for instance in zone.slowest.iter().take(zone.slow.count.max(1) as usize) {
            // With one slow instance, its excess would say the same again.
            self.instance("Instance", instance, zone.slow.count > 1);
        }
    }

    pub(crate) fn zone_title(zone: &Explanation) -> String {
        format!("Zone {}", shortened(&zone.name))
    }

    pub(crate) fn frames_title(frames: &Explanation) -> String {
        match &*frames.name {
            "" => "Frames".into(),
            name => format!("Frames of {}", shortened(name)),
        }
    }

    pub(super) fn frames(&mut self, frames: &Explanation) {
        self.overview(&Self::frames_title(frames), frames);
        for instance in &frames.slowest {
            self.instance("Frame", instance, true);
        }
    }

    pub(crate) fn overview(&mut self, title: &str, subject: &Explanation) {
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

    pub(crate) fn instance(&mut self, noun: &str, instance: &Instance, with_excess: bool) {
        let Instance {
            number, time: own, ..
        } = instance;
        let (seconds, thread) = (instance.start_ns as f64 / 1e9, shortened(&instance.thread));
        let length = time(own.total_ns);
        let owner = match instance.on_fiber {
            true => format!(
                "fiber {thread} of {} {}",
                shortened(&instance.process),
                instance.pid
            ),
            false => format!("{thread} ({})", instance.tid),
        };
        self.heading(&format!(
            "{noun} {number}: {length}, at {seconds:.3} s on {owner}"
        ));
        self.line(1, Tone::Plain, &split(own));
        if instance.on_fiber && own.unknown_ns > own.total_ns / MIN_SHOWN_DIVISOR {
            let text =
                "A fiber's time is unknown while no thread is seen to run it, as when it waits.";
            self.line(1, Tone::Faint, text);
        }
        if with_excess && own.excess.is_empty() {
            self.parts(1, own, ENTRIES, false);
        } else if with_excess {
            self.line(1, Tone::Heading, "Beyond a typical one:");
            self.excess(1, own);
        }
        self.where_it_ran(own);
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

    fn where_it_ran(&mut self, own: &Breakdown) {
        if own.running_ns <= own.total_ns.saturating_sub(own.ready_ns) / MIN_RUNNING_DIVISOR {
            return;
        }
        if own.hot_path.samples == 0 {
            return self.line(1, Tone::Faint, "No sample shows where it ran.");
        }
        let samples = counted(own.hot_path.samples, "sample");
        self.line(1, Tone::Heading, &format!("Where it ran, by {samples}:"));
        self.hot_path(2, &own.hot_path);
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
                // One sample stands for more time than a short instance has.
                entry(it.total_ns.min(group.total_ns), what, it.stack.as_ref());
            }
        }
        for it in group.pooled_waits.iter().take(most) {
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

//! The page of `tracyd report`.

use std::cmp::Reverse;

use tracyd_common::text::counted;

use super::{Page, Tone, percent, spread, time};
use crate::names::UNKNOWN;
use crate::report::{HISTORY, PROBE_HITS};
use crate::summary::{counted_loss, shortened};
use crate::{Function, InProcess, Percentiles, Report};

const ROWS: usize = 15;
const CALLERS: usize = 10;
const MODULES: usize = 8;
/// So that a crash loop does not bury the profile, only this many of the latest crashes are
/// printed. The others are counted, and the JSON has them all.
const CRASHES: usize = 5;

impl Report {
    /// Returns whole lines that are safe to print on a terminal.
    pub fn text(&self, has_color: bool) -> String {
        let mut page = Page::default();
        let session = &self.session;
        let (name, length) = (&session.name, time(session.duration_ns));
        page.heading(&match session.pid {
            0 => format!("{name}, {length}"),
            pid => format!("{name} (pid {pid}), {length}"),
        });
        page.filter(&self.filter);
        page.line(0, Tone::Plain, &self.contents());
        self.write_crashes(&mut page);
        if let Some(ratio) = self.instructions_per_cycle {
            page.heading(&format!("{ratio:.2} instructions per cycle"));
        }
        match (&self.slowest_frames, &self.zone) {
            _ if let Some(function) = &self.function => page.function(function),
            _ if !self.profiles.is_empty() => {
                self.write_profiles(&mut page);
                self.write_usage(&mut page);
            }
            (Some(frames), _) => page.frames(frames),
            (_, Some(zone)) => {
                let listed = self.zones.iter().find(|it| it.name == zone.name);
                page.zone(zone, listed.map(|it| &it.figures), self.filter.is_off_cpu());
            }
            _ => {
                self.write_groups(&mut page);
                self.write_functions(&mut page);
                self.write_modules(&mut page);
                self.write_threads(&mut page);
                self.write_busy_stretches(&mut page);
                self.write_waits(&mut page);
                self.write_timings(&mut page);
                self.write_usage(&mut page);
                self.write_memory_hint(&mut page);
            }
        }
        self.write_troubles(&mut page);
        page.text(has_color)
    }

    pub(crate) fn process_title(&self) -> &'static str {
        match self.has_several_processes() {
            true => "process",
            false => "",
        }
    }

    fn write_crashes(&self, page: &mut Page) {
        let (crashes, _) = self.crashes_and_routine_deaths();
        let earlier = crashes.len().saturating_sub(CRASHES);
        for crash in &crashes[earlier..] {
            page.heading("Crash");
            crash
                .text()
                .lines()
                .for_each(|it| page.line(0, Tone::Plain, it));
        }
        if let more @ 1.. = self.crashes_omitted.saturating_add(earlier as u64) {
            page.line(
                0,
                Tone::Bad,
                &format!("and {}", counted(more, "earlier death")),
            );
        }
    }

    pub(crate) fn write_functions(&self, page: &mut Page) {
        if self.functions.is_empty() || self.filter.is_off_cpu() {
            return;
        }
        let row = |it: &Function| {
            let share = |ns| percent(ns, self.samples.total_ns);
            (
                Tone::Plain,
                [
                    share(it.self_ns),
                    share(it.total_ns),
                    it.name.process.to_string(),
                    it.name.label(),
                ],
            )
        };
        let titles = ["self", "total", self.process_title(), "function"];
        page.heading("Hottest functions");
        let hottest = self.functions.iter().filter(|it| it.self_samples > 0);
        page.table(titles, hottest.take(ROWS).map(row));
        if !self.callers.is_empty() {
            page.heading("Hottest callers");
            page.table(titles, self.callers.iter().take(CALLERS).map(row));
        }
    }

    fn write_modules(&self, page: &mut Page) {
        if self.modules.is_empty() || self.filter.is_off_cpu() {
            return;
        }
        let rows = self.modules.iter().take(MODULES).map(|it| {
            (
                Tone::Plain,
                [
                    percent(it.self_ns, self.samples.total_ns),
                    time(it.self_ns),
                    it.name.to_string(),
                ],
            )
        });
        page.heading("Hottest modules");
        page.table(["self", "time", "module"], rows);
        page.more(self.modules.len(), MODULES);
    }

    fn write_threads(&self, page: &mut Page) {
        if self.threads.is_empty() {
            return;
        }
        let mut threads = Vec::from_iter(&self.threads);
        threads.sort_by_key(|it| {
            Reverse(if self.filter.is_off_cpu() {
                it.blocked_ns
            } else {
                it.running_ns
            })
        });
        let rows = threads.iter().take(ROWS).map(|it| {
            let [running, ready, blocked] = [it.running_ns, it.ready_ns, it.blocked_ns].map(time);
            let (switches, tid) = (it.switches.to_string(), it.tid.to_string());
            let host = it.host.as_ref().map(|host| format!(" on {host}"));
            let process = format!("{} {}{}", it.process, it.pid, host.unwrap_or_default());
            (
                Tone::Plain,
                [
                    running,
                    ready,
                    blocked,
                    switches,
                    process,
                    tid,
                    it.name.to_string(),
                ],
            )
        });
        let if_traced = |title| {
            if self.session.sampled.without_switches {
                ""
            } else {
                title
            }
        };
        page.heading("Threads");
        page.table(
            [
                "running",
                if_traced("ready"),
                if_traced("blocked"),
                if_traced("switches"),
                self.process_title(),
                "tid",
                "thread",
            ],
            rows,
        );
        page.more(threads.len(), ROWS);
    }

    fn write_timings(&self, page: &mut Page) {
        let titles = [self.process_title(), "zone"];
        let zones = self.zones.iter().flat_map(|zone| {
            Timing::by_process(&zone.name, &zone.processes, |it| {
                let remark = match (it.calls_missing, it.partial) {
                    (true, _) => Some("partial: some calls were not timed".into()),
                    (false, count) => (count > 0).then(|| format!("{count} partial")),
                };
                (it.count, it.total_ns, Some(it.self_ns), it.lengths, remark)
            })
        });
        page.timings("Zones", titles, zones.collect());
        let gpu_zones = self.gpu_zones.iter().flat_map(|zone| {
            Timing::by_process(&zone.name, &zone.processes, |it| {
                let remark =
                    (it.missing_times > 0).then(|| format!("{} not timed", it.missing_times));
                (it.count, it.total_ns, None, it.lengths, remark)
            })
        });
        page.timings("GPU zones", titles, gpu_zones.collect());
        let frames = self.frames.iter().map(|it| Timing {
            count: it.count,
            total_ns: it.total_ns,
            self_ns: None,
            lengths: it.lengths,
            process: String::new(),
            name: match &*it.name {
                "" => format!("main frames of {}", it.pid),
                name => format!("{name} of {}", it.pid),
            },
            remark: None,
        });
        page.timings("Frames", ["", "set"], frames.collect());
    }

    pub(crate) fn write_troubles(&self, page: &mut Page) {
        let (_, routine) = self.crashes_and_routine_deaths();
        let routine = routine.iter().map(|it| it.headline()).collect();
        page.list("Descendants that a signal ended", Tone::Plain, routine);
        let faults = self.faults.iter().map(|it| {
            format!(
                "process {}: {} ({})",
                it.pid,
                it.message,
                counted(it.count, "time")
            )
        });
        page.list("Faults of Tracy clients", Tone::Bad, faults.collect());
        let notes = self
            .notes
            .iter()
            .map(|it| format!("at {}: {}", time(it.time_ns), it.text));
        page.list("Notes", Tone::Plain, notes.collect());

        let losses = self.losses.iter().map(|(&cause, count)| match cause {
            HISTORY => format!("the {count} oldest events, which made room"),
            "client_system_events" => {
                format!("{count} samples and switches of a client, which would double tracyd's")
            }
            "unreported_switches" => {
                let switches = counted(*count, "switch");
                format!("{switches} that the kernel did not report, although no buffer was full")
            }
            PROBE_HITS => format!(
                "{}, since the kernel's ring buffer was full; time fewer functions, or ones that are called less often",
                counted_loss(cause, *count)
            ),
            _ => counted_loss(cause, *count),
        });
        let unknown = (self.samples.unknown_ns > 0).then(|| {
            let time = time(self.samples.unknown_ns);
            format!("the stacks of {time} of CPU time, which is shown as {UNKNOWN}")
        });
        let thinned = self
            .threads
            .iter()
            .map(|it| it.estimated_ns)
            .fold(0, u64::saturating_add);
        let thinned = (thinned > 0).then(|| {
            format!(
                "the stacks of {} of very frequent waits, which are estimated from the others",
                time(thinned)
            )
        });
        let cut = self.samples.cut.iter().map(|cut| {
            let (stacks, reason) = (counted(cut.count, "stack"), cut.reason.replace('_', " "));
            format!(
                "the outer frames of {stacks}, cut in {}: {reason}",
                cut.module
            )
        });
        let lost = self.warnings.iter().cloned().chain(losses);
        let lost: Vec<_> = lost.chain(unknown).chain(thinned).chain(cut).collect();
        if lost.is_empty() {
            page.heading("Nothing was lost");
        }
        page.list("Lost", Tone::Plain, lost);
    }
}

/// A row for some zones or frames.
struct Timing {
    count: u64,
    total_ns: u64,
    self_ns: Option<u64>,
    lengths: Percentiles,
    process: String,
    name: String,
    remark: Option<String>,
}

impl Timing {
    /// Makes a row for each process of a zone. `figures` gives the count, the total, the self time, the lengths,
    /// and a remark on what they lack.
    fn by_process<T>(
        name: &str,
        processes: &[InProcess<T>],
        figures: impl Fn(&T) -> (u64, u64, Option<u64>, Percentiles, Option<String>),
    ) -> impl Iterator<Item = Self> {
        processes.iter().map(move |it| {
            let (count, total_ns, self_ns, lengths, remark) = figures(&it.figures);
            Self {
                count,
                total_ns,
                self_ns,
                lengths,
                process: it.process.to_string(),
                name: name.into(),
                remark,
            }
        })
    }
}

impl Page {
    fn timings(&mut self, heading: &str, [process, name]: [&str; 2], timings: Vec<Timing>) {
        if timings.is_empty() {
            return;
        }
        let (all, own) = (timings.len(), timings[0].self_ns.map_or("", |_| "self"));
        let rows = timings.into_iter().take(ROWS).map(|it| {
            let [p50, p90, p99, max] = spread(&it.lengths);
            let (count, total) = (it.count.to_string(), time(it.total_ns));
            let name = match it.remark {
                Some(remark) => format!("{} ({remark})", shortened(&it.name)),
                None => shortened(&it.name),
            };
            let own = it.self_ns.map(time).unwrap_or_default();
            let cells = [count, total, own, p50, p90, p99, max, it.process, name];
            (Tone::Plain, cells)
        });
        self.heading(heading);
        let titles = [
            "count", "total", own, "median", "p90", "p99", "max", process, name,
        ];
        self.table_as_is(titles, rows);
        self.more(all, ROWS);
    }

    fn list(&mut self, heading: &str, tone: Tone, lines: Vec<String>) {
        if !lines.is_empty() {
            self.heading(heading);
            lines
                .iter()
                .take(ROWS)
                .for_each(|line| self.line(1, tone, line));
            self.more(lines.len(), ROWS);
        }
    }
}

//! The parts of a report about memory and perf events.

use super::{Page, Tone, amount, frame_text, percent};
use crate::{CallPath, FunctionShare, MemoryView, Profile, Report, Unit, Weight};

const ROWS: usize = 15;
const FURTHER_ROWS: usize = 5;
const PATHS: usize = 5;
const PROCESSES: usize = 10;

impl Report {
    pub(super) fn write_profiles(&self, page: &mut Page) {
        for profile in &self.profiles {
            let is_chosen = profile.weight == self.filter.weight;
            let title = match (&profile.weight, self.filter.to_ns) {
                (Weight::Heap(MemoryView::End), Some(ns)) => {
                    format!("Heap held at {}", super::time(ns))
                }
                (weight, _) => weight.title(),
            };
            page.profile(&title, profile, self.process_title(), is_chosen);
        }
    }

    pub(crate) fn write_usage(&self, page: &mut Page) {
        if self.processes.is_empty() {
            return;
        }
        page.heading("Memory and disk");
        let rows = self.processes.iter().take(PROCESSES).map(|it| {
            let [peak, last, read, written] = [
                it.peak_bytes,
                it.last_bytes,
                it.read_bytes,
                it.written_bytes,
            ]
            .map(|it| amount(Unit::Bytes, it));
            (
                Tone::Plain,
                [
                    peak,
                    last,
                    it.faults.to_string(),
                    read,
                    written,
                    it.process.to_string(),
                ],
            )
        });
        page.table(
            ["peak", "last", "faults", "read", "written", "process"],
            rows,
        );
        page.more(
            self.processes.len() + self.processes_omitted as usize,
            PROCESSES,
        );
    }

    pub(super) fn write_memory_hint(&self, page: &mut Page) {
        let sampled = &self.session.sampled;
        let options = [(sampled.growth, "--growth"), (sampled.heap, "--heap")];
        let options = Vec::from_iter(
            options
                .into_iter()
                .filter_map(|(has, it)| has.then_some(it)),
        );
        if !self.processes.is_empty() && !options.is_empty() {
            page.line(
                1,
                Tone::Faint,
                &format!(
                    "To see which code took the memory, add {}.",
                    options.join(" or ")
                ),
            );
        }
    }
}

impl Page {
    pub(crate) fn profile(
        &mut self,
        title: &str,
        profile: &Profile,
        process_title: &str,
        is_chosen: bool,
    ) {
        let unit = profile.weight.unit();
        let pool = profile
            .pool
            .as_ref()
            .map_or(String::new(), |it| format!(", in {it}"));
        self.heading(&format!(
            "{title}{pool}: {}",
            estimate(unit, profile.total, profile.error)
        ));
        if profile.total == 0 {
            return;
        }
        let has_ratios = profile
            .functions
            .iter()
            .any(|it| it.instructions_per_cycle.is_some());
        let is_heap = matches!(profile.weight, Weight::Heap(_));
        let titles = [
            "self",
            "share",
            "error",
            "total",
            if is_heap { "blocks" } else { "" },
            if has_ratios { "IPC" } else { "" },
            process_title,
            "function",
        ];
        let row = |it: &FunctionShare| {
            let cells = [
                amount(unit, it.own),
                percent(it.own, profile.total),
                error(it.own, it.own_error),
                amount(unit, it.total),
                it.count.to_string(),
                it.instructions_per_cycle
                    .map_or("-".into(), |it| format!("{it:.2}")),
                it.name.process.to_string(),
                it.name.label(),
            ];
            (Tone::Plain, cells)
        };
        let own = profile.functions.iter().filter(|it| it.own > 0);
        self.table(
            titles,
            own.take(if is_chosen { ROWS } else { FURTHER_ROWS })
                .map(row),
        );
        if !is_chosen {
            return;
        }
        if !profile.callers.is_empty() {
            self.heading("By caller");
            let row = |it: &FunctionShare| {
                let (total, share) = (amount(unit, it.total), percent(it.total, profile.total));
                (
                    Tone::Plain,
                    [
                        total,
                        share,
                        error(it.total, it.total_error),
                        it.name.process.to_string(),
                        it.name.label(),
                    ],
                )
            };
            self.table(
                ["total", "share", "error", process_title, "function"],
                profile.callers.iter().take(FURTHER_ROWS * 2).map(row),
            );
        }
        if !profile.paths.is_empty() {
            self.heading("By call path");
            self.call_paths(unit, &profile.paths, profile.total);
        }
    }

    fn call_paths(&mut self, unit: Unit, paths: &[CallPath], total: u64) {
        for path in paths
            .iter()
            .take(PATHS)
            .filter(|it| it.total >= total / 100)
        {
            let text = format!(
                "{}, {}",
                estimate(unit, path.total, path.error),
                percent(path.total, total)
            );
            self.line(1, Tone::Plain, &text);
            path.frames
                .iter()
                .for_each(|it| self.line(3, Tone::Faint, &frame_text(it, false)));
        }
    }
}

/// The lines that say which code had made a process grow when it was killed.
pub(crate) fn growth_text(paths: &[CallPath], total: u64) -> String {
    let mut page = Page::default();
    page.line(
        0,
        Tone::Plain,
        &format!("it had grown by {} in:", amount(Unit::Bytes, total)),
    );
    page.call_paths(Unit::Bytes, paths, total);
    page.text(false)
}

fn estimate(unit: Unit, value: u64, distance: u64) -> String {
    match distance {
        0 => amount(unit, value),
        _ => format!("{} {}", amount(unit, value), error(value, distance)),
    }
}

fn error(value: u64, distance: u64) -> String {
    match distance {
        0 => "-".into(),
        _ => format!(
            "+-{:.0}%",
            (distance as f64 * 100.0 / value.max(1) as f64).ceil()
        ),
    }
}

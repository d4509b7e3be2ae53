//! The few lines that end a run.

use tracyd_common::text::{counted, printable};
use tracyd_recording::{Recording, Source};

use crate::page::{amount, percent, time};
use crate::report::{HISTORY, PROBE_HITS};
use crate::{Report, Scope, Unit};

const FUNCTIONS_SHOWN: usize = 5;
const FAULTS_SHOWN: usize = 5;
const CRASHES_SHOWN: usize = 5;
const PARTIAL_ZONES_SHOWN: usize = 5;
const CUTS_SHOWN: usize = 2;
const NAME_CHARACTERS: usize = 100;
/// A loss of at most this part of the events of its kind is left out.
const NEGLIGIBLE_DIVISOR: u64 = 100;
const FEW_SWITCHES: u64 = 10;

/// The numbers of zones, GPU zones, frames and messages.
type ProgramCounts = [u64; 4];

impl Report {
    /// Returns whole lines that are safe to print on a terminal.
    ///
    /// It only counts zones, frames and messages, so that it need not read a Tracy client's lanes.
    /// It reads those of probes, which are far smaller, to name the functions with untimed calls.
    pub fn summary(recording: &Recording) -> String {
        let cursor = (recording.cursor())
            .only(|source| source.process().is_none() || matches!(source, Source::Probes { .. }));
        let totals = recording.totals();
        let of_programs = [
            totals.zones,
            totals.gpu_zones,
            totals.frames,
            totals.messages,
        ];
        let mut report = Self::reading(&Scope::whole(recording), cursor);
        if let evicted @ 1.. = recording.evicted_events() {
            report.losses.insert(HISTORY, evicted);
        }
        report.summarize(of_programs)
    }

    fn summarize(&self, of_programs: ProgramCounts) -> String {
        let length = time(self.session.duration_ns);
        let mut lines = match self.losses.get(HISTORY) {
            None => vec![format!("{length}: {}", self.contents_with(of_programs))],
            Some(older) => {
                let samples = counted(self.session.samples, "sample");
                let zones = counted(self.session.zones, "zone");
                vec![
                    format!("{length}: {samples}, {zones}"),
                    format!(
                        "without the {older} oldest events: {}",
                        self.contents_with([0; _])
                    ),
                ]
            }
        };
        if !self.functions.is_empty() {
            lines.push("hottest functions:".into());
        }
        let hottest = self.functions.iter().take(FUNCTIONS_SHOWN);
        lines.extend(hottest.filter(|it| it.self_samples > 0).map(|it| {
            let mut name = shortened(&it.name.label());
            if self.has_several_processes() {
                name += &format!(" ({})", it.name.process);
            }
            format!(
                "  {:>6}  {name}",
                percent(it.self_ns, self.samples.total_ns)
            )
        }));
        lines.extend(self.processes.first().map(|it| {
            let of = if self.processes.len() > 1 {
                format!(" ({})", it.process)
            } else {
                String::new()
            };
            format!("peak memory: {}{of}", amount(Unit::Bytes, it.peak_bytes))
        }));
        lines.extend(self.samples.cut.iter().take(CUTS_SHOWN).map(|cut| {
            let (stacks, reason) = (counted(cut.count, "stack"), cut.reason.replace('_', " "));
            format!("{stacks} cut in {}: {reason}", cut.module)
        }));
        lines.extend(self.samples.hints.iter().cloned());
        lines.extend(self.partial_zones());
        let losses = self
            .losses
            .iter()
            .filter(|&(&cause, &count)| self.is_notable(cause, count));
        lines.extend(losses.map(|(cause, &count)| format!("lost: {}", counted_loss(cause, count))));
        lines.extend(self.faults.iter().take(FAULTS_SHOWN).map(|fault| {
            let (pid, times) = (fault.pid, counted(fault.count, "time"));
            format!("fault in process {pid}: {} ({times})", fault.message)
        }));
        if let Some(more @ 1..) = self.faults.len().checked_sub(FAULTS_SHOWN) {
            lines.push(format!("and {}", counted(more as u64, "more fault")));
        }
        let (crashes, routine) = self.crashes_and_routine_deaths();
        lines.extend(routine.last().map(|last| match routine.len() - 1 {
            0 => last.headline(),
            more => format!(
                "{}; and {}",
                last.headline(),
                counted(more as u64, "more such death")
            ),
        }));
        let latest = &crashes[crashes.len().saturating_sub(CRASHES_SHOWN)..];
        lines.extend(latest.iter().map(|it| it.headline()));
        if let more @ 1.. = self
            .crashes_omitted
            .saturating_add((crashes.len() - latest.len()) as u64)
        {
            lines.push(format!("and {}", counted(more, "earlier death")));
        }
        let line = |text: &String| printable(text).into_owned() + "\n";
        lines.iter().map(line).collect()
    }

    fn partial_zones(&self) -> Option<String> {
        let partial = self.zones.iter().filter(|it| it.figures.calls_missing);
        let mut names = Vec::from_iter(partial.map(|it| shortened(&it.name)));
        if let more @ 1.. = names.len().saturating_sub(PARTIAL_ZONES_SHOWN) {
            names.truncate(PARTIAL_ZONES_SHOWN);
            names.push(format!("and {more} more"));
        }
        (!names.is_empty()).then(|| {
            format!(
                "partial, since some calls were not timed: {}",
                names.join(", ")
            )
        })
    }

    /// The report lists every loss. Here, a few among many events would only alarm.
    fn is_notable(&self, cause: &str, count: u64) -> bool {
        let switches = || -> u64 { self.threads.iter().map(|it| it.switches).sum() };
        let kept = match cause {
            HISTORY => return false,
            "samples" => self.samples.total,
            "switches" | "wait_stacks" => switches(),
            // Each leaves just one run without its start, however few there are in all.
            "unreported_switches" => switches().max(FEW_SWITCHES * NEGLIGIBLE_DIVISOR),
            _ => 0,
        };
        count > kept / NEGLIGIBLE_DIVISOR
    }

    pub(crate) fn contents(&self) -> String {
        self.contents_with([
            self.zones.iter().map(|it| it.figures.count).sum(),
            self.gpu_zones.iter().map(|it| it.figures.count).sum(),
            self.counts.frames,
            self.counts.messages,
        ])
    }

    fn contents_with(&self, [zones, gpu_zones, frames, messages]: ProgramCounts) -> String {
        let mut samples = counted(self.samples.total, "sample");
        if self.samples.total > 0 {
            let guessed = match self.samples.by_frame_pointers {
                0 => String::new(),
                count => format!(", {} by frame pointers", share(count, self.samples.total)),
            };
            samples += &format!(
                " ({} complete stacks{guessed})",
                share(self.samples.complete, self.samples.total)
            );
        }
        let others = [
            (
                self.threads.iter().filter(|it| it.tid != 0).count() as u64,
                "thread",
            ),
            (self.threads.iter().map(|it| it.switches).sum(), "switch"),
            (zones, "zone"),
            (gpu_zones, "GPU zone"),
            (frames, "frame"),
            (messages, "message"),
        ];
        let others = others.iter().filter(|(count, _)| *count > 0);
        let parts = others.map(|&(count, noun)| counted(count, noun));
        let parts: Vec<_> = std::iter::once(samples).chain(parts).collect();
        parts.join(", ")
    }
}

/// Rounds down, so that 100% means all.
fn share(part: u64, whole: u64) -> String {
    let per_mille = u128::from(part) * 1000 / u128::from(whole.max(1));
    format!("{}.{}%", per_mille / 10, per_mille % 10)
}

/// `cause` is a key of the report's `losses`, which is a plural.
pub(crate) fn counted_loss(cause: &str, count: u64) -> String {
    let plural = cause.replace('_', " ");
    match count {
        1 if cause == PROBE_HITS => "1 entry or exit of a timed function".into(),
        _ if cause == PROBE_HITS => format!("{count} entries or exits of timed functions"),
        1 => counted(1, plural.replace("ches", "ch").trim_end_matches('s')),
        _ => format!("{count} {plural}"),
    }
}

pub(crate) fn shortened(name: &str) -> String {
    cut_to(name, NAME_CHARACTERS)
}

pub(crate) fn cut_to(name: &str, characters: usize) -> String {
    match name.char_indices().nth(characters) {
        Some((end, _)) => format!("{}...", &name[..end]),
        None => name.into(),
    }
}

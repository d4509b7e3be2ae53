//! The page of `tracyd diff`, and the reason why its gate fails.

use tracyd_common::text::counted;

use super::{Page, Tone, amount, time};
use crate::summary::shortened;
use crate::{Change, Diff, FailedRun, Measure, ProcessRole, Side, Unit, Verdict};

const ROWS: usize = 20;
const UNCHANGED_ROWS: usize = 10;

const TOO_LITTLE: &str = "too little to compare; record for longer, or with a higher --rate";

impl Diff {
    /// Returns whole lines that are safe to print on a terminal.
    pub fn text(&self, has_color: bool) -> String {
        self.page().text(has_color)
    }

    pub(crate) fn page(&self) -> Page {
        let mut page = Page::default();
        for run in &self.failed_runs {
            page.line(0, Tone::Bad, &format!("The {}", failed(run)));
        }
        if self.before.count == 0 || self.after.count == 0 {
            page.heading("A run that failed did not do all its work, so no times are compared");
            let hint = "To compare what came before the failure, use --to.";
            page.line(0, Tone::Plain, hint);
            return page;
        }
        self.write_totals(&mut page);
        self.write_changes(&mut page, Verdict::Slower, self.words()[0], Tone::Bad);
        if !self.waits.is_empty() {
            page.heading("Waits behind the longer wall time");
            let row = |it: &Change| [time(it.before_ns), time(it.after_ns), label(it)];
            let rows = self.waits.iter().map(|it| (Tone::Plain, row(it)));
            page.table(["before", "after", ""], rows);
        }
        self.write_changes(&mut page, Verdict::Faster, self.words()[1], Tone::Good);
        self.write_changes(&mut page, Verdict::Unclear, "Within the noise", Tone::Plain);
        if self.has_failed_after() {
            page.heading("Since a run failed, nothing is listed as faster");
        } else if self.changes.is_empty() {
            page.heading(&format!("There is {TOO_LITTLE}"));
        } else if self.changes.iter().all(|it| it.verdict == Verdict::Unclear) {
            page.heading("Nothing changed beyond the noise");
        }
        page
    }

    /// The words for a change for the worse and for the better.
    fn words(&self) -> [&'static str; 2] {
        if self.filter.weight.is_time() {
            ["Slower", "Faster"]
        } else {
            ["More", "Less"]
        }
    }

    fn both(&self, before: u64, after: u64) -> String {
        let [before, after] = [before, after].map(|it| amount(self.filter.weight.unit(), it));
        format!("{before} before, {after} after")
    }

    /// Why `--fail-over` with this percentage fails, if it does. Names in it are not yet escaped.
    pub fn failure(&self, percent: f64) -> Option<String> {
        let of_side = |side| self.failed_runs.iter().find(|it| it.side == side);
        if let Some(run) = of_side(Side::After) {
            return Some(format!("the {}", failed(run)));
        }
        if let Some(run) = of_side(Side::Before).filter(|_| self.before.count == 0) {
            let run = failed(run);
            return Some(format!("the {run}; record it again, to have a baseline"));
        }
        if let Some(worst) = self.regressions(percent).next() {
            return Some(self.regression(worst, percent));
        }
        if self.before.is_mostly_unknown || self.after.is_mostly_unknown {
            let text = "most of a run's CPU time has no stack, so its functions cannot be judged; \
                        `tracyd report` says why, and a lower --rate loses fewer samples";
            return Some(text.into());
        }
        (self.changes.is_empty()).then(|| format!("there is {TOO_LITTLE}"))
    }

    fn regression(&self, worst: &Change, percent: f64) -> String {
        let amount = match worst.before_ns {
            0 => "new".into(),
            _ => format!(
                "{:.1}% {}",
                worst.change_percent,
                self.words()[0].to_lowercase()
            ),
        };
        let (name, times) = (label(worst), self.both(worst.before_ns, worst.after_ns));
        let mut text = format!("{name} is {amount} ({times}), which is over {percent}%");
        if is_corrected(worst) {
            text += " even when corrected for the machine's speed";
        }
        if let Some(wait) = self.waits.first() {
            let (name, times) = (label(wait), self.both(wait.before_ns, wait.after_ns));
            text += &format!("; the program waits longer in {name} ({times})");
        }
        text
    }

    fn write_totals(&self, page: &mut Page) {
        let (before, after) = (&self.before, &self.after);
        let per = self.basis.noun();
        let what = self.filter.weight.title();
        let times = self.both(self.before_ns, self.after_ns);
        page.heading(&format!("{what} per {per}: {times}"));
        if before.wall_ns > 0 {
            let times = self.both(before.wall_ns, after.wall_ns);
            page.line(0, Tone::Heading, &format!("Wall time per {per}: {times}"));
        }
        page.filter(&self.filter);
        let mut say = |text: &str| page.line(0, Tone::Plain, text);
        // Less than a hundredth does not show in the figures.
        let shows = |ns: u64, whole_ns: u64| ns > whole_ns / 100;
        if shows(before.delay_ns, before.wall_ns) || shows(after.delay_ns, after.wall_ns) {
            let times = self.both(before.delay_ns, after.delay_ns);
            say(&format!(
                "Waiting for a CPU took {times}. The wall time below leaves that out."
            ));
        }
        if shows(before.unknown_ns, self.before_ns) || shows(after.unknown_ns, self.after_ns) {
            let times = self.both(before.unknown_ns, after.unknown_ns);
            let what = if self.filter.weight.is_time() {
                "Time"
            } else {
                "The part"
            };
            say(&format!(
                "{what} without a stack is {times}. It adds to each function's noise."
            ));
        }
        if before.without_status + after.without_status > 0 {
            say(
                "A recording does not say whether its program failed. Record it with `tracyd run`.",
            );
        }
        for zone in self.calls_missing.iter().take(UNCHANGED_ROWS) {
            say(&format!(
                "Some calls of {} were not timed, so its count and its total are not compared.",
                shortened(zone)
            ));
        }
        if let more @ 1.. = self.calls_missing.len().saturating_sub(UNCHANGED_ROWS) {
            say(&format!(
                "The same goes for {}.",
                counted(more as u64, "more zone")
            ));
        }
        say(&match (before.count, after.count) {
            (1, 1) => "One pair shows only large changes. For smaller ones, give several \
                       recordings to --before and --after."
                .into(),
            _ => format!(
                "The noise is from the spread of {} before and {} after.",
                counted(before.count as u64, "run"),
                after.count
            ),
        });
    }

    fn write_changes(&self, page: &mut Page, verdict: Verdict, heading: &str, tone: Tone) {
        let mut changes = Vec::from_iter(self.changes.iter().filter(|it| it.verdict == verdict));
        // Of callers that only hand on, as between a thread's entry and `main`, one is enough.
        // It should be one that has a name, and is not the runtime's.
        let figures = |it: &Change| (it.measure, it.before_ns, it.after_ns, it.change_percent);
        let is_obscure = |it: &Change| it.name.starts_with('_') || it.name.contains("+0x");
        changes.dedup_by(|next, kept| {
            let is_same = next.measure == Measure::FunctionTotal && figures(next) == figures(kept);
            if is_same && is_obscure(kept) {
                *kept = *next;
            }
            is_same
        });
        if changes.is_empty() {
            return;
        }
        let most = match verdict {
            Verdict::Unclear => UNCHANGED_ROWS,
            _ => ROWS,
        };
        let shown = || changes.iter().take(most);
        page.heading(heading);
        let rows = shown().map(|it| (tone, row(self.filter.weight.unit(), it)));
        page.table(["before", "after", "change", "noise", "of", ""], rows);
        page.more(changes.len(), most);
        for change in shown().filter(|it| is_corrected(it)) {
            page.line(1, Tone::Plain, &correction(change));
        }
    }
}

fn is_corrected(change: &Change) -> bool {
    change.change_percent != change.measured_percent
}

fn correction(change: &Change) -> String {
    let (time, speed) = match change.change_percent > 0.0 {
        true => ("more", "slower"),
        false => ("less", "faster"),
    };
    format!(
        "The rest of the program took {time} time too, as on a {speed} machine. \
         Without that, {} is {:.1}% {speed}.",
        label(change),
        change.change_percent.abs()
    )
}

fn failed(run: &FailedRun) -> String {
    let side = match run.side {
        Side::Before => "before",
        Side::After => "after",
    };
    format!(
        "run {side} the change failed ({}): {}",
        run.recording, run.reason
    )
}

/// The process comes first, since a long name is cut at its end.
fn label(change: &Change) -> String {
    let name = shortened(&change.name);
    let Some(ProcessRole {
        name: program,
        is_first,
    }) = &change.process
    else {
        return name;
    };
    let later = if *is_first { "" } else { ", later processes" };
    format!(
        "[{}{later}] {name}",
        program.as_deref().unwrap_or("other programs")
    )
}

fn row(unit: Unit, change: &Change) -> [String; 6] {
    let measure = match change.measure {
        Measure::Everything => "all",
        Measure::Wall => "wall",
        Measure::FunctionSelf => "self",
        Measure::FunctionTotal => "total",
        Measure::Wait => "wait",
        Measure::Zone => "zone",
        Measure::GpuZone => "GPU zone",
        Measure::Frame => "frames",
    };
    let noise = format!("{:.1}%", change.noise_percent);
    let (difference, noise) = match (change.before_ns, change.after_ns) {
        (0, _) => ("new".into(), "-".into()),
        (_, 0) => ("gone".into(), noise),
        _ => (format!("{:+.1}%", change.measured_percent), noise),
    };
    [
        amount(unit, change.before_ns),
        amount(unit, change.after_ns),
        difference,
        noise,
        measure.into(),
        label(change),
    ]
}

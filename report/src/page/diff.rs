//! The page of `tracyd diff`.

use super::{Page, Tone, time};
use crate::{Basis, Change, Diff, Measure, Verdict};

const ROWS: usize = 20;
const UNCHANGED_ROWS: usize = 10;

impl Diff {
    /// Whole lines, safe to print on a terminal.
    pub fn text(&self, has_color: bool) -> String {
        let mut page = Page::new(has_color);
        let what = if self.filter.off_cpu {
            "Blocked"
        } else {
            "CPU"
        };
        let per = match self.basis {
            Basis::Zone => "zone",
            Basis::Frame => "frame",
            Basis::Run => "run",
            Basis::Second => "second",
        };
        page.heading(&format!(
            "{what} time per {per}: {} before, {} after",
            time(self.before_ns),
            time(self.after_ns)
        ));
        page.filter(&self.filter);
        let common = self.common_percent;
        page.line(0, Tone::Plain, &format!("What did not change on its own moved by {common:+.1}% together; the changes below leave that out."));
        for (verdict, heading, tone, most) in [
            (Verdict::Slower, "Slower", Tone::Bad, ROWS),
            (Verdict::Faster, "Faster", Tone::Good, ROWS),
            (
                Verdict::Unclear,
                "Within the noise",
                Tone::Plain,
                UNCHANGED_ROWS,
            ),
        ] {
            let mut changes: Vec<_> = self
                .changes
                .iter()
                .filter(|it| it.verdict == verdict)
                .collect();
            // Of callers that only hand on, as between a thread's entry and `main`, one is enough.
            let figures = |it: &Change| (it.measure, it.before_ns, it.after_ns, it.change_percent);
            changes
                .dedup_by(|a, b| a.measure == Measure::FunctionTotal && figures(a) == figures(b));
            if !changes.is_empty() {
                page.heading(heading);
                let rows = changes.iter().take(most).map(|it| (tone, row(it)));
                page.table(["before", "after", "change", "noise", "of", ""], rows);
                page.more(changes.len(), most);
            }
        }
        if self.changes.is_empty() {
            page.heading("There is too little to compare: record for longer, or at a higher rate");
        } else if self.changes.iter().all(|it| it.verdict == Verdict::Unclear) {
            page.heading("Nothing changed beyond the noise");
        }
        page.text
    }
}

fn row(change: &Change) -> [String; 6] {
    let measure = match change.measure {
        Measure::Everything => "all",
        Measure::FunctionSelf => "self",
        Measure::FunctionTotal => "total",
        Measure::Zone => "zone",
        Measure::GpuZone => "GPU zone",
        Measure::Frame => "frames",
    };
    let amount = match (change.before_ns, change.after_ns) {
        (0, _) => "new".into(),
        (_, 0) => "gone".into(),
        _ => format!("{:+.1}%", change.change_percent),
    };
    let noise = format!("{:.1}%", change.noise_percent);
    [
        time(change.before_ns),
        time(change.after_ns),
        amount,
        noise,
        measure.into(),
        change.name.to_string(),
    ]
}

//! The tables of CPU time by host, unit, container, pod, cgroup and program.

use super::{Page, Tone, percent, time};
use crate::{Label, Report};

const ROWS: usize = 10;

impl Report {
    /// Writes the tables that tell some of the processes from others.
    pub(crate) fn write_groups(&self, page: &mut Page) {
        let count = |label| self.groups.get(&label).map_or(0, Vec::len);
        let is_varied = self.session.pid == 0 || count(Label::Cgroup) > 1;
        let total = self.samples.total_ns;
        for (&label, groups) in self
            .groups
            .iter()
            .filter(|_| is_varied && !self.filter.is_off_cpu())
        {
            let is_shown = match label {
                Label::Host | Label::Program => groups.len() > 1,
                Label::Unit | Label::Pod | Label::Container => {
                    !groups.is_empty() && count(Label::Cgroup) > 1
                }
                // Under systemd, the units' table has nearly the same rows.
                Label::Cgroup => groups.len() > count(Label::Unit) + 1,
            };
            if is_shown {
                page.heading(&format!("CPU time by {}", label.noun()));
                let rows = groups.iter().take(ROWS).map(|it| {
                    (
                        Tone::Plain,
                        [
                            percent(it.cpu_ns, total),
                            time(it.cpu_ns),
                            it.process_count.to_string(),
                            it.name.clone(),
                        ],
                    )
                });
                page.table(["share", "time", "processes", label.noun()], rows);
                page.more(groups.len(), ROWS);
            }
        }
    }
}

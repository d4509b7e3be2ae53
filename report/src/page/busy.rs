//! The part of the report's page that lists the longest busy stretches.

use tracyd_common::text::counted;

use super::{Page, Tone, time};
use crate::names::is_tracy_thread;
use crate::summary::shortened;
use crate::variety::{Family, keep_varied};
use crate::{BusyStretch, BusyThread, Edge, Report};

const STRETCHES: usize = 5;
/// A shorter stretch stalls nothing, and rarely has a sample. It is left to the JSON.
const MIN_SHOWN_NS: u64 = 1_000_000;
/// So is a stretch under this part of its thread's longest whole one.
const MIN_SHOWN_DIVISOR: u64 = 10;

impl Report {
    /// Returns the stretches that a page shows, and how many could be shown.
    pub(crate) fn longest_busy_stretches(&self) -> (Vec<(&BusyThread, &BusyStretch)>, usize) {
        let is_wanted =
            |it: &&BusyThread| !(self.filter.threads.is_empty() && is_tracy_thread(&it.thread));
        let threads = self.busy_stretches.iter().filter(is_wanted);
        let mut stretches = Vec::from_iter(threads.flat_map(|thread| {
            let least = MIN_SHOWN_NS.max(thread.lengths.max_ns / MIN_SHOWN_DIVISOR);
            let long = thread.longest.iter().filter(move |it| it.total_ns >= least);
            long.map(move |it| (thread, it))
        }));
        let all = stretches.len();
        keep_varied(
            &mut stretches,
            STRETCHES,
            |(it, _)| Family::of(&it.process, &it.thread),
            |(_, it)| it.total_ns,
        );
        (stretches, all)
    }

    pub(crate) fn write_busy_stretch(
        &self,
        page: &mut Page,
        thread: &BusyThread,
        stretch: &BusyStretch,
    ) {
        let mut name = format!("{} ({})", shortened(&thread.thread), thread.tid);
        if self.has_several_processes() && thread.tid != thread.pid {
            name += &format!(" of {} {}", shortened(&thread.process), thread.pid);
        }
        page.busy_stretch(&name, thread, stretch);
    }

    pub(super) fn write_busy_stretches(&self, page: &mut Page) {
        let (stretches, all) = self.longest_busy_stretches();
        if stretches.is_empty() || self.filter.is_off_cpu() {
            return;
        }
        page.heading("Longest busy stretches between waits");
        for (thread, stretch) in stretches {
            self.write_busy_stretch(page, thread, stretch);
        }
        if all > STRETCHES {
            page.line(
                1,
                Tone::Faint,
                "and more; choose with --thread, or see --json",
            );
        }
    }
}

impl Page {
    fn busy_stretch(&mut self, name: &str, thread: &BusyThread, stretch: &BusyStretch) {
        // Rounded outwards, the two times keep the stretch whole as `--from` and `--to`.
        let [from, to] = [
            stretch.start_ns / 1_000_000,
            stretch.end_ns.div_ceil(1_000_000),
        ]
        .map(|ms| format!("{}.{:03} s", ms / 1000, ms % 1000));
        let mut what = format!("{name}, from {from} to {to}");
        if thread.count > u64::from(stretch.is_whole()) {
            let (median, all) = (time(thread.lengths.p50_ns), counted(thread.count, "time"));
            what += &format!("; busy {all}, usually for {median}");
        }
        self.entry(1, &time(stretch.total_ns), &what, None);
        let edges = [("begins", stretch.begins_at), ("ends", stretch.ends_at)];
        let cuts = edges.map(|(verb, edge)| Some(format!("{verb} {}", place(edge)?)));
        if !stretch.is_whole() {
            let cuts = Vec::from_iter(cuts.into_iter().flatten()).join(", and ");
            self.entry(1, "", &format!("partial: it {cuts}"), None);
        }
        let mut parts = format!("running {}", time(stretch.running_ns));
        if stretch.ready_ns > 0 {
            parts += &format!(", waiting for a CPU {}", time(stretch.ready_ns));
        }
        let samples = counted(stretch.hot_path.samples, "sample");
        self.entry(1, "", &format!("{parts}, {samples}"), None);
        self.hot_path(6, &stretch.hot_path);
    }
}

fn place(edge: Edge) -> Option<&'static str> {
    Some(match edge {
        Edge::Wait => return None,
        Edge::FirstSeen => "where the thread is first seen",
        Edge::Exit => "at the thread's exit",
        Edge::RecordingEnd => "with the recording",
        Edge::Gap => "where switches are missing",
        Edge::Filter => "where the filter cuts it",
    })
}

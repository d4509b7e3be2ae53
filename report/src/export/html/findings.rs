//! What the page leads with. Each finding is a part of the text report, in the report's own words.

use serde::Serialize;
use tracyd_common::text::printable;

use super::tree::thread_label;
use crate::page::{Line, Page, Tone, time};
use crate::{Explanation, Instance, MemoryView, ProcessGroup, Profile, Report, Scope, Weight};

/// So many of the slowest frames or calls are explained, and the first few of them lead the page.
pub(super) const EXPLAINED: usize = 20;
const LEADING: u64 = 2;
const CRASHES: usize = 3;
/// A finding has at most so many lines. One that a table further down continues has fewer.
const MAX_LINES: usize = 200;
const TABLE_LINES: usize = 9;
const MAX_LINE_CHARACTERS: usize = 500;

/// A heading with its text, and the part of the recording that it is about.
#[derive(Clone, Serialize)]
pub(super) struct Finding {
    pub title: String,
    pub is_bad: bool,
    pub lines: Vec<Line>,
    pub focus: Option<Focus>,
}

/// What the page selects when the reader follows a finding.
#[derive(Clone, Serialize)]
pub(super) struct Focus {
    /// The title of a profile.
    profile: String,
    /// These count from the start of the session.
    pub range: Option<[i64; 2]>,
    thread: Option<String>,
    /// The text of a slow frame's or call's button.
    label: Option<String>,
}

impl Focus {
    fn on(weight: &Weight) -> Option<Self> {
        Some(Self {
            profile: weight.title(),
            range: None,
            thread: None,
            label: None,
        })
    }
}

/// Makes a finding of each heading of a page.
pub(super) fn sections(page: Page) -> Vec<Finding> {
    let mut findings = Vec::<Finding>::new();
    for mut line in page.lines.into_iter().filter(|it| !it.text.is_empty()) {
        line.text = crate::summary::cut_to(&line.text, MAX_LINE_CHARACTERS);
        match findings.last_mut() {
            Some(last) if (line.depth, line.tone) != (0, Tone::Heading) => last.lines.push(line),
            _ => findings.push(Finding {
                title: line.text,
                is_bad: line.tone == Tone::Bad,
                lines: Vec::new(),
                focus: None,
            }),
        }
    }
    for finding in findings.iter_mut().filter(|it| it.lines.len() > MAX_LINES) {
        let text = format!(
            "and {} more lines, which `tracyd report` prints",
            finding.lines.len() - MAX_LINES
        );
        finding.lines.splice(
            MAX_LINES..,
            [Line {
                depth: 0,
                tone: Tone::Faint,
                text,
            }],
        );
    }
    findings
}

fn written(write: impl FnOnce(&mut Page)) -> Vec<Finding> {
    let mut page = Page::default();
    write(&mut page);
    sections(page)
}

fn first(
    focus: Option<Focus>,
    most_lines: usize,
    write: impl FnOnce(&mut Page),
) -> Option<Finding> {
    let mut finding = written(write).into_iter().next()?;
    finding.lines.truncate(most_lines);
    Some(Finding { focus, ..finding })
}

/// The findings of a recording.
pub(super) struct Findings {
    pub leading: Vec<Finding>,
    /// The slowest frames, calls or busy stretches, each with a range.
    pub slowest: Vec<Finding>,
}

impl Findings {
    pub fn of(scope: &Scope, report: &Report) -> Self {
        let mut findings = Self {
            leading: Vec::new(),
            slowest: Vec::new(),
        };
        let (crashes, _) = report.crashes_and_routine_deaths();
        for crash in crashes.iter().rev().take(CRASHES) {
            let finding = first(None, MAX_LINES + 1, |page| {
                page.heading(&crash.headline());
                let text = crash.text();
                let lines = text
                    .lines()
                    .skip_while(|it| *it == printable(&crash.headline()));
                lines.for_each(|it| page.line(0, Tone::Plain, it));
            });
            findings
                .leading
                .extend(finding.map(|it| Finding { is_bad: true, ..it }));
        }
        if let Some(frames) = &report.slowest_frames {
            findings.add_instances(report, frames, "Frame", Page::frames_title(frames));
        }
        if let Some(zone) = slowest_zone(scope, report).filter(|it| it.all.count > 0) {
            findings.add_instances(report, &zone, "Call", Page::zone_title(&zone));
        }
        if findings.slowest.is_empty() {
            findings.add_busy_stretches(report);
        }
        let leading = &mut findings.leading;
        leading.extend(written(|page| report.write_groups(page)));
        leading.extend(first(Focus::on(&Weight::Cpu), TABLE_LINES, |page| {
            report.write_functions(page)
        }));
        leading.extend(first(Focus::on(&Weight::OffCpu), MAX_LINES, |page| {
            report.write_waits(page)
        }));
        let sampled = &report.session.sampled;
        let memory = [
            (sampled.growth, Weight::Growth(MemoryView::Kept)),
            (sampled.heap, Weight::Heap(MemoryView::End)),
        ];
        for (_, weight) in memory.into_iter().filter(|it| it.0) {
            let profile = Profile::all(&scope.weighing(weight.clone()))
                .into_iter()
                .next()
                .filter(|it| it.total > 0);
            let write = |it: &Profile, page: &mut Page| {
                page.profile(&weight.title(), it, report.process_title(), false)
            };
            leading
                .extend(profile.and_then(|it| {
                    first(Focus::on(&weight), TABLE_LINES, |page| write(&it, page))
                }));
        }
        leading.extend(first(None, TABLE_LINES, |page| report.write_usage(page)));
        leading.extend(written(|page| report.write_troubles(page)));
        findings
    }

    fn add_instances(
        &mut self,
        report: &Report,
        explanation: &Explanation,
        noun: &str,
        title: String,
    ) {
        let explain = |it: &Instance| {
            first(Some(focus(report, it, noun)), MAX_LINES, |page| {
                page.instance(noun, it, true)
            })
        };
        let instances = Vec::from_iter(explanation.slowest.iter().filter_map(explain));
        self.leading.extend(first(None, MAX_LINES, |page| {
            page.overview(&title, explanation)
        }));
        self.leading.extend(
            instances
                .iter()
                .take(explanation.slow.count.clamp(1, LEADING) as usize)
                .cloned(),
        );
        self.slowest.extend(instances);
    }

    fn add_busy_stretches(&mut self, report: &Report) {
        for (thread, stretch) in report.longest_busy_stretches().0 {
            let process = ProcessGroup {
                name: thread.process.clone(),
                pid: thread.pid,
                process_count: 1,
                host: thread.host.clone(),
            };
            let focus = Focus {
                profile: Weight::Cpu.title(),
                range: Some([stretch.start_ns as i64, stretch.end_ns as i64]),
                thread: Some(thread_label(
                    &thread.thread,
                    report.has_several_processes().then_some(&process),
                )),
                label: Some(format!("Busy for {}", time(stretch.total_ns))),
            };
            self.slowest.extend(first(Some(focus), MAX_LINES, |page| {
                page.heading(&format!(
                    "Busy for {} between two waits",
                    time(stretch.total_ns)
                ));
                report.write_busy_stretch(page, thread, stretch);
            }));
        }
        self.leading.extend(self.slowest.first().cloned());
    }
}

fn focus(report: &Report, instance: &Instance, noun: &str) -> Focus {
    let (start, own) = (instance.start_ns, &instance.time);
    let process = ProcessGroup {
        name: instance.process.clone(),
        pid: instance.pid,
        process_count: 1,
        host: instance.host.clone(),
    };
    let thread = thread_label(
        &instance.thread,
        report.has_several_processes().then_some(&process),
    );
    // The cause is what took longer than usual, which need not be what took longest.
    let cause = own.excess.first().map(|it| it.part == crate::Part::Blocked);
    Focus {
        profile: if cause.unwrap_or(own.blocked_ns > own.running_ns) {
            Weight::OffCpu
        } else {
            Weight::Cpu
        }
        .title(),
        range: Some([start, start.saturating_add_unsigned(own.total_ns)]),
        thread: Some(thread).filter(|_| !instance.on_fiber),
        label: Some(format!(
            "{noun} {}: {}",
            instance.number,
            time(own.total_ns)
        )),
    }
}

/// Explains the filter's zone. Without one, it takes the zone whose slowest call is furthest from its
/// usual one, unless frames already say where the time went.
fn slowest_zone(scope: &Scope, report: &Report) -> Option<Explanation> {
    if scope.filter.zone.is_some() {
        return Explanation::of_slowest_zones(scope, EXPLAINED);
    }
    let zones = report
        .zones
        .iter()
        .filter(|it| it.figures.count > 1 && report.slowest_frames.is_none());
    let zone = zones.max_by_key(|it| {
        it.figures
            .lengths
            .max_ns
            .saturating_sub(it.figures.lengths.p50_ns)
    })?;
    let filter = crate::Filter {
        zone: Some(zone.name.to_string()),
        ..scope.filter.clone()
    };
    Explanation::of_slowest_zones(&Scope::new(scope.recording, &filter).ok()?, EXPLAINED)
}

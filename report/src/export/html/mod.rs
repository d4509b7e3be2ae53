//! One HTML file that explains a recording or a comparison, and needs nothing but a browser.
//!
//! The figures are worked out here. The page's script, in `page`, only adds up slices of time and draws.

mod comparison;
mod findings;
mod profiles;
mod slices;
mod timeline;
mod tree;

use std::io::{self, Write};
use std::time::{Duration, UNIX_EPOCH};

use serde::Serialize;

pub use self::comparison::RunTree;
use self::findings::{EXPLAINED, Finding, Findings};
use self::profiles::{ProfileData, SlicedProfile};
use self::slices::Grid;
use self::timeline::{Sources, Timeline, TimelineData};
use self::tree::shown;
use crate::explain::MarkedFrames;
use crate::page::{Page, percent, time};
use crate::spans::Span;
use crate::{Explanation, Report, Scope, Weight};

/// A page whose data is larger is made again with less detail, so that the file stays under 10 MB.
const MAX_DATA_BYTES: usize = 9_500_000;
const MAX_DIVISOR: usize = 256;
/// Up to this many frames can each be selected exactly, if the page has room for the finest slices.
const MAX_EXACT_FRAMES: usize = 10_000;

const TEMPLATE: &str = include_str!("page/index.html");
const STYLE: &str = include_str!("page/style.css");
/// The modules become one, so each comes after those that it imports.
const SCRIPTS: [&str; 11] = [
    include_str!("page/data.js"),
    include_str!("page/format.js"),
    include_str!("page/dom.js"),
    include_str!("page/state.js"),
    include_str!("page/sums.js"),
    include_str!("page/findings.js"),
    include_str!("page/tracks.js"),
    include_str!("page/timeline.js"),
    include_str!("page/flame.js"),
    include_str!("page/tables.js"),
    include_str!("page/controls.js"),
];

/// All that the page's script reads. `page/data.js` has the same types.
#[derive(Serialize)]
struct PageData {
    title: String,
    /// The lines under the title.
    facts: Vec<String>,
    findings: Vec<Finding>,
    slowest: Vec<Finding>,
    timeline: Option<TimelineData>,
    profiles: Vec<ProfileData>,
    first_profile: usize,
    /// These say where the page has less detail than the recording.
    summaries: Vec<String>,
}

/// A page that is ready to be written.
pub struct HtmlPage {
    json: String,
}

impl HtmlPage {
    fn new(data: &PageData) -> Self {
        let json = serde_json::to_string(data).expect("all keys are strings");
        // Only these two can end or prolong a script element.
        Self {
            json: json.replace("</", "<\\/").replace("<!", "<\\u0021"),
        }
    }

    /// The filter's weight only chooses the flame graph that is shown first.
    pub fn of(chosen: &Scope) -> Self {
        let (scope, recording) = (&chosen.weighing(Weight::Cpu), chosen.recording);
        let frames = MarkedFrames::find(scope, None).ok();
        let mut report = Report::within(scope);
        report.slowest_frames = frames
            .as_ref()
            .map(|it| Explanation::of_marked(scope, it, EXPLAINED));
        for crash in &mut report.crashes {
            crash.add_source(|frame, _| recording.source_file(&frame.file)?.text().map(Vec::from));
        }
        let findings = Findings::of(scope, &report);
        let at = |offset| recording.info().start.saturating_add_signed(offset);
        let ranges = findings
            .slowest
            .iter()
            .filter_map(|it| it.focus.as_ref()?.range);
        let slowest = Vec::from_iter(ranges.map(|[start, end]| Span {
            start: at(start),
            end: at(end),
        }));

        let mut grid = Grid::new(scope.covered());
        slowest.iter().for_each(|&it| grid.add_slow(it));
        let few_frames = frames
            .iter()
            .filter(|it| it.spans.len() <= MAX_EXACT_FRAMES);
        few_frames
            .flat_map(|it| &it.spans)
            .for_each(|&it| grid.add_ordinary(it));

        let threads = &timeline::thread_times(scope);
        let sources = Sources {
            report: &report,
            threads,
            frames: frames.as_ref(),
            slowest: &slowest,
        };
        let mut divisor = 1;
        loop {
            let page = Self::new(&PageData::of(
                scope,
                &chosen.filter.weight,
                &sources,
                &findings,
                &grid,
                divisor,
            ));
            if page.json.len() <= MAX_DATA_BYTES || divisor >= MAX_DIVISOR {
                return page;
            }
            divisor *= page.json.len().div_ceil(MAX_DATA_BYTES);
        }
    }

    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let lines = SCRIPTS.iter().flat_map(|it| it.split_inclusive('\n'));
        let script = String::from_iter(lines.filter(|it| !it.starts_with("import ")));
        // The data goes in last, so that no name in it is taken for a placeholder.
        let page = TEMPLATE
            .replacen("/*STYLE*/", STYLE, 1)
            .replacen("/*SCRIPT*/", &script, 1);
        out.write_all(page.replacen("/*DATA*/", &self.json, 1).as_bytes())
    }
}

impl PageData {
    /// `divisor` makes the page smaller.
    fn of(
        scope: &Scope,
        chosen: &Weight,
        sources: &Sources,
        findings: &Findings,
        grid: &Grid,
        divisor: usize,
    ) -> Self {
        let (report, weights) = (sources.report, profiles::weights(sources.report, chosen));
        let timeline = Timeline::read(scope, grid, sources, divisor);
        let profiles = Vec::from_iter(weights.iter().map(|it| {
            SlicedProfile::read(
                &scope.weighing(it.clone()),
                grid,
                sources.threads,
                report.has_several_processes(),
                divisor,
            )
        }));
        let level = profiles
            .iter()
            .map(|it| it.series.level())
            .fold(timeline.level(), u32::max);

        let mut summaries = timeline.omissions.clone();
        summaries.push(format!(
            "A selected range is rounded to steps of {}, except at the slowest frames or calls.",
            time(grid.step(level).max(1))
        ));
        for SlicedProfile { weight, tree, .. } in
            profiles.iter().filter(|it| it.tree.skipped_weight > 0)
        {
            let share = percent(
                tree.skipped_weight,
                tree.weights.iter().copied().fold(0, u64::saturating_add),
            );
            summaries.push(format!(
                "{}: {share} is in rare or very deep stacks, where [more calls] stands for some functions. The tables are exact until you select a range or a thread.",
                shown(&weight.title())
            ));
        }
        Self {
            title: shown(&report.session.name),
            facts: facts(scope, report),
            findings: findings.leading.clone(),
            slowest: findings.slowest.clone(),
            timeline: Some(timeline.finish(grid, level)),
            profiles: profiles.into_iter().map(|it| it.finish(level)).collect(),
            first_profile: weights.iter().position(|it| it == chosen).unwrap_or(0),
            summaries,
        }
    }
}

fn facts(scope: &Scope, report: &Report) -> Vec<String> {
    let (session, host) = (&report.session, scope.recording.info().host_name());
    let start =
        humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_nanos(session.start_unix_ns));
    let host = host.map_or(String::new(), |it| format!(" on {}", shown(it)));
    let mut page = Page::default();
    page.filter(&report.filter);
    let subject = match session.pid {
        0 => "Processes".into(),
        pid => format!("Process {pid}"),
    };
    let first = format!(
        "{subject}{host}, for {} from {start}",
        time(session.duration_ns)
    );
    [first, report.contents()]
        .into_iter()
        .chain(page.lines.into_iter().map(|it| it.text))
        .collect()
}

//! `report` and `diff`, which analyse recordings without a viewer.

use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use clap::Args;
use clap::builder::RangedU64ValueParser;
use serde_json::Value;
use tracyd_capture::DebugFiles;
use tracyd_recording::Recording;
use tracyd_report::{
    Diff, Explanation, Filter, FunctionDetail, HtmlPage, MAX_SLOWEST, Report, Run, RunTree, Scope,
};
use tracyd_sys::user::Owner;

use super::browser;
use super::filter::FilterOptions;
use super::output::{write_json, write_result};
use super::progress::while_reading;
use super::read::{ensure_distinct, with_recording};
use super::terminal::has_color;
use crate::session::crashes::read_source;

/// Only this many of the latest crashes get source lines, since each takes a look at debug
/// information.
const CRASHES_WITH_SOURCE: usize = 5;

/// The options of `report`.
#[derive(Debug, Args)]
pub struct ReportOptions {
    /// The recording
    file: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Write the report as a page with a timeline and flame graphs, and open it in your browser
    #[arg(long, conflicts_with_all = ["json", "slowest_frames", "function"])]
    open: bool,
    /// Show this function's callers, callees and hottest lines
    #[arg(long, value_name = "NAME", conflicts_with = "slowest_frames")]
    function: Option<String>,
    /// Explain the N slowest frames
    #[arg(long, value_name = "N", conflicts_with_all = ["zone", "weight"],
        value_parser = RangedU64ValueParser::<usize>::new().range(1..=MAX_SLOWEST as u64))]
    slowest_frames: Option<usize>,
    /// Explain the frames of this name, and not the main ones
    #[arg(long, value_name = "NAME", requires = "slowest_frames")]
    frame_set: Option<String>,
    #[command(flatten)]
    filter: FilterOptions,
}

/// The options of `diff`.
#[derive(Debug, Args)]
#[command(override_usage = "tracyd diff [OPTIONS] <BEFORE> <AFTER>
       tracyd diff [OPTIONS] --before <FILE>... --after <FILE>...")]
pub struct DiffOptions {
    /// The recording from before the change
    #[arg(value_name = "BEFORE", required_unless_present_any = ["before", "after"],
        conflicts_with_all = ["before", "after"])]
    first: Option<PathBuf>,
    /// The recording from after it
    #[arg(value_name = "AFTER", required_unless_present_any = ["before", "after"])]
    second: Option<PathBuf>,
    /// Several recordings from before the change, to judge by how the runs vary
    #[arg(long, value_name = "FILE", num_args = 1.., requires = "after")]
    before: Vec<PathBuf>,
    /// Several recordings from after it
    #[arg(long, value_name = "FILE", num_args = 1.., requires = "before")]
    after: Vec<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Also write a page with a flame graph of the differences
    #[arg(short, long, value_name = "FILE.html", value_parser = parse_page_path)]
    output: Option<PathBuf>,
    /// Exit with status 1 if a run failed, or anything got slower by more than this and beyond the noise
    #[arg(long, value_name = "PERCENT", value_parser = parse_percent)]
    fail_over: Option<f64>,
    /// How much longer unchanged code may take in one run than in another [default: 60, or 10 for memory and counts]
    #[arg(long, value_name = "PERCENT", value_parser = parse_percent)]
    noise: Option<f64>,
    #[command(flatten)]
    filter: FilterOptions,
}

pub fn report(options: ReportOptions) -> Result<()> {
    let filter = Filter::from(options.filter);
    if options.open {
        let page = with_recording(&options.file, |recording| {
            while_reading(&[recording], || {
                Ok(HtmlPage::of(&scope(&options.file, recording, &filter)?))
            })
        })?;
        return browser::open(&page, &options.file);
    }
    with_recording(&options.file, |recording| {
        let mut report = while_reading(&[recording], || {
            let scope = scope(&options.file, recording, &filter)?;
            let explain =
                |count| Explanation::of_frames(&scope, options.frame_set.as_deref(), count);
            anyhow::Ok(Report {
                slowest_frames: options.slowest_frames.map(explain).transpose()?,
                function: (options.function.as_deref())
                    .map(|it| FunctionDetail::of(&scope, it))
                    .transpose()?,
                ..Report::within(&scope)
            })
        })?;
        let files = DebugFiles::new(Default::default(), Owner::of_command()?);
        let latest = report.crashes.iter_mut().rev().filter(|it| !it.is_routine);
        for crash in latest.take(CRASHES_WITH_SOURCE) {
            crash.add_source(|frame, module| {
                let embedded = recording.source_file(&frame.file);
                (embedded.and_then(|it| it.text().map(Vec::from)))
                    .or_else(|| read_source(&files, frame, module, false))
            });
        }
        print(&report, options.json, Report::text)
    })
}

pub fn diff(options: DiffOptions) -> Result<()> {
    let filter = Filter::from(options.filter);
    let page = options.output.as_deref();
    let (before, trees_before) =
        read_runs(options.first.iter().chain(&options.before), &filter, page)?;
    let (after, trees_after) =
        read_runs(options.second.iter().chain(&options.after), &filter, page)?;
    let diff = Diff::of(
        &before,
        &after,
        options
            .noise
            .unwrap_or(Diff::default_noise_percent(&filter.weight)),
    );
    if let Some(path) = page {
        write_result(path, |out| {
            HtmlPage::of_diff(&diff, [&trees_before, &trees_after]).write(out)
        })?;
    }
    let printed = match filter.weight.is_time() || !options.json {
        true => print(&diff, options.json, Diff::text),
        false => print(
            &without_time_units(serde_json::to_value(&diff)?),
            true,
            |_, _| String::new(),
        ),
    };
    // A reader that left early must not turn a failure into a pass.
    match options.fail_over.and_then(|percent| diff.failure(percent)) {
        Some(reason) => bail!(reason),
        None => printed,
    }
}

/// Makes `before_ns` into `before_amount`, and so on, in a comparison of bytes or events.
fn without_time_units(json: Value) -> Value {
    let rename = |(key, value): (String, Value)| match &*key {
        "before_ns" => ("before_amount".into(), value),
        "after_ns" => ("after_amount".into(), value),
        "unknown_ns" => ("unknown_amount".into(), value),
        _ => (key, without_time_units(value)),
    };
    match json {
        Value::Object(fields) => fields.into_iter().map(rename).collect(),
        Value::Array(items) => items.into_iter().map(without_time_units).collect(),
        other => other,
    }
}

/// Only one recording is open at a time. The runs' trees are read only for a `page`.
fn read_runs<'a>(
    paths: impl Iterator<Item = &'a PathBuf>,
    filter: &Filter,
    page: Option<&Path>,
) -> Result<(Vec<Run>, Vec<RunTree>)> {
    let (mut runs, mut trees) = (Vec::new(), Vec::new());
    for path in paths {
        page.map(|page| ensure_distinct(path, page)).transpose()?;
        with_recording(path, |recording| {
            while_reading(&[recording], || {
                let scope = scope(path, recording, filter)?;
                runs.push(Run::read(&path.display().to_string(), &scope));
                trees.extend(page.map(|_| RunTree::read(&scope)));
                Ok(())
            })
        })?;
    }
    Ok((runs, trees))
}

fn scope<'a>(path: &Path, recording: &'a Recording, filter: &Filter) -> Result<Scope<'a>> {
    Scope::new(recording, filter).with_context(|| path.display().to_string())
}

fn print<T: serde::Serialize>(answer: &T, json: bool, text: fn(&T, bool) -> String) -> Result<()> {
    write_result(Path::new("-"), |out| match json {
        true => write_json(out, answer),
        false => out.write_all(text(answer, has_color(&io::stdout())).as_bytes()),
    })
}

fn parse_percent(text: &str) -> Result<f64, String> {
    let number = text.trim().trim_end_matches('%').trim().parse().ok();
    let percent = number.filter(|it: &f64| it.is_finite() && *it >= 0.0);
    percent.ok_or_else(|| "expected a percentage, such as 10 or 2.5%".to_owned())
}

fn parse_page_path(text: &str) -> Result<PathBuf, String> {
    let is_page = [".html", ".htm"]
        .iter()
        .any(|it| text.to_lowercase().ends_with(it));
    is_page
        .then(|| text.into())
        .ok_or_else(|| "expected a name that ends in .html".to_owned())
}

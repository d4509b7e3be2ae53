//! `report` and `diff`, which analyse recordings without a viewer.

use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use clap::Args;
use clap::builder::RangedU64ValueParser;
use tracyd_recording::Recording;
use tracyd_report::{
    DEFAULT_NOISE_PERCENT, Diff, Explanation, Filter, MAX_SLOWEST, Report, Run, Scope,
};

use super::filter::FilterOptions;
use super::output::{write_json, write_result};
use super::progress::while_reading;
use super::read::with_recording;
use super::terminal::has_color;

/// The options of `report`.
#[derive(Debug, Args)]
pub struct ReportOptions {
    /// The recording
    file: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Explain the N slowest frames
    #[arg(long, value_name = "N", conflicts_with_all = ["zone", "off_cpu"],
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
    /// Exit with status 1 if a run failed, or anything got slower by more than this and beyond the noise
    #[arg(long, value_name = "PERCENT", value_parser = parse_percent)]
    fail_over: Option<f64>,
    /// How much longer unchanged code may take in one run than in another
    #[arg(long, value_name = "PERCENT", value_parser = parse_percent, default_value_t = DEFAULT_NOISE_PERCENT)]
    noise: f64,
    #[command(flatten)]
    filter: FilterOptions,
}

pub fn report(options: ReportOptions) -> Result<()> {
    let filter = Filter::from(options.filter);
    with_recording(&options.file, |recording| {
        let report = while_reading(&[recording], || {
            let scope = scope(&options.file, recording, &filter)?;
            let explain =
                |count| Explanation::of_frames(&scope, options.frame_set.as_deref(), count);
            anyhow::Ok(Report {
                slowest_frames: options.slowest_frames.map(explain).transpose()?,
                ..Report::within(&scope)
            })
        })?;
        print(&report, options.json, Report::text)
    })
}

pub fn diff(options: DiffOptions) -> Result<()> {
    let filter = Filter::from(options.filter);
    let before = read_runs(options.first.iter().chain(&options.before), &filter)?;
    let after = read_runs(options.second.iter().chain(&options.after), &filter)?;
    let diff = Diff::of(&before, &after, options.noise);
    let printed = print(&diff, options.json, Diff::text);
    // A reader that left early must not turn a failure into a pass.
    match options.fail_over.and_then(|percent| diff.failure(percent)) {
        Some(reason) => bail!(reason),
        None => printed,
    }
}

/// Only one recording is open at a time.
fn read_runs<'a>(paths: impl Iterator<Item = &'a PathBuf>, filter: &Filter) -> Result<Vec<Run>> {
    let read = |path: &PathBuf| {
        with_recording(path, |recording| {
            while_reading(&[recording], || {
                let scope = scope(path, recording, filter)?;
                Ok(Run::read(&path.display().to_string(), &scope))
            })
        })
    };
    paths.map(read).collect()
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

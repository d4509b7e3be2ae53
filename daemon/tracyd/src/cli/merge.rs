//! `merge`, which joins recordings into one timeline.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use tracyd_recording::{JoinInput, Recording, join};
use tracyd_report::history_start;
use tracyd_sys::user::Owner;

use super::filter::parse_offset;
use super::output::ReservedFile;
use super::progress::while_reading;
use super::read::{OpenRecording, ensure_distinct};
use super::terminal::say;

/// The options of `merge`.
#[derive(Debug, Args)]
pub struct MergeOptions {
    /// The recordings
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Where to write
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    /// How the recordings are placed in time
    #[arg(long, value_enum, ignore_case = true, default_value_t = Alignment::Clock)]
    align: Alignment,
    /// Move this recording from there by a time such as 250ms or -2s; may be repeated
    #[arg(long, value_name = "FILE=TIME", value_parser = parse_move)]
    offset: Vec<(PathBuf, i64)>,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Alignment {
    /// By the wall clocks of their hosts
    Clock,
    /// So that all start together
    Start,
}

pub fn merge(options: &MergeOptions) -> Result<()> {
    let MergeOptions { files, output, .. } = options;
    for (path, _) in &options.offset {
        ensure!(
            files.iter().any(|it| is_same(it, path)),
            "--offset names {}, which is not among the recordings",
            path.display()
        );
    }
    for (index, path) in files.iter().enumerate() {
        ensure_distinct(path, output)?;
        ensure!(
            !files[..index].iter().any(|it| is_same(it, path)),
            "{} is given twice, and would count twice",
            path.display()
        );
    }
    let opened = files
        .iter()
        .map(|it| OpenRecording::new(it))
        .collect::<Result<Vec<_>>>()?;
    let recordings = Vec::from_iter(opened.iter().map(|it| &it.recording));
    let common_start = (options.align == Alignment::Start).then(|| {
        recordings[0]
            .info()
            .start_unix_ns
            .saturating_add(dropped_ns(recordings[0]))
    });
    let inputs = Vec::from_iter(
        files
            .iter()
            .zip(&recordings)
            .map(|(path, recording)| place(options, path, recording, common_start)),
    );
    let reserved = ReservedFile::open(Some(output), "", &Owner::of_command()?)?;
    let file = reserved.commit()?.0;
    while_reading(&recordings, || join(&inputs, file))
        .with_context(|| format!("cannot write {}", output.display()))?;
    inputs.iter().for_each(|it| say(&it.note));
    if recordings.iter().any(|it| it.has_listings()) {
        say("the merged recording leaves out source text and machine code");
    }
    say(&format!("wrote {}", output.display()));
    Ok(())
}

/// Says when a recording starts, and how certain that is.
fn place<'a>(
    options: &MergeOptions,
    path: &Path,
    recording: &'a Recording,
    common_start: Option<u64>,
) -> JoinInput<'a> {
    let info = recording.info();
    let offset = options
        .offset
        .iter()
        .rfind(|(it, _)| is_same(it, path))
        .map(|it| it.1);
    let (start_unix_ns, how) = match (common_start, info.clock_error_ns) {
        (Some(start), _) => (start.saturating_sub(dropped_ns(recording)), "starts with the others, whenever it was recorded".into()),
        (None, Some(error)) => (info.start_unix_ns, format!("is placed by its host's clock, which was within {:?} of its time server", Duration::from_nanos(error))),
        (None, None) => (info.start_unix_ns, "is placed by its host's clock, whose error is unknown, so its order against other hosts is uncertain".into()),
    };
    let moved = offset.map(|ns| {
        format!(
            "; --offset moves it {:?} {}",
            Duration::from_nanos(ns.unsigned_abs()),
            if ns < 0 { "earlier" } else { "later" }
        )
    });
    let (name, host) = (
        path.file_name().unwrap_or_default().display(),
        info.host_name().unwrap_or("several hosts"),
    );
    JoinInput {
        recording,
        start_unix_ns: start_unix_ns.saturating_add_signed(offset.unwrap_or(0)),
        note: format!("{name}, from {host}, {how}{}", moved.unwrap_or_default()),
    }
}

/// Returns the length of the history that had left the session's buffer.
fn dropped_ns(recording: &Recording) -> u64 {
    history_start(recording) - recording.info().start
}

fn is_same(one: &Path, other: &Path) -> bool {
    one == other
        || fs::canonicalize(one)
            .is_ok_and(|one| fs::canonicalize(other).is_ok_and(|other| one == other))
}

fn parse_move(text: &str) -> Result<(PathBuf, i64), String> {
    let (path, time) = text
        .rsplit_once('=')
        .ok_or("expected a file and a time, such as server.tracyd=-12ms")?;
    let time = time.trim();
    let ns = i64::try_from(parse_offset(time.trim_start_matches(['-', '+']))?)
        .or(Err("the time is too long"))?;
    Ok((path.into(), if time.starts_with('-') { -ns } else { ns }))
}

//! `crashes`, which lists and shows the crashes that the service has stored.

use std::fs::File;
use std::io::{self, BufReader, Write};
use std::path::Path;

use anyhow::{Context, Result};
use foldhash::HashMap;
use serde::Serialize;
use tracyd_capture::DebugFiles;
use tracyd_common::text::printable;
use tracyd_control::{Call, Reply, Stored, Tally};
use tracyd_report::{CrashReport, utc_time};
use tracyd_sys::user::Owner;

use super::connection::ServiceConnection;
use super::manage::user_name;
use super::output::{write_json, write_result};
use super::terminal::say;
use crate::session::crashes::read_source;

/// The list shows this many bytes of a message's first line.
const MAX_MESSAGE: usize = 200;

struct StoredCrash {
    stored: Stored,
    report: CrashReport,
    signature: String,
}

/// The repeats of one fault, in one program of one user.
#[derive(Clone, Copy, Serialize)]
struct Group<'a> {
    /// The id of the latest crash that is stored.
    id: &'a str,
    #[serde(flatten)]
    tally: Tally,
}

#[derive(Serialize)]
struct CrashJson<'a> {
    id: &'a str,
    uid: u32,
    exe: &'a str,
    unit: Option<&'a str>,
    repeats: u64,
    recording: &'a Path,
    #[serde(skip_serializing_if = "Option::is_none")]
    group: Option<Group<'a>>,
    #[serde(flatten)]
    report: &'a CrashReport,
}

pub fn crashes(id: Option<String>, all: bool, json: bool) -> Result<()> {
    let is_list = id.is_none();
    let mut crashes = fetch(id, json || !is_list)?;
    if !is_list {
        let files = DebugFiles::new(Default::default(), Owner::of_command()?);
        for crash in &mut crashes {
            (crash.report).add_source(|frame, module| read_source(&files, frame, module, false));
        }
    }
    let groups = groups(&crashes);
    write_result(Path::new("-"), |out| match (json, is_list) {
        (true, _) => {
            let items = crashes.iter().zip(&groups);
            let items = items.map(|(crash, group)| crash.as_json(is_list.then_some(*group)));
            write_json(out, &Vec::from_iter(items))
        }
        (false, true) => write_list(out, &crashes, &groups, all),
        (false, false) => crashes.iter().try_for_each(|crash| crash.write(out)),
    })
}

/// Returns the crashes, oldest first. A long list takes much memory if it `needs_threads`.
fn fetch(id: Option<String>, needs_threads: bool) -> Result<Vec<StoredCrash>> {
    let is_list = id.is_none();
    let mut connection = ServiceConnection::to_required_service()?;
    connection.call(&Call::Crashes { id }, &[])?;
    let mut crashes = Vec::new();
    while let Some((reply, mut descriptors)) = connection.next()? {
        if let (Reply::Stored(stored), Some(file)) = (reply, descriptors.pop()) {
            let report =
                serde_json::from_reader::<_, CrashReport>(BufReader::new(File::from(file)));
            match report.with_context(|| format!("the report of crash {} is damaged", stored.id)) {
                Ok(mut report) => {
                    // An entry from an earlier release has no signature of its own.
                    let signature = report.signature();
                    if !needs_threads {
                        report.threads = Vec::new();
                    }
                    crashes.push(StoredCrash {
                        stored,
                        report,
                        signature,
                    });
                }
                Err(error) if is_list => say(&format!("warning: {error:#}")),
                Err(error) => return Err(error),
            }
        }
    }
    Ok(crashes)
}

/// Returns the group of each crash.
fn groups(crashes: &[StoredCrash]) -> Vec<Group<'_>> {
    let mut groups = HashMap::<_, Group>::default();
    for crash in crashes {
        let mut group = crash.alone();
        if let Some(earlier) = groups.get(&crash.fault()) {
            group.tally = group.tally.plus(earlier.tally);
        }
        groups.insert(crash.fault(), group);
    }
    crashes.iter().map(|crash| groups[&crash.fault()]).collect()
}

fn write_list(
    out: &mut dyn Write,
    crashes: &[StoredCrash],
    groups: &[Group],
    all: bool,
) -> io::Result<()> {
    if crashes.is_empty() {
        return writeln!(out, "There is no crash that you may see.");
    }
    let row = |id: &str, count: &str, [first, last]: [&str; 2], user: &str, what: &str| {
        format!(
            "{id:<19} {count:>6}  {first:<21} {last:<21} {user:<10} {}",
            printable(what)
        )
    };
    writeln!(
        out,
        "{}",
        row("ID", "COUNT", ["FIRST", "LAST"], "USER", "CRASH")
    )?;
    for (crash, &group) in crashes.iter().zip(groups) {
        let Group { id, tally } = if all { crash.alone() } else { group };
        if id != crash.stored.id {
            continue;
        }
        let mut what = crash.stored.headline.clone();
        if let Some(message) = crash.report.message.as_ref().map(|it| it.sentence()) {
            let line = message.lines().next().unwrap_or_default();
            what += &format!("; {}", &line[..line.floor_char_boundary(MAX_MESSAGE)]);
        }
        let [first, last] = [tally.first_unix_seconds, tally.last_unix_seconds].map(utc_time);
        let user = user_name(crash.stored.uid);
        writeln!(
            out,
            "{}",
            row(id, &tally.count.to_string(), [&first, &last], &user, &what)
        )?;
    }
    Ok(())
}

impl StoredCrash {
    fn fault(&self) -> (u32, &str, &str) {
        (self.stored.uid, &self.stored.exe, &self.signature)
    }

    /// Returns the group of only the crashes that this entry stands for.
    fn alone(&self) -> Group<'_> {
        let (seconds, repeats) = (self.report.unix_seconds(), self.stored.repeats);
        Group {
            id: &self.stored.id,
            tally: (self.stored.tally).unwrap_or(Tally::at(seconds, repeats.saturating_add(1))),
        }
    }

    fn as_json<'a>(&'a self, group: Option<Group<'a>>) -> CrashJson<'a> {
        let Self { stored, report, .. } = self;
        CrashJson {
            id: &stored.id,
            uid: stored.uid,
            exe: &stored.exe,
            unit: stored.unit.as_deref(),
            repeats: stored.repeats,
            recording: &stored.recording,
            group,
            report,
        }
    }

    fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        writeln!(out, "{}", self.report.text())?;
        if let repeats @ 1.. = self.stored.repeats {
            writeln!(out, "{repeats} more crashes were not stored.")?;
        }
        let recording = self.stored.recording.to_string_lossy();
        writeln!(
            out,
            "To see it in Tracy, run: tracyd replay {}",
            printable(&recording)
        )
    }
}

//! The commands that ask the service about its sessions and its crashes.

use std::fs::File;
use std::io::{self, BufReader, Write};
use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Context, Result};
use serde::Serialize;
use tracyd_common::text::printable;
use tracyd_control::{Call, Reply, Status, Stored};
use tracyd_report::CrashReport;
use tracyd_sys::user::{self, Owner};

use super::connection::ServiceConnection;
use super::output::{ReservedFile, write_json, write_result};
use super::terminal::say;

pub fn status(json: bool) -> Result<()> {
    let mut connection = ServiceConnection::to_required_service()?;
    connection.call(&Call::Status {}, &[])?;
    while let Some((reply, _)) = connection.next()? {
        if let Reply::Status(status) = reply {
            write_result(Path::new("-"), |out| {
                if json {
                    write_json(out, &status)
                } else {
                    write_status(out, &status)
                }
            })?;
        }
    }
    Ok(())
}

fn write_status(out: &mut dyn Write, status: &Status) -> io::Result<()> {
    let watching = if status.watching {
        "is applying its rules"
    } else {
        "has no rules"
    };
    writeln!(out, "tracyd {} {watching}.", status.version)?;
    if let Some(address) = status.address {
        writeln!(out, "A viewer on {address} gets your newest session.")?;
    }
    if status.sessions.is_empty() {
        writeln!(out, "There is no session that you may see.")?;
    } else {
        writeln!(
            out,
            "\n{:>4}  {:<10} {:<16} {:>8} {:>10} {:>10} {:>6} {:>7}  NAME",
            "ID", "USER", "ADDRESS", "SECONDS", "SAMPLES", "ZONES", "LOST", "VIEWERS"
        )?;
    }
    for it in &status.sessions {
        let (user, progress, rule) = (
            user_name(it.uid),
            it.progress,
            if it.from_rule { " (rule)" } else { "" },
        );
        write!(
            out,
            "{:>4}  {user:<10} {:<16} {:>8} ",
            it.id,
            it.address.to_string(),
            it.seconds
        )?;
        writeln!(
            out,
            "{:>10} {:>10} {:>6} {:>7}  {}{rule}",
            progress.samples,
            progress.zones,
            progress.lost,
            progress.viewers,
            printable(&it.name)
        )?;
    }
    if !status.saved.is_empty() {
        writeln!(out, "\nSaved by rules:")?;
    }
    for it in &status.saved {
        writeln!(
            out,
            "  {}  {}",
            printable(&it.recording.to_string_lossy()),
            printable(&it.headline)
        )?;
    }
    Ok(())
}

fn user_name(uid: u32) -> String {
    user::user(uid).map_or_else(|| uid.to_string(), |user| user.name)
}

pub fn save(session: u64, path: &Path) -> Result<()> {
    let mut connection = ServiceConnection::to_required_service()?;
    let reserved = ReservedFile::open(Some(path), "", &Owner::of_command()?)?;
    connection.call(&Call::Save { session }, &[reserved.as_fd()])?;
    while connection.next()?.is_some() {}
    reserved.keep();
    say(&format!("saved {}", path.display()));
    Ok(())
}

pub fn detach(session: u64) -> Result<()> {
    let mut connection = ServiceConnection::to_required_service()?;
    connection.call(&Call::Detach { session }, &[])?;
    while connection.next()?.is_some() {}
    Ok(())
}

#[derive(Serialize)]
struct StoredCrash<'a> {
    id: &'a str,
    uid: u32,
    exe: &'a str,
    unit: Option<&'a str>,
    repeats: u64,
    recording: &'a Path,
    #[serde(flatten)]
    report: &'a CrashReport,
}

pub fn crashes(id: Option<String>, json: bool) -> Result<()> {
    let is_list = id.is_none();
    let mut connection = ServiceConnection::to_required_service()?;
    connection.call(&Call::Crashes { id }, &[])?;
    let mut crashes: Vec<(Stored, CrashReport)> = Vec::new();
    while let Some((reply, mut descriptors)) = connection.next()? {
        if let (Reply::Stored(stored), Some(file)) = (reply, descriptors.pop()) {
            let report = serde_json::from_reader(BufReader::new(File::from(file)));
            match report.with_context(|| format!("the report of crash {} is damaged", stored.id)) {
                Ok(report) if is_list && !json => crashes.push((
                    stored,
                    CrashReport {
                        threads: Vec::new(),
                        ..report
                    },
                )),
                Ok(report) => crashes.push((stored, report)),
                Err(error) if is_list => say(&format!("warning: {error:#}")),
                Err(error) => return Err(error),
            }
        }
    }
    write_result(Path::new("-"), |out| match (json, is_list) {
        (true, _) => write_json(out, &crashes.iter().map(as_json).collect::<Vec<_>>()),
        (false, true) => write_list(out, &crashes),
        (false, false) => crashes.iter().try_for_each(|(stored, report)| {
            write!(
                out,
                "{}\n{}",
                report.text(),
                repeats(stored)
                    .map(|it| format!("{it} crashes were not stored.\n"))
                    .unwrap_or_default()
            )?;
            writeln!(
                out,
                "To see it in Tracy, run: tracyd replay {}",
                printable(&stored.recording.to_string_lossy())
            )
        }),
    })
}

fn as_json<'a>((stored, report): &'a (Stored, CrashReport)) -> StoredCrash<'a> {
    let Stored {
        id,
        uid,
        exe,
        unit,
        repeats,
        recording,
        ..
    } = stored;
    StoredCrash {
        id,
        uid: *uid,
        exe,
        unit: unit.as_deref(),
        repeats: *repeats,
        recording,
        report,
    }
}

fn repeats(stored: &Stored) -> Option<String> {
    (stored.repeats > 0).then(|| format!("{} more", stored.repeats))
}

fn write_list(out: &mut dyn Write, crashes: &[(Stored, CrashReport)]) -> io::Result<()> {
    if crashes.is_empty() {
        return writeln!(out, "There is no crash that you may see.");
    }
    writeln!(out, "{:<19} {:<24} {:<10} CRASH", "ID", "TIME", "USER")?;
    for (stored, report) in crashes {
        let repeats = repeats(stored)
            .map(|it| format!(" (and {it})"))
            .unwrap_or_default();
        writeln!(
            out,
            "{:<19} {:<24} {:<10} {}{repeats}",
            stored.id,
            report.time(),
            user_name(stored.uid),
            printable(&stored.headline)
        )?;
    }
    Ok(())
}

//! The commands that ask the service about its sessions.

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::Path;

use anyhow::Result;
use tracyd_common::text::printable;
use tracyd_control::{Call, Reply, Status};
use tracyd_sys::clock::wall_clock_error_ns;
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
    let watching = if status.watching || status.sessions.iter().any(|it| it.from_rule) {
        "is applying its rules"
    } else {
        "has no rules"
    };
    writeln!(out, "tracyd {} {watching}.", status.version)?;
    if let Some(address) = status.address {
        writeln!(out, "A viewer on {address} gets your newest session.")?;
    }
    if let Some(it) = status.export {
        writeln!(
            out,
            "Profiles over OTLP: {} delivered, {} queued, {} dropped, {} rejected.",
            it.delivered, it.queued, it.dropped, it.rejected
        )?;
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

pub fn user_name(uid: u32) -> String {
    user::user(uid).map_or_else(|| uid.to_string(), |user| user.name)
}

pub fn save(session: u64, path: &Path) -> Result<()> {
    let mut connection = ServiceConnection::to_required_service()?;
    let reserved = ReservedFile::open(Some(path), "", &Owner::of_command()?)?;
    connection.call(
        &Call::Save {
            session,
            clock_error_ns: wall_clock_error_ns(),
        },
        &[reserved.as_fd()],
    )?;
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

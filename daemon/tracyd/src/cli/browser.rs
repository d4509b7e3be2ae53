//! `report --open`, which writes a page and shows it in the user's browser.

use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{self, Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, bail};
use tracyd_report::HtmlPage;
use tracyd_sys::user::{Environment, Owner};

use super::output::{ReservedFile, free_names};
use super::program_files::find_program;
use super::terminal::say;

const OPENERS: [&str; 2] = ["xdg-open", "sensible-browser"];
/// An opener that has not failed by now is taken to be the browser itself, and is left running.
const START_TIME: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(10);

/// Under sudo, this process is the user's from then on.
pub fn open(page: &HtmlPage, recording: &Path) -> Result<()> {
    let path = save(page, recording)?;
    say(&format!("wrote {}", path.display()));
    let environment = Owner::of_command()?
        .assume()
        .context("cannot become the user who typed sudo")?;
    let opened = browse(&path::absolute(&path)?, &environment);
    opened.with_context(|| {
        format!(
            "cannot open a browser; open {} yourself, or name one in BROWSER",
            path.display()
        )
    })
}

/// The page goes in the current directory, since a sandboxed browser cannot read a temporary one.
/// It replaces no file, and an earlier copy of itself is used again.
fn save(page: &HtmlPage, recording: &Path) -> Result<PathBuf> {
    let mut bytes = Vec::new();
    page.write(&mut bytes)?;
    let name = recording.file_stem().unwrap_or_default().to_string_lossy();
    for path in free_names(&name, "html") {
        match fs::symlink_metadata(&path) {
            Ok(file)
                if file.is_file()
                    && file.len() == bytes.len() as u64
                    && fs::read(&path).is_ok_and(|it| it == bytes) =>
            {
                return Ok(path);
            }
            Ok(_) => {}
            Err(_) => {
                return write_private(&path, &bytes).map(|()| path).context(
                    "--open writes in the current directory, and `tracyd export` writes anywhere",
                );
            }
        }
    }
    unreachable!("no directory has that many files")
}

/// The user has not chosen this place, so the page is as private as a recording.
fn write_private(path: &Path, bytes: &[u8]) -> Result<()> {
    let (mut file, _) = ReservedFile::open(Some(path), "", &Owner::of_command()?)?.commit()?;
    Ok(file.write_all(bytes)?)
}

fn browse(page: &Path, environment: &Environment) -> Result<()> {
    // By convention, BROWSER is a list of commands in which %s may stand for the page.
    let chosen = environment
        .get(OsStr::new("BROWSER"))
        .map(|it| it.as_bytes())
        .unwrap_or_default();
    let commands = chosen
        .split(|&it| it == b':')
        .chain(OPENERS.map(str::as_bytes));
    let found = commands.filter_map(shlex::bytes::split).find_map(|words| {
        let mut words = words
            .into_iter()
            .map(|it| OsStr::from_bytes(&it).to_owned());
        Some((
            find_program(&words.next()?, environment)?,
            words.filter(|it| it != "%s").collect::<Vec<OsString>>(),
        ))
    });
    let (program, arguments) = found.context("xdg-open is not installed")?;
    let mut command = Command::new(&program);
    command
        .args(arguments)
        .arg(page)
        .env_clear()
        .envs(environment)
        .process_group(0);
    let mut child = command
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()?;
    let began = Instant::now();
    while began.elapsed() < START_TIME {
        match child.try_wait()? {
            Some(status) if status.success() => break,
            Some(status) => bail!("{} ended with {status}", program.display()),
            None => thread::sleep(POLL),
        }
    }
    Ok(())
}

//! Makes a `.tracy` file by replaying a recording to Tracy's capture tool, since only Tracy knows that format.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use nix::libc::{O_NOFOLLOW, O_NONBLOCK};
use tracyd_recording::Recording;
use tracyd_sys::user::Owner;
use tracyd_tracy_server::{Options, Server};

use super::output::write_result;
use super::program_files::find_program;
use super::terminal::say;
use crate::session::viewers::root_and;

/// These are its names in Tracy's own build, and in the Python package `iree-base-runtime`.
const TOOLS: [&str; 2] = ["tracy-capture", "iree-tracy-capture"];

pub fn export(recording: &Recording, output: &Path) -> Result<()> {
    let owner = Owner::of_command()?;
    let environment = owner.environment();
    let tool = TOOLS.iter().find_map(|it| find_program(OsStr::new(it), &environment)).context(
        "a .tracy file takes Tracy's capture tool, and tracy-capture is not on the PATH; build it from the folder `capture` \
         of Tracy's source, or export to .html, which needs only a browser",
    )?;

    let listener =
        TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("cannot listen on loopback")?;
    let port = listener.local_addr()?.port().to_string();
    // The file is for passing on, so it gets no source text but the recording's own.
    let options = Options {
        allows: root_and(&owner),
        sources: Arc::new(|_| None),
        notify: Arc::new(say),
        announce: false,
        awaited_clients: Arc::default(),
    };
    let _server = Server::start(listener, recording.clone(), options)
        .context("cannot serve the recording")?;

    let directory = tempfile::tempdir().context("cannot make a temporary directory")?;
    owner.give(&File::open(directory.path())?)?;
    let saved = directory.path().join("capture.tracy");
    let mut command = Command::new(&tool);
    command
        .args(["-a", "127.0.0.1", "-p", &port, "-o"])
        .arg(&saved)
        .env_clear()
        .envs(environment);
    if let Some(account) = owner.other() {
        command.uid(account.uid).gid(account.gid);
    }
    let tool = tool.display();
    let ended = command
        .stdin(Stdio::null())
        .output()
        .with_context(|| format!("cannot run {tool}"))?;

    // The tool exits with 0 after most failures, and only its text tells.
    let text = String::from_utf8_lossy(&[ended.stdout, ended.stderr].concat()).into_owned();
    let last_line = text
        .lines()
        .rfind(|it| !it.trim().is_empty())
        .unwrap_or_default();
    let problem = text
        .lines()
        .find(|it| it.contains("Instrumentation failure"));
    let file = owner.with_own_rights(|| {
        File::options()
            .read(true)
            .custom_flags(O_NOFOLLOW | O_NONBLOCK)
            .open(&saved)
    });
    ensure!(
        ended.status.success() && problem.is_none() && file.is_ok(),
        "{tool} saved no whole file ({}): {}",
        ended.status,
        problem.unwrap_or(last_line).trim()
    );
    write_result(output, |out| io::copy(&mut file?, out).map(drop))
}

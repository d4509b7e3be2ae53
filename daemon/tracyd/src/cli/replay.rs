//! `replay`, which serves a recording to Tracy viewers.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use tracyd_capture::{DebugFiles, Restorer};
use tracyd_sys::user::Owner;

use super::listen::Port;
use super::read::with_recording;
use super::signals::StopSignals;
use super::terminal::{Terminal, say};
use crate::session::viewers::{root_and, serve_viewers};

/// A viewer asks for a function's code only once, so none is served before the binaries are read. A
/// hung mount or a slow download holds that up no longer than this. The user then gets a notice,
/// and viewers that connect later get the rest.
const MAX_RESTORE: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(5);

pub fn replay(path: &Path, directories: &[PathBuf], address: Option<SocketAddr>) -> Result<()> {
    let signals = StopSignals::catch()?;
    let owner = Owner::of_command()?;
    let audience = root_and(&owner);
    let files = DebugFiles::new(
        super::debug_options::of_command(directories, &owner)?,
        owner,
    );
    with_recording(path, |recording| {
        let restorer = Restorer::new(recording.clone(), files);
        let (running, began) = (restorer.clone(), Instant::now());
        let restoring = thread::Builder::new().spawn(move || tell_missing(&running.run()))?;
        while !restoring.is_finished() && began.elapsed() < MAX_RESTORE {
            if signals.wait(POLL).is_some() {
                return Ok(());
            }
        }
        let port = Port::open(address, false)?;
        let _server = serve_viewers(
            port.listener,
            recording,
            move |path| restorer.read_source(path),
            audience,
            Arc::new(Terminal),
            Arc::default(),
        )?;
        port.address.announce();
        if !restoring.is_finished() {
            say("still reading binaries; if the symbol view lacks a function, connect again later");
        }
        say("press Ctrl-C to stop");
        while signals.wait(Duration::MAX).is_none() {}
        Ok(())
    })
}

fn tell_missing(binaries: &[Arc<str>]) {
    let which = match binaries {
        [] => return,
        [only] => only.to_string(),
        [first, rest @ ..] => format!("{first} and {} more", rest.len()),
    };
    say(&format!(
        "the symbol view lacks the code of {which}: no file here has the recorded build id; \
         name a copy's directory with --debug-dir, or record with --embed-source"
    ));
}

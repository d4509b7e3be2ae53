//! Runs graphical programs without a screen.

use std::path::PathBuf;

use tracyd_test_support::{Process, Sandbox, Session};

use super::profile::{text, tracyd};

/// An X server in the sandbox's own network namespace, and its display.
pub fn x_server(sandbox: &Sandbox) -> (Process, String) {
    let options = "-displayfd 1 -nolisten unix -nolock -screen 0 320x240x24";
    let server = Process::spawn(sandbox.command("Xvfb").args(options.split(' ')));
    let display = format!(":{}", server.wait_for_stdout(""));
    (server, display)
}

pub fn run_on(display: &str, sandbox: &Sandbox, program: &[&str]) -> Session {
    let recording: PathBuf = sandbox.path("frames.tracyd");
    let mut command = tracyd(sandbox).command(&["run", "-o", text(&recording), "--"]);
    Session::start(command.args(program).env("DISPLAY", display), recording)
}

//! Runs the `tracyd` binary, and parses what it prints.

use std::fs;
use std::net::SocketAddr;
use std::ops::{Deref, DerefMut};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use serde_json::Value;

use crate::timing::wait_for;
use crate::{Output, Process, Sandbox};

/// Runs commands of one `tracyd` binary in a sandbox.
pub struct Tracyd<'a> {
    binary: PathBuf,
    sandbox: &'a Sandbox,
    files: AtomicU32,
}

impl<'a> Tracyd<'a> {
    pub fn new(binary: impl Into<PathBuf>, sandbox: &'a Sandbox) -> Self {
        Self {
            binary: binary.into(),
            sandbox,
            files: AtomicU32::new(0),
        }
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = self.sandbox.command(&self.binary);
        command.args(args);
        command
    }

    /// Runs any command line to its end, whatever its status.
    #[track_caller]
    pub fn output(&self, args: &[&str]) -> Output {
        Process::spawn(&mut self.command(args)).wait()
    }

    /// Starts `tracyd run -o FILE OPTIONS -- PROGRAM ARGS`.
    #[track_caller]
    pub fn run(&self, options: &[&str], program: impl AsRef<Path>, args: &[&str]) -> Session {
        let (mut command, recording) = self.record("run", options);
        command.arg("--").arg(program.as_ref()).args(args);
        Session::start(&mut command, recording)
    }

    /// Starts `tracyd attach -o FILE OPTIONS PIDS`.
    #[track_caller]
    pub fn attach(&self, options: &[&str], pids: &[u32]) -> Session {
        let (mut command, recording) = self.record("attach", options);
        command.args(pids.iter().map(u32::to_string));
        Session::start(&mut command, recording)
    }

    #[track_caller]
    pub fn replay(&self, recording: &Path) -> Session {
        Session::start(self.command(&["replay"]).arg(recording), recording.into())
    }

    /// The result of `report --json`.
    #[track_caller]
    pub fn report(&self, recording: &Path) -> Value {
        let output = Process::spawn(self.command(&["report", "--json"]).arg(recording)).success();
        serde_json::from_str(&output.stdout).unwrap()
    }

    /// The result of `export --format folded`.
    #[track_caller]
    pub fn folded(&self, recording: &Path) -> Vec<FoldedStack> {
        let path = self.new_file("folded");
        let mut command = self.command(&["export", "--format", "folded", "-o"]);
        Process::spawn(command.arg(&path).arg(recording)).success();
        let text = fs::read_to_string(path).unwrap();
        text.lines().map(FoldedStack::parse).collect()
    }

    fn record(&self, verb: &str, options: &[&str]) -> (Command, PathBuf) {
        let recording = self.new_file("tracyd");
        let mut command = self.command(&[verb, "-o"]);
        command.arg(&recording).args(options);
        (command, recording)
    }

    fn new_file(&self, extension: &str) -> PathBuf {
        let number = self.files.fetch_add(1, Ordering::Relaxed);
        self.sandbox.path(&format!("{number}.{extension}"))
    }
}

/// A running `tracyd` that has opened its viewer port.
pub struct Session {
    pub address: SocketAddr,
    pub recording: PathBuf,
    process: Process,
}

impl Session {
    #[track_caller]
    pub fn start(command: &mut Command, recording: PathBuf) -> Self {
        let process = Process::spawn(command);
        let rest = process.wait_for_stderr("tracyd: viewers can connect to ");
        // The file gets its header a moment later.
        wait_for("the file's header", || {
            let is_empty = fs::metadata(&recording).is_ok_and(|it| it.is_file() && it.len() == 0);
            (!is_empty || !process.is_running()).then_some(())
        });
        let address = rest.split_whitespace().next().and_then(|a| a.parse().ok());
        Self {
            address: address.unwrap_or_else(|| panic!("no address in {rest:?}")),
            recording,
            process,
        }
    }

    /// Waits for an exit with status 0, and returns the recording.
    #[track_caller]
    pub fn finish(&self) -> PathBuf {
        self.success();
        self.recording.clone()
    }
}

impl Deref for Session {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Session {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}

/// One line of `export --format folded`: a stack and its count.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FoldedStack {
    pub thread: String,
    /// Empty unless another process has a thread of that name.
    pub process: String,
    /// Outermost first.
    pub frames: Vec<String>,
    pub count: u64,
}

impl FoldedStack {
    pub fn has(&self, function: &str) -> bool {
        self.frames.iter().any(|frame| frame == function)
    }

    pub fn parse(line: &str) -> Self {
        let (stack, count) = line.rsplit_once(' ').expect("a count ends each line");
        let mut names = stack.split(';').map(String::from);
        let root = names.next().unwrap();
        let with_process = root.strip_suffix(')').and_then(|it| it.rsplit_once(" ("));
        let (thread, process) = with_process.unwrap_or((&root, ""));
        Self {
            thread: thread.into(),
            process: process.into(),
            frames: names.collect(),
            count: count.parse().unwrap(),
        }
    }
}

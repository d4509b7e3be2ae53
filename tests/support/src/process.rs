//! Child processes that cannot outlive their test.

use std::io::Write;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;
use std::{fmt, fs};

use nix::sys::signal::{Signal, kill, killpg};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::Pid;
use tempfile::NamedTempFile;

use crate::timing::{DEADLINE, poll};

/// A child that leads its own process group. Dropping it kills the group.
///
/// Its input is a pipe that stays open until [`close_stdin`](Self::close_stdin). Its output goes
/// to files, so it never blocks on a test that is busy elsewhere.
pub struct Process {
    child: Child,
    label: String,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Process {
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        let log = || tempfile::Builder::new().append(true).tempfile().unwrap();
        let (stdout, stderr) = (log(), log());
        let arguments: Vec<_> = command.get_args().collect();
        let label = format!("{:?} {arguments:?}", command.get_program());
        let child = command
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(stdout.as_file().try_clone().unwrap())
            .stderr(stderr.as_file().try_clone().unwrap())
            .spawn()
            .unwrap_or_else(|error| panic!("cannot start {label}: {error}"));
        Self {
            child,
            label,
            stdout,
            stderr,
        }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn stdout(&self) -> String {
        text(&self.stdout)
    }

    pub fn stderr(&self) -> String {
        text(&self.stderr)
    }

    /// Waits for a whole line of stdout that contains `marker`, and returns what follows it there.
    #[track_caller]
    pub fn wait_for_stdout(&self, marker: &str) -> String {
        self.wait_for_line(&self.stdout, marker)
    }

    /// Waits for a whole line of stderr that contains `marker`, and returns what follows it there.
    #[track_caller]
    pub fn wait_for_stderr(&self, marker: &str) -> String {
        self.wait_for_line(&self.stderr, marker)
    }

    pub fn send_line(&self, line: &str) {
        let mut stdin = self.child.stdin.as_ref().expect("stdin was closed");
        stdin.write_all(format!("{line}\n").as_bytes()).unwrap();
    }

    pub fn close_stdin(&mut self) {
        self.child.stdin = None;
    }

    pub fn signal(&self, signal: Signal) {
        kill(self.id(), signal).unwrap();
    }

    /// Sends SIGINT to the whole group, as Ctrl-C on a terminal does.
    pub fn interrupt(&self) {
        killpg(self.id(), Signal::SIGINT).unwrap();
    }

    pub fn is_running(&self) -> bool {
        self.status().is_none()
    }

    #[track_caller]
    pub fn wait(&self) -> Output {
        self.wait_within(DEADLINE)
    }

    #[track_caller]
    pub fn wait_within(&self, limit: Duration) -> Output {
        let Some(status) = poll(limit, || self.status()) else {
            panic!("still running after {limit:?}: {self}");
        };
        Output {
            status,
            stdout: self.stdout(),
            stderr: self.stderr(),
        }
    }

    /// Waits for the exit, which must have status 0.
    #[track_caller]
    pub fn success(&self) -> Output {
        let output = self.wait();
        assert!(output.status.success(), "{}: {self}", output.status);
        output
    }

    #[track_caller]
    fn wait_for_line(&self, log: &NamedTempFile, marker: &str) -> String {
        let outcome = poll(DEADLINE, || {
            let ended = !self.is_running();
            let rest = text(log)
                .split_inclusive('\n')
                .find_map(|line| Some(line.strip_suffix('\n')?.split_once(marker)?.1.to_owned()));
            (ended || rest.is_some()).then_some(rest)
        });
        match outcome.flatten() {
            Some(rest) => rest,
            None => panic!("no line with {marker:?} from {self}"),
        }
    }

    /// Leaves the child unreaped, so that its id cannot be reused before the drop signals it.
    fn status(&self) -> Option<ExitStatus> {
        let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
        let raw = match waitid(Id::Pid(self.id()), flags).unwrap() {
            WaitStatus::Exited(_, code) => code << 8,
            WaitStatus::Signaled(_, signal, core) => signal as i32 | i32::from(core) << 7,
            _ => return None,
        };
        Some(ExitStatus::from_raw(raw))
    }

    fn id(&self) -> Pid {
        Pid::from_raw(self.pid() as i32)
    }
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (label, stdout, stderr) = (&self.label, self.stdout(), self.stderr());
        write!(f, "{label}\n--- stdout\n{stdout}--- stderr\n{stderr}")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{self}");
        }
        // These fail only when nothing is left to kill.
        let _ = killpg(self.id(), Signal::SIGKILL);
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// The status and output of a process that has ended.
#[derive(Debug)]
pub struct Output {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

fn text(log: &NamedTempFile) -> String {
    String::from_utf8_lossy(&fs::read(log).unwrap()).into_owned()
}

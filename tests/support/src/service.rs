//! `tracyd serve` in a pid namespace of its own, where its rules see only the test's processes.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::timing::wait_for;
use crate::{Output, Process, Sandbox, Session};

/// The shell is the namespace's init, and outlives the service.
const START: &str = r#""$0" serve "$@" --config tracyd.toml --state-dir state & echo "service $!"; wait $!
    echo "status $?"; while :; do sleep 1000; done"#;

/// A running `tracyd serve`, and a way to start programs in its namespaces.
pub struct Service<'a> {
    sandbox: &'a Sandbox,
    /// A copy that every user may run.
    pub binary: PathBuf,
    /// The service's log is on this process's stderr.
    pub process: Process,
    /// This id is valid outside the service's pid namespace.
    init: u32,
}

impl<'a> Service<'a> {
    #[track_caller]
    pub fn start(binary: impl AsRef<Path>, sandbox: &'a Sandbox, config: &str) -> Self {
        Self::start_with(binary, sandbox, config, &[])
    }

    /// Starts it with further options of `serve`.
    #[track_caller]
    pub fn start_with(
        binary: impl AsRef<Path>,
        sandbox: &'a Sandbox,
        config: &str,
        options: &[&str],
    ) -> Self {
        Self::launch(binary, sandbox, config, options, &[])
    }

    /// Starts it with these environment variables.
    #[track_caller]
    pub fn start_in(
        binary: impl AsRef<Path>,
        sandbox: &'a Sandbox,
        config: &str,
        environment: &[(&str, &str)],
    ) -> Self {
        Self::launch(binary, sandbox, config, &[], environment)
    }

    #[track_caller]
    fn launch(
        binary: impl AsRef<Path>,
        sandbox: &'a Sandbox,
        config: &str,
        options: &[&str],
        environment: &[(&str, &str)],
    ) -> Self {
        let binary = sandbox.copy(binary.as_ref());
        fs::write(sandbox.path("tracyd.toml"), config).unwrap();
        let mut command = sandbox.command("unshare");
        command
            .args(["--pid", "--mount-proc", "--kill-child", "sh", "-c", START])
            .arg(&binary)
            .args(options)
            .envs(environment.iter().copied());
        let process = Process::spawn(command.env_remove("JOURNAL_STREAM"));
        process.wait_for_stderr("tracyd: ready");
        let init = first_child(process.pid());
        Self {
            sandbox,
            binary,
            process,
            init,
        }
    }

    /// Runs beside the service, as the user and group `id`.
    pub fn command(&self, id: u32, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.sandbox.command("nsenter");
        command.args(["--pid", "--mount", &format!("--target={}", self.init)]);
        command.args([format!("--setuid={id}"), format!("--setgid={id}")]);
        // A directory that was entered outside would lie in the wrong mount namespace.
        command
            .args(["--", "env", "-C"])
            .arg(self.sandbox.dir())
            .arg(program);
        command
    }

    /// Starts a program, and returns its id inside the namespace too.
    #[track_caller]
    pub fn spawn(&self, id: u32, program: impl AsRef<OsStr>, args: &[&str]) -> (Process, String) {
        let mut command = self.command(id, "sh");
        let process = Process::spawn(
            command
                .args(["-c", r#"echo "pid $$"; exec "$0" "$@""#])
                .arg(program)
                .args(args),
        );
        let pid = process.wait_for_stdout("pid ");
        (process, pid)
    }

    /// Runs a shell script to its end, as root.
    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        Process::spawn(self.command(0, "sh").args(["-ec", script]))
            .success()
            .stdout
    }

    #[track_caller]
    pub fn tracyd(&self, id: u32, args: &[&str]) -> Output {
        Process::spawn(self.command(id, &self.binary).args(args)).wait()
    }

    #[track_caller]
    pub fn json(&self, id: u32, args: &[&str]) -> Value {
        let output =
            Process::spawn(self.command(id, &self.binary).args(args).arg("--json")).success();
        serde_json::from_str(&output.stdout).unwrap()
    }

    /// Starts `tracyd VERB -o FILE ARGS`.
    #[track_caller]
    pub fn record(&self, id: u32, verb: &str, file: &str, args: &[&str]) -> Session {
        Session::start(
            self.command(id, &self.binary)
                .args([verb, "-o", file])
                .args(args),
            self.sandbox.path(file),
        )
    }

    /// Waits until the user sees this many crashes.
    #[track_caller]
    pub fn crashes(&self, id: u32, count: usize) -> Vec<Value> {
        wait_for("crashes", || {
            self.json(id, &["crashes"])
                .as_array()
                .filter(|all| all.len() >= count)
                .cloned()
        })
    }

    pub fn sessions(&self, id: u32) -> Vec<Value> {
        self.json(id, &["status"])["sessions"]
            .as_array()
            .unwrap()
            .clone()
    }

    /// The service's id outside its pid namespace.
    pub fn pid(&self) -> u32 {
        first_child(self.init)
    }

    pub fn signal(&self, name: &str) {
        self.shell(&format!(
            "kill -{name} {}",
            self.process.wait_for_stdout("service ")
        ));
    }

    /// Ends the service as systemd does, and waits for its exit with status 0.
    #[track_caller]
    pub fn stop(&self) {
        self.signal("TERM");
        assert_eq!(self.process.wait_for_stdout("status "), "0");
    }
}

fn first_child(pid: u32) -> u32 {
    let children = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap();
    children.split(' ').next().unwrap().parse().unwrap()
}

//! A private network and a scratch directory for one test.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::marker::PhantomData;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{panic, thread};

use nix::sched::{CloneFlags, setns, unshare};
use tempfile::TempDir;

use crate::Process;

/// The host's network namespace, which is opened before any thread leaves it.
static HOST_NETWORK: LazyLock<File> =
    LazyLock::new(|| File::open("/proc/thread-self/ns/net").unwrap());

/// A scratch directory and a network namespace for one test.
///
/// While it lives, the thread that made it and all that this thread starts see only a loopback
/// interface of their own. Port 8086 is free there, and no broadcast leaves.
pub struct Sandbox {
    dir: TempDir,
    bound_to_thread: PhantomData<std::sync::MutexGuard<'static, ()>>,
}

impl Sandbox {
    pub fn enter() -> Self {
        LazyLock::force(&HOST_NETWORK);
        unshare(CloneFlags::CLONE_NEWNET).expect("these tests need root: run `make test`");
        Process::spawn(Command::new("ip").args(["link", "set", "lo", "up"])).success();

        let dir = TempDir::with_prefix("tracyd-test-").unwrap();
        // Some tests run programs as other users.
        fs::set_permissions(dir.path(), Permissions::from_mode(0o1777)).unwrap();
        Self {
            dir,
            bound_to_thread: PhantomData,
        }
    }

    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir().join(name)
    }

    /// Copies a program into the scratch directory, for a test that changes or deletes it.
    pub fn copy(&self, program: &Path) -> PathBuf {
        // A file written by this process would be open in every child that another test is just
        // forking, and executing it would fail with ETXTBSY.
        Process::spawn(Command::new("cp").arg(program).arg(self.dir())).success();
        self.dir().join(program.file_name().unwrap())
    }

    /// A command that runs in the scratch directory, as plain root, away from any real service.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command
            .current_dir(self.dir())
            .env("TRACYD_SOCKET", self.path("control.sock"))
            // Virtual machines often hide the flag, and a stock client then refuses to start.
            .env("TRACY_NO_INVARIANT_CHECK", "1")
            // Under root, a stock client would trace these for the whole machine.
            .env("TRACY_NO_CONTEXT_SWITCH", "1")
            .env("TRACY_NO_VSYNC_CAPTURE", "1");
        for name in [
            "SUDO_UID",
            "SUDO_GID",
            "SUDO_USER",
            "TRACYD_LOG",
            "DEBUGINFOD_URLS",
            "DEBUGINFOD_CACHE_PATH",
        ] {
            command.env_remove(name);
        }
        for (name, _) in
            std::env::vars_os().filter(|it| it.0.as_encoded_bytes().starts_with(b"OTEL_"))
        {
            command.env_remove(name);
        }
        command
    }

    #[track_caller]
    pub fn spawn(&self, program: impl AsRef<OsStr>, args: &[&str]) -> Process {
        Process::spawn(self.command(program).args(args))
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        // With one test thread, the next test runs on this one.
        setns(&*HOST_NETWORK, CloneFlags::CLONE_NEWNET).unwrap();
    }
}

/// Runs `work` where it can reach package registries, even from inside a sandbox.
pub(crate) fn on_host_network(work: impl FnOnce() + Send) {
    let Some(host) = LazyLock::get(&HOST_NETWORK) else {
        return work();
    };
    thread::scope(|scope| {
        let worker = scope.spawn(|| {
            setns(host, CloneFlags::CLONE_NEWNET).unwrap();
            work();
        });
        worker.join().unwrap_or_else(|e| panic::resume_unwind(e));
    });
}

//! Checks the uprobes that an ordinary user's session asks for.
//!
//! A uprobe stays with its process through an exec, also of a setuid program. A breakpoint inside an
//! instruction would change what that program does, and the user chooses the offsets, if only by a
//! forged debug file. So a worker of another user, which sees nothing but the probed file, has to
//! agree to each one.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::process::Child;
use std::sync::Mutex;
use std::time::Duration;

use nix::sys::statfs::{FUSE_SUPER_MAGIC, fstatfs};
use tracyd_broker::UprobeSite;
use tracyd_control::worker::{Role, WorkerConfig};
use tracyd_sys::credentials::Account;
use tracyd_sys::fs_timeout::FsTimeout;
use tracyd_sys::ipc;

const NOBODY: u32 = 65534;
const MEMORY_LIMIT: u64 = 1 << 30;
/// A check that takes longer counts as a refusal.
const TIMEOUT: Duration = Duration::from_secs(10);
/// Past this many, the sites that have passed are forgotten, and checked again when they are needed.
const MAX_REMEMBERED: usize = 1 << 17;

/// Starts a process that waits for its [`WorkerConfig`] on the returned socket.
pub type SpawnWorker = Box<dyn Fn() -> anyhow::Result<(Child, UnixStream)> + Send + Sync>;

/// A file's device and inode, and the time of its last change.
type FileKey = (u64, u64, i64, i64);

/// The checks for one session.
pub struct ProbeCheck {
    spawn: SpawnWorker,
    passed: Mutex<HashSet<(FileKey, UprobeSite)>>,
    timeout: FsTimeout<()>,
}

impl ProbeCheck {
    pub fn new(spawn: SpawnWorker) -> Self {
        Self {
            spawn,
            passed: Mutex::default(),
            timeout: FsTimeout::default(),
        }
    }

    pub fn check(&self, file: &File, sites: &[UprobeSite]) -> io::Result<()> {
        let own = file.try_clone()?;
        let key = self.timeout.wait_for((), TIMEOUT, move || identify(&own))?;
        let mut passed = self.passed.lock().unwrap();
        let new = sites.iter().filter(|&&site| !passed.contains(&(key, site)));
        let new = Vec::from_iter(new.map(|&UprobeSite(offset, semaphore)| (offset, semaphore)));
        if new.is_empty() {
            return Ok(());
        }
        if !self.ask_worker(file, new)? {
            return Err(io::Error::other(
                "the file's own tables do not show that each probe begins an instruction; check its \
                 debug file, or use sudo",
            ));
        }
        if passed.len() >= MAX_REMEMBERED {
            passed.clear();
        }
        passed.extend(sites.iter().map(|&site| (key, site)));
        Ok(())
    }

    fn ask_worker(&self, file: &File, sites: Vec<(u64, u64)>) -> io::Result<bool> {
        let (mut child, mut socket) = (self.spawn)().map_err(io::Error::other)?;
        let config = WorkerConfig {
            account: Account {
                uid: NOBODY,
                gid: NOBODY,
                groups: Vec::new(),
            },
            memory_limit: MEMORY_LIMIT,
            role: Role::ProbeCheck { sites },
        };
        let mut ask = || {
            let (channel, mut answer) = (ipc::channel(socket.try_clone()?).0, [0]);
            channel.set_timeout(Some(TIMEOUT))?;
            socket.set_read_timeout(Some(TIMEOUT))?;
            channel.send_with(&config, &[file.as_fd()])?;
            socket.read_exact(&mut answer).map(|()| answer == [1])
        };
        let answer = ask();
        // It has exited, unless it has taken too long.
        let _ = child.kill();
        child.wait()?;
        answer.map_err(|error| {
            io::Error::other(format!("the check of the probes has failed: {error}"))
        })
    }
}

fn identify(file: &File) -> io::Result<FileKey> {
    // The kernel reads the file while no process on the host can fork.
    if fstatfs(file)?.filesystem_type() == FUSE_SUPER_MAGIC {
        return Err(io::Error::other(
            "it is on a FUSE mount, which only root may probe; use sudo",
        ));
    }
    let metadata = file.metadata()?;
    Ok((
        metadata.dev(),
        metadata.ino(),
        metadata.ctime(),
        metadata.ctime_nsec(),
    ))
}

//! Checks the uprobes that a rule's or an ordinary user's session asks for.
//!
//! A uprobe stays with its process through an exec, also of a setuid program. A breakpoint inside an
//! instruction would change what that program does, and the user chooses the offsets, if only by a
//! forged debug file. So a worker of another user, which sees nothing but the probed file, has to
//! agree to each one.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::process::Child;
use std::sync::Mutex;
use std::time::Duration;

use nix::sys::statfs::{
    BTRFS_SUPER_MAGIC, EXT4_SUPER_MAGIC, FUSE_SUPER_MAGIC, FsType, OVERLAYFS_SUPER_MAGIC,
    XFS_SUPER_MAGIC, fstatfs,
};
use tracyd_broker::UprobeSite;
use tracyd_control::worker::{Role, WorkerConfig};
use tracyd_sys::credentials::Account;
use tracyd_sys::fs_timeout::FsTimeout;
use tracyd_sys::ipc;

const MEMORY_LIMIT: u64 = 1 << 30;
/// A check that takes longer counts as a refusal.
const TIMEOUT: Duration = Duration::from_secs(10);
/// Past this many, the verdicts are forgotten, and sites are checked again.
const MAX_REMEMBERED: usize = 1 << 17;

/// Starts a process that waits for its [`WorkerConfig`] on the returned socket.
pub type SpawnWorker = Box<dyn Fn() -> anyhow::Result<(Child, UnixStream)> + Send + Sync>;

/// Whether a worker may have uprobes attached.
#[derive(Clone, Copy, PartialEq)]
pub enum UprobeAccess {
    Denied,
    /// Each site has to pass a [`ProbeCheck`].
    Checked,
    /// The caller may write to any process anyway.
    Unchecked,
}

/// What the file system says about a file.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct FileFacts {
    file_system: i64,
    device: u64,
    inode: u64,
    changed: (i64, i64),
    owner: u32,
}

/// The checks for one session.
pub struct ProbeCheck {
    spawn: SpawnWorker,
    /// The session's user. No program with more rights runs the code in that user's files.
    uid: u32,
    /// Whether each site that has been checked may be probed.
    verdicts: Mutex<HashMap<(FileFacts, UprobeSite), bool>>,
    timeout: FsTimeout<()>,
}

impl ProbeCheck {
    pub fn new(spawn: SpawnWorker, uid: u32) -> Self {
        Self {
            spawn,
            uid,
            verdicts: Mutex::default(),
            timeout: FsTimeout::default(),
        }
    }

    pub fn check(&self, file: &File, sites: &[UprobeSite]) -> io::Result<()> {
        let own = file.try_clone()?;
        let facts = self
            .timeout
            .wait_for((), TIMEOUT, move || FileFacts::of(&own))?;
        let mut verdicts = self.verdicts.lock().unwrap();
        let known = |&site: &UprobeSite| verdicts.get(&(facts, site)).copied();
        let (is_refused, new) = (
            sites.iter().any(|site| known(site) == Some(false)),
            Vec::from_iter(sites.iter().copied().filter(|site| known(site).is_none())),
        );
        let is_safe = !is_refused && (new.is_empty() || self.ask_worker(file, facts, &new)?);
        if verdicts.len() >= MAX_REMEMBERED {
            verdicts.clear();
        }
        if !is_safe || facts.are_reliable() {
            verdicts.extend(new.into_iter().map(|site| ((facts, site), is_safe)));
        }
        is_safe.then_some(()).ok_or_else(|| {
            io::Error::other(
                "the service cannot tell from the file alone that each probe is safe; check its debug \
                 file, or run tracyd with sudo",
            )
        })
    }

    fn ask_worker(&self, file: &File, facts: FileFacts, sites: &[UprobeSite]) -> io::Result<bool> {
        let (mut child, mut socket) = (self.spawn)().map_err(io::Error::other)?;
        let config = WorkerConfig {
            account: Account::NOBODY,
            memory_limit: MEMORY_LIMIT,
            role: Role::ProbeCheck {
                sites: sites
                    .iter()
                    .map(|&UprobeSite(offset, semaphore)| (offset, semaphore))
                    .collect(),
                is_users_own: facts.owner == self.uid
                    && self.uid != 0
                    && facts.file_system != OVERLAYFS_SUPER_MAGIC.0,
            },
        };
        let mut ask = || {
            let (channel, mut answer) = (ipc::channel(socket.try_clone()?).0, [0]);
            channel.set_timeout(Some(TIMEOUT))?;
            socket.set_read_timeout(Some(TIMEOUT))?;
            channel.send_with(&config, &[file.as_fd()])?;
            socket.read_exact(&mut answer).map(|()| answer == [1])
        };
        let answer = ask();
        // It has exited, unless it has taken too long. On a hung mount it may never end.
        let _ = child.kill();
        self.timeout.wait_for((), TIMEOUT, move || child.wait())?;
        answer.map_err(|error| {
            io::Error::other(format!("the check of the probes has failed: {error}"))
        })
    }
}

impl FileFacts {
    fn of(file: &File) -> io::Result<Self> {
        let file_system = fstatfs(file)?.filesystem_type();
        // The kernel reads the file while no process on the host can fork.
        if file_system == FUSE_SUPER_MAGIC {
            return Err(io::Error::other(
                "it is on a FUSE mount; run tracyd with sudo to probe it",
            ));
        }
        let metadata = file.metadata()?;
        Ok(Self {
            file_system: file_system.0,
            device: metadata.dev(),
            inode: metadata.ino(),
            changed: (metadata.ctime(), metadata.ctime_nsec()),
            owner: metadata.uid(),
        })
    }

    /// Whether no other file can have the same facts. A user can mount an overlay that claims any.
    fn are_reliable(self) -> bool {
        [EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC].contains(&FsType(self.file_system))
    }
}

//! A process of a caller's own user that is outside the caller's sandbox, if it has one.
//!
//! A proof for each target is not enough. A session takes in descendants and a cgroup's newcomers,
//! its worker reads the user's files, and stored data has no process left to ask about. So the
//! service serves only a caller that the kernel lets read this process, which nothing confines.

use std::fs::File;
use std::io::Read;
use std::process::Child;
use std::time::Duration;

use anyhow::{Context, Result};
use tracyd_control::worker::{Role, WorkerConfig};
use tracyd_sys::credentials::Account;
use tracyd_sys::ipc::{self, Sender};

use crate::workers::Workers;

const START_TIMEOUT: Duration = Duration::from_secs(10);

/// A running reference process, which ends when this is dropped.
pub struct Reference {
    child: Child,
    channel: Sender,
}

impl Reference {
    /// Starts the process, and returns when it runs as `account` and is dumpable.
    pub fn start(workers: &Workers, account: Account, memory_limit: u64) -> Result<Self> {
        let (child, mut socket) = workers.spawn("tracyd-reference")?;
        let channel = ipc::channel(socket.try_clone()?).0;
        let reference = Self { child, channel };
        reference.channel.set_timeout(Some(START_TIMEOUT))?;
        socket.set_read_timeout(Some(START_TIMEOUT))?;
        reference.channel.send(&WorkerConfig {
            account,
            memory_limit,
            role: Role::Reference,
        })?;
        (socket.read_exact(&mut [0])).context("a worker did not start; see the service's log")?;
        Ok(reference)
    }

    /// Opens its directory in `/proc`.
    pub fn open(&self) -> Result<File> {
        Ok(File::open(format!("/proc/{}", self.child.id()))?)
    }
}

impl Drop for Reference {
    fn drop(&mut self) {
        // Closing the channel works without CAP_KILL, and killing works even if its user has
        // stopped it.
        self.channel.close();
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

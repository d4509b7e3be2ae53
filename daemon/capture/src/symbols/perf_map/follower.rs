//! The thread that reads a session's perf maps while they are written.

use std::ffi::OsString;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, Weak, mpsc};
use std::time::{Duration, Instant};
use std::{io, thread};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use tracyd_recording::Time;
use tracyd_sys::process;
use tracyd_sys::user::Owner;

use super::leftovers::Leftovers;

/// The capture thread waits at most this long for a scan, since its rings fill meanwhile. It then
/// uses the lines that have been read.
const MAX_WAIT: Duration = Duration::from_millis(20);
/// After a longer wait than this, the capture thread does not wait again for ten times the excess.
const FREE_WAIT: Duration = Duration::from_millis(2);
/// The start of a session waits at most this long for the scan of the maps that already exist.
const MAX_SCAN: Duration = Duration::from_millis(100);

/// A perf map that the thread keeps up to date.
pub trait Followed: Send + Sync {
    /// Takes a step of a scan if one is due, and returns when the next one is.
    fn poll(&self, changed_files: &[OsString]) -> Time;
}

/// What the thread shares with the maps that it follows.
pub struct Follower {
    pub(super) leftovers: Leftovers,
    added: Mutex<Vec<Weak<dyn Followed>>>,
    wake: EventFd,
    is_stopped: AtomicBool,
    /// When capture may wait again.
    next_wait: Mutex<Instant>,
    looked: Condvar,
}

/// The handle of the thread that reads perf maps. Dropping it ends the thread.
pub struct FollowerThread(pub Arc<Follower>);

impl FollowerThread {
    /// The thread opens files with the rights of `owner`.
    pub fn start(owner: Owner) -> io::Result<Self> {
        let follower = Arc::new(Follower {
            leftovers: Leftovers::new(),
            added: Mutex::default(),
            wake: EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?,
            is_stopped: false.into(),
            next_wait: Mutex::new(Instant::now()),
            looked: Condvar::new(),
        });
        let (shared, (scanning, scanned)) = (follower.clone(), mpsc::channel::<()>());
        let run = move || {
            // A line is dated by when it is seen, so this has to run ahead of the programs.
            process::favour_this_thread();
            let ran = owner.with_own_rights(|| {
                shared.leftovers.scan();
                drop(scanning);
                shared.run();
                Ok(())
            });
            if let Err(error) = ran {
                tracing::debug!("cannot follow perf maps as their user: {error}");
            }
            shared.is_stopped.store(true, Ordering::Release);
        };
        thread::Builder::new().name("perf maps".into()).spawn(run)?;
        let _ = scanned.recv_timeout(MAX_SCAN);
        Ok(Self(follower))
    }
}

impl Drop for FollowerThread {
    fn drop(&mut self) {
        self.0.is_stopped.store(true, Ordering::Release);
        self.0.wake();
    }
}

impl Follower {
    pub(super) fn follow(&self, map: Weak<dyn Followed>) {
        self.added.lock().unwrap().push(map);
        self.wake();
    }

    /// Wakes the thread and waits for its scans. However slow the files are, this takes no more
    /// than a small share of the caller's time.
    pub(super) fn wait_briefly_until(&self, is_known: impl Fn() -> bool) {
        let (next_wait, start) = (self.next_wait.lock().unwrap(), Instant::now());
        if start < *next_wait || self.is_stopped.load(Ordering::Acquire) {
            return;
        }
        self.wake();
        let waited = (self.looked).wait_timeout_while(next_wait, MAX_WAIT, |_| !is_known());
        let excess = start.elapsed().min(MAX_WAIT).saturating_sub(FREE_WAIT);
        *waited.unwrap().0 = Instant::now() + excess * 10;
    }

    pub(super) fn announce_scan(&self) {
        drop(self.next_wait.lock().unwrap());
        self.looked.notify_all();
    }

    pub(super) fn wake(&self) {
        // It fails only when a wake-up is pending anyway.
        let _ = self.wake.write(1);
    }

    fn run(&self) {
        let mut maps = Vec::new();
        while !self.is_stopped.load(Ordering::Acquire) {
            let changed_files = self.leftovers.update();
            maps.append(&mut self.added.lock().unwrap());
            let mut next_scan = Time::MAX;
            maps.retain(|map| {
                let next = map.upgrade().map(|map| map.poll(&changed_files));
                next_scan = next_scan.min(next.unwrap_or(Time::MAX));
                next.is_some()
            });
            self.sleep_until(next_scan);
        }
    }

    fn sleep_until(&self, time: Time) {
        let milliseconds = time
            .saturating_sub(tracyd_sys::now())
            .div_ceil(1_000_000)
            .max(1);
        let descriptors = [Some(self.wake.as_fd()), self.leftovers.descriptor()];
        let descriptors = descriptors.into_iter().flatten();
        let mut polled = Vec::from_iter(descriptors.map(|it| PollFd::new(it, PollFlags::POLLIN)));
        let timeout = PollTimeout::try_from(milliseconds).unwrap_or(PollTimeout::NONE);
        // An interruption only brings the next round forward.
        let _ = poll(&mut polled, timeout);
        let _ = self.wake.read();
    }
}

//! Lifecycle records that were never written, because the kernel skipped their probe.
//!
//! A thread of its own asks the broker, so that a service that stands still holds up no capture.

use std::io::{self, Read};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

use tracyd_broker::Broker;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub struct MissedProbes {
    count: u64,
    counts: Receiver<u64>,
    /// Dropping it asks for a last count.
    running: Option<Sender<()>>,
}

impl MissedProbes {
    pub fn start(broker: Arc<dyn Broker>) -> io::Result<Self> {
        let ((running, stop), (news, counts)) = (mpsc::channel(), mpsc::channel());
        let ask = move || -> io::Result<()> {
            loop {
                let is_last = stop.recv_timeout(CHECK_INTERVAL) != Err(RecvTimeoutError::Timeout);
                let mut bytes = [0; size_of::<u64>()];
                broker.skipped_probes()?.read_exact(&mut bytes)?;
                if news.send(u64::from_ne_bytes(bytes)).is_err() || is_last {
                    return Ok(());
                }
            }
        };
        thread::Builder::new().name("skips".into()).spawn(ask)?;
        Ok(Self {
            count: 0,
            counts,
            running: Some(running),
        })
    }

    /// Since the probes were loaded. Some may have been for tasks outside the session.
    pub fn count(&mut self) -> u64 {
        self.count = self.counts.try_iter().fold(self.count, u64::max);
        self.count
    }

    pub fn finish(&mut self) {
        self.running = None;
        while let Ok(count) = self.counts.recv_timeout(CHECK_INTERVAL) {
            self.count = self.count.max(count);
        }
    }
}

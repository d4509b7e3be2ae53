//! Receives a session's replies, so that a command can wait for them and for other things at once.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use tracyd_control::Reply;

use super::connection::ServiceConnection;

/// The queue is bounded, so that behind a blocked terminal the session drops notices and counts them.
const MAX_QUEUED: usize = 64;

/// The replies that a thread has read from a connection. The last is `None` or an error.
pub struct Replies {
    queue: mpsc::Receiver<Result<Option<Reply>>>,
    arrival: Arc<EventFd>,
}

impl Replies {
    pub fn of(mut connection: ServiceConnection) -> io::Result<Self> {
        let (inbox, queue) = mpsc::sync_channel(MAX_QUEUED);
        let arrival = Arc::new(EventFd::from_flags(
            EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK,
        )?);
        let signal = arrival.clone();
        thread::Builder::new().spawn(move || {
            loop {
                let reply = connection.next().map(|reply| reply.map(|(reply, _)| reply));
                let is_last = !matches!(reply, Ok(Some(_)));
                if inbox.send(reply).is_err() || signal.write(1).is_err() || is_last {
                    return;
                }
            }
        })?;
        Ok(Self { queue, arrival })
    }

    /// Returns `None` if one of the `others` is readable or the time is up before a reply comes.
    pub fn next_within(
        &self,
        timeout: Duration,
        others: &[BorrowedFd],
    ) -> Result<Option<Option<Reply>>> {
        let wait = |_| {
            let watched = others.iter().copied().chain([self.arrival.as_fd()]);
            let mut watched = Vec::from_iter(watched.map(|it| PollFd::new(it, PollFlags::POLLIN)));
            // After an interruption or without an arrival, the caller just asks again.
            let _ = poll(
                &mut watched,
                PollTimeout::try_from(timeout).unwrap_or(PollTimeout::MAX),
            );
            let _ = self.arrival.read();
            self.queue.try_recv()
        };
        self.queue.try_recv().or_else(wait).ok().transpose()
    }

    /// The remaining replies, up to the connection's end or failure.
    pub fn rest(self) -> impl Iterator<Item = Reply> {
        self.queue.into_iter().map_while(|reply| reply.ok()?)
    }
}

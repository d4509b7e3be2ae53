//! Moves one viewer's stream over its socket.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use tracyd_recording::Recording;
use tracyd_sys::now;

use crate::stream::{Stream, may_welcome};

/// How often an idle stream looks for new events, and the most that this adds to their delay.
const IDLE_MILLISECONDS: u8 = 10;
/// After its last event, a viewer's queries count as progress for this long. Then it counts as
/// stalled, so that it cannot keep a session from ending.
const QUERY_TIME: Duration = Duration::from_secs(120);

/// What the server and its connections tell each other.
#[derive(Default)]
pub struct Signals {
    pub stop: AtomicBool,
    /// Rises while any viewer takes events or asks for names.
    pub progress: AtomicU64,
}

pub fn wait_for_welcome(recording: &Recording, clients: &AtomicUsize) {
    while !may_welcome(recording, clients.load(Ordering::Relaxed), now()) {
        std::thread::sleep(Duration::from_millis(IDLE_MILLISECONDS.into()));
    }
}

/// Returns when the viewer has left, or the server has stopped.
pub fn run(mut socket: &TcpStream, stream: &mut Stream, signals: &Signals) -> io::Result<()> {
    let mut buffer = vec![0; 64 * 1024];
    let mut ended = None;
    while !stream.is_done() && !signals.stop.load(Ordering::Relaxed) {
        let mut received = 0;
        if stream.wants_input() {
            match unless_blocked(socket.read(&mut buffer))? {
                Some(0) => break,
                size => received = size.unwrap_or(0),
            }
            stream.receive(&buffer[..received]);
        }
        let had_room = stream.has_room();
        let is_busy = stream.advance(now()).map_err(io::Error::other)? || !had_room;
        let mut sent = 0;
        if !stream.output().is_empty() {
            sent = unless_blocked(socket.write(stream.output()))?.unwrap_or(0);
            stream.consume(sent);
        }

        // What is sent after the end is mostly keep-alives, which a stalled viewer's socket takes too.
        if stream.has_ended() && stream.output().is_empty() {
            ended.get_or_insert_with(Instant::now);
        }
        if ended.map_or(sent > 0, |ended| {
            received > 0 && ended.elapsed() < QUERY_TIME
        }) {
            signals.progress.fetch_add(1, Ordering::Relaxed);
        }
        if !(is_busy && stream.has_room()) {
            wait(socket, stream)?;
        }
    }
    Ok(())
}

fn wait(socket: &TcpStream, stream: &Stream) -> io::Result<()> {
    let mut events = PollFlags::empty();
    events.set(PollFlags::POLLIN, stream.wants_input());
    events.set(PollFlags::POLLOUT, !stream.output().is_empty());
    match poll(
        &mut [PollFd::new(socket.as_fd(), events)],
        IDLE_MILLISECONDS,
    ) {
        Ok(_) | Err(Errno::EINTR) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

fn unless_blocked(result: io::Result<usize>) -> io::Result<Option<usize>> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
            Ok(None)
        }
        result => result.map(Some),
    }
}

//! Sends a client's stream to one session, and reads that session's queries.

use std::collections::VecDeque;
use std::io::{ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use tracyd_protocol::{FrameWriter, Item, Query, RawZones};

use super::queries::Queries;
use crate::handshake::Greeting;

/// The bytes that a subscriber has yet to get.
#[derive(Clone)]
pub struct Feed {
    writer: FrameWriter,
    outbox: VecDeque<u8>,
}

impl Feed {
    pub fn new(greeting: &Greeting) -> Self {
        Self {
            writer: FrameWriter::new(greeting.version),
            outbox: greeting.encode().into(),
        }
    }

    #[inline(always)]
    pub fn push(&mut self, item: &Item) {
        // This cannot fail, since the item was decoded in the same version.
        let _ = self.writer.push(item);
    }

    #[inline(always)]
    pub fn push_zones(&mut self, zones: RawZones) {
        self.writer.push_zones(zones);
    }

    pub fn set_compression(&mut self, compresses: bool) {
        self.writer.compresses = compresses;
    }

    pub fn push_broken_items(&mut self, bytes: &[u8]) {
        self.writer.push_frame(bytes);
    }

    pub fn push_broken_frame(&mut self, bytes: &[u8]) {
        self.flush();
        self.outbox.extend(bytes);
    }

    pub fn flush(&mut self) {
        self.writer.flush();
        self.outbox.extend(self.writer.output());
        self.writer.consume(usize::MAX);
    }

    /// Returns the number of unsent bytes, without the frame that is still open.
    pub fn backlog(&self) -> usize {
        self.outbox.len() + self.writer.output().len()
    }
}

/// A session that receives a client's stream from a relay.
pub struct Subscriber {
    pub id: u64,
    pub feed: Feed,
    /// The time at which it last asked or read, as far as its socket shows.
    pub last_active: Instant,
    socket: UnixStream,
    is_full: bool,
    /// The start of a query whose rest has yet to come.
    inbox: Vec<u8>,
}

impl Subscriber {
    /// `socket` must not block.
    pub fn new(id: u64, socket: UnixStream, feed: Feed) -> Self {
        Self {
            id,
            feed,
            last_active: Instant::now(),
            socket,
            is_full: false,
            inbox: Vec::new(),
        }
    }

    /// Passes its queries on. Returns whether it stays.
    pub fn listen(&mut self, queries: &mut Queries) -> bool {
        let mut bytes = [0; 4096];
        match self.socket.read(&mut bytes) {
            Ok(0) => return false,
            Ok(size) => self.inbox.extend(&bytes[..size]),
            Err(error) => return error.kind() == ErrorKind::WouldBlock,
        }
        self.last_active = Instant::now();
        let (packets, rest) = self.inbox.as_chunks();
        let version = self.feed.writer.version();
        let stays = packets.iter().all(|packet| {
            Query::decode(version, packet).is_some_and(|query| queries.ask(self.id, query))
        });
        self.inbox = rest.to_vec();
        stays
    }

    /// Writes what its socket takes. Returns whether it is still there.
    pub fn send(&mut self) -> bool {
        self.feed.flush();
        let outbox = &mut self.feed.outbox;
        let before = outbox.len();
        while !outbox.is_empty() {
            match self.socket.write(outbox.as_slices().0) {
                Ok(size) => drop(outbox.drain(..size)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(_) => return false,
            }
        }
        // A socket with room takes bytes also when nobody reads.
        let was_full = std::mem::replace(&mut self.is_full, !outbox.is_empty());
        if was_full != self.is_full || was_full && outbox.len() < before {
            self.last_active = Instant::now();
        }
        if was_full && !self.is_full {
            outbox.shrink_to_fit();
        }
        true
    }
}

impl AsFd for Subscriber {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

//! Messages between tracyd's processes. Each is a JSON object that ends in a NUL, sent over a Unix
//! socket, and may carry file descriptors.

use std::io::{self, ErrorKind, IoSlice, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::descriptors::{self, MAX_PER_MESSAGE};

/// This bounds a receiver's memory, and fits the stacks of many thousands of threads. A longer
/// message is an error.
const MAX_MESSAGE_BYTES: usize = 256 << 20;
/// This allows one descriptor for each CPU of any host. A message with more is an error.
const MAX_DESCRIPTORS: usize = 16384;

/// A connection to a Tracy client whose handshake is done, on its way to a relay.
pub struct Handover<'a> {
    pub connection: BorrowedFd<'a>,
    pub greeting: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    #[serde(flatten)]
    body: T,
    /// The number of descriptors that were sent with the message, or ahead of it.
    #[serde(default, skip_serializing_if = "is_zero")]
    descriptors: usize,
}

fn is_zero(count: &usize) -> bool {
    *count == 0
}

/// Splits a connected Unix socket into its two directions.
pub fn channel(socket: impl Into<OwnedFd>) -> (Sender, Receiver) {
    let socket = Arc::new(UnixStream::from(socket.into()));
    let receiver = Receiver {
        socket: socket.clone(),
        bytes: Vec::new(),
        searched: 0,
        descriptors: Vec::new(),
        max_bytes: MAX_MESSAGE_BYTES,
        max_descriptors: MAX_DESCRIPTORS,
        deadline: None,
    };
    (
        Sender {
            socket,
            turn: Arc::default(),
        },
        receiver,
    )
}

/// The sending half of a channel. Its clones may send from several threads.
#[derive(Clone)]
pub struct Sender {
    socket: Arc<UnixStream>,
    turn: Arc<Mutex<()>>,
}

impl Sender {
    pub fn send(&self, message: &impl Serialize) -> io::Result<()> {
        self.send_with(message, &[])
    }

    /// Sends a message with descriptors. A failure may leave half a message, so it ends the
    /// channel.
    pub fn send_with(&self, body: &impl Serialize, descriptors: &[BorrowedFd]) -> io::Result<()> {
        let mut bytes = serde_json::to_vec(&Envelope {
            body,
            descriptors: descriptors.len(),
        })?;
        bytes.push(0);
        let _turn = self.turn.lock();
        let write = || {
            // The kernel passes descriptors only with data, and JSON may begin with spaces.
            for batch in descriptors.chunks(MAX_PER_MESSAGE) {
                let batch: Vec<_> = batch.iter().map(AsRawFd::as_raw_fd).collect();
                let rights = [ControlMessage::ScmRights(&batch)];
                sendmsg::<()>(
                    self.socket.as_raw_fd(),
                    &[IoSlice::new(b" ")],
                    &rights,
                    MsgFlags::MSG_NOSIGNAL,
                    None,
                )?;
            }
            (&*self.socket).write_all(&bytes)
        };
        write().inspect_err(|_| _ = self.socket.shutdown(Shutdown::Write))
    }

    /// Sets how long a send may wait for a peer that does not read.
    pub fn set_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        self.socket.set_write_timeout(timeout)
    }

    /// Ends the channel in both directions, for all that hold it.
    pub fn close(&self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

impl AsFd for Sender {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// The receiving half of a channel.
pub struct Receiver {
    socket: Arc<UnixStream>,
    bytes: Vec<u8>,
    /// The length of the start of `bytes` that is known to hold no NUL.
    searched: usize,
    descriptors: Vec<OwnedFd>,
    max_bytes: usize,
    max_descriptors: usize,
    deadline: Option<Instant>,
}

impl Receiver {
    /// Bounds what an untrusted peer may send. A read may bring the descriptors of the next message
    /// too, so `max_descriptors` must allow for them.
    pub fn limit(
        mut self,
        max_bytes: usize,
        max_descriptors: usize,
        deadline: Option<Instant>,
    ) -> Self {
        (self.max_bytes, self.max_descriptors, self.deadline) =
            (max_bytes, max_descriptors, deadline);
        self
    }

    /// Returns the next message with its descriptors, or `None` when the peer has closed the
    /// channel.
    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<Option<(T, Vec<OwnedFd>)>> {
        let end = loop {
            if let Some(offset) = self.bytes[self.searched..]
                .iter()
                .position(|&byte| byte == 0)
            {
                break self.searched + offset;
            }
            self.searched = self.bytes.len();
            if self.bytes.len() > self.max_bytes {
                return Err(invalid(format!(
                    "a message is longer than {} bytes",
                    self.max_bytes
                )));
            }
            if !self.fill()? {
                return Ok(None);
            }
        };
        let parsed = serde_json::from_slice(&self.bytes[..end]);
        self.bytes.drain(..=end);
        self.searched = 0;
        let Envelope::<Map<_, _>> {
            mut body,
            descriptors,
        } = parsed?;
        body.entry("parameters").or_insert(Map::new().into());
        let body = T::deserialize(Value::Object(body))?;
        if descriptors > self.descriptors.len() {
            return Err(invalid(
                "a message lacks the descriptors that it announces".into(),
            ));
        }
        Ok(Some((
            body,
            self.descriptors.drain(..descriptors).collect(),
        )))
    }

    /// Returns whether anything came.
    fn fill(&mut self) -> io::Result<bool> {
        let mut chunk = [0; 16 << 10];
        let received = loop {
            if let Some(deadline) = self.deadline {
                let remaining = deadline
                    .checked_duration_since(Instant::now())
                    .filter(|it| !it.is_zero());
                self.socket
                    .set_read_timeout(Some(remaining.ok_or(ErrorKind::TimedOut)?))?;
            }
            match descriptors::receive(&self.socket, &mut chunk, &mut self.descriptors) {
                Err(error)
                    if matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::WouldBlock)
                        && self.may_wait(&error) => {}
                Err(error) if error.kind() == ErrorKind::ConnectionReset => break 0,
                other => break other?,
            }
        };
        if self.descriptors.len() > self.max_descriptors {
            return Err(invalid(format!(
                "a message has more than {} descriptors",
                self.max_descriptors
            )));
        }
        self.bytes.extend(&chunk[..received]);
        Ok(received > 0)
    }

    /// Whether to read again. Another holder of the socket may have left a timeout on it, which
    /// does not apply here.
    fn may_wait(&self, error: &io::Error) -> bool {
        error.kind() == ErrorKind::Interrupted
            || self.deadline.is_some()
            || self.socket.set_read_timeout(None).is_ok()
    }
}

fn invalid(message: String) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, message)
}

#[cfg(test)]
mod tests {
    use std::fs::File;

    use serde_json::json;

    use super::*;

    #[test]
    fn descriptors_stay_with_their_messages() {
        let (left, right) = UnixStream::pair().unwrap();
        let ((sender, _), (_, mut receiver)) = (channel(left), channel(right));
        let file = File::open("/dev/null").unwrap();
        for count in [0, 300, 0, 1] {
            sender
                .send_with(&json!({ "count": count }), &vec![file.as_fd(); count])
                .unwrap();
        }
        sender.close();
        let mut counts = Vec::new();
        while let Some((message, descriptors)) = receiver.receive::<Value>().unwrap() {
            assert_eq!(message["count"], descriptors.len());
            counts.push(descriptors.len());
        }
        assert_eq!(counts, [0, 300, 0, 1]);
    }

    #[test]
    fn a_peer_that_breaks_a_limit_gets_an_error() {
        for (bytes, words) in [
            (&[b'1'; 200][..], "longer"),
            (b"{\"descriptors\":1}\0", "lacks"),
            (b"{", "timed out"),
            (b"x\0", "expected"),
        ] {
            let (mut left, right) = UnixStream::pair().unwrap();
            left.write_all(bytes).unwrap();
            let mut receiver =
                channel(right)
                    .1
                    .limit(100, 0, Some(Instant::now() + Duration::from_millis(500)));
            let error = receiver.receive::<Value>().unwrap_err();
            assert!(error.to_string().contains(words), "{error}");
        }
    }
}

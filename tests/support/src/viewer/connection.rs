//! The strict viewer on a socket.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use super::model::Model;
use super::rejection::{Checked, Rejection};
use super::strict::StrictViewer;
use crate::timing::{DEADLINE, keep_waiting, wait_for};

/// A strict viewer that is connected over TCP.
///
/// It reads only while one of its methods runs, so in between it acts as a stalled viewer.
pub struct Connection {
    viewer: StrictViewer,
    socket: TcpStream,
    buffer: Vec<u8>,
}

impl StrictViewer {
    /// Waits until `address` listens and welcomes the viewer.
    #[track_caller]
    pub fn connect(self, address: SocketAddr) -> Connection {
        accepted(self.try_connect(address))
    }

    pub fn try_connect(self, address: SocketAddr) -> Checked<Connection> {
        let socket = wait_for("a listener", || TcpStream::connect(address).ok());
        socket
            .set_read_timeout(Some(keep_waiting(DEADLINE)))
            .unwrap();
        socket
            .set_write_timeout(Some(keep_waiting(DEADLINE)))
            .unwrap();
        let mut connection = Connection {
            viewer: self,
            socket,
            buffer: vec![0; 1 << 16],
        };
        let welcomed = connection.pump(|_| true)?;
        require!(welcomed, "the stream ended in the handshake");
        Ok(connection)
    }
}

impl Connection {
    pub fn model(&self) -> &Model {
        self.viewer.model().expect("the handshake is over")
    }

    /// Reads until the model meets `condition`.
    #[track_caller]
    pub fn read_until(&mut self, condition: impl FnMut(&Model) -> bool) -> &Model {
        let met = accepted(self.pump(condition));
        assert!(met, "the viewer never saw what the test waits for");
        self.model()
    }

    /// Reads to the end of the stream, which must be a clean one.
    #[track_caller]
    pub fn finish(self) -> Model {
        accepted(self.try_finish())
    }

    pub fn try_finish(mut self) -> Checked<Model> {
        self.pump(|_| false)?;
        self.viewer.finish()
    }

    /// Runs [`finish`](Self::finish) on another thread.
    pub fn finish_in_background(self) -> JoinHandle<Model> {
        thread::spawn(|| self.finish())
    }

    /// Returns false if the stream ends, or the deadline passes, before `condition` holds.
    fn pump(&mut self, mut condition: impl FnMut(&Model) -> bool) -> Checked<bool> {
        let start = Instant::now();
        loop {
            let sent = self.socket.write_all(&self.viewer.take_output());
            // A peer that has closed may have left more to read.
            let stalled = sent.is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
            require!(!stalled, "the peer stopped reading queries");

            if self.viewer.model().is_some_and(&mut condition) {
                return Ok(true);
            }
            if self.viewer.is_done() || start.elapsed() > keep_waiting(DEADLINE) {
                return Ok(false);
            }
            match self.socket.read(&mut self.buffer) {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Ok(0) | Err(_) => return Ok(false),
                Ok(size) => self.viewer.feed(&self.buffer[..size])?,
            }
        }
    }
}

#[track_caller]
fn accepted<T>(result: Result<T, Rejection>) -> T {
    match result {
        Ok(value) => value,
        Err(reason) => panic!("the strict viewer rejects the stream: {reason}"),
    }
}

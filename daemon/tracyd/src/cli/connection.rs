//! A command's connection to the service, or to a session in its own process.

use std::io::ErrorKind;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use tracing::debug;
use tracyd_control::{Call, DEFAULT_SOCKET, Reply, proof};
use tracyd_sys::ipc::{self, Receiver, Sender};

/// The command's end of a connection, on which it makes one call and reads the replies.
pub struct ServiceConnection {
    pub sender: Sender,
    receiver: Receiver,
}

impl ServiceConnection {
    pub fn new(socket: UnixStream) -> Self {
        let (sender, receiver) = ipc::channel(socket);
        Self { sender, receiver }
    }

    /// Connects to the service, or returns `None` where none runs.
    pub fn to_service() -> Result<Option<Self>> {
        let path = socket_path();
        match UnixStream::connect(&path) {
            Ok(socket) => {
                debug!("connected to the service at {}", path.display());
                Ok(Some(Self::new(socket)))
            }
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::NotFound | ErrorKind::ConnectionRefused
                ) =>
            {
                debug!("no service listens at {}: {error}", path.display());
                Ok(None)
            }
            Err(error) => Err(error)
                .with_context(|| format!("cannot reach the service at {}", path.display())),
        }
    }

    pub fn to_required_service() -> Result<Self> {
        let advice =
            "start it with `sudo systemctl start tracyd`, or name its socket in TRACYD_SOCKET";
        Self::to_service()?.with_context(|| {
            format!(
                "no service listens at {}; {advice}",
                socket_path().display()
            )
        })
    }

    pub fn call(&mut self, call: &Call, descriptors: &[BorrowedFd]) -> Result<()> {
        debug!("calling {} on the service", call.method());
        // A service that refuses at once has sent its reason before closing.
        self.sender.send_with(call, descriptors).or_else(|error| {
            self.next()
                .and(Err(error).context("cannot reach the service"))
        })
    }

    /// Returns the next reply, or `None` after the last. A failure comes as an error.
    pub fn next(&mut self) -> Result<Option<(Reply, Vec<OwnedFd>)>> {
        loop {
            let received = self.receiver.receive();
            return match received.context("cannot read the service's reply")? {
                Some((Reply::Unknown, _)) => continue,
                Some((Reply::Prove {}, mut files)) => {
                    let wanted = files.pop().context("the service sent no file to open")?;
                    // If this fails, the service's next reply says why.
                    let _ = proof::give(&wanted.into(), &self.sender);
                    continue;
                }
                Some((Reply::Done {}, _)) => Ok(None),
                Some((Reply::Failed { message }, _)) => bail!(message),
                Some(reply) => Ok(Some(reply)),
                None => bail!(
                    "the session ended abruptly, and what it wrote still opens; for the service, `journalctl -u tracyd` has the cause"
                ),
            };
        }
    }
}

pub fn socket_path() -> PathBuf {
    std::env::var_os("TRACYD_SOCKET").map_or_else(|| DEFAULT_SOCKET.into(), PathBuf::from)
}

//! Descriptors that come from other processes.

use std::io::{self, IoSliceMut};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;

use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};

/// The kernel passes no more in one message.
pub const MOST_PER_MESSAGE: usize = 253;

/// Reads some bytes, and appends the descriptors that came with them.
pub fn receive(
    socket: &UnixStream,
    bytes: &mut [u8],
    descriptors: &mut Vec<OwnedFd>,
) -> io::Result<usize> {
    let mut space = nix::cmsg_space!([RawFd; MOST_PER_MESSAGE]);
    let mut buffers = [IoSliceMut::new(bytes)];
    let message = recvmsg::<()>(
        socket.as_raw_fd(),
        &mut buffers,
        Some(&mut space),
        MsgFlags::MSG_CMSG_CLOEXEC,
    )?;
    for control in message.cmsgs()? {
        if let ControlMessageOwned::ScmRights(received) = control {
            // SAFETY: the kernel has just made these descriptors, and nothing else owns them.
            descriptors.extend(
                received
                    .into_iter()
                    .map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }),
            );
        }
    }
    Ok(message.bytes)
}

/// The socket that systemd passed, if it did. Call it once, before opening anything.
pub fn activation_socket() -> io::Result<Option<OwnedFd>> {
    // SAFETY: the descriptor was inherited, and this is the only place that takes it.
    Ok(sd_notify::listen_fds()?
        .next()
        .map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }))
}

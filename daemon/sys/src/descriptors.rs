//! Receives file descriptors from other processes.

#![expect(unsafe_code, reason = "systemd passes a descriptor by its number")]

use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::io::Errno;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, recvmsg};

/// The kernel passes no more in one message.
pub const MAX_PER_MESSAGE: usize = 253;

/// Reads some bytes, and appends the descriptors that came with them.
pub fn receive(
    socket: &UnixStream,
    bytes: &mut [u8],
    descriptors: &mut Vec<OwnedFd>,
) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_PER_MESSAGE))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let buffers = &mut [IoSliceMut::new(bytes)];
    let message = recvmsg(socket, buffers, &mut control, RecvFlags::CMSG_CLOEXEC)?;
    for item in control.drain() {
        if let RecvAncillaryMessage::ScmRights(received) = item {
            descriptors.extend(received);
        }
    }
    // The kernel cuts the list short when this process runs out of descriptors.
    match message.flags.contains(ReturnFlags::CTRUNC) {
        true => Err(Errno::MFILE.into()),
        false => Ok(message.bytes),
    }
}

/// Returns the socket that systemd passed, if any. Call it once, before opening anything.
pub fn activation_socket() -> io::Result<Option<OwnedFd>> {
    // SAFETY: the descriptor was inherited, and this is the only place that takes it.
    Ok(sd_notify::listen_fds()?
        .next()
        .map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }))
}

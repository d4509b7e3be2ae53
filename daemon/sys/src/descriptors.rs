//! Descriptors that come from other processes.

use std::io::{self, IoSliceMut};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;

use nix::errno::Errno;
use nix::libc::{SCM_RIGHTS, SOL_SOCKET, cmsghdr};
use nix::sys::socket::{MsgFlags, recvmsg};

/// The kernel passes no more in one message.
pub const MAX_PER_MESSAGE: usize = 253;

/// Reads some bytes, and appends the descriptors that came with them.
pub fn receive(
    socket: &UnixStream,
    bytes: &mut [u8],
    descriptors: &mut Vec<OwnedFd>,
) -> io::Result<usize> {
    let mut space = nix::cmsg_space!([RawFd; MAX_PER_MESSAGE]);
    let mut buffers = [IoSliceMut::new(bytes)];
    let message = recvmsg::<()>(
        socket.as_raw_fd(),
        &mut buffers,
        Some(&mut space),
        MsgFlags::MSG_CMSG_CLOEXEC,
    )?;
    let (size, is_cut) = (message.bytes, message.flags.contains(MsgFlags::MSG_CTRUNC));
    // nix shows no part of a list that is cut, and those descriptors would stay open for good.
    // SAFETY: `space` is longer than a header, which any bytes are. Without a message it is zero.
    let header = unsafe { space.as_ptr().cast::<cmsghdr>().read_unaligned() };
    if (header.cmsg_level, header.cmsg_type) == (SOL_SOCKET, SCM_RIGHTS) {
        let (numbers, _) = space[size_of::<cmsghdr>()..header.cmsg_len].as_chunks();
        // SAFETY: the kernel has just made these descriptors, and nothing else owns them.
        let own = |&number| unsafe { OwnedFd::from_raw_fd(RawFd::from_ne_bytes(number)) };
        descriptors.extend(numbers.iter().map(own));
    }
    match is_cut {
        true => Err(Errno::EMFILE.into()),
        false => Ok(size),
    }
}

/// The socket that systemd passed, if it did. Call it once, before opening anything.
pub fn activation_socket() -> io::Result<Option<OwnedFd>> {
    // SAFETY: the descriptor was inherited, and this is the only place that takes it.
    Ok(sd_notify::listen_fds()?
        .next()
        .map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }))
}

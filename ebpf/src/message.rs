//! The pages that may hold the message of a thread that aborts, as `probes/messages.h` finds them.

use zerocopy::FromBytes;

use crate::stack::PAGE_SIZE;

const MESSAGE_PAGES: usize = 32;

/// What looked like a message to the probe. An address is 0 where it found none.
#[derive(Clone, Copy, Debug)]
pub struct MessagePages<'a> {
    /// The address of glibc's `struct abort_msg_s`.
    pub abort_message: u64,
    /// The address of the C++ exception that the thread is handling.
    pub exception: u64,
    /// The address of the base class by which that was last caught.
    pub caught_as: u64,
    addresses: &'a [u8],
    bytes: &'a [u8],
}

impl<'a> MessagePages<'a> {
    pub(crate) fn parse(bytes: &'a [u8]) -> Option<Self> {
        let ([abort_message, exception, caught_as], rest) =
            <[u64; 3]>::read_from_prefix(bytes).ok()?;
        let (addresses, bytes) = rest.split_at_checked(size_of::<[u64; MESSAGE_PAGES]>())?;
        Some(Self {
            abort_message,
            exception,
            caught_as,
            addresses,
            bytes,
        })
    }

    /// Returns the address and the bytes of each page.
    pub fn pages(&self) -> impl Iterator<Item = (u64, &'a [u8])> {
        let addresses = self.addresses.as_chunks().0.iter().copied();
        (addresses.map(u64::from_ne_bytes)).zip(self.bytes.chunks_exact(PAGE_SIZE as usize))
    }
}

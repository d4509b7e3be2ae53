//! Limits on the size of what is read from an untrusted file.

use crate::error::{Error, Result};

/// The most bytes that a part of a file may take, and the name that errors give that part.
#[derive(Clone, Copy)]
pub(crate) struct Limit {
    pub what: &'static str,
    pub bytes: u64,
}

impl Limit {
    pub const fn new(what: &'static str, bytes: u64) -> Self {
        Self { what, bytes }
    }

    pub fn check(self, size: u64) -> Result<()> {
        if size > self.bytes {
            let (what, limit) = (self.what, self.bytes);
            return Err(Error::TooLarge { what, size, limit });
        }
        Ok(())
    }

    /// Allocates a buffer for the part, and fails instead of aborting if there is no memory.
    pub fn zeroed(self, size: u64) -> Result<Vec<u8>> {
        self.check(size)?;
        let what = self.what;
        let mut bytes = Vec::new();
        bytes
            .try_reserve_exact(size as usize)
            .map_err(|_| Error::OutOfMemory { what, size })?;
        bytes.resize(size as usize, 0);
        Ok(bytes)
    }
}

//! The memory of a running process.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;

use tracyd_broker::Broker;
use tracyd_symbolize::{Memory, ProcessAddress};
use tracyd_sys::procfs::ProcResource;
use zerocopy::{FromBytes, IntoBytes};

const WINDOW_BYTES: usize = 4096;
/// A read starts this far below its address, since the unwinder reads a frame's return address
/// first and then the registers that are saved below it.
const LOOK_BACK: u64 = 256;

/// Reads a running process's memory through `/proc`, and caches the last range.
pub struct LiveMemory {
    /// `None` when no thread is left.
    file: Option<File>,
    /// The last range that was read, and its address.
    window: RefCell<(u64, Vec<u8>)>,
}

impl LiveMemory {
    /// Opens the memory through any of these threads, since the process's first may have exited.
    pub fn open(
        broker: &dyn Broker,
        pid: u32,
        tids: impl Iterator<Item = u32>,
    ) -> io::Result<Self> {
        let opened = tids
            .map(|tid| broker.open(pid, &ProcResource::Proc(format!("task/{tid}/mem"))))
            .find(|opened| match opened {
                Ok(_) => true,
                Err(error) => error.kind() == ErrorKind::PermissionDenied,
            });
        Ok(Self {
            file: opened.transpose()?,
            window: RefCell::default(),
        })
    }

    /// Makes later reads see what the process has written since.
    pub fn forget(&mut self) {
        self.window.get_mut().1.clear();
    }

    pub fn read<T: FromBytes + IntoBytes>(&self, address: u64) -> Option<T> {
        let mut value = T::new_zeroed();
        self.fill(address, value.as_mut_bytes()).then_some(value)
    }

    /// Returns whether all of the bytes were readable.
    pub fn fill(&self, address: u64, bytes: &mut [u8]) -> bool {
        (self.file.as_ref()).is_some_and(|it| it.read_exact_at(bytes, address).is_ok())
    }
}

impl Memory for LiveMemory {
    fn read_u64(&self, ProcessAddress(address): ProcessAddress) -> Option<u64> {
        let (start, bytes) = &mut *self.window.borrow_mut();
        let word = |start: u64, bytes: &[u8]| {
            let offset = usize::try_from(address.checked_sub(start)?).ok()?;
            Some(u64::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
        };
        word(*start, bytes)
            .or_else(|| {
                *start = address.saturating_sub(LOOK_BACK);
                bytes.resize(WINDOW_BYTES, 0);
                let length = self
                    .file
                    .as_ref()
                    .and_then(|it| it.read_at(bytes, *start).ok());
                bytes.truncate(length.unwrap_or(0));
                word(*start, bytes)
            })
            .or_else(|| self.read(address))
    }
}

//! Reads names from the memory of a client's process.
//!
//! A stock client dereferences whatever address a query holds, and does so up to 10 ms later, by
//! when a plugin may be gone. So names are read from outside where that is allowed. Otherwise only
//! addresses that are mapped are asked for.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use procfs::process::MMPermissions;
use tracyd_program::Target;

use crate::decode::AddressSpace;
use crate::process;

/// The address space of a stock client, which is its process's memory.
pub struct StockMemory {
    target: Arc<dyn Target>,
    file: Option<File>,
}

impl StockMemory {
    pub fn new(target: Arc<dyn Target>) -> Self {
        // Source locations are read as a 64-bit program lays them out.
        let mut magic = [0; 5];
        let read = (target.open_executable()).and_then(|file| file.read_exact_at(&mut magic, 0));
        let is_64_bit = read.is_ok() && magic == *b"\x7fELF\x02";
        let file = target.open_proc("mem").ok().filter(|_| is_64_bit);
        Self { target, file }
    }
}

impl AddressSpace for StockMemory {
    fn read(&self, address: u64, buffer: &mut [u8]) -> Option<usize> {
        Some(self.file.as_ref()?.read_at(buffer, address).unwrap_or(0))
    }

    fn safe_to_ask(&self) -> Option<Vec<Range<u64>>> {
        let mappings = process::mappings(&*self.target).unwrap_or_default();
        let readable = (mappings.iter()).filter(|map| map.perms.contains(MMPermissions::READ));
        Some(readable.map(|map| map.address.0..map.address.1).collect())
    }
}

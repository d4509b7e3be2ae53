//! A thread's registers and stack, as a probe copied them.

use zerocopy::{FromBytes, Immutable, KnownLayout};

use crate::x86_64::{NO_REGISTERS, RegisterWords};

pub(crate) const PAGE_SIZE: u64 = 4096;
const REGION_PAGES: usize = 256;
const SIGNAL_STACK_PAGES: usize = 32;

/// The most that a record can hold, as the verifier counts: a last page may start at the limit.
pub(crate) const MAX_RECORD_BYTES: usize =
    (REGION_PAGES + SIGNAL_STACK_PAGES + 2) * PAGE_SIZE as usize;

pub(crate) const NO_USER_CONTEXT: u16 = 1;
const TRUNCATED: u16 = 2;
pub(crate) const IS_32_BIT: u16 = 4;

#[derive(Debug, FromBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Layout {
    registers: RegisterWords,
    signal_stack: RegionLayout,
    stack: RegionLayout,
}

#[derive(Debug, FromBytes, Immutable, KnownLayout)]
#[repr(C)]
struct RegionLayout {
    address: u64,
    size: u64,
    holes: [u8; REGION_PAGES / 8],
}

/// A thread's registers and the bytes of its stack, as the kernel copied them.
#[derive(Clone, Copy, Debug)]
pub struct StackCopy<'a> {
    flags: u16,
    registers: &'a RegisterWords,
    stack: Region<'a>,
    signal_stack: Region<'a>,
}

impl<'a> StackCopy<'a> {
    /// The empty copy of a thread that has no user context.
    pub const NONE: Self = Self {
        flags: NO_USER_CONTEXT,
        registers: &NO_REGISTERS,
        stack: Region::EMPTY,
        signal_stack: Region::EMPTY,
    };

    /// A copy that begins at the stack pointer, as perf's own do.
    pub fn new(
        registers: &'a RegisterWords,
        bytes: &'a [u8],
        is_cut: bool,
        is_32_bit: bool,
    ) -> Self {
        Self {
            flags: (TRUNCATED * u16::from(is_cut)) | (IS_32_BIT * u16::from(is_32_bit)),
            registers,
            stack: Region {
                address: registers[crate::STACK_POINTER],
                bytes,
                holes: None,
            },
            signal_stack: Region::EMPTY,
        }
    }

    pub(crate) fn parse(flags: u16, bytes: &'a [u8]) -> Option<Self> {
        let (layout, bytes) = Layout::ref_from_prefix(bytes).ok()?;
        let (signal_bytes, stack_bytes) =
            bytes.split_at_checked(layout.signal_stack.size as usize)?;
        Some(Self {
            flags,
            registers: &layout.registers,
            stack: Region::new(&layout.stack, stack_bytes),
            signal_stack: Region::new(&layout.signal_stack, signal_bytes),
        })
    }

    /// Returns the registers in DWARF order, or `None` for a thread that is exiting or that the
    /// kernel runs for the program.
    pub fn registers(&self) -> Option<RegisterWords> {
        (self.flags & NO_USER_CONTEXT == 0).then_some(*self.registers)
    }

    /// The copy may end short of the stack's top.
    pub fn is_truncated(&self) -> bool {
        self.flags & TRUNCATED != 0
    }

    pub fn has_memory(&self) -> bool {
        !self.stack.bytes.is_empty()
    }

    /// Brings the copy, which another CPU wrote, into this one's cache. Each frame tells where the
    /// next one is, so the unwinder would otherwise wait for memory at every frame.
    #[inline]
    pub fn prefetch(&self) {
        const MAX_BYTES: usize = 16 << 10;
        crate::x86_64::prefetch(&self.stack.bytes[..self.stack.bytes.len().min(MAX_BYTES)]);
    }

    pub fn is_32_bit(&self) -> bool {
        self.flags & IS_32_BIT != 0
    }

    #[inline]
    pub fn read_u64(&self, address: u64) -> Option<u64> {
        self.stack
            .read_u64(address)
            .or_else(|| self.signal_stack.read_u64(address))
    }
}

#[derive(Clone, Copy, Debug)]
struct Region<'a> {
    address: u64,
    bytes: &'a [u8],
    /// A bit for each unreadable page, when there is any.
    holes: Option<&'a [u8]>,
}

impl<'a> Region<'a> {
    const EMPTY: Self = Self {
        address: 0,
        bytes: &[],
        holes: None,
    };

    fn new(layout: &'a RegionLayout, bytes: &'a [u8]) -> Self {
        let holes = (layout.holes != [0; REGION_PAGES / 8]).then_some(&layout.holes[..]);
        Self {
            address: layout.address,
            bytes,
            holes,
        }
    }

    #[inline]
    fn read_u64(&self, address: u64) -> Option<u64> {
        let offset = address.checked_sub(self.address)? as usize;
        let word = self.bytes.get(offset..)?.first_chunk()?;
        if let Some(holes) = self.holes {
            for byte in [address, address + 7] {
                let page = (byte / PAGE_SIZE - self.address / PAGE_SIZE) as usize;
                if holes.get(page / 8)? & (1 << (page % 8)) != 0 {
                    return None;
                }
            }
        }
        Some(u64::from_ne_bytes(*word))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unreadable_page_is_missing_rather_than_zero() {
        let mut holes = [0; REGION_PAGES / 8];
        holes[0] = 0b10;
        let layout = RegionLayout {
            address: 0x1ff0,
            size: 0x1020,
            holes,
        };
        let bytes = vec![0; 0x1020];
        let region = Region::new(&layout, &bytes);
        let readable = [0x1fe8, 0x1ff8, 0x1ffc, 0x2000, 0x2ff8, 0x3008, 0x3010]
            .map(|at| region.read_u64(at).is_some());
        assert_eq!(readable, [false, true, false, false, false, true, false]);
    }
}

//! A thread's registers and stack, as a probe copied them.

use zerocopy::{FromBytes, Immutable, KnownLayout};

use crate::arch::{NO_REGISTERS, RegisterWords};
use crate::scripts::MAX_SCRIPT_BYTES;

pub(crate) const PAGE_SIZE: u64 = 4096;
const REGION_PAGES: usize = 256;
const SIGNAL_STACK_PAGES: usize = 32;
const OUTER_PART_PAGES: usize = 16;

/// The most that a record can hold, as the verifier counts: a last page may start at the limit.
pub(crate) const MAX_RECORD_BYTES: usize =
    (REGION_PAGES + SIGNAL_STACK_PAGES + OUTER_PART_PAGES + 2) * PAGE_SIZE as usize
        + MAX_SCRIPT_BYTES;

pub(crate) const NO_USER_CONTEXT: u16 = 1;
const TRUNCATED: u16 = 2;
pub(crate) const IS_32_BIT: u16 = 4;
const SEARCHED: u16 = 8;
pub(crate) const LOST: u16 = 16;
/// The probes do not set this one.
pub(crate) const IN_HEAP_SAMPLER: u16 = 0x8000;

#[derive(Debug, FromBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Layout {
    registers: RegisterWords,
    signal_stack: RegionLayout,
    outer_part: RegionLayout,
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
    /// Where the stack may continue, beyond a huge frame or on another stack.
    outer_part: Region<'a>,
    scripts: &'a [u8],
}

impl<'a> StackCopy<'a> {
    /// The empty copy of a thread that has no user context.
    pub const NONE: Self = Self {
        flags: NO_USER_CONTEXT,
        registers: &NO_REGISTERS,
        stack: Region::EMPTY,
        signal_stack: Region::EMPTY,
        outer_part: Region::EMPTY,
        scripts: &[],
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
            outer_part: Region::EMPTY,
            scripts: &[],
        }
    }

    pub(crate) fn parse(flags: u16, bytes: &'a [u8]) -> Option<Self> {
        let (layout, bytes) = Layout::ref_from_prefix(bytes).ok()?;
        let (signal_bytes, bytes) = bytes.split_at_checked(layout.signal_stack.size as usize)?;
        let (outer_bytes, bytes) = bytes.split_at_checked(layout.outer_part.size as usize)?;
        let (stack_bytes, scripts) = bytes.split_at_checked(layout.stack.size as usize)?;
        Some(Self {
            scripts,
            flags,
            registers: &layout.registers,
            stack: Region::new(&layout.stack, stack_bytes),
            signal_stack: Region::new(&layout.signal_stack, signal_bytes),
            outer_part: Region::new(&layout.outer_part, outer_bytes),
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

    /// Returns the output of the readers of script frames, if they have searched this stack.
    pub fn scripts(&self) -> Option<&'a [u8]> {
        (self.flags & SEARCHED != 0).then_some(self.scripts)
    }

    /// The innermost frames are those of the preloaded library, and not the program's.
    pub fn is_in_heap_sampler(&self) -> bool {
        self.flags & IN_HEAP_SAMPLER != 0
    }

    pub fn has_memory(&self) -> bool {
        !self.stack.bytes.is_empty()
    }

    /// Brings the copy, which another CPU wrote, into this one's cache. Each frame tells where the
    /// next one is, so the unwinder would otherwise wait for memory at every frame.
    #[inline]
    pub fn prefetch(&self) {
        const MAX_BYTES: usize = 16 << 10;
        crate::arch::prefetch(&self.stack.bytes[..self.stack.bytes.len().min(MAX_BYTES)]);
    }

    pub fn is_32_bit(&self) -> bool {
        self.flags & IS_32_BIT != 0
    }

    #[inline(always)]
    pub fn read_u64(&self, address: u64) -> Option<u64> {
        self.stack
            .read_u64(address)
            .or_else(|| self.read_elsewhere(address))
    }

    #[cold]
    fn read_elsewhere(&self, address: u64) -> Option<u64> {
        (self.signal_stack.read_u64(address)).or_else(|| self.outer_part.read_u64(address))
    }

    /// Whether some page of the stack could not be read, as when it is swapped out.
    #[inline]
    pub fn has_holes(&self) -> bool {
        self.stack.holes.is_some()
    }

    /// Whether `address` lies in the part of the stack that the probe has tried to copy.
    pub fn spans(&self, address: u64) -> bool {
        address.wrapping_sub(self.stack.address) < self.stack.bytes.len() as u64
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

    #[inline(always)]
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

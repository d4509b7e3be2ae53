//! Go's own table of functions, which even a stripped program has. It gives each function's name
//! and, for each instruction, the size of the frame. Go 1.18 and later.

use std::ops::Range;

use gimli::{EndianSlice, LittleEndian, Reader as _};

use crate::Image;
use crate::image::{Limit, string_at};

const TABLE: Limit = Limit::new("Go's function table", 256 << 20);
const SECTIONS: [&str; 2] = [".gopclntab", ".data.rel.ro.gopclntab"];
const MAGIC_1_18: u32 = 0xffff_fff0;
const MAGIC_1_20: u32 = 0xffff_fff1;
const MAX_NAME: usize = 4096;
/// A function's list of frame sizes is read from its start, on the capture path.
const MAX_SIZE_CHANGES: usize = 1 << 16;

const FLAG_TOP_FRAME: u8 = 1;
const FLAG_WRITES_SP: u8 = 2;

pub(crate) struct GoTable {
    bytes: Vec<u8>,
    count: usize,
    text: u64,
    names: usize,
    values: usize,
    functions: usize,
    /// Where the flags are in a function's record.
    flags: usize,
}

pub(crate) struct GoFunction<'a> {
    pub range: Range<u64>,
    pub name: &'a [u8],
    flags: u8,
    frame_sizes: &'a [u8],
}

impl GoTable {
    pub fn load(image: &Image) -> Option<Self> {
        let section = SECTIONS.iter().find_map(|name| image.section(name))?;
        let bytes = image.read_section(section, TABLE).ok()?;
        let flags = match u32::from_le_bytes(*bytes.first_chunk()?) {
            MAGIC_1_18 => 37,
            MAGIC_1_20 => 41,
            _ => return None,
        };
        let word = |index: usize| Some(u64::from_le_bytes(*bytes.get(8 * index..)?.first_chunk()?));
        let offset = |index| {
            usize::try_from(word(index)?)
                .ok()
                .filter(|it| *it < bytes.len())
        };
        let mut table = Self {
            count: offset(1)?,
            text: word(3)?,
            names: offset(4)?,
            values: offset(7)?,
            functions: offset(8)?,
            flags,
            bytes,
        };
        if table.text == 0 {
            // Later versions do not state it. Go's own linker puts its code first.
            table.text = image.section(".text")?.address;
            let entry = table.find(image.entry_point())?;
            (entry.range.start == image.entry_point() && entry.name.starts_with(b"_rt0_"))
                .then_some(())?;
        }
        Some(table)
    }

    pub fn find(&self, address: u64) -> Option<GoFunction<'_>> {
        let wanted = u32::try_from(address.checked_sub(self.text)?).ok()?;
        // Pairs of a start and the place of a record, and then the end of the last function.
        let pairs = self.bytes[self.functions..].as_chunks::<4>().0;
        let starts = pairs.get(..2 * self.count)?.as_chunks::<2>().0;
        let next = starts.partition_point(|[start, _]| u32::from_le_bytes(*start) <= wanted);
        let [start, record] = starts[next.checked_sub(1)?].map(u32::from_le_bytes);
        let end = u32::from_le_bytes(*pairs.get(2 * next)?);
        let record = self.bytes.get(self.functions + record as usize..)?;
        let field = |offset: usize| Some(u32::from_le_bytes(*record.get(offset..)?.first_chunk()?));
        let absolute = |offset: u32| self.text.saturating_add(offset.into());
        (start <= wanted && wanted < end).then_some(GoFunction {
            range: absolute(start)..absolute(end),
            name: string_at(&self.bytes[self.names..], field(4)?, MAX_NAME),
            flags: *record.get(self.flags)?,
            frame_sizes: match field(16)? {
                0 => &[],
                offset => self.bytes.get(self.values + offset as usize..)?,
            },
        })
    }
}

impl GoFunction<'_> {
    /// Whether a goroutine or a thread begins here. The signal handler has the same flag.
    pub fn is_outermost(&self) -> bool {
        self.flags & FLAG_TOP_FRAME != 0 && self.name != b"runtime.sigtramp"
    }

    /// Whether it moves to another stack, so that its frame size says nothing.
    pub fn switches_stack(&self) -> bool {
        self.flags & FLAG_WRITES_SP != 0
    }

    /// Whether it leaves the goroutine for good, and starts the thread's own stack afresh.
    pub fn enters_scheduler(&self) -> bool {
        matches!(
            self.name,
            b"runtime.mcall" | b"runtime.morestack" | b"runtime.clone"
        )
    }

    /// Whether it runs a part of the runtime on the thread's own stack, and then comes back.
    pub fn borrows_system_stack(&self) -> bool {
        self.name == b"runtime.systemstack"
    }

    /// The bytes between the stack pointer and the return address.
    pub fn frame_size(&self, address: u64) -> Option<i32> {
        let mut input = EndianSlice::new(self.frame_sizes, LittleEndian);
        let (mut size, mut end) = (-1i32, self.range.start);
        for _ in 0..MAX_SIZE_CHANGES {
            let zigzag = input.read_uleb128_u32().ok().filter(|&it| it != 0)?;
            size = size.wrapping_add((zigzag >> 1) as i32 ^ -((zigzag & 1) as i32));
            end = end.checked_add(input.read_uleb128().ok()?)?;
            if address < end {
                return (size >= 0).then_some(size);
            }
        }
        None
    }
}

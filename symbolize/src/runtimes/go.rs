//! Go, whose programs have no `.eh_frame` and move between stacks.
//!
//! Even a stripped program has Go's own table of functions. From Go 1.18 on it gives each
//! function's name and, for each instruction, the size of the frame.

use std::ops::Range;

use gimli::{EndianSlice, LittleEndian, Reader as _};
use object::elf;

use super::runtime::{Cursor, Runtime, RuntimeRule, StackCheck};
use crate::address::{ModuleOffset, ProcessAddress};
use crate::arch::runtimes::{GO_CODE_UNIT, GO_INJECTION, go_step, is_go_top_frame};
use crate::arch::{Flow, Instruction, MachineCode};
use crate::elf::{Derived, Image, RawSymbols, string_at};
use crate::limit::Limit;
use crate::stack::{Arrival, End, Place};

/// The table is held in memory whole. With a larger one, stacks go by frame pointers and names come
/// from the symbol table.
const MAX_TABLE: Limit = Limit::new("Go's function table", 256 << 20);
const SECTIONS: [&str; 2] = [".gopclntab", ".data.rel.ro.gopclntab"];
const MAGIC_1_18: u32 = 0xffff_fff0;
const MAGIC_1_20: u32 = 0xffff_fff1;
const MAX_NAME: usize = 4096;
/// A function's list of frame sizes is read from its start, on the capture path. Code beyond this
/// many entries counts as having no table.
const MAX_SIZE_CHANGES: usize = 1 << 16;
/// The longest form of the stack check has fewer instructions, and so has the code that saves the
/// arguments, grows the stack and restores them.
const MAX_STACK_CHECK: usize = 10;
const MAX_STACK_GROWTH: usize = 96;
/// A wrapper only moves arguments. A larger function is taken for none.
const MAX_WRAPPER_BYTES: u64 = 1024;

const FLAG_TOP_FRAME: u8 = 1;
const FLAG_WRITES_SP: u8 = 2;

/// The plug-in for Go.
pub(super) struct Go;

impl Runtime for Go {
    fn rule(&self, image: &Image, place: Place) -> Option<RuntimeRule> {
        let Some(function) = function_at(image, place.lookup()) else {
            let is_top = place.after_call && is_top_frame(image, place.offset);
            return is_top.then_some(RuntimeRule::Outermost);
        };
        if function.is_outermost() || place.after_call && function.enters_scheduler() {
            return Some(RuntimeRule::Outermost);
        }
        if place.after_call && function.borrows_system_stack() {
            return Some(RuntimeRule::CallerOnOtherStack);
        }
        Some(match function.frame_size(place.lookup().0) {
            Some(size) if !function.switches_stack() => {
                let step = go_step(size, place.after_call);
                match GO_INJECTION.filter(|_| function.is_injected()) {
                    Some(transfer) => RuntimeRule::Transfer(step, transfer),
                    None => RuntimeRule::Step(step),
                }
            }
            _ => RuntimeRule::IgnoreTables,
        })
    }

    /// It has no rule for the frame pointer, nor for the functions that switch stacks.
    fn has_unusable_debug_frame(&self, image: &Image) -> bool {
        is_go(image)
    }

    /// Go switches stacks in the middle of functions, and only its frame pointers follow.
    fn defeats_code_analysis(&self, image: &Image, place: Place) -> bool {
        place.after_call && is_go(image)
    }

    /// A new goroutine gets a return address in `runtime.goexit`, which never called it.
    fn is_return_site(&self, image: &Image, offset: ModuleOffset) -> bool {
        is_top_frame(image, offset)
    }

    /// Go always keeps the chain of frame pointers, which may cross to another stack. It cuts the
    /// chain with zero where the scheduler takes over from a goroutine.
    fn leave_without_rule(
        &self,
        image: &Image,
        cursor: &mut dyn Cursor,
    ) -> Option<Result<Arrival, End>> {
        is_go(image).then(|| match cursor.frame_pointer()? {
            ProcessAddress(0) => Err(End::NoRule),
            record => cursor.follow_record(record),
        })
    }

    fn function<'a>(
        &self,
        image: &'a Image,
        offset: ModuleOffset,
    ) -> Option<(Range<ModuleOffset>, &'a [u8])> {
        let GoFunction { range, name, .. } = function_at(image, offset)?;
        Some((ModuleOffset(range.start)..ModuleOffset(range.end), name))
    }

    fn functions<'a>(&self, image: &'a Image) -> Vec<(Range<ModuleOffset>, &'a [u8])> {
        let extent = |range: Range<u64>| ModuleOffset(range.start)..ModuleOffset(range.end);
        (all_functions(image).map(|it| (extent(it.range), it.name))).collect()
    }

    fn is_goroutine_code(&self, image: &Image, offset: ModuleOffset) -> bool {
        function_at(image, offset).is_some()
    }

    fn has_unlisted_goroutine_code(&self, image: &Image) -> bool {
        is_go(image) && image.derived::<Option<GoTable>>().is_none()
    }

    /// Go has two calling conventions, and the table gives the wrapper between them the name of
    /// the function that it calls.
    fn is_wrapper(&self, image: &Image, start: ModuleOffset) -> bool {
        let Some(GoFunction { range, name, .. }) = function_at(image, start) else {
            return false;
        };
        let is_namesake = |target| {
            let callee = function_at(image, ModuleOffset(target));
            target != range.start
                && callee.is_some_and(|it| it.range.start == target && it.name == name)
        };
        let size = range.end - range.start;
        size <= MAX_WRAPPER_BYTES
            && Instruction::decode(&image.code(range.start, size), range.start)
                .any(|it| it.direct_target().is_some_and(is_namesake))
    }

    /// The check has one or two branches to code that calls `morestack` and jumps to the start.
    fn stack_check(&self, image: &Image, code: &[Instruction]) -> Option<StackCheck> {
        let start = code.first()?.address();
        function_at(image, ModuleOffset(start))?;
        let restart = |target| {
            let growth = &code[code
                .binary_search_by_key(&target, Instruction::address)
                .ok()?..];
            let growth = growth.iter().take(MAX_STACK_GROWTH);
            let mut transfers = growth.filter(|it| it.flow() != Flow::Next);
            let (call, jump) = (transfers.next()?, transfers.next()?);
            (matches!(call.flow(), Flow::Call(_)) && jump.flow() == Flow::Jump(start))
                .then(|| jump.address())
        };
        let prologue = code.iter().take(MAX_STACK_CHECK).enumerate();
        let mut checks = prologue.filter_map(|(index, instruction)| match instruction.flow() {
            Flow::Branch(target) => Some(StackCheck {
                length: index + 1,
                restart: restart(target)?,
            }),
            _ => None,
        });
        checks.next_back()
    }

    fn panic_function(&self, image: &Image) -> Option<ModuleOffset> {
        let function = all_functions(image).find(|it| it.name == b"runtime.gopanic")?;
        Some(ModuleOffset(function.range.start))
    }
}

/// This is apart from the table, since programs from before Go 1.18 have none that can be read.
struct IsGo(bool);

impl Derived for IsGo {
    fn read(image: &Image) -> Self {
        Self(image.section(".go.buildinfo").is_some())
    }
}

impl Derived for Option<GoTable> {
    fn read(image: &Image) -> Self {
        GoTable::load(image)
    }
}

/// Whether the image has Go's runtime.
pub fn is_go(image: &Image) -> bool {
    image.derived::<IsGo>().0
}

fn is_top_frame(image: &Image, return_address: ModuleOffset) -> bool {
    is_go(image) && is_go_top_frame(image, return_address.0)
}

fn function_at(image: &Image, offset: ModuleOffset) -> Option<GoFunction<'_>> {
    image.derived::<Option<GoTable>>().as_ref()?.find(offset.0)
}

fn all_functions(image: &Image) -> impl Iterator<Item = GoFunction<'_>> {
    let table = image.derived::<Option<GoTable>>().iter();
    table.flat_map(|table| (0..table.count).map_while(|index| table.at(index)))
}

/// Returns where Go's code begins, by the symbol table.
fn text_symbol(image: &Image) -> Option<u64> {
    let symbols = RawSymbols::load(image, elf::SHT_SYMTAB, || MAX_TABLE.bytes).ok()?;
    let text = symbols
        .functions(image)
        .find(|it| it.name == b"runtime.text")?;
    Some(text.start)
}

/// The contents of `.gopclntab`, and where its parts begin.
struct GoTable {
    bytes: Vec<u8>,
    count: usize,
    text: u64,
    names: usize,
    values: usize,
    functions: usize,
    /// Where the flags are in a function's record.
    flags: usize,
}

struct GoFunction<'a> {
    range: Range<u64>,
    name: &'a [u8],
    flags: u8,
    frame_sizes: &'a [u8],
}

impl GoTable {
    fn load(image: &Image) -> Option<Self> {
        let section = SECTIONS.iter().find_map(|name| image.section(name))?;
        let bytes = image.read_section(section, MAX_TABLE).ok()?;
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
            // Later versions do not state where the code begins. Go's own linker puts it first.
            table.text = image.section(".text")?.address;
            let is_first = table.find(image.entry_point()).is_some_and(|it| {
                it.range.start == image.entry_point() && it.name.starts_with(b"_rt0_")
            });
            if !is_first {
                table.text = text_symbol(image)?;
            }
        }
        Some(table)
    }

    fn find(&self, address: u64) -> Option<GoFunction<'_>> {
        let wanted = u32::try_from(address.checked_sub(self.text)?).ok()?;
        let starts = self.list().get(..2 * self.count)?.as_chunks::<2>().0;
        let next = starts.partition_point(|[start, _]| u32::from_le_bytes(*start) <= wanted);
        (self.at(next.checked_sub(1)?)).filter(|it| it.range.contains(&address))
    }

    /// The list has pairs of a function's start and the place of its record. The end of the last
    /// function follows them.
    fn list(&self) -> &[[u8; 4]] {
        self.bytes[self.functions..].as_chunks().0
    }

    fn at(&self, index: usize) -> Option<GoFunction<'_>> {
        let words = self.list().get(2 * index..)?.first_chunk()?;
        let [start, record, end] = words.map(u32::from_le_bytes);
        let record = self.bytes.get(self.functions + record as usize..)?;
        let field = |offset: usize| Some(u32::from_le_bytes(*record.get(offset..)?.first_chunk()?));
        let absolute = |offset: u32| self.text.saturating_add(offset.into());
        Some(GoFunction {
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
    fn is_outermost(&self) -> bool {
        self.flags & FLAG_TOP_FRAME != 0 && self.name != b"runtime.sigtramp"
    }

    /// Whether it moves to another stack, so that its frame size says nothing.
    fn switches_stack(&self) -> bool {
        self.flags & FLAG_WRITES_SP != 0
    }

    /// Whether the signal handler makes a thread enter it, at any instruction.
    fn is_injected(&self) -> bool {
        matches!(
            self.name,
            b"runtime.sigpanic" | b"runtime.asyncPreempt" | b"runtime.debugCallV2"
        )
    }

    /// Whether it leaves the goroutine for good, and starts the thread's own stack afresh.
    fn enters_scheduler(&self) -> bool {
        matches!(
            self.name,
            b"runtime.mcall" | b"runtime.morestack" | b"runtime.clone"
        )
    }

    /// Whether it runs a part of the runtime on the thread's own stack, and then comes back.
    fn borrows_system_stack(&self) -> bool {
        self.name == b"runtime.systemstack"
    }

    /// Returns the number of bytes between the stack pointer and the return address.
    fn frame_size(&self, address: u64) -> Option<i32> {
        let mut input = EndianSlice::new(self.frame_sizes, LittleEndian);
        let (mut size, mut end) = (-1i32, self.range.start);
        for _ in 0..MAX_SIZE_CHANGES {
            let zigzag = input.read_uleb128_u32().ok().filter(|&it| it != 0)?;
            size = size.wrapping_add((zigzag >> 1) as i32 ^ -((zigzag & 1) as i32));
            end = end.checked_add(input.read_uleb128().ok()?.checked_mul(GO_CODE_UNIT)?)?;
            if address < end {
                return (size >= 0).then_some(size);
            }
        }
        None
    }
}

//! Frames in the kernel. They are offsets from its first instruction, so no address is recorded.

use std::fs::File;
use std::io::{Read, Seek};
use std::ops::Range;
use std::sync::OnceLock;

use tracyd_recording::{Frame, Module, ModuleId, ModuleKind, Recording, SourceFrame, Symbol};

/// The search for `_stext` reads only this much, since it is among the first lines and the kernel
/// is slow to write the rest.
const BYTES_BEFORE_TEXT: [u64; 2] = [4 << 10, 256 << 10];
const ADDRESS_DIGITS: usize = 16;
/// An address this far past a symbol no longer belongs to its function.
const MAX_FUNCTION_BYTES: u64 = 1 << 20;
/// The probes copy at most this many kernel frames, which is the kernel's default limit. In a stack
/// of this many, the last is replaced by the marker [`CUT`].
const MAX_FRAMES: usize = 127;
const CUT: u64 = u64::MAX;

/// Symbolizes kernel frames from `/proc/kallsyms`.
pub struct Kallsyms {
    pub module: ModuleId,
    start: u64,
    symbols: File,
    /// The table is read at first use, on one of the symbolizer's threads.
    table: OnceLock<KernelSymbols>,
}

impl Kallsyms {
    /// `None` where `/proc/kallsyms` hides the addresses from tracyd.
    pub fn new(symbols: File, recording: &Recording) -> Option<Self> {
        let find_start = |bytes| KernelSymbols::read(&symbols, bytes).address_of("_stext");
        let start = BYTES_BEFORE_TEXT.into_iter().find_map(find_start);
        let start = start.filter(|&address| address != 0)?;
        let module = recording.add_module(Module {
            path: "[kernel]".into(),
            build_id: Vec::new(),
            kind: ModuleKind::Kernel,
        });
        Some(Self {
            module,
            start,
            symbols,
            table: OnceLock::new(),
        })
    }

    /// `addresses` are an instruction pointer, then return addresses.
    pub fn frames(&self, addresses: impl Iterator<Item = u64>) -> impl Iterator<Item = Frame> {
        addresses.enumerate().map(|(depth, address)| Frame {
            module: self.module,
            offset: match depth + 1 {
                MAX_FRAMES => CUT,
                _ => (address.wrapping_sub(self.start)).wrapping_sub(u64::from(depth > 0)),
            },
        })
    }

    pub fn symbol(&self, offset: u64) -> Symbol {
        if offset == CUT {
            return named("[more kernel frames]", CUT);
        }
        let table = (self.table).get_or_init(|| KernelSymbols::read(&self.symbols, u64::MAX));
        let address = offset.wrapping_add(self.start);
        let after = table.functions.partition_point(|it| it.0 <= address);
        let Some((start, name)) = table.functions[..after]
            .last()
            .filter(|(start, _)| address - start < MAX_FUNCTION_BYTES)
        else {
            return Symbol::default();
        };
        named(&table.text[name.clone()], start.wrapping_sub(self.start))
    }
}

fn named(function: &str, function_start: u64) -> Symbol {
    let frame = SourceFrame {
        function: function.into(),
        file: "".into(),
        line: 0,
    };
    Symbol {
        function_start,
        function_size: 0,
        frames: vec![frame],
    }
}

struct KernelSymbols {
    text: String,
    /// Addresses in order, each with the place of its name.
    functions: Vec<(u64, Range<usize>)>,
}

impl KernelSymbols {
    fn read(mut symbols: &File, max_bytes: u64) -> Self {
        let mut text = String::new();
        // What was read before an error is still right.
        let _ = (symbols.rewind()).and_then(|()| symbols.take(max_bytes).read_to_string(&mut text));
        let mut end = 0;
        let function = |line: &str| {
            let start = end;
            end += line.len();
            // `ADDRESS KIND NAME`, and after a tab the module.
            let (address, rest) = line.split_at_checked(ADDRESS_DIGITS)?;
            let (kind, name) = rest.split_at_checked(" T ".len())?;
            let name = &name[..name.find(['\t', '\n'])?];
            // Each function may follow some padding that has a symbol of its own.
            if !matches!(kind, " t " | " T " | " w " | " W ") || name.starts_with("__pfx_") {
                return None;
            }
            let start = start + address.len() + kind.len();
            Some((
                u64::from_str_radix(address, 16).ok()?,
                start..start + name.len(),
            ))
        };
        let mut functions: Vec<_> = text.split_inclusive('\n').filter_map(function).collect();
        functions.sort_by_key(|(address, _)| *address);
        Self { text, functions }
    }

    fn address_of(&self, wanted: &str) -> Option<u64> {
        let mut functions = self.functions.iter();
        Some(functions.find(|it| self.text[it.1.clone()] == *wanted)?.0)
    }
}

#[cfg(test)]
mod limits {
    use super::*;

    #[test]
    fn the_last_frame_of_a_full_kernel_stack_is_a_marker() {
        let symbols = tracyd_sys::fs::memory_file(b"ffffffff81000000 T _stext\n").unwrap();
        let kernel = Kallsyms::new(symbols, &Recording::new(Default::default(), 1 << 20)).unwrap();
        let outermost = |depth| {
            let frames = kernel.frames(std::iter::repeat_n(kernel.start + 8, depth));
            kernel
                .symbol(frames.last().unwrap().offset)
                .frames
                .remove(0)
                .function
        };
        assert_eq!(&*outermost(MAX_FRAMES - 1), "_stext");
        assert_eq!(&*outermost(MAX_FRAMES), "[more kernel frames]");
    }
}

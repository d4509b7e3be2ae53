//! Frames in the kernel. They are offsets from its first instruction, so no address is recorded.

use std::fs::File;
use std::io::{BufRead, BufReader, Seek};
use std::sync::OnceLock;

use tracyd_recording::{Frame, Module, ModuleId, ModuleKind, Recording, SourceFrame, Symbol};

/// `_stext` is among the first lines, and the kernel is slow to write the rest.
const LINES_BEFORE_TEXT: usize = 4096;
/// A gap this long after a symbol is no longer its function.
const LARGEST_FUNCTION: u64 = 1 << 20;

pub struct Kernel {
    pub module: ModuleId,
    start: u64,
    symbols: File,
    /// Offsets and names, in order. Read at first use, on the naming thread.
    functions: OnceLock<Vec<(u64, Box<str>)>>,
}

impl Kernel {
    /// `None` where `/proc/kallsyms` hides the addresses from tracyd.
    pub fn new(symbols: File, recording: &Recording) -> Option<Self> {
        let (start, _) = functions(&symbols, LINES_BEFORE_TEXT)
            .find(|(address, name)| &**name == "_stext" && *address != 0)?;
        let module = recording.add_module(Module {
            path: "[kernel]".into(),
            build_id: Vec::new(),
            kind: ModuleKind::Kernel,
        });
        Some(Self {
            module,
            start,
            symbols,
            functions: OnceLock::new(),
        })
    }

    /// `addresses` are an instruction pointer, then return addresses.
    pub fn frames(&self, addresses: impl Iterator<Item = u64>) -> impl Iterator<Item = Frame> {
        addresses.enumerate().map(|(depth, address)| Frame {
            module: self.module,
            offset: address
                .wrapping_sub(self.start)
                .wrapping_sub(u64::from(depth > 0)),
        })
    }

    pub fn symbol(&self, offset: u64) -> Symbol {
        let functions = self.functions.get_or_init(|| {
            let mut all: Vec<_> = functions(&self.symbols, usize::MAX)
                .map(|(address, name)| (address.wrapping_sub(self.start), name))
                .collect();
            all.sort_by_key(|(offset, _)| *offset);
            all
        });
        let after = functions.partition_point(|(start, _)| *start <= offset);
        let Some((start, name)) = functions[..after]
            .last()
            .filter(|(start, _)| offset - start < LARGEST_FUNCTION)
        else {
            return Symbol::default();
        };
        let frame = SourceFrame {
            function: (**name).into(),
            file: "".into(),
            line: 0,
        };
        Symbol {
            function_start: *start,
            function_size: 0,
            frames: vec![frame],
        }
    }
}

fn functions(mut symbols: &File, most_lines: usize) -> impl Iterator<Item = (u64, Box<str>)> {
    let _ = symbols.rewind();
    BufReader::new(symbols)
        .lines()
        .take(most_lines)
        .map_while(Result::ok)
        .filter_map(|line| {
            let mut words = line.split_ascii_whitespace();
            let (address, kind, name) = (words.next()?, words.next()?, words.next()?);
            // Each function may follow some padding that has a symbol of its own.
            let is_function = matches!(kind, "t" | "T" | "w" | "W") && !name.starts_with("__pfx_");
            Some((
                u64::from_str_radix(address, 16)
                    .ok()
                    .filter(|_| is_function)?,
                name.into(),
            ))
        })
}

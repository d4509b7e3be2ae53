//! Frames in the kernel. They are offsets from its first instruction, so no address is recorded.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use tracyd_broker::{Broker, MAX_KERNEL_ADDRESSES};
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

/// Symbolizes kernel frames. A probe names them, or else `/proc/kallsyms`, which is slow to read.
pub struct Kallsyms {
    pub module: ModuleId,
    start: u64,
    broker: Arc<dyn Broker>,
    symbols: File,
    /// The table is read at first use, on one of the symbolizer's threads.
    table: OnceLock<KernelSymbols>,
}

impl Kallsyms {
    /// `None` where `/proc/kallsyms` hides the addresses from tracyd.
    pub fn new(symbols: File, broker: Arc<dyn Broker>, recording: &Recording) -> Option<Self> {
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
            broker,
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

    /// Returns a symbol for each offset.
    pub fn symbols(&self, offsets: &[u64]) -> Vec<Symbol> {
        let of_some = |offsets: &[u64]| {
            (self.ask_probe(offsets))
                .unwrap_or_else(|_| offsets.iter().map(|&it| self.look_up(it)).collect())
        };
        let symbols = offsets.chunks(MAX_KERNEL_ADDRESSES).flat_map(of_some);
        let marked = symbols.zip(offsets).map(|(symbol, &offset)| match offset {
            CUT => named("[more kernel frames]", CUT),
            _ => symbol,
        });
        marked.collect()
    }

    fn ask_probe(&self, offsets: &[u64]) -> io::Result<Vec<Symbol>> {
        let addresses = Vec::from_iter(offsets.iter().map(|it| it.wrapping_add(self.start)));
        let lines = io::read_to_string(self.broker.name_in_kernel(&addresses)?)?;
        let symbol = |(line, offset): (&str, &u64)| {
            let (name, rest) = line.split_once("+0x")?;
            let within = u64::from_str_radix(rest.split_once('/')?.0, 16).ok()?;
            Some(named(name, offset.wrapping_sub(within)))
        };
        Ok(lines
            .lines()
            .zip(offsets)
            .map(|it| symbol(it).unwrap_or_default())
            .collect())
    }

    fn look_up(&self, offset: u64) -> Symbol {
        let table = (self.table).get_or_init(|| KernelSymbols::read(&self.symbols, u64::MAX));
        let address = offset.wrapping_add(self.start);
        let after = table.functions.partition_point(|it| it.0 <= address);
        let Some((start, name)) = table.functions[..after]
            .last()
            .filter(|(start, _)| address - start < MAX_FUNCTION_BYTES)
        else {
            return Symbol::default();
        };
        named(table.name(name), start.wrapping_sub(self.start))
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
        definitions: Vec::new(),
    }
}

struct KernelSymbols {
    /// The functions' names, one after another.
    text: String,
    /// Addresses in order, each with the place of its name.
    functions: Vec<(u64, Range<u32>)>,
}

impl KernelSymbols {
    /// What was read before an error is still right, so errors only end the table.
    fn read(mut symbols: &File, max_bytes: u64) -> Self {
        let (mut text, mut functions, mut line) = (String::new(), Vec::new(), String::new());
        let is_rewound = symbols.rewind().is_ok();
        let mut lines = BufReader::with_capacity(64 << 10, symbols.take(max_bytes));
        while is_rewound && lines.read_line(&mut line).is_ok_and(|size| size > 0) {
            if let Some((address, name)) = parse_function(&line) {
                functions.push((address, text.len() as u32..(text.len() + name.len()) as u32));
                text.push_str(name);
            }
            line.clear();
        }
        functions.sort_by_key(|(address, _)| *address);
        Self { text, functions }
    }

    fn name(&self, place: &Range<u32>) -> &str {
        &self.text[place.start as usize..place.end as usize]
    }

    fn address_of(&self, wanted: &str) -> Option<u64> {
        let mut functions = self.functions.iter();
        Some(functions.find(|it| self.name(&it.1) == wanted)?.0)
    }
}

/// A line is `ADDRESS KIND NAME`, and after a tab the module.
fn parse_function(line: &str) -> Option<(u64, &str)> {
    let (address, rest) = line.split_at_checked(ADDRESS_DIGITS)?;
    let (kind, name) = rest.split_at_checked(" T ".len())?;
    // Each function may follow some padding that has a symbol of its own.
    if !matches!(kind, " t " | " T " | " w " | " W ") || name.starts_with("__pfx_") {
        return None;
    }
    Some((
        u64::from_str_radix(address, 16).ok()?,
        &name[..name.find(['\t', '\n'])?],
    ))
}

#[cfg(test)]
mod limits {
    use super::*;

    #[test]
    fn the_last_frame_of_a_full_kernel_stack_is_a_marker() {
        let symbols = tracyd_sys::fs::memory_file(b"ffffffff81000000 T _stext\n").unwrap();
        let recording = Recording::new(Default::default(), 1 << 20);
        let kernel = Kallsyms::new(
            symbols,
            Arc::new(tracyd_broker::UnprivilegedBroker),
            &recording,
        )
        .unwrap();
        let outermost = |depth| {
            let frames = kernel.frames(std::iter::repeat_n(kernel.start + 8, depth));
            let mut symbols = kernel.symbols(&[frames.last().unwrap().offset]);
            symbols.remove(0).frames.remove(0).function
        };
        assert_eq!(&*outermost(MAX_FRAMES - 1), "_stext");
        assert_eq!(&*outermost(MAX_FRAMES), "[more kernel frames]");
    }
}

#[cfg(test)]
mod tests {
    use tracyd_broker::LocalBroker;

    use super::*;

    #[test]
    fn the_probe_names_functions_as_the_kernels_list_does() {
        let broker = Arc::new(LocalBroker::open(None, &Default::default()).unwrap().0);
        let recording = Recording::new(Default::default(), 1 << 20);
        let kernel = Kallsyms::new(broker.kernel_symbols().unwrap(), broker, &recording).unwrap();
        let table = KernelSymbols::read(&kernel.symbols, u64::MAX);
        let offsets = ["schedule", "do_exit", "vfs_read"]
            .map(|it| table.address_of(it).unwrap() + 4 - kernel.start);
        assert_eq!(
            kernel.ask_probe(&offsets).unwrap(),
            offsets.map(|it| kernel.look_up(it))
        );
        assert_eq!(kernel.ask_probe(&[1 << 63]).unwrap(), [Symbol::default()]);
    }
}

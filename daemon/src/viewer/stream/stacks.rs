//! Stacks as made-up addresses, and the names behind them.
//!
//! An address is the number of a 4 GiB range of one module, then the low half of the offset. The
//! viewer tells kernel frames by the top bit, so their ranges count down from the top.

use std::sync::Arc;

use foldhash::HashMap;
use tracyd_protocol::Item;
use tracyd_recording::{
    FrameId, ModuleId, ModuleKind, Recording, SourceFrame, StackEnd, StackId, Symbol,
};

use super::code::Code;
use super::names::{Names, UNKNOWN};
use super::omissions::Omission;
use super::output::{Census, MAX_TEXT_SIZE, Output, clip};

/// What fits in a payload.
const MAX_DEPTH: usize = u16::MAX as usize / 8;
const MAX_INLINED: usize = u8::MAX as usize;
const MAX_ADDRESSES: usize = 1 << 21;
/// The most frames in the cache of translated stacks.
const MAX_CACHED_FRAMES: usize = 1 << 21;
/// The viewer keeps a function's size in 24 bits.
const MAX_SYMBOL_SIZE: u64 = (1 << 24) - 1;
/// Up to Tracy 0.13, the statistics leave out a function whose file starts with a square bracket.
const NO_SOURCE: &str = "<no source>";
/// Range 0 holds the markers, and the symbols that have no room in their module.
const FIRST_SPARE_ADDRESS: u64 = 0x1000;

pub struct Stacks {
    pub code: Code,
    cache: HashMap<StackId, Box<[[u8; 8]]>>,
    cached_frames: usize,
    census: Census,
    ranges: HashMap<(ModuleId, u32), u32>,
    origins: HashMap<u64, Origin>,
    markers: HashMap<&'static str, u64>,
    /// The address that stands for a function inlined in a symbol, or without a known start.
    derived: HashMap<(u64, Arc<str>), u64>,
    /// How many of each function's addresses stand for functions inlined in it.
    inlined: HashMap<u64, u64>,
    symbols: HashMap<u64, SourceFrame>,
    next_spare: u64,
}

#[derive(Clone, Copy)]
enum Origin {
    Frame(FrameId),
    Marker(&'static str),
}

impl Default for Stacks {
    fn default() -> Self {
        Self {
            code: Code::default(),
            cache: HashMap::default(),
            cached_frames: 0,
            census: Census::default(),
            ranges: HashMap::default(),
            origins: HashMap::default(),
            markers: HashMap::default(),
            derived: HashMap::default(),
            inlined: HashMap::default(),
            symbols: HashMap::default(),
            next_spare: FIRST_SPARE_ADDRESS,
        }
    }
}

impl Stacks {
    /// Sends the payload of `id`, which is never empty.
    pub fn send(&mut self, id: StackId, recording: &Recording, out: &mut Output) {
        if let Some(addresses) = self.cache.get(&id) {
            return out.send(Item::CallstackPayload(addresses));
        }
        if self.origins.len() > MAX_ADDRESSES || !self.census.admit(id) {
            out.omissions.count(Omission::Stacks);
            let marker = self.marker("[past the viewer's limit of stacks]");
            return out.send(Item::CallstackPayload(&[marker.to_le_bytes()]));
        }
        let addresses: Box<[_]> = self
            .translate(id, recording)
            .into_iter()
            .map(u64::to_le_bytes)
            .collect();
        out.send(Item::CallstackPayload(&addresses));
        if self.cached_frames > MAX_CACHED_FRAMES {
            self.cache.clear();
            self.cached_frames = 0;
        }
        self.cached_frames += addresses.len();
        self.cache.insert(id, addresses);
    }

    fn translate(&mut self, id: StackId, recording: &Recording) -> Vec<u64> {
        let Some(stack) = recording.stack(id) else {
            return vec![self.marker(UNKNOWN)];
        };
        let frames = stack.frames.iter().take(MAX_DEPTH - 1);
        let mut addresses: Vec<_> = frames
            .map(|&frame| self.address(frame, recording))
            .collect();
        if let Some(&leaf) = addresses.iter().find(|&&address| address >> 63 == 0) {
            self.code.add_leaf(leaf);
        }
        let end = if addresses.len() < stack.frames.len() {
            StackEnd::Truncated
        } else {
            stack.end
        };
        if let Some(root) = root_marker(end).or(addresses.is_empty().then_some(UNKNOWN)) {
            addresses.push(self.marker(root));
        }
        addresses
    }

    fn address(&mut self, id: FrameId, recording: &Recording) -> u64 {
        let Some(frame) = recording.frame(id) else {
            return self.marker(UNKNOWN);
        };
        let next = self.ranges.len() as u32 + 1;
        let range = *self
            .ranges
            .entry((frame.module, (frame.offset >> 32) as u32))
            .or_insert_with(|| {
                let kernel = recording
                    .module(frame.module)
                    .is_some_and(|module| module.kind == ModuleKind::Kernel);
                if kernel { !next } else { next }
            });
        let address = u64::from(range) << 32 | u64::from(frame.offset as u32);
        self.origins.insert(address, Origin::Frame(id));
        address
    }

    fn marker(&mut self, text: &'static str) -> u64 {
        if let Some(&address) = self.markers.get(text) {
            return address;
        }
        let address = self.spare_address();
        self.markers.insert(text, address);
        self.origins.insert(address, Origin::Marker(text));
        address
    }

    /// Spare addresses lie apart, since the viewer counts a symbol's end as part of it.
    fn spare_address(&mut self) -> u64 {
        self.next_spare += 2;
        self.next_spare
    }

    /// Whether the recording may yet learn the names for `address`.
    pub fn is_unresolved(&self, address: u64, recording: &Recording) -> bool {
        matches!(self.origins.get(&address), Some(&Origin::Frame(id))
            if recording.symbol(id).is_none() && recording.frame(id).is_some())
    }

    /// Answers a query for a frame.
    pub fn describe_frame(
        &mut self,
        address: u64,
        recording: &Recording,
        names: &mut Names,
        out: &mut Output,
    ) {
        let (image, functions) = self.resolve(address, recording);
        out.send_string(&image);
        out.send(Item::CallstackFrameSize {
            address,
            count: functions.len() as u8,
        });
        for Function {
            source,
            symbol,
            size,
        } in functions
        {
            names.issue_file(&source.file);
            out.send_string(&source.function);
            out.send(Item::SecondString(file_name(&source).as_bytes()));
            out.send(Item::CallstackFrame {
                line: source.line,
                symbol,
                symbol_size: size as u32,
            });
            if symbol != 0 {
                self.symbols.entry(symbol).or_insert(source);
            }
        }
    }

    /// Answers a query for a symbol, with its first line, or else the place where it was first seen.
    pub fn describe_symbol(
        &self,
        symbol: u64,
        recording: &Recording,
        names: &mut Names,
        out: &mut Output,
    ) {
        let first = self.code.first_line(symbol, recording);
        let source = first.as_ref().or(self.symbols.get(&symbol));
        if let Some(source) = source {
            names.issue_file(&source.file);
        }
        out.send_string(match source {
            Some(source) if source.file.is_empty() => NO_SOURCE,
            source => source.map_or(UNKNOWN, file_name),
        });
        out.send(Item::SymbolInformation {
            line: source.map_or(0, |source| source.line),
            symbol,
        });
    }

    /// The module's path, and the functions at `address` with the real one last.
    fn resolve(&mut self, address: u64, recording: &Recording) -> (Arc<str>, Vec<Function>) {
        let nameless = |text: &str, symbol| {
            let source = SourceFrame {
                function: text.into(),
                file: "".into(),
                line: 0,
            };
            vec![Function {
                source,
                symbol,
                size: 0,
            }]
        };
        let frame = match self.origins.get(&address) {
            Some(&Origin::Frame(id)) => recording
                .frame(id)
                .map(|frame| (frame, recording.symbol(id).unwrap_or_default())),
            Some(&Origin::Marker(text)) => return (UNKNOWN.into(), nameless(text, address)),
            None => None,
        };
        let Some((frame, symbol)) = frame.or_else(|| self.code.find(address, recording)) else {
            return (UNKNOWN.into(), nameless(UNKNOWN, 0));
        };
        let image = recording
            .module(frame.module)
            .map_or(UNKNOWN.into(), |module| module.path.clone());
        let Some((real, inlined)) = symbol.frames.split_last() else {
            let file = image.rsplit('/').next().unwrap_or_default();
            let functions = nameless(&format!("{file}+{:#x}", frame.offset), address);
            return (image, functions);
        };

        let (start, size) = self.extent(address, frame.offset, &symbol, real);
        self.code.add_function(address, frame, (start, size));
        let mut functions = vec![Function {
            source: real.clone(),
            symbol: start,
            size,
        }];
        let mut caller = start;
        for source in inlined.iter().take(MAX_INLINED - 1).rev() {
            caller = self.derive(caller, &source.function, (start, size));
            functions.push(Function {
                source: source.clone(),
                symbol: caller,
                size: 0,
            });
        }
        functions.reverse();
        (image, functions)
    }

    /// The address and size of the real function. One without a known extent goes by its name.
    fn extent(
        &mut self,
        address: u64,
        offset: u64,
        symbol: &Symbol,
        real: &SourceFrame,
    ) -> (u64, u64) {
        // Kernel functions have no size, and only their address tells the viewer what they are.
        let is_kernel = address >> 63 == 1;
        match offset.checked_sub(symbol.function_start) {
            Some(distance)
                if (distance < symbol.function_size || is_kernel)
                    && distance <= u64::from(address as u32) =>
            {
                (
                    address - distance,
                    symbol.function_size.min(MAX_SYMBOL_SIZE),
                )
            }
            _ => (self.derive(address >> 32 << 32, &real.function, (0, 0)), 0),
        }
    }

    /// The viewer finds the function that holds an inlined one by its address, so that lies within
    /// `extent` while there is room.
    fn derive(&mut self, parent: u64, function: &Arc<str>, extent: (u64, u64)) -> u64 {
        let key = (parent, function.clone());
        if let Some(&address) = self.derived.get(&key) {
            return address;
        }
        let (start, size) = extent;
        let used = self.inlined.entry(start).or_default();
        *used += 1;
        let address = if *used < size {
            start + *used
        } else {
            self.spare_address()
        };
        self.derived.insert(key, address);
        address
    }
}

struct Function {
    source: SourceFrame,
    symbol: u64,
    size: u64,
}

fn file_name(source: &SourceFrame) -> &str {
    if source.file.is_empty() {
        UNKNOWN
    } else {
        clip(&source.file, MAX_TEXT_SIZE)
    }
}

/// The outermost frame of a stack that does not reach its thread's entry point, or may lack frames.
fn root_marker(end: StackEnd) -> Option<&'static str> {
    Some(match end {
        StackEnd::Complete | StackEnd::Client => return None,
        StackEnd::CompleteByFramePointers => "[by frame pointers]",
        StackEnd::NoUserContext => "[no user context]",
        StackEnd::Unknown => UNKNOWN,
        StackEnd::Truncated => "[truncated]",
        StackEnd::UnreadableStack => "[unreadable stack]",
        StackEnd::UnmappedCode => "[unmapped code]",
        StackEnd::NoUnwindRule => "[no unwind rule]",
        StackEnd::BadUnwindRule => "[bad unwind rule]",
    })
}

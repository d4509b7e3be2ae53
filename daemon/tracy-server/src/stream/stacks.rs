//! Stacks as made-up addresses, and the names behind them.
//!
//! An address is the number of a 4 GiB range of one module in one [`Space`], and then the low half
//! of the offset. The viewer tells kernel frames by the top bit, so their ranges count down from
//! the top.

use std::sync::Arc;

use foldhash::HashMap;
use tracyd_protocol::Item;
use tracyd_recording::{
    FrameId, ModuleId, ModuleKind, ProcessId, Recording, SourceFrame, StackEnd, StackId, Symbol,
    Time,
};
use tracyd_report::unnamed_function;

use super::code::ServedCode;
use super::names::{UNKNOWN, ViewerNames};
use super::omissions::Omission;
use super::output::{DistinctCounter, MAX_TEXT_SIZE, Output, clip};
use super::processes::{Processes, Space, StackContext};

/// So many frames fit in a payload. A deeper stack is cut, and ends in `[truncated]`.
const MAX_DEPTH: usize = u16::MAX as usize / 8;
/// The protocol counts the functions of a frame in one byte. Further inlined ones are left out.
const MAX_INLINED: usize = u8::MAX as usize;
/// Bounds the memory for the addresses that a viewer may ask about. Past it, a marker stands for
/// each new stack, and those are counted.
const MAX_ADDRESSES: usize = 1 << 21;
/// The most frames in the cache of translated stacks.
const MAX_CACHED_FRAMES: usize = 1 << 21;
/// The viewer keeps a function's size in 24 bits.
const MAX_SYMBOL_SIZE: u64 = (1 << 24) - 1;
/// Up to Tracy 0.13, the statistics leave out a function whose file starts with a square bracket.
/// From 0.14, the flame graph leaves out a caller whose file is unknown.
const NO_SOURCE: &str = "<no source>";
/// Range 0 holds the markers, and the symbols that have no room in their module.
const FIRST_SPARE_ADDRESS: u64 = 0x1000;

/// The stacks, addresses and symbols that one viewer was given.
pub struct ViewerStacks {
    pub code: ServedCode,
    processes: Processes,
    cache: HashMap<(StackId, StackContext), Box<[[u8; 8]]>>,
    cached_frames: usize,
    distinct: DistinctCounter,
    ranges: HashMap<(Space, ModuleId, u32), u32>,
    range_spaces: HashMap<u32, Space>,
    origins: HashMap<u64, (Space, AddressOwner)>,
    markers: HashMap<(Space, AddressOwner), u64>,
    /// The address that stands for a function inlined in a symbol, or without a known start.
    derived: HashMap<(u64, Arc<str>), u64>,
    /// How many of each function's addresses stand for functions inlined in it.
    inlined: HashMap<u64, u64>,
    symbols: HashMap<u64, SourceFrame>,
    next_spare: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum AddressOwner {
    Frame(FrameId),
    Process(ProcessId),
    Marker(&'static str),
}

impl Default for ViewerStacks {
    fn default() -> Self {
        Self {
            code: ServedCode::default(),
            processes: Processes::default(),
            cache: HashMap::default(),
            cached_frames: 0,
            distinct: DistinctCounter::default(),
            ranges: HashMap::default(),
            range_spaces: HashMap::default(),
            origins: HashMap::default(),
            markers: HashMap::default(),
            derived: HashMap::default(),
            inlined: HashMap::default(),
            symbols: HashMap::default(),
            next_spare: FIRST_SPARE_ADDRESS,
        }
    }
}

impl ViewerStacks {
    /// How to send a sample or a wait stack. `process` is `None` for the session's first.
    pub fn sample_context(
        &mut self,
        process: Option<ProcessId>,
        is_wait: bool,
        recording: &Recording,
        out: &Output,
    ) -> StackContext {
        // Past that limit a marker stands for the whole stack.
        let process = process.filter(|_| self.origins.len() <= MAX_ADDRESSES);
        let space = process.map_or(Space::First, |process| {
            self.processes.meet(process, out.latest as Time, recording);
            self.processes.space(process, is_wait)
        });
        StackContext {
            space,
            root: process,
        }
    }

    /// Sends the payload of `id`, which is never empty.
    pub fn send(
        &mut self,
        id: StackId,
        context: StackContext,
        recording: &Recording,
        out: &mut Output,
    ) {
        if let Some(addresses) = self.cache.get(&(id, context)) {
            return out.send(Item::CallstackPayload(addresses));
        }
        if self.origins.len() > MAX_ADDRESSES || !self.distinct.admit((id, context)) {
            out.omissions.count(Omission::ViewerStacks);
            let marker = self.marker(context.space, "[past the viewer's limit of stacks]");
            return out.send(Item::CallstackPayload(&[marker.to_le_bytes()]));
        }
        let depth = MAX_DEPTH - usize::from(context.root.is_some());
        let mut addresses = self.translate(id, context.space, depth, recording);
        if let Some(process) = context.root {
            // A process has one root, although it may wait before it gets a space.
            addresses.push(self.spare_address_for(Space::First, AddressOwner::Process(process)));
        }
        let addresses: Box<[_]> = addresses.into_iter().map(u64::to_le_bytes).collect();
        out.send(Item::CallstackPayload(&addresses));
        if self.cached_frames > MAX_CACHED_FRAMES {
            self.cache.clear();
            self.cached_frames = 0;
        }
        self.cached_frames += addresses.len();
        self.cache.insert((id, context), addresses);
    }

    /// The address of the stack's innermost frame.
    pub fn leaf_address(
        &mut self,
        id: StackId,
        context: StackContext,
        recording: &Recording,
    ) -> Option<u64> {
        let leaf = *recording.stack(id)?.frames.first()?;
        (self.origins.len() <= MAX_ADDRESSES).then(|| self.address(leaf, context.space, recording))
    }

    /// Returns at most `depth` addresses.
    fn translate(
        &mut self,
        id: StackId,
        space: Space,
        depth: usize,
        recording: &Recording,
    ) -> Vec<u64> {
        let Some(stack) = recording.stack(id) else {
            return vec![self.marker(space, UNKNOWN)];
        };
        let frames = stack.frames.iter().take(depth - 1);
        let mut addresses: Vec<_> = frames
            .map(|&frame| self.address(frame, space, recording))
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
            addresses.push(self.marker(space, root));
        }
        addresses
    }

    fn address(&mut self, id: FrameId, space: Space, recording: &Recording) -> u64 {
        let Some(frame) = recording.frame(id) else {
            return self.marker(space, UNKNOWN);
        };
        let range = self.range(space, frame.module, (frame.offset >> 32) as u32, recording);
        let address = range | u64::from(frame.offset as u32);
        self.origins
            .insert(address, (space, AddressOwner::Frame(id)));
        address
    }

    /// The first address for the offsets of a module that have `high_half`.
    fn range(
        &mut self,
        space: Space,
        module: ModuleId,
        high_half: u32,
        recording: &Recording,
    ) -> u64 {
        let next = self.ranges.len() as u32 + 1;
        let number = self
            .ranges
            .entry((space, module, high_half))
            .or_insert_with(|| {
                let module = recording.module(module);
                let is_kernel = module.is_some_and(|it| it.kind == ModuleKind::Kernel);
                let number = if is_kernel { !next } else { next };
                self.range_spaces.insert(number, space);
                number
            });
        u64::from(*number) << 32
    }

    /// The viewer also asks for addresses that it finds in a function's code.
    fn space_of(&self, address: u64) -> Space {
        match self.origins.get(&address) {
            Some(&(space, _)) => space,
            None => self
                .range_spaces
                .get(&((address >> 32) as u32))
                .copied()
                .unwrap_or_default(),
        }
    }

    fn marker(&mut self, space: Space, text: &'static str) -> u64 {
        self.spare_address_for(space, AddressOwner::Marker(text))
    }

    fn spare_address_for(&mut self, space: Space, origin: AddressOwner) -> u64 {
        if let Some(&address) = self.markers.get(&(space, origin)) {
            return address;
        }
        let address = self.spare_address();
        self.markers.insert((space, origin), address);
        self.origins.insert(address, (space, origin));
        address
    }

    /// Spare addresses lie apart, since the viewer counts a symbol's end as part of it.
    fn spare_address(&mut self) -> u64 {
        self.next_spare += 2;
        self.next_spare
    }

    /// Whether the recording may yet learn the names for `address`.
    pub fn is_unresolved(&self, address: u64, recording: &Recording) -> bool {
        matches!(self.origins.get(&address), Some(&(_, AddressOwner::Frame(id)))
            if recording.symbol(id).is_none() && recording.frame(id).is_some())
    }

    /// When the process whose root frame is at `address` was first sampled.
    pub fn process_met_at(&self, address: u64) -> Option<Time> {
        match self.origins.get(&address)? {
            &(_, AddressOwner::Process(process)) => self.processes.met_at(process),
            _ => None,
        }
    }

    /// Answers a query for a frame.
    pub fn describe_frame(
        &mut self,
        address: u64,
        recording: &Recording,
        names: &mut ViewerNames,
        out: &mut Output,
    ) {
        let (image, functions) = self.resolve(address, recording);
        out.send_string(
            &self
                .processes
                .image(image, self.space_of(address), recording),
        );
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
        names: &mut ViewerNames,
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
        let space = self.space_of(address);
        let nameless = |text: &str, symbol| vec![Function::without_source(text, symbol)];
        let frame = match self.origins.get(&address).map(|it| it.1) {
            Some(AddressOwner::Frame(id)) => recording
                .frame(id)
                .map(|frame| (frame, recording.symbol(id).unwrap_or_default())),
            Some(AddressOwner::Marker(text)) => return (UNKNOWN.into(), nameless(text, address)),
            Some(AddressOwner::Process(process)) => {
                let label = self.processes.label(process, recording);
                let mut root = Function::without_source(&label, address);
                root.source.file = NO_SOURCE.into();
                return (label.into(), vec![root]);
            }
            None => None,
        };
        let Some((frame, symbol)) = frame.or_else(|| self.code.find(address, recording)) else {
            return (UNKNOWN.into(), nameless(UNKNOWN, 0));
        };
        let module = recording.module(frame.module);
        let is_script = module
            .as_ref()
            .is_some_and(|it| it.kind == ModuleKind::Script);
        let image = module.map_or(UNKNOWN.into(), |module| module.path);
        let Some((real, inlined)) = symbol.frames.split_last() else {
            let start = extent(address, frame.offset, &symbol).map_or(address, |it| it.0);
            return (
                image,
                nameless(&unnamed_function(recording, frame, Some(&symbol)), start),
            );
        };

        // The frames of a function without an extent may lie in any range of its module.
        let (start, size) = extent(address, frame.offset, &symbol).unwrap_or_else(|| {
            let module = self.range(space, frame.module, 0, recording);
            // A script may have several functions of one name.
            let first_line = if is_script {
                symbol.function_start as u32
            } else {
                0
            };
            (
                self.derive(module | u64::from(first_line), &real.function, (0, 0)),
                0,
            )
        });
        self.code.add_function(address, frame, (start, size));
        let mut functions = vec![Function {
            source: real.clone(),
            symbol: start,
            size,
        }];
        let mut caller = start;
        for source in inlined.iter().take(MAX_INLINED - 1).rev() {
            caller = self.derive(caller, &source.function, (start, size));
            functions.push(Function::new(source.clone(), caller));
        }
        functions.reverse();
        (image, functions)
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

impl Function {
    fn new(source: SourceFrame, symbol: u64) -> Self {
        Self {
            source,
            symbol,
            size: 0,
        }
    }

    fn without_source(name: &str, symbol: u64) -> Self {
        let source = SourceFrame {
            function: name.into(),
            file: "".into(),
            line: 0,
        };
        Self::new(source, symbol)
    }
}

/// The address and size of the real function at `address`, if they are known.
fn extent(address: u64, offset: u64, symbol: &Symbol) -> Option<(u64, u64)> {
    // Kernel functions have no size, and only their address tells the viewer what they are.
    let is_kernel = address >> 63 == 1;
    let distance = offset.checked_sub(symbol.function_start)?;
    let is_inside = distance < symbol.function_size || is_kernel;
    (is_inside && distance <= u64::from(address as u32)).then(|| {
        (
            address - distance,
            symbol.function_size.min(MAX_SYMBOL_SIZE),
        )
    })
}

fn file_name(source: &SourceFrame) -> &str {
    if source.file.is_empty() {
        UNKNOWN
    } else {
        clip(&source.file, MAX_TEXT_SIZE)
    }
}

/// The outermost frame of a stack that does not reach its thread's entry point.
fn root_marker(end: StackEnd) -> Option<&'static str> {
    Some(match end {
        StackEnd::Complete | StackEnd::CompleteByFramePointers | StackEnd::Client => return None,
        StackEnd::NoUserContext => "[no user context]",
        StackEnd::Unknown => UNKNOWN,
        StackEnd::Truncated => "[truncated]",
        StackEnd::UnreadableStack => "[unreadable stack]",
        StackEnd::UnmappedCode => "[unmapped code]",
        StackEnd::NoUnwindRule => "[no unwind rule]",
        StackEnd::BadUnwindRule => "[bad unwind rule]",
    })
}

//! Asks for whatever an id stands for, and takes in the answers.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use tracyd_protocol::{CpuArch, Item, KeyedString, Query, Version, Welcome, WelcomeFlags};

use super::model::{
    Address, Frame, Location, LocationFields, LocationIndex, LocationUse, Model, Stack, Symbol,
    Text,
};
use super::payloads::{Slots, text};
use super::queries::{Answers, Queries};
use super::rejection::Checked;

const MAX_STATIC_LOCATIONS: usize = 32_765;
const MAX_DYNAMIC_LOCATIONS: usize = 32_767;
const MAX_STACKS: usize = (1 << 24) - 1;
const MAX_CODE_SIZE: u32 = 128 * 1024;
/// Older viewers ask for a frame again with each new stack, until the answer is in.
const FRAMES_ASKED_ONCE_SINCE: u32 = 76;
const SOURCES_NEED_CODE_TRANSFER_SINCE: u32 = 82;

/// The strings, locations and frames that the viewer has asked for, with their answers.
pub struct Dictionary {
    pub queries: Queries,
    repeats_frames: bool,
    texts: HashMap<(KeyedString, u64), Text>,
    static_locations: HashMap<u64, LocationIndex>,
    unanswered_locations: VecDeque<Location>,
    dynamic_locations: HashMap<([String; 3], u32, u32), LocationIndex>,
    stacks: HashMap<Vec<[u8; 8]>, Stack>,
    addresses: HashMap<u64, Address>,
    arriving: Option<ArrivingFrames>,
    /// The size and image of each symbol.
    symbols: HashMap<u64, (u32, String)>,
    sources: Sources,
}

struct ArrivingFrames {
    address: u64,
    image: String,
    count: usize,
    frames: Vec<Frame>,
}

struct Sources {
    enabled: bool,
    /// Ids of strings that will turn out to be paths.
    unanswered_paths: HashSet<u64>,
    /// By the id of their query.
    paths: Vec<String>,
}

impl Dictionary {
    pub fn new(welcome: &Welcome, version: Version, credits: usize) -> Self {
        let transfers = welcome.flags.contains(WelcomeFlags::CODE_TRANSFER)
            || version.number() < SOURCES_NEED_CODE_TRANSFER_SINCE;
        Self {
            queries: Queries::new(version, credits),
            repeats_frames: version.number() < FRAMES_ASKED_ONCE_SINCE,
            texts: Default::default(),
            static_locations: Default::default(),
            unanswered_locations: Default::default(),
            dynamic_locations: Default::default(),
            stacks: Default::default(),
            addresses: Default::default(),
            arriving: None,
            symbols: Default::default(),
            sources: Sources {
                enabled: welcome.exec_time != 0 && transfers,
                unanswered_paths: Default::default(),
                paths: Vec::new(),
            },
        }
    }

    pub fn text(&mut self, kind: KeyedString, id: u64) -> Text {
        let ask = || {
            if let Some(query) = query_for(kind, id) {
                self.queries.ask(query);
            }
            Text::default()
        };
        self.texts.entry((kind, id)).or_insert_with(ask).clone()
    }

    pub fn string(&mut self, id: u64) -> Checked<Text> {
        require!(id != 0, "a string has the id 0");
        Ok(self.text(KeyedString::String, id))
    }

    pub fn static_location(&mut self, id: u64, model: &mut Model) -> Checked<LocationIndex> {
        if let Some(&index) = self.static_locations.get(&id) {
            return Ok(index);
        }
        require!(id != 0, "a source location has the id 0");
        require!(
            self.static_locations.len() < MAX_STATIC_LOCATIONS,
            "too many static source locations"
        );
        let location = Location::default();
        self.unanswered_locations.push_back(location.clone());
        self.queries.ask(Query::SourceLocation(id));
        let index = add_location(model, location);
        self.static_locations.insert(id, index);
        Ok(index)
    }

    /// `strings` are the name, the function and the file.
    pub fn dynamic_location(
        &mut self,
        strings: [String; 3],
        line: u32,
        color: u32,
        model: &mut Model,
    ) -> Checked<LocationIndex> {
        let key = (strings, line, color);
        if let Some(&index) = self.dynamic_locations.get(&key) {
            return Ok(index);
        }
        require!(
            self.dynamic_locations.len() < MAX_DYNAMIC_LOCATIONS,
            "too many dynamic source locations"
        );
        let [name, function, file] = key.0.clone();
        self.ask_source(&file, None, model);
        let fields = LocationFields {
            name: (!name.is_empty()).then(|| name.into()),
            function: function.into(),
            file: file.into(),
            line,
            color,
        };
        let index = add_location(model, Location(Arc::new(fields.into())));
        self.dynamic_locations.insert(key, index);
        Ok(index)
    }

    pub fn stack(&mut self, addresses: &[[u8; 8]]) -> Checked<Stack> {
        if let Some(stack) = self.stacks.get(addresses) {
            return Ok(stack.clone());
        }
        require!(!addresses.is_empty(), "a stack is empty");
        require!(self.stacks.len() < MAX_STACKS, "too many stacks");
        let frames = addresses
            .iter()
            .map(|&bytes| self.address(u64::from_le_bytes(bytes)));
        let stack = Stack(frames.collect::<Checked<_>>()?);
        self.stacks.insert(addresses.into(), stack.clone());
        Ok(stack)
    }

    pub fn answer(&mut self, item: Item, slots: &mut Slots, model: &mut Model) -> Checked {
        match item {
            Item::String { kind, id, text: t } => self.answer_text(kind, id, text(t), model)?,
            Item::SourceLocation {
                name,
                function,
                file,
                line,
                color,
            } => {
                self.queries.settle(Answers::AnyLocation)?;
                let fields = LocationFields {
                    name: (name != 0).then(|| self.text(KeyedString::String, name)),
                    file: self.string(file)?,
                    function: self.string(function)?,
                    line,
                    color,
                };
                if let Some(path) = fields.file.0.get() {
                    self.ask_source(path, None, model);
                } else {
                    self.sources.unanswered_paths.insert(file);
                }
                let location = self.unanswered_locations.pop_front().expect("it was asked");
                location.0.get_or_init(|| fields);
            }
            Item::CallstackFrameSize { address, count } => {
                require!(self.arriving.is_none(), "frames are missing from an answer");
                require!(count > 0, "an address has no frames");
                self.queries.settle(Query::CallstackFrame(address))?;
                self.arriving = Some(ArrivingFrames {
                    address,
                    image: slots.single.take()?,
                    count: count.into(),
                    frames: Vec::new(),
                });
            }
            Item::CallstackFrame {
                line,
                symbol,
                symbol_size,
            } => {
                let mut arriving = self.arriving.take().ok_or("a frame was not announced")?;
                let frame = Frame {
                    address: arriving.address,
                    symbol,
                    function: slots.single.take()?,
                    file: slots.second.take()?,
                    line,
                    image: arriving.image.clone(),
                    inlined: arriving.frames.len() + 1 < arriving.count,
                };
                if symbol != 0 && !self.symbols.contains_key(&symbol) {
                    let details = (symbol_size, frame.image.clone());
                    self.symbols.insert(symbol, details);
                    self.queries.ask(Query::Symbol(symbol));
                }
                self.ask_source(&frame.file, Some(&frame.image), model);
                arriving.frames.push(frame);
                if arriving.frames.len() < arriving.count {
                    self.arriving = Some(arriving);
                } else {
                    self.addresses[&arriving.address].get_or_init(|| arriving.frames);
                }
            }
            Item::SymbolInformation { symbol, line } => {
                self.queries.settle(Query::Symbol(symbol))?;
                let (size, image) = self.symbols[&symbol].clone();
                let transfers = model.welcome.flags.contains(WelcomeFlags::CODE_TRANSFER);
                if transfers && (1..=MAX_CODE_SIZE).contains(&size) {
                    self.queries.ask(Query::SymbolCode { symbol, size });
                }
                let file = slots.single.take()?;
                self.ask_source(&file, Some(&image), model);
                let (code, places) = (None, Vec::new());
                model.symbols.insert(
                    symbol,
                    Symbol {
                        file,
                        line,
                        code,
                        places,
                    },
                );
            }
            Item::SymbolCode { symbol, code } => {
                self.queries.settle(Answers::AnyCode)?;
                let size = self.symbols.get(&symbol).map(|&(size, _)| size as usize);
                require!(
                    size == Some(code.len()),
                    "code is not of the size asked for"
                );
                let shown = model
                    .symbols
                    .get_mut(&symbol)
                    .ok_or("code was not asked for")?;
                shown.code = Some(code.into());
                let addresses = match model.welcome.cpu_arch {
                    CpuArch::X86_64 => x86_places(symbol, code).collect(),
                    CpuArch::ARM64 => arm64_places(symbol, code).collect(),
                    _ => Vec::new(),
                };
                for address in addresses {
                    shown.places.push(Stack([self.address(address)?].into()));
                }
            }
            Item::SourceCode { id, text } => {
                self.queries.settle(Query::SourceCode(id))?;
                let path = self.sources.paths[id as usize].clone();
                let text = String::from_utf8_lossy(text).into_owned();
                model.sources.insert(path, Some(text));
            }
            Item::AckSourceCodeNotAvailable { id } => self.queries.settle(Query::SourceCode(id))?,
            Item::AckSymbolCodeNotAvailable => self.queries.settle(Answers::AnyCode)?,
            Item::AckNoop => self.queries.settle(Answers::AnyTransfer)?,
            _ => unreachable!("not an answer"),
        }
        Ok(())
    }

    pub fn waiting_for(&self) -> Option<String> {
        if let Some(query) = self.queries.blocker() {
            return Some(format!("the answer to {query:x?}"));
        }
        if let Some(arriving) = &self.arriving {
            return Some(format!("more frames at {:#x}", arriving.address));
        }
        let mut texts = self.texts.iter();
        let ((_, thread), _) = texts.find(|((kind, _), text)| {
            *kind == KeyedString::ExternalThreadName && text.0.get().is_none()
        })?;
        Some(format!("the external name of thread {thread}"))
    }

    fn answer_text(&mut self, kind: KeyedString, id: u64, text: String, m: &mut Model) -> Checked {
        if let Some(query) = query_for(kind, id) {
            self.queries.settle(query)?;
        }
        if kind == KeyedString::String && self.sources.unanswered_paths.remove(&id) {
            self.ask_source(&text, None, m);
        }
        let asked = self.texts.get(&(kind, id));
        let fresh = asked.is_some_and(|slot| slot.0.set(text).is_ok());
        require!(fresh, "an answer has no open query");
        Ok(())
    }

    fn address(&mut self, address: u64) -> Checked<Address> {
        // The viewer packs flags into the top two bits, and restores them from the next two.
        require!(
            address >> 62 == address >> 60 & 3,
            "the address {address:#x} is not canonical"
        );
        let asked = self.addresses.contains_key(&address);
        let frames = self.addresses.entry(address).or_default();
        if !asked || self.repeats_frames && frames.get().is_none() {
            self.queries.ask(Query::CallstackFrame(address));
        }
        Ok(frames.clone())
    }

    /// Asks as a viewer on another machine does, which has no copy of its own.
    fn ask_source(&mut self, path: &str, image: Option<&str>, model: &mut Model) {
        if !self.sources.enabled || model.sources.contains_key(path) {
            return;
        }
        model.sources.insert(path.into(), None);
        for text in image.into_iter().chain([path]) {
            Query::transfer(text.as_bytes()).for_each(|query| self.queries.ask(query));
        }
        let id = self.sources.paths.len() as u32;
        self.queries.ask(Query::SourceCode(id));
        self.sources.paths.push(path.into());
    }
}

/// `None` for the name that comes along with the answer to another query.
fn query_for(kind: KeyedString, id: u64) -> Option<Query> {
    Some(match kind {
        KeyedString::String => Query::String(id),
        KeyedString::ThreadName => Query::ThreadString(id),
        KeyedString::PlotName => Query::PlotName(id),
        KeyedString::FrameName => Query::FrameName(id),
        KeyedString::FiberName => Query::FiberName(id),
        KeyedString::ExternalName => Query::ExternalName(id),
        KeyedString::ExternalThreadName => return None,
    })
}

fn add_location(model: &mut Model, location: Location) -> LocationIndex {
    model.locations.push(LocationUse {
        location,
        zones: 0,
        gpu_zones: 0,
    });
    model.locations.len() - 1
}

/// The addresses whose frames the disassembly view needs.
fn x86_places(start: u64, code: &[u8]) -> impl Iterator<Item = u64> {
    let decoder = iced_x86::Decoder::with_ip(64, code, start, iced_x86::DecoderOptions::NONE);
    let instructions = decoder.into_iter().take_while(|one| !one.is_invalid());
    instructions
        .flat_map(|one| [one.ip(), one.near_branch_target()])
        .filter(|&address| address != 0)
}

/// The same for arm64, where the targets are those of `b` and `bl`.
fn arm64_places(start: u64, code: &[u8]) -> impl Iterator<Item = u64> {
    let words = code.as_chunks().0.iter().copied().map(i32::from_le_bytes);
    (start..).step_by(4).zip(words).flat_map(|(address, word)| {
        let target = address.wrapping_add_signed((word << 6 >> 4).into());
        std::iter::once(address).chain((word >> 26 & 0x1f == 0b101).then_some(target))
    })
}

//! The entries of the dictionary, with their sizes and their encoding.

use std::sync::Arc;

use crate::codec::{Decoder, Encoder, Field};
use crate::envelope::Decoded;
use crate::key::{EntryKind, Key};
use crate::{
    Crash, Definition, Frame, Listing, ListingId, Location, Module, Process, SourceFile,
    SourceFrame, Stack, Symbol, Thread,
};

/// What the tables spend on an entry, beside its text and lists.
const ENTRY_OVERHEAD: usize = 192;

/// An entry is the value that an id stands for.
#[derive(Clone)]
pub(crate) enum Entry {
    Process(Process),
    Thread(Thread),
    Module(Module),
    Frame(Frame, Option<Arc<Symbol>>, Option<ListingId>),
    Stack(Stack),
    Location(Location),
    Name(Arc<str>),
    Crash(Arc<Crash>),
    Listing(Arc<Listing>),
    SourceFile(Arc<SourceFile>),
}

impl Entry {
    pub fn kind(&self) -> EntryKind {
        match self {
            Self::Process(_) => EntryKind::Process,
            Self::Thread(_) => EntryKind::Thread,
            Self::Module(_) => EntryKind::Module,
            Self::Frame(..) => EntryKind::Frame,
            Self::Stack(_) => EntryKind::Stack,
            Self::Location(_) => EntryKind::Location,
            Self::Name(_) => EntryKind::Name,
            Self::Crash(_) => EntryKind::Crash,
            Self::Listing(_) => EntryKind::Listing,
            Self::SourceFile(_) => EntryKind::SourceFile,
        }
    }

    /// Visits the entries that this one refers to.
    pub fn parts(&self, mut visit: impl FnMut(Key)) {
        match self {
            Self::Thread(thread) => visit(thread.process.into()),
            Self::Frame(frame, _, listing) => {
                visit(frame.module.into());
                listing.iter().for_each(|&it| visit(it.into()));
            }
            Self::Listing(listing) => listing.parts(visit),
            Self::Stack(stack) => stack.frames.iter().for_each(|&frame| visit(frame.into())),
            Self::Crash(crash) => crash.parts(visit),
            _ => {}
        }
    }

    pub fn bytes(&self) -> u64 {
        let source_frame = |frame: &SourceFrame| {
            size_of::<SourceFrame>() + frame.function.len() + frame.file.len()
        };
        let content = match self {
            Self::Process(process) => {
                let places = process.host.iter().chain(&process.cgroup);
                process.name.len() + places.map(|text| text.len()).sum::<usize>()
            }
            Self::Thread(Thread { name, .. }) | Self::Name(name) => name.len(),
            Self::Module(module) => module.path.len() + module.build_id.len(),
            Self::Frame(_, None, _) => 0,
            Self::Frame(_, Some(symbol), _) => {
                let files = symbol.definitions.iter().flatten().map(|it| it.file.len());
                let texts = symbol.frames.iter().map(source_frame).chain(files);
                symbol.definitions.len() * size_of::<Definition>() + texts.sum::<usize>()
            }
            Self::Stack(stack) => size_of_val(&*stack.frames),
            Self::Location(place) => place.name.len() + place.function.len() + place.file.len(),
            Self::Crash(crash) => crash.bytes(),
            Self::Listing(listing) => listing.bytes(),
            Self::SourceFile(file) => file.bytes(),
        };
        (ENTRY_OVERHEAD + content) as u64
    }

    pub fn put(&self, out: &mut Encoder) {
        match self {
            Self::Process(process) if process.host.is_some() || process.cgroup.is_some() => {
                out.put_envelope(|out| {
                    self.put_first_fields(out);
                    process.host.put(out);
                    process.cgroup.put(out);
                });
            }
            Self::Frame(_, Some(symbol), _) if !symbol.definitions.is_empty() => {
                out.put_envelope(|out| {
                    self.put_first_fields(out);
                    symbol.definitions.put(out);
                });
            }
            Self::Crash(crash) if !crash.details.is_empty() => out.put_envelope(|out| {
                self.put_first_fields(out);
                crash.details.message.put(out);
                crash.details.variables.put(out);
            }),
            _ => self.put_first_fields(out),
        }
    }

    /// Returns `None` where the input is damaged.
    pub fn take(input: &mut Decoder) -> Option<Decoded<Self>> {
        if !input.is_at_envelope() {
            return Self::take_first_fields(input).map(Decoded::Whole);
        }
        input.take_envelope(|input| {
            let mut entry = Self::take_first_fields(input)?;
            match &mut entry {
                _ if input.is_empty() => {}
                Self::Process(process) => (process.host, process.cgroup) = input.take()?,
                Self::Frame(_, Some(symbol), _) => {
                    Arc::make_mut(symbol).definitions = input.take()?
                }
                Self::Crash(crash) => {
                    let details = &mut Arc::make_mut(crash).details;
                    (details.message, details.variables) = input.take()?;
                }
                _ => {}
            }
            Some(entry)
        })
    }

    /// Writes the tag and the fields of format version 1, which need no envelope.
    fn put_first_fields(&self, out: &mut Encoder) {
        (self.kind() as u8).put(out);
        match self {
            Self::Process(process) => (process.pid, &*process.name).put(out),
            Self::Thread(thread) => thread.put(out),
            Self::Module(module) => module.put(out),
            Self::Frame(frame, symbol, listing) => {
                frame.put(out);
                symbol.as_deref().cloned().put(out);
                listing.put(out);
            }
            Self::Stack(stack) => stack.put(out),
            Self::Location(location) => location.put(out),
            Self::Name(name) => name.put(out),
            Self::Crash(crash) => crash.put(out),
            Self::Listing(listing) => listing.put(out),
            Self::SourceFile(file) => file.put(out),
        }
    }

    fn take_first_fields(input: &mut Decoder) -> Option<Self> {
        Some(match input.take::<u8>()? {
            0 => Self::Process(Process::new(input.take()?, input.take()?)),
            1 => Self::Thread(input.take()?),
            2 => Self::Module(input.take()?),
            3 => Self::Frame(
                input.take()?,
                input.take::<Option<_>>()?.map(Arc::new),
                input.take()?,
            ),
            4 => Self::Stack(input.take()?),
            5 => Self::Location(input.take()?),
            6 => Self::Name(input.take()?),
            7 => Self::Crash(Arc::new(input.take()?)),
            8 => Self::Listing(Arc::new(input.take()?)),
            9 => Self::SourceFile(Arc::new(input.take()?)),
            _ => return None,
        })
    }
}

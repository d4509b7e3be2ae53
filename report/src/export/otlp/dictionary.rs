//! The `ProfilesDictionary` of one request.

use foldhash::HashMap;
use tracyd_recording::{JitRuntime, ModuleId, ModuleKind, Recording, StackId};

use crate::ClientPool;
use crate::export::entry::StackEntry;
use crate::export::protobuf::{Message, message};

/// The tables, by the numbers of their fields.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Table {
    Mappings = 1,
    Locations,
    Functions,
    Links,
    Strings,
    Attributes,
    Stacks,
}

/// Addresses are offsets into a module, so every mapping spans all of them.
const MAPPING_LIMIT: u64 = i64::MAX as u64;

/// Adds each entry at its first use, and never twice.
pub(super) struct Dictionary<'a> {
    recording: &'a Recording,
    pub encoded: Message,
    indexes: HashMap<Table, HashMap<Vec<u8>, u64>>,
    locations: HashMap<StackEntry, u64>,
}

impl<'a> Dictionary<'a> {
    pub fn new(recording: &'a Recording) -> Self {
        let mut dictionary = Self {
            recording,
            encoded: message(),
            indexes: HashMap::default(),
            locations: HashMap::default(),
        };
        // The first entry of each table stands for none.
        for table in [
            Table::Mappings,
            Table::Locations,
            Table::Functions,
            Table::Strings,
            Table::Attributes,
            Table::Stacks,
        ] {
            dictionary.index(table, Vec::new());
        }
        dictionary.index(
            Table::Links,
            message().bytes(1, &[0; 16]).bytes(2, &[0; 8]).0,
        );
        dictionary
    }

    pub fn string(&mut self, text: &str) -> u64 {
        self.index(
            Table::Strings,
            tracyd_common::text::printable(text).as_bytes().into(),
        )
    }

    /// `value` is an `AnyValue`.
    pub fn attribute(&mut self, key: &str, value: Message) -> u64 {
        let key = self.string(key);
        self.index(
            Table::Attributes,
            message().number(1, key).message(2, value).0,
        )
    }

    pub fn stack(&mut self, stack: Option<StackId>, pool: Option<ClientPool>) -> u64 {
        let entries = StackEntry::all_of(self.recording, stack, pool);
        let locations = Vec::from_iter(entries.into_iter().map(|it| self.location(it)));
        self.index(Table::Stacks, message().packed(1, &locations).0)
    }

    fn location(&mut self, entry: StackEntry) -> u64 {
        if let Some(&index) = self.locations.get(&entry) {
            return index;
        }
        let (mut location, lines) = (message(), entry.lines(self.recording));
        let frame = entry.place(self.recording);
        let kind = frame
            .and_then(|it| self.recording.module(it.module))
            .map(|it| it.kind);
        if let Some(frame) = frame.filter(|_| kind != Some(ModuleKind::Script)) {
            location = location
                .number(1, self.mapping(frame.module))
                .number(2, frame.offset);
        }
        for line in &lines {
            let (name, file) = (self.string(&line.function), self.string(&line.file));
            let function = self.index(
                Table::Functions,
                message().number(1, name).number(3, file).0,
            );
            location = location.message(3, message().number(1, function).number(2, line.line));
        }
        if let Some(frame_type) = frame.and_then(|it| self.frame_type(it.module)) {
            let attribute = self.attribute("profile.frame.type", text_value(frame_type));
            location = location.packed(4, &[attribute]);
        }
        let index = self.index(Table::Locations, location.0);
        *self.locations.entry(entry).or_insert(index)
    }

    /// The values are those of the semantic conventions.
    fn frame_type(&self, module: ModuleId) -> Option<&'static str> {
        let module = self.recording.module(module)?;
        match module.kind {
            ModuleKind::Kernel => Some("kernel"),
            ModuleKind::Elf => Some("native"),
            ModuleKind::Script if module.path.ends_with(".py") => Some("cpython"),
            ModuleKind::Script if module.path.ends_with(".lua") => Some("lua"),
            ModuleKind::Generated {
                runtime: JitRuntime::Jvm,
                ..
            } => Some("jvm"),
            ModuleKind::Generated {
                runtime: JitRuntime::Node,
                ..
            } => Some("v8js"),
            ModuleKind::Generated {
                runtime: JitRuntime::DotNet,
                ..
            } => Some("dotnet"),
            _ => None,
        }
    }

    fn mapping(&mut self, id: ModuleId) -> u64 {
        let Some(module) = self.recording.module(id) else {
            return 0;
        };
        let mut mapping = message()
            .number(2, MAPPING_LIMIT)
            .number(4, self.string(&module.path));
        if !module.build_id.is_empty() {
            let build_id =
                String::from_iter(module.build_id.iter().map(|byte| format!("{byte:02x}")));
            mapping = mapping.packed(
                5,
                &[self.attribute("process.executable.build_id.gnu", text_value(&build_id))],
            );
        }
        self.index(Table::Mappings, mapping.0)
    }

    fn index(&mut self, table: Table, entry: Vec<u8>) -> u64 {
        let indexes = self.indexes.entry(table).or_default();
        let next = indexes.len() as u64;
        *indexes.entry(entry).or_insert_with_key(|entry| {
            self.encoded = std::mem::take(&mut self.encoded).bytes(table as u32, entry);
            next
        })
    }
}

/// An `AnyValue`.
pub(super) fn text_value(text: &str) -> Message {
    message().text(1, text)
}

pub(super) fn number_value(number: u32) -> Message {
    message().number(3, number)
}

//! pprof's gzipped `Profile`. The field numbers are those of its `profile.proto`.

use std::collections::BTreeMap;
use std::io::{self, BufWriter, Write};
use std::sync::Arc;

use flate2::Compression;
use flate2::write::GzEncoder;
use foldhash::HashMap;
use tracyd_recording::{ModuleId, Recording, StackId, ThreadId};

use super::entry::StackEntry;
use super::protobuf::{Message, message};
use super::zone_labels;
use crate::names::{FrameLine, UNKNOWN, thread_name};
use crate::processes::Grouping;
use crate::{ClientPool, ProcessGroup, SampleRepeats, Scope, Waker, Weight, add};

const SAMPLE_TYPE: u32 = 1;
const SAMPLE: u32 = 2;
const MAPPING: u32 = 3;
const LOCATION: u32 = 4;
const FUNCTION: u32 = 5;
const STRING_TABLE: u32 = 6;
const TIME_NANOS: u32 = 9;
const DURATION_NANOS: u32 = 10;
const PERIOD_TYPE: u32 = 11;
const PERIOD: u32 = 12;

/// Addresses are offsets into a module, so every mapping spans all of them.
const MAPPING_LIMIT: u64 = i64::MAX as u64;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Group {
    thread: ThreadId,
    stack: Option<StackId>,
    pool: Option<ClientPool>,
    waker: Waker,
    zone: Option<Arc<str>>,
}

/// The count and the weight of each group.
pub(super) struct Pprof(BTreeMap<Group, [u64; 2]>);

impl Pprof {
    pub fn of(scope: &Scope) -> Self {
        let mut groups = BTreeMap::<_, [u64; 2]>::new();
        zone_labels::visit_stacks(scope, |it, zone| {
            let group = Group {
                thread: it.thread,
                stack: it.stack,
                pool: it.pool,
                waker: it.waker,
                zone,
            };
            let [count, weight] = groups.entry(group).or_default();
            add(count, it.count);
            add(weight, it.weight);
        });
        let period = scope.recording.info().sampling_period_ns;
        // Readers multiply the count by the period, and a thinned sample stands for several periods.
        if scope.filter.weight == Weight::Cpu && period > 0 {
            let mut periods = SampleRepeats::new(period);
            for [count, ns] in groups.values_mut() {
                *count = periods.units(*ns);
            }
        }
        Self(groups)
    }

    pub fn write(&self, scope: &Scope, out: &mut dyn Write) -> io::Result<()> {
        let mut writer = ProfileWriter {
            recording: scope.recording,
            pending: message(),
            strings: HashMap::default(),
            functions: HashMap::default(),
            locations: HashMap::default(),
            mappings: HashMap::default(),
        };
        writer.header(scope);
        if let Some(program) = self.program(scope.recording) {
            writer.mapping(program);
        }
        let times = self.0.iter().map(|(group, [_, ns])| (group.thread, *ns));
        let grouping = Grouping::of_threads(scope.recording, times);
        let mut out = BufWriter::new(GzEncoder::new(out, Compression::default()));
        for (group, values) in &self.0 {
            writer.sample(group, values, grouping.label(scope.recording, group.thread));
            out.write_all(&std::mem::take(&mut writer.pending).0)?;
        }
        out.write_all(&writer.pending.0)?;
        out.into_inner()?.finish().map(drop)
    }

    /// pprof takes the first mapping for the program's, which holds a main thread's entry point.
    fn program(&self, recording: &Recording) -> Option<ModuleId> {
        let pid = recording.info().pid;
        let is_main = |id| recording.thread(id).is_some_and(|it| it.tid == pid);
        let stacks = self.0.iter().filter_map(|(group, [count, _])| {
            let stack = recording.stack(group.stack?)?;
            let entry = *stack.frames.last().filter(|_| stack.end.is_complete())?;
            Some((is_main(group.thread), count, entry))
        });
        Some(recording.frame(stacks.max()?.2)?.module)
    }
}

/// What a location stands for. Where there are several processes, each is the root of its stacks.
#[derive(Clone, PartialEq, Eq, Hash)]
enum LocationKey {
    StackEntry(StackEntry),
    Process(ProcessGroup),
}

/// Adds each string, function, location and mapping when it is first used.
struct ProfileWriter<'a> {
    recording: &'a Recording,
    pending: Message,
    strings: HashMap<Arc<str>, u64>,
    functions: HashMap<(u64, u64), u64>,
    locations: HashMap<LocationKey, u64>,
    mappings: HashMap<ModuleId, u64>,
}

impl ProfileWriter<'_> {
    fn header(&mut self, scope: &Scope) {
        self.string("");
        let weight = &scope.filter.weight;
        let (counted, weighed, unit) = match weight {
            Weight::Cpu => ("samples", weight.key(), "nanoseconds"),
            Weight::OffCpu => ("waits", weight.key(), "nanoseconds"),
            Weight::Event(name) => ("samples", &**name, "count"),
            // pprof's own heap profiles have these names.
            _ if weight.is_held() => ("inuse_objects", "inuse_space", "bytes"),
            _ => ("alloc_objects", "alloc_space", "bytes"),
        };
        for (field, kind, unit) in [
            (SAMPLE_TYPE, counted, "count"),
            (SAMPLE_TYPE, weighed, unit),
            (PERIOD_TYPE, weighed, unit),
        ] {
            let (kind, unit) = (self.string(kind), self.string(unit));
            self.put(field, message().number(1, kind).number(2, unit));
        }
        let info = self.recording.info();
        let start = scope.range.start.max(info.start);
        let end = scope.range.end.min(self.recording.end_time());
        let period = match weight {
            Weight::Cpu => info.sampling_period_ns,
            _ => 1,
        };
        self.pending = std::mem::take(&mut self.pending)
            .number(
                TIME_NANOS,
                info.start_unix_ns.saturating_add(start - info.start),
            )
            .number(DURATION_NANOS, end.saturating_sub(start))
            .number(PERIOD, period);
    }

    fn sample(&mut self, group: &Group, values: &[u64; 2], root: Option<&ProcessGroup>) {
        let recording = self.recording;
        let places = StackEntry::all_of(recording, group.stack, group.pool)
            .into_iter()
            .map(LocationKey::StackEntry);
        let places = places.chain(root.cloned().map(LocationKey::Process));
        let locations = Vec::from_iter(places.map(|it| self.location(it)));
        let mut sample = message().packed(1, &locations).packed(2, values);

        let thread = recording.thread(group.thread);
        let process = (thread.as_ref()).and_then(|it| recording.process(it.process));
        let waker = match group.waker {
            Waker::Unseen => None,
            Waker::Interrupt => Some("[interrupt]".into()),
            Waker::Thread(waker) => Some(thread_name(recording, waker)),
        };
        for (key, value) in [
            ("thread", Some(thread_name(recording, group.thread))),
            ("tid", thread.map(|it| it.tid.to_string().into())),
            ("pid", process.as_ref().map(|it| it.pid.to_string().into())),
            ("process", process.map(|it| it.name)),
            ("zone", group.zone.clone()),
            ("waker", waker),
        ] {
            if let Some(value) = value {
                let (key, value) = (self.string(key), self.string(&value));
                sample = sample.message(3, message().number(1, key).number(2, value));
            }
        }
        self.put(SAMPLE, sample);
    }

    fn location(&mut self, place: LocationKey) -> u64 {
        if let Some(&id) = self.locations.get(&place) {
            return id;
        }
        let id = self.locations.len() as u64 + 1;
        self.locations.insert(place.clone(), id);
        let mut location = message().number(1, id);
        if let LocationKey::StackEntry(entry) = place
            && let Some(frame) = entry.place(self.recording)
        {
            let mapping = self.mapping(frame.module);
            location = location.number(2, mapping).number(3, frame.offset);
        }
        let lines = match place {
            LocationKey::StackEntry(entry) => entry.lines(self.recording),
            LocationKey::Process(process) => vec![FrameLine::bare(format!("[{process}]").into())],
        };
        for line in lines {
            let function = self.function(&line);
            location = location.message(4, message().number(1, function).number(2, line.line));
        }
        self.put(LOCATION, location);
        id
    }

    fn function(&mut self, line: &FrameLine) -> u64 {
        let (name, file) = (self.string(&line.function), self.string(&line.file));
        let next = self.functions.len() as u64 + 1;
        let id = *self.functions.entry((name, file)).or_insert(next);
        if id == next {
            let function = message().number(1, id).number(2, name).number(4, file);
            self.put(FUNCTION, function);
        }
        id
    }

    fn mapping(&mut self, module: ModuleId) -> u64 {
        const HAS_FUNCTIONS_FILES_LINES_AND_INLINES: [u32; 4] = [7, 8, 9, 10];
        let next = self.mappings.len() as u64 + 1;
        let id = *self.mappings.entry(module).or_insert(next);
        if id == next {
            let module = self.recording.module(module);
            let path = self.string(module.as_ref().map_or(UNKNOWN, |it| &it.path));
            let bytes = module.iter().flat_map(|it| &it.build_id);
            let build_id: String = bytes.map(|byte| format!("{byte:02x}")).collect();
            let mapping = (message().number(1, id).number(3, MAPPING_LIMIT))
                .number(5, path)
                .number(6, self.string(&build_id));
            let flags = HAS_FUNCTIONS_FILES_LINES_AND_INLINES.into_iter();
            self.put(
                MAPPING,
                flags.fold(mapping, |it, flag| it.number(flag, true)),
            );
        }
        id
    }

    fn string(&mut self, text: &str) -> u64 {
        if let Some(&index) = self.strings.get(text) {
            return index;
        }
        let index = self.strings.len() as u64;
        self.strings.insert(text.into(), index);
        self.pending = std::mem::take(&mut self.pending).text(STRING_TABLE, text);
        index
    }

    fn put(&mut self, field: u32, item: Message) {
        self.pending = std::mem::take(&mut self.pending).message(field, item);
    }
}

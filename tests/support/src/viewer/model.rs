//! What a viewer shows. Times are nanoseconds on its timeline, and colours are `0xRRGGBB`.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Deref;
use std::sync::{Arc, OnceLock};

use tracyd_protocol::{MessageMetadata, OnDemand, Welcome};

/// Everything that the viewer has taken from a stream.
#[derive(Debug, Default)]
pub struct Model {
    pub protocol: u32,
    pub welcome: Welcome,
    pub on_demand: Option<OnDemand>,
    pub counts: Counts,
    /// Threads that have events, and fibers, whose ids are above 2^32.
    pub threads: BTreeMap<u64, Thread>,
    /// What the scheduler did with each thread id.
    pub schedules: BTreeMap<u64, Schedule>,
    pub locations: Vec<LocationUse>,
    /// The unnamed set has the key 0.
    pub frame_sets: BTreeMap<u64, FrameSet>,
    pub images: Vec<Image>,
    pub messages: Vec<Message>,
    pub app_info: Vec<String>,
    pub plots: BTreeMap<u64, Plot>,
    pub locks: BTreeMap<u32, Lock>,
    /// The unnamed pool has the key 0.
    pub pools: BTreeMap<u64, Pool>,
    pub sections: Vec<Section>,
    pub section_categories: BTreeMap<u16, String>,
    pub gpu_contexts: BTreeMap<u8, GpuContext>,
    pub parameters: Vec<Parameter>,
    /// Package, die and core of each CPU.
    pub cpus: BTreeMap<u32, [u32; 3]>,
    pub crash: Option<Crash>,
    /// Every file that was asked for, and its text if the peer had it.
    pub sources: BTreeMap<String, Option<String>>,
    /// The key is the address of the symbol.
    pub symbols: BTreeMap<u64, Symbol>,
}

/// What the symbol view shows of a function.
#[derive(Debug)]
pub struct Symbol {
    pub file: String,
    pub line: u32,
    pub code: Option<Vec<u8>>,
    /// The frames at each instruction and at each place that it branches to.
    pub places: Vec<Stack>,
}

/// Lookups by name panic unless they find it.
impl Model {
    #[track_caller]
    pub fn thread(&self, name: &str) -> &Thread {
        named(self.threads.values(), name, |t| self.thread_name(t))
    }

    /// The name on the timeline, where one that is only the id yields to the scheduler's.
    pub fn thread_name<'a>(&'a self, thread: &'a Thread) -> &'a str {
        match self.schedules.get(&thread.id) {
            Some(schedule) if *thread.name == thread.id.to_string() => &schedule.thread_name,
            _ => &thread.name,
        }
    }

    pub fn zones(&self) -> impl Iterator<Item = &Zone> {
        self.threads.values().flat_map(|thread| &thread.zones)
    }

    pub fn zones_named(&self, name: &str) -> Vec<&Zone> {
        self.zones().filter(|zone| zone.name() == name).collect()
    }

    /// Zones by the name of their location, as in the statistics. Works when only counting.
    pub fn zone_counts(&self) -> BTreeMap<&str, u64> {
        let mut counts = BTreeMap::new();
        for used in self.locations.iter().filter(|used| used.zones > 0) {
            *counts.entry(used.location.name()).or_default() += used.zones;
        }
        counts
    }

    pub fn gpu_zones(&self) -> impl Iterator<Item = &GpuZone> {
        self.gpu_contexts.values().flat_map(|gpu| &gpu.zones)
    }

    pub fn samples(&self) -> impl Iterator<Item = &Sample> {
        self.threads.values().flat_map(|thread| &thread.samples)
    }

    /// Marks of the unnamed frame set, without those that the viewer makes up at the start.
    pub fn frame_marks(&self) -> &[Span] {
        &self.frame_sets[&0].frames[2 + usize::from(self.on_demand.is_some())..]
    }

    #[track_caller]
    pub fn frame_set(&self, name: &str) -> &FrameSet {
        named(self.frame_sets.values(), name, |set| &set.name)
    }

    #[track_caller]
    pub fn message(&self, text: &str) -> &Message {
        named(self.messages.iter(), text, |message| &message.text)
    }

    #[track_caller]
    pub fn plot(&self, name: &str) -> &Plot {
        named(self.plots.values(), name, |plot| &plot.name)
    }

    #[track_caller]
    pub fn lock(&self, name: &str) -> &Lock {
        named(self.locks.values(), name, Lock::name)
    }

    /// The unnamed pool is "".
    #[track_caller]
    pub fn pool(&self, name: &str) -> &Pool {
        named(self.pools.values(), name, |pool| &pool.name)
    }

    #[track_caller]
    pub fn gpu_context(&self, name: &str) -> &GpuContext {
        named(self.gpu_contexts.values(), name, |gpu| &gpu.name)
    }
}

#[track_caller]
fn named<'a, T>(
    items: impl Iterator<Item = &'a T> + Clone,
    name: &str,
    name_of: impl Fn(&'a T) -> &'a str,
) -> &'a T {
    match items.clone().find(|item| name_of(item) == name) {
        Some(item) => item,
        None => panic!("no {name:?} in {:?}", Vec::from_iter(items.map(name_of))),
    }
}

/// How many events of each kind have arrived.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub zones: u64,
    pub gpu_zones: u64,
    pub samples: u64,
    pub wait_stacks: u64,
    pub hardware_samples: u64,
    pub switches: u64,
    pub wakeups: u64,
    pub plot_points: u64,
    pub lock_events: u64,
    pub allocations: u64,
}

/// A string that reads "???" until its query is answered.
#[derive(Clone, Default)]
pub struct Text(pub(super) Arc<OnceLock<String>>);

impl From<String> for Text {
    fn from(text: String) -> Self {
        Self(Arc::new(text.into()))
    }
}

impl Deref for Text {
    type Target = str;

    fn deref(&self) -> &str {
        self.0.get().map_or("???", String::as_str)
    }
}

impl PartialEq<&str> for Text {
    fn eq(&self, other: &&str) -> bool {
        **self == **other
    }
}

impl fmt::Debug for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

/// A source location, which is blank until its query is answered.
#[derive(Clone, Debug, Default)]
pub struct Location(pub(super) Arc<OnceLock<LocationFields>>);

#[derive(Debug)]
pub(super) struct LocationFields {
    pub name: Option<Text>,
    pub function: Text,
    pub file: Text,
    pub line: u32,
    pub color: u32,
}

impl Location {
    /// Its own name, or else the function's.
    pub fn name(&self) -> &str {
        let name = self.0.get().and_then(|fields| fields.name.as_deref());
        name.unwrap_or(self.function())
    }

    pub fn function(&self) -> &str {
        self.0.get().map_or("???", |fields| &fields.function)
    }

    pub fn file(&self) -> &str {
        self.0.get().map_or("???", |fields| &fields.file)
    }

    pub fn line(&self) -> u32 {
        self.0.get().map_or(0, |fields| fields.line)
    }

    pub fn color(&self) -> u32 {
        self.0.get().map_or(0, |fields| fields.color)
    }
}

/// A source location, and how many zones began there.
#[derive(Debug)]
pub struct LocationUse {
    pub location: Location,
    pub zones: u64,
    pub gpu_zones: u64,
}

/// The frames at one address, once its query is answered.
pub(super) type Address = Arc<OnceLock<Vec<Frame>>>;

/// A call stack, innermost address first.
#[derive(Clone)]
pub struct Stack(pub(super) Arc<[Address]>);

impl Stack {
    /// Innermost first, inlined functions included, unanswered addresses left out.
    pub fn frames(&self) -> impl Iterator<Item = &Frame> {
        self.0.iter().filter_map(|address| address.get()).flatten()
    }

    pub fn is_answered(&self) -> bool {
        self.0.iter().all(|address| address.get().is_some())
    }

    pub fn functions(&self) -> Vec<&str> {
        self.frames().map(|frame| &*frame.function).collect()
    }

    /// Whether the name of any function contains `text`.
    pub fn mentions(&self, text: &str) -> bool {
        self.frames().any(|frame| frame.function.contains(text))
    }
}

impl fmt::Debug for Stack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.functions().fmt(f)
    }
}

/// One function in a call stack.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Frame {
    /// 0 for a script's frame. Bit 63 marks the kernel.
    pub address: u64,
    pub symbol: u64,
    pub function: String,
    pub file: String,
    pub line: u32,
    pub image: String,
    pub inlined: bool,
}

/// A stretch of the timeline. It has no end while it is open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub start: i64,
    pub end: Option<i64>,
}

impl Span {
    pub(super) fn open(start: i64) -> Self {
        Self { start, end: None }
    }

    pub fn contains(&self, time: i64) -> bool {
        self.start <= time && self.end.is_none_or(|end| time <= end)
    }

    #[track_caller]
    pub fn duration(&self) -> i64 {
        self.end.expect("it never ended") - self.start
    }
}

/// The track of a thread or a fiber.
#[derive(Debug, Default)]
pub struct Thread {
    pub id: u64,
    pub name: Text,
    pub group: i32,
    /// The zones are in the order in which they began.
    pub zones: Vec<Zone>,
    pub samples: Vec<Sample>,
    pub wait_stacks: Vec<Sample>,
    /// For a fiber: when it ran, and on which thread.
    pub fiber_runs: Vec<(Span, u64)>,
}

/// A timed region of code on a track.
#[derive(Debug)]
pub struct Zone {
    pub time: Span,
    pub depth: usize,
    pub location: Location,
    pub custom_name: Option<String>,
    pub texts: Vec<String>,
    pub values: Vec<u64>,
    pub color: Option<u32>,
    pub stack: Option<Stack>,
}

impl Zone {
    pub fn name(&self) -> &str {
        self.custom_name.as_deref().unwrap_or(self.location.name())
    }
}

/// A call stack at one moment.
#[derive(Debug)]
pub struct Sample {
    pub time: i64,
    pub stack: Stack,
}

/// When a thread ran and when it was woken.
#[derive(Debug, Default)]
pub struct Schedule {
    pub pid: Option<u64>,
    pub process_name: Text,
    pub thread_name: Text,
    pub runs: Vec<Run>,
    pub wakeups: Vec<Wakeup>,
}

/// A thread's stay on a CPU.
#[derive(Debug)]
pub struct Run {
    pub time: Span,
    pub cpu: u8,
    /// The state in which it left: 101 is D, 103 R, 104 S.
    pub state: Option<u8>,
}

/// The moment at which a thread became ready to run.
#[derive(Debug)]
pub struct Wakeup {
    pub time: i64,
    /// The CPU of the waking thread. Protocols before 74 lack it.
    pub cpu: u8,
}

/// A series of frames, as a program's frame marks delimit them.
#[derive(Debug)]
pub struct FrameSet {
    pub name: Text,
    /// Whether each frame lasts until the next, in which case none has an end.
    pub continuous: bool,
    pub frames: Vec<Span>,
}

/// A screenshot that belongs to a frame.
#[derive(Debug)]
pub struct Image {
    /// An index into the unnamed frame set.
    pub frame: usize,
    pub width: u16,
    pub height: u16,
    pub flip: bool,
    pub data: Vec<u8>,
}

/// A line in the viewer's list of messages.
#[derive(Debug)]
pub struct Message {
    pub time: i64,
    pub thread: u64,
    pub text: Text,
    pub color: Option<u32>,
    pub metadata: MessageMetadata,
    pub stack: Option<Stack>,
}

/// A named series of values over time.
#[derive(Debug, Default)]
pub struct Plot {
    pub name: Text,
    pub config: Option<PlotConfig>,
    pub points: Vec<(i64, f64)>,
}

/// How a plot is drawn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PlotConfig {
    pub format: u8,
    pub step: bool,
    pub fill: bool,
    pub color: u32,
}

/// An instrumented lock and its history.
#[derive(Debug)]
pub struct Lock {
    pub location: Location,
    pub custom_name: Option<String>,
    pub shared: bool,
    pub lifetime: Span,
    pub events: Vec<LockEvent>,
}

impl Lock {
    pub fn name(&self) -> &str {
        self.custom_name.as_deref().unwrap_or(self.location.name())
    }
}

/// One thing that a thread did with a lock.
#[derive(Debug)]
pub struct LockEvent {
    pub time: i64,
    pub thread: u64,
    pub action: LockAction,
    pub shared: bool,
    pub mark: Option<Location>,
}

/// What a thread can do with a lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockAction {
    Wait,
    Obtain,
    Release,
}

/// A memory pool and its allocations.
#[derive(Debug)]
pub struct Pool {
    pub name: Text,
    pub allocations: Vec<Allocation>,
}

/// One block of memory in a pool.
#[derive(Debug)]
pub struct Allocation {
    pub address: u64,
    pub size: u64,
    pub thread: u64,
    pub lifetime: Span,
    pub stack: Option<Stack>,
    pub free_stack: Option<Stack>,
}

/// A labelled part of the timeline that belongs to no thread.
#[derive(Debug)]
pub struct Section {
    pub time: Span,
    pub category: u16,
    pub text: String,
}

/// The track of one GPU queue.
#[derive(Debug, Default)]
pub struct GpuContext {
    pub name: String,
    pub api: u8,
    pub calibrated: bool,
    pub zones: Vec<GpuZone>,
    pub note_names: BTreeMap<i64, String>,
    /// Values by query id and note id.
    pub notes: BTreeMap<(u16, i64), f64>,
}

/// A timed region of work on a GPU.
#[derive(Debug)]
pub struct GpuZone {
    pub location: Location,
    pub thread: u64,
    pub query: u16,
    pub depth: usize,
    pub cpu_time: Span,
    /// `None` until its first timestamp arrives.
    pub gpu_time: Option<Span>,
    pub stack: Option<Stack>,
}

/// A setting of the program that the viewer offers to change.
#[derive(Debug)]
pub struct Parameter {
    pub index: u32,
    pub name: Text,
    pub kind: u8,
    pub value: i32,
}

/// The crash that the viewer shows.
#[derive(Debug)]
pub struct Crash {
    pub time: i64,
    pub thread: u64,
    pub text: Text,
    pub stack: Option<Stack>,
}

/// An index into [`Model::locations`].
pub type LocationIndex = usize;

//! Gives one input's events the ids, times and CPUs of the joined recording.

use std::cell::RefCell;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::JoinInput;
use crate::codec::{Field, LongForm, Rewriter};
use crate::entry::Entry;
use crate::interner::Entries;
use crate::key::{EntryKind, Key};
use crate::{
    Crash, CrashId, Event, Frame, FrameId, Hold, Lane, Module, ModuleKind, Process, Recording,
    Source, Time,
};

/// The ids of the binaries, by path and build id. Hosts that run the same one share its rows in a report.
pub(super) type SharedModules = RefCell<HashMap<(Arc<str>, Vec<u8>), Key>>;

/// Copies each entry of the dictionary at its first use.
pub(super) struct Copier<'a> {
    source: &'a Recording,
    pub target: &'a Recording,
    /// When the source's start is in the target.
    start: Time,
    first_cpu: u16,
    modules: &'a SharedModules,
    ids: HashMap<Key, u32>,
    crashes: HashSet<CrashId>,
    hold: Hold,
}

impl<'a> Copier<'a> {
    pub fn new(
        input: &JoinInput<'a>,
        target: &'a Recording,
        first_cpu: u16,
        modules: &'a SharedModules,
    ) -> Self {
        let info = target.info();
        Self {
            source: input.recording,
            target,
            start: info
                .start
                .saturating_add(input.start_unix_ns - info.start_unix_ns),
            first_cpu,
            modules,
            ids: HashMap::default(),
            crashes: HashSet::default(),
            hold: target.empty_hold(),
        }
    }

    pub fn start(&self) -> Time {
        self.start
    }

    pub fn end(&self) -> Time {
        self.time(self.source.end_time())
    }

    pub fn source(&mut self, mut source: Source) -> Source {
        match &mut source {
            Source::Client { process, .. } | Source::Probes { process } => process.rewrite(self),
            Source::Other { process } => process.rewrite(self),
            Source::Kernel | Source::Daemon | Source::Resources => {}
        }
        source
    }

    /// A crash keeps the source's id, for [`push`](Self::push).
    pub fn event<'e>(&mut self, mut event: Event<'e>) -> Event<'e> {
        LongForm::rewrite(&mut event, self);
        let shift = |cpu: &mut u16| *cpu = cpu.saturating_add(self.first_cpu);
        match &mut event {
            Event::Sample { cpu: Some(cpu), .. }
            | Event::Switch { cpu, .. }
            | Event::Wakeup { cpu, .. }
            | Event::SwitchGap { cpu, .. } => shift(cpu),
            Event::Migration {
                from_cpu, to_cpu, ..
            } => [from_cpu, to_cpu].into_iter().for_each(shift),
            Event::FoundRunning { cpu, since, .. } => {
                shift(cpu);
                *since = self.time(*since);
            }
            _ => {}
        }
        event
    }

    /// Appends an event that [`event`](Self::event) has given.
    pub fn push(&mut self, event: &Event, lane: &mut Lane) {
        match *event {
            Event::Crash { crash, .. } => self.copy_crash(crash, lane),
            _ => _ = lane.push(event),
        }
    }

    /// Copies the crashes that have outlived the events around them.
    pub fn copy_other_crashes(&mut self, lane: &mut Lane) {
        self.source
            .crash_ids()
            .into_iter()
            .for_each(|id| self.copy_crash(id, lane));
    }

    fn copy_crash(&mut self, id: CrashId, lane: &mut Lane) {
        let Some(crash) = self.source.crash(id).filter(|_| self.crashes.insert(id)) else {
            return;
        };
        let mut crash = Crash {
            time: self.time(crash.time),
            ..Crash::clone(&crash)
        };
        crash.process.rewrite(self);
        crash
            .modules
            .iter_mut()
            .for_each(|(module, _)| module.rewrite(self));
        for thread in &mut crash.threads {
            thread.thread.rewrite(self);
            thread.stack.iter_mut().for_each(|it| it.rewrite(self));
            thread
                .waits_for
                .iter_mut()
                .for_each(|it| it.owner.rewrite(self));
        }
        lane.push_crash(crash);
    }

    /// Makes an entry, and holds it before the file's writer could drop it.
    fn add<Id: Into<Key>>(&self, make: impl FnOnce(&mut Entries) -> Id) -> Key {
        let mut entries = self.target.shared.interner.lock();
        let key = make(&mut entries).into();
        self.hold.add_locked(&mut entries, [key]);
        key
    }

    fn copy(&mut self, key: Key) -> Option<Key> {
        let entry = self.source.shared.interner.lock().get(key)?.clone();
        let target = self.target;
        Some(match entry {
            Entry::Process(process) => {
                let host = process
                    .host
                    .or_else(|| self.source.info().host_name().map(Arc::from));
                let host = host.filter(|it| Some(&**it) != self.target.info().host_name());
                self.add(|it| it.insert(Entry::Process(Process { host, ..process })))
            }
            Entry::Thread(mut thread) => {
                thread.process.rewrite(self);
                self.add(|it| it.insert(Entry::Thread(thread)))
            }
            Entry::Module(
                ref module @ Module {
                    kind: ModuleKind::Elf,
                    ..
                },
            ) if !module.build_id.is_empty() => {
                let name = (module.path.clone(), module.build_id.clone());
                *self
                    .modules
                    .borrow_mut()
                    .entry(name)
                    .or_insert_with(|| self.add(|it| it.insert(entry)))
            }
            Entry::Module(_) => self.add(|it| it.insert(entry)),
            Entry::Frame(mut frame, symbol, _) => {
                frame.module.rewrite(self);
                let id = FrameId(self.add(|it| it.intern_frame(frame)).id);
                if self.target.symbol(id).is_none_or(|it| it.frames.is_empty()) {
                    self.target
                        .set_symbol(id, symbol.as_deref().cloned().unwrap_or_default());
                }
                id.into()
            }
            Entry::Stack(stack) => {
                let copy_frame = |&id: &FrameId| target.frame(FrameId(self.id(id.into())));
                let frames: Vec<Frame> =
                    stack.frames.iter().map(copy_frame).collect::<Option<_>>()?;
                self.add(|it| it.intern_stack(&frames, stack.end))
            }
            Entry::Location(location) => self.add(|it| it.intern_location(&location)),
            Entry::Name(name) => self.add(|it| it.intern_name(&name)),
            Entry::Crash(_) | Entry::Listing(_) | Entry::SourceFile(_) => return None,
        })
    }
}

impl Rewriter for Copier<'_> {
    /// An entry that a damaged file has lost gets the id 0, which no entry has.
    fn id(&mut self, key: Key) -> u32 {
        if key.kind == EntryKind::Crash {
            return key.id;
        }
        if let Some(&id) = self.ids.get(&key) {
            return id;
        }
        let copy = self.copy(key);
        *self.ids.entry(key).or_insert(copy.map_or(0, |it| it.id))
    }

    fn time(&self, time: Time) -> Time {
        let shifted =
            i128::from(time) + i128::from(self.start) - i128::from(self.source.info().start);
        shifted.clamp(0, Time::MAX.into()) as Time
    }
}

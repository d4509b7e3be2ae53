//! The handle that sources, readers and the file share.

use std::mem;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread::JoinHandle;

use crate::entry::Entry;
use crate::interner::Interner;
use crate::key::{EntryKind, Key};
use crate::store::Store;
use crate::{
    Crash, CrashId, Error, FaultTotal, Frame, FrameId, Hold, JitRuntime, Location, LocationId,
    Module, ModuleId, ModuleKind, NameId, Process, ProcessId, SessionInfo, Source, Stack, StackId,
    Symbol, Thread, ThreadId, Time, Totals, lock,
};

/// This is a chunk's size before compression. Larger chunks compress no better, and are a coarser
/// unit to evict.
const MAX_CHUNK_BYTES: u64 = 256 << 10;
const MIN_CHUNK_BYTES: u64 = 1 << 10;

/// One session's events and all that they refer to. Clones share it.
#[derive(Clone)]
pub struct Recording {
    pub(crate) shared: Arc<Shared>,
}

/// This is the state that all clones of a [`Recording`] share.
pub(crate) struct Shared {
    pub info: SessionInfo,
    pub buffer_bytes: u64,
    /// This may be locked while `store` is, but not the other way round.
    pub interner: Arc<Interner>,
    pub store: Mutex<Store>,
    /// Signalled when the store's version rises.
    pub changed: Condvar,
    /// Signalled when there is work for the file's writer.
    pub sealed: Condvar,
    /// The thread that writes the file. It returns whether it wrote all.
    pub stream: Mutex<Option<JoinHandle<bool>>>,
    pub chunk_bytes: AtomicU64,
    pub events_read: AtomicU64,
    pub embeds_source: AtomicBool,
    pub has_probes: AtomicBool,
}

macro_rules! getters {
    ($($name:ident($id:ty) -> $type:ty, $variant:ident;)*) => {$(
        pub fn $name(&self, id: $id) -> Option<$type> {
            match self.shared.interner.lock().get(id)? {
                Entry::$variant(value, ..) => Some(Clone::clone(value)),
                _ => None,
            }
        }
    )*};
}

impl Recording {
    /// Chunks and dictionary entries together stay within about `buffer_bytes`.
    pub fn new(info: SessionInfo, buffer_bytes: u64) -> Self {
        let mut store = Store::default();
        store.progress.end_time = info.start;
        let shared = Arc::new(Shared {
            info,
            buffer_bytes,
            interner: Arc::default(),
            store: Mutex::new(store),
            changed: Condvar::new(),
            sealed: Condvar::new(),
            stream: Mutex::default(),
            events_read: AtomicU64::new(0),
            embeds_source: AtomicBool::new(false),
            has_probes: AtomicBool::new(false),
            chunk_bytes: (buffer_bytes / 16)
                .clamp(MIN_CHUNK_BYTES, MAX_CHUNK_BYTES)
                .into(),
        });
        Self { shared }
    }

    /// Ends the lanes that are still open, at their last flush, and closes the file. Symbols and
    /// names that are set afterwards do not reach it.
    pub fn finish(&self) -> Result<(), Error> {
        let mut store = self.store();
        for tail in mem::take(&mut store.tails).into_values() {
            if tail.head.end_event() > 0 {
                store.add(tail.to_last_chunk(0));
            }
        }
        store.finished = true;
        store.version += 1;
        self.shared.changed.notify_all();
        self.shared.sealed.notify_all();
        drop(store);
        let stream = lock(&self.shared.stream).take();
        match stream.map(JoinHandle::join) {
            None | Some(Ok(true)) => Ok(()),
            _ => Err(self.take_write_error().unwrap_or(Error::Incomplete)),
        }
    }

    /// Returns once why the file stopped growing. The session goes on in memory, and the file still
    /// opens.
    pub fn take_write_error(&self) -> Option<Error> {
        self.store().write_error.take().map(Error::Write)
    }

    /// How many events all cursors together have read, as a sign of progress.
    pub fn events_read(&self) -> u64 {
        self.shared.events_read.load(Ordering::Relaxed)
    }

    pub fn is_finished(&self) -> bool {
        self.store().finished
    }

    pub fn info(&self) -> &SessionInfo {
        &self.shared.info
    }

    /// The time of the latest event, or what [`advance_to`](Self::advance_to) was given.
    pub fn end_time(&self) -> Time {
        self.store().progress.end_time
    }

    /// Whether old events have gone to make room.
    pub fn has_dropped_history(&self) -> bool {
        self.store().progress.trimmed
    }

    /// How many events have left this session's buffer to make room.
    pub fn evicted_events(&self) -> u64 {
        self.store().evicted_events
    }

    /// Records that the session has lasted until `time`, even if nothing happened. The probes' lanes
    /// must have been flushed up to then, since live readers let a client's zones pass up to `time`.
    pub fn advance_to(&self, time: Time) {
        let mut store = self.store();
        store.horizon = store.horizon.max(time);
        store.progress.end_time = store.progress.end_time.max(time);
    }

    /// Whether it has had a lane of [`Source::Probes`].
    pub fn has_probes(&self) -> bool {
        self.shared.has_probes.load(Ordering::Acquire)
    }

    pub(crate) fn note_source(&self, source: Source) {
        if source.is_probes() {
            self.shared.has_probes.store(true, Ordering::Release);
        }
    }

    pub fn totals(&self) -> Totals {
        self.store().progress.totals.clone()
    }

    /// The faults of the whole session, in the order that they first occurred.
    pub fn faults(&self) -> Vec<FaultTotal> {
        self.store().faults.clone()
    }

    /// What is wrong with the file that this was opened from.
    pub fn warnings(&self) -> Vec<String> {
        self.store().warnings.clone()
    }

    pub fn buffer_bytes(&self) -> u64 {
        self.shared.buffer_bytes
    }

    /// What counts against the buffer now.
    pub fn buffered_bytes(&self) -> u64 {
        self.store().chunk_buffer.bytes + self.shared.interner.lock().bytes
    }

    pub fn add_process(&self, process: Process) -> ProcessId {
        ProcessId(self.add(Entry::Process(process)))
    }

    pub fn add_thread(&self, thread: Thread) -> ThreadId {
        ThreadId(self.add(Entry::Thread(thread)))
    }

    pub fn add_module(&self, module: Module) -> ModuleId {
        ModuleId(self.add(Entry::Module(module)))
    }

    fn add(&self, entry: Entry) -> u32 {
        self.shared.interner.lock().add_owned(entry)
    }

    /// Lets a process, thread or module go once nothing refers to it. A repeat does no harm.
    pub fn release(&self, id: impl Into<Key>) {
        self.shared.interner.lock().disown(id.into());
    }

    pub fn hold(&self, id: impl Into<Key>) -> Hold {
        let hold = self.empty_hold();
        hold.add(id);
        hold
    }

    pub fn empty_hold(&self) -> Hold {
        Hold::new(&self.shared.interner)
    }

    pub fn rename_thread(&self, thread: ThreadId, name: &str) {
        self.rename(thread.into(), name);
    }

    pub fn rename_process(&self, process: ProcessId, name: &str) {
        self.rename(process.into(), name);
    }

    /// Records the path of the process's cgroup, in place of any earlier one.
    pub fn set_process_cgroup(&self, process: ProcessId, cgroup: &str) {
        self.update_process(process, |process| process.cgroup = Some(cgroup.into()));
    }

    /// Records which runtime makes the code of a [`ModuleKind::Generated`] module.
    pub fn set_jit_runtime(&self, module: ModuleId, found: JitRuntime) {
        self.shared.interner.lock().update(module.into(), |entry| {
            if let Entry::Module(module) = entry
                && let ModuleKind::Generated { runtime, .. } = &mut module.kind
            {
                *runtime = found;
            }
        });
    }

    fn update_process(&self, process: ProcessId, change: impl FnOnce(&mut Process)) {
        self.shared.interner.lock().update(process.into(), |entry| {
            if let Entry::Process(process) = entry {
                change(process);
            }
        });
    }

    fn rename(&self, key: Key, new_name: &str) {
        self.shared.interner.lock().update(key, |entry| {
            if let Entry::Thread(Thread { name, .. }) | Entry::Process(Process { name, .. }) = entry
            {
                *name = new_name.into();
            }
        });
    }

    /// The frames that are new since the last call.
    pub fn take_unresolved_frames(&self) -> Vec<(FrameId, Frame)> {
        self.shared.interner.lock().take_unresolved()
    }

    pub fn has_unresolved_frames(&self) -> bool {
        !self.shared.interner.lock().unresolved.is_empty()
    }

    pub fn set_symbol(&self, frame: FrameId, symbol: Symbol) {
        self.shared.interner.lock().set_symbol(frame, symbol);
    }

    /// Names a frame that has no symbol yet, until [`set_symbol`](Self::set_symbol) does.
    pub fn set_interim_symbol(&self, frame: FrameId, symbol: Symbol) {
        let mut entries = self.shared.interner.lock();
        if let Some(Entry::Frame(_, None, ..)) = entries.get(frame) {
            entries.set_symbol(frame, symbol);
            entries.interim.insert(frame);
        }
    }

    pub fn has_final_symbol(&self, frame: FrameId) -> bool {
        self.symbol(frame).is_some() && !self.shared.interner.lock().interim.contains(&frame)
    }

    /// Returns all the frames in the dictionary, in no order.
    pub fn frames(&self) -> Vec<(FrameId, Frame)> {
        let entries = self.shared.interner.lock();
        let frame = |key: Key| match entries.get(key)? {
            Entry::Frame(frame, ..) => Some((FrameId(key.id), *frame)),
            _ => None,
        };
        entries.keys().into_iter().filter_map(frame).collect()
    }

    /// Returns the processes in the dictionary, in the order in which they were added.
    pub fn processes(&self) -> Vec<Process> {
        let mut keys = self.shared.interner.lock().keys();
        keys.retain(|key| key.kind == EntryKind::Process);
        keys.sort_unstable();
        keys.into_iter()
            .filter_map(|key| self.process(ProcessId(key.id)))
            .collect()
    }

    /// Returns the process that the session began with, if the dictionary still has it.
    pub fn first_process(&self) -> Option<Process> {
        self.processes()
            .into_iter()
            .find(|it| it.pid == self.info().pid && it.pid != 0)
    }

    /// Returns all the stacks in the dictionary, in no order.
    pub fn stacks(&self) -> Vec<StackId> {
        let keys = self.shared.interner.lock().keys().into_iter();
        let stacks = keys.filter(|key| key.kind == EntryKind::Stack);
        stacks.map(|key| StackId(key.id)).collect()
    }

    /// Returns `None` until the frame's symbol has been set.
    pub fn symbol(&self, frame: FrameId) -> Option<Arc<Symbol>> {
        match self.shared.interner.lock().get(frame)? {
            Entry::Frame(_, symbol, _) => symbol.clone(),
            _ => None,
        }
    }

    getters! {
        process(ProcessId) -> Process, Process;
        thread(ThreadId) -> Thread, Thread;
        module(ModuleId) -> Module, Module;
        frame(FrameId) -> Frame, Frame;
        stack(StackId) -> Stack, Stack;
        location(LocationId) -> Location, Location;
        name(NameId) -> Arc<str>, Name;
        crash(CrashId) -> Arc<Crash>, Crash;
    }

    pub(crate) fn store(&self) -> MutexGuard<'_, Store> {
        lock(&self.shared.store)
    }

    pub(crate) fn chunk_bytes(&self) -> usize {
        self.shared.chunk_bytes.load(Ordering::Relaxed) as usize
    }
}

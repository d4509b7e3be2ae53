//! Keeps the code, lines and source text of sampled functions, for the viewer's symbol view.
//!
//! A thread of its own reads the samples back from the recording, once their frames are symbolized.
//! So neither capture nor the symbolizer waits for it, even while a source file lies on a hung
//! mount.

use std::cmp::Reverse;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, Thread};
use std::time::Duration;
use std::{io, mem};

use foldhash::{HashMap, HashSet};
use nix::time::{ClockId, clock_gettime};
use tracyd_recording::{
    Cursor, Event, FrameId, Hold, Lane, Loss, MAX_LISTING_CODE, ModuleId, Next, Recording,
    SampleKind, Source, SourceFileId, StackId,
};
use tracyd_sys::user::{MAX_SOURCE_BYTES, Owner};

use super::function::{Function, Unlisted, frames_in_files, innermost_of_program, may_name};
use super::shared_symbols::SharedSymbols;
use crate::scripts::sources::{ScriptSources, SourceOrigins};

const PAUSE: Duration = Duration::from_millis(100);
/// A round takes at most this much CPU time, so that the last one cannot hold up the session's end.
/// Functions that the last round has not reached count as lost listings.
const ROUND_TIME: Duration = Duration::from_millis(100);
/// The end of a session waits this long for the last round, which a busy machine or a hung mount
/// may delay. It then goes on without the remaining listings.
const MAX_FINISH: Duration = Duration::from_secs(2);
/// So many of a crashed thread's innermost frames get listings.
const CRASH_FRAMES: usize = 16;

/// Passes the symbolizer's modules to the [`Annotator`]. It keeps none while no annotator runs.
#[derive(Default)]
pub struct Catalog(Mutex<Option<CatalogUpdate>>);

#[derive(Default)]
struct CatalogUpdate {
    added: Vec<(ModuleId, Arc<SharedSymbols>)>,
    retired: Vec<ModuleId>,
}

impl Catalog {
    pub fn add(&self, module: ModuleId, symbols: &Arc<SharedSymbols>) {
        if let Some(update) = &mut *lock(&self.0) {
            update.added.push((module, symbols.clone()));
        }
    }

    /// Notes that all of the module's frames are symbolized.
    pub fn retire(&self, module: ModuleId) {
        if let Some(update) = &mut *lock(&self.0) {
            update.retired.push(module);
        }
    }

    fn take(&self) -> CatalogUpdate {
        lock(&self.0).as_mut().map(mem::take).unwrap_or_default()
    }
}

/// The handle of the thread that adds listings and source files to the recording.
pub struct Annotator {
    finishing: Arc<AtomicBool>,
    thread: Thread,
    /// Closes when the thread ends.
    ended: Receiver<()>,
}

impl Annotator {
    /// Reads source files with the rights of `owner`.
    pub fn start(
        recording: Recording,
        catalog: Arc<Catalog>,
        scripts: Arc<SourceOrigins>,
        owner: Owner,
    ) -> io::Result<Self> {
        *lock(&catalog.0) = Some(CatalogUpdate::default());
        let finishing = Arc::new(AtomicBool::new(false));
        let mut worker = Worker {
            scripts: ScriptSources::new(recording.clone(), scripts, owner.clone()),
            cursor: recording.cursor().only(|source| source == Source::Kernel),
            recording,
            catalog,
            owner,
            finishing: finishing.clone(),
            deadline: Duration::ZERO,
            modules: HashMap::default(),
            waiting: HashMap::default(),
            left_out: 0,
            lane: None,
        };
        let (running, ended) = mpsc::channel();
        let thread = thread::Builder::new()
            .name("listings".into())
            .spawn(move || {
                worker.run();
                // Freeing the modules' debug information takes long, so it comes after the end is
                // signalled.
                let modules = mem::take(&mut worker.modules);
                drop((worker, running, modules));
            })?;
        Ok(Self {
            finishing,
            thread: thread.thread().clone(),
            ended,
        })
    }

    /// Runs the last round. Call it once every frame is symbolized.
    pub fn finish(self) {
        self.finishing.store(true, Ordering::Release);
        self.thread.unpark();
        let _ = self.ended.recv_timeout(MAX_FINISH);
    }
}

struct Worker {
    recording: Recording,
    cursor: Cursor,
    scripts: ScriptSources,
    catalog: Arc<Catalog>,
    owner: Owner,
    finishing: Arc<AtomicBool>,
    /// The thread's CPU time at which this round ends.
    deadline: Duration,
    modules: HashMap<ModuleId, Module>,
    /// Innermost frames that have yet to be looked at, with their samples.
    waiting: HashMap<FrameId, u64>,
    /// Functions and files that found no room or time, and are not yet counted in the recording.
    left_out: u64,
    lane: Option<Lane>,
}

struct Module {
    symbols: Arc<SharedSymbols>,
    is_retired: bool,
    /// The starts of functions that are not worth another try.
    given_up: HashSet<u64>,
    /// `None` for a file that is not worth another try.
    files: HashMap<Arc<str>, Option<SourceFileId>>,
}

impl Worker {
    fn run(&mut self) {
        while !self.finishing.load(Ordering::Acquire) {
            self.round(false);
            thread::park_timeout(PAUSE);
        }
        self.round(true);
    }

    fn round(&mut self, is_last: bool) {
        self.deadline = cpu_time() + ROUND_TIME;
        // The catalog is taken first, so that all samples of a retired module are read in this
        // round.
        let update = self.catalog.take();
        self.read_samples();
        for (id, symbols) in update.added {
            let module = Module {
                symbols,
                is_retired: false,
                given_up: HashSet::default(),
                files: HashMap::default(),
            };
            self.modules.insert(id, module);
        }
        for id in update.retired {
            self.modules.entry(id).and_modify(|it| it.is_retired = true);
        }
        let mut busy = HashSet::default();
        for (function, frames) in self.take_unlisted() {
            let may_go_on = is_last || !self.finishing.load(Ordering::Relaxed);
            let is_settled =
                may_go_on && cpu_time() < self.deadline && self.list(function, &frames);
            if !is_settled {
                self.left_out += u64::from(is_last);
                self.waiting.extend(frames);
                busy.insert(function.module);
            }
        }
        self.modules
            .retain(|id, it| !it.is_retired || busy.contains(id));
        let deadline = self.deadline;
        self.left_out += self.scripts.round(|| cpu_time() > deadline);
        if self.left_out > 0 {
            let lane = (self.lane).get_or_insert_with(|| self.recording.lane(Source::Daemon));
            lane.push(&Event::Loss {
                time: self.recording.end_time(),
                cause: Loss::Listings,
                count: mem::take(&mut self.left_out),
            });
        }
        if let Some(lane) = &mut self.lane {
            lane.flush();
        }
    }

    fn read_samples(&mut self) {
        let mut stacks = HashMap::<StackId, u64>::default();
        // A flood of switches must leave time for the rest.
        while cpu_time() + ROUND_TIME / 2 < self.deadline
            && let Next::Batch(batch) = self.cursor.next(Duration::ZERO)
        {
            for event in &batch.events {
                match *event {
                    Event::WaitStack { thread, stack, .. } => self.scripts.note(thread, stack),
                    Event::Sample {
                        thread,
                        stack,
                        kind: SampleKind::CpuTime,
                        weight,
                        ..
                    } => {
                        self.scripts.note(thread, stack);
                        let total: &mut u64 = stacks.entry(stack).or_default();
                        *total = total.saturating_add(weight);
                    }
                    Event::Crash { crash, .. } => {
                        let crash = self.recording.crash(crash);
                        for thread in crash.iter().flat_map(|crash| &crash.threads) {
                            let weight = if thread.crashed { u32::MAX.into() } else { 1 };
                            thread
                                .stack
                                .iter()
                                .for_each(|&it| self.scripts.note(thread.thread, it));
                            stacks.extend(thread.stack.map(|stack| (stack, weight)));
                            // An abort's cause lies some frames above the C library's.
                            let own = thread.stack.iter().filter(|_| thread.crashed);
                            let callers = own.flat_map(|&it| frames_in_files(&self.recording, it));
                            (self.waiting)
                                .extend(callers.take(CRASH_FRAMES).map(|it| (it, weight)));
                        }
                    }
                    _ => {}
                }
            }
        }
        for (stack, samples) in stacks {
            if let Some(frame) = innermost_of_program(&self.recording, stack) {
                *self.waiting.entry(frame).or_default() += samples;
            }
        }
    }

    /// The functions of the waiting frames that lack a listing, the most sampled first.
    fn take_unlisted(&mut self) -> Vec<(Function, Vec<(FrameId, u64)>)> {
        let mut functions = HashMap::<Function, Vec<_>>::default();
        self.waiting.retain(|&id, &mut samples| {
            let Some(frame) = self.recording.frame(id) else {
                return false;
            };
            let (Some(symbol), Some(module)) =
                (self.recording.symbol(id), self.modules.get(&frame.module))
            else {
                return true;
            };
            let (start, size) = (symbol.function_start, symbol.function_size);
            if size > 0
                && !symbol.frames.is_empty()
                && !module.given_up.contains(&start)
                && !self.recording.share_listing(id, frame.module, start)
            {
                let function = Function {
                    module: frame.module,
                    start,
                    size,
                };
                functions.entry(function).or_default().push((id, samples));
            }
            false
        });
        let mut functions = Vec::from_iter(functions);
        functions
            .sort_by_cached_key(|(_, frames)| Reverse(frames.iter().map(|it| it.1).sum::<u64>()));
        functions
    }

    /// Returns false if the session's end cut it short.
    fn list(&mut self, function: Function, frames: &[(FrameId, u64)]) -> bool {
        let Function {
            module: id,
            start,
            size,
        } = function;
        let Some(mut module) = self.modules.remove(&id) else {
            return true;
        };
        let outcome = if size > MAX_LISTING_CODE {
            let symbol = self.recording.symbol(frames[0].0).unwrap_or_default();
            let name = symbol.frames.last().map_or("a function", |it| &it.function);
            self.note_too_large(name, MAX_LISTING_CODE);
            Err(Unlisted::Unreadable)
        } else {
            self.add_listing(&mut module, function, frames[0].0)
        };
        match outcome {
            Ok(()) => {
                (frames.iter()).for_each(|it| _ = self.recording.share_listing(it.0, id, start))
            }
            Err(Unlisted::NoTime) => {}
            Err(reason) => {
                self.left_out += u64::from(reason == Unlisted::NoRoom);
                module.given_up.insert(start);
            }
        }
        self.modules.insert(id, module);
        outcome != Err(Unlisted::NoTime)
    }

    fn add_listing(
        &mut self,
        module: &mut Module,
        function: Function,
        frame: FrameId,
    ) -> Result<(), Unlisted> {
        let is_late = || self.finishing.load(Ordering::Relaxed) && cpu_time() > self.deadline;
        let (builder, paths) = function.read(&module.symbols, &self.recording, is_late)?;
        let hold = self.recording.empty_hold();
        let files = paths
            .iter()
            .filter_map(|path| self.keep_file(module, path, &hold));
        let files = files.collect();
        let is_kept = self.recording.add_listing(frame, builder, files);
        is_kept.then_some(()).ok_or(Unlisted::NoRoom)
    }

    fn keep_file(
        &mut self,
        module: &mut Module,
        path: &Arc<str>,
        hold: &Hold,
    ) -> Option<SourceFileId> {
        if let Some(&known) = module.files.get(path)
            && known.is_none_or(|file| self.recording.hold_source_file(file, hold))
        {
            return known;
        }
        let binary = module.symbols.lock_with_low_priority().file_metadata();
        let source = self.owner.read_source(None, Path::new(&**path));
        let is_too_large = |error: &io::Error| error.kind() == io::ErrorKind::FileTooLarge;
        if source.as_ref().is_err_and(is_too_large) {
            self.note_too_large(path, MAX_SOURCE_BYTES);
        }
        let file = binary
            .zip(source.ok())
            .and_then(|(binary, (text, source))| {
                may_name(Some(binary.uid()), &source).then_some(())?;
                let is_current = source.modified().ok()? <= binary.modified().ok()?;
                let file = (self.recording).add_source_file(path, is_current.then_some(text), hold);
                self.left_out += u64::from(file.is_none());
                file
            });
        module.files.insert(path.clone(), file);
        file
    }

    fn note_too_large(&mut self, what: &str, limit: u64) {
        let text = &format!(
            "the symbol view lacks {what}, which is over {} KiB",
            limit >> 10
        );
        let time = self.recording.end_time();
        let lane = (self.lane).get_or_insert_with(|| self.recording.lane(Source::Daemon));
        lane.push(&Event::Note { time, text });
    }
}

fn cpu_time() -> Duration {
    let time = clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID);
    time.expect("Linux has a clock for each thread").into()
}

/// A panic over one file's debug information must not spread to the other thread.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

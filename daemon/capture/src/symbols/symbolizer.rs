//! Symbolizes frames on threads of its own, so that capture never waits for debug information.

use std::mem;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use nix::time::{ClockId, clock_gettime};
use tracyd_common::notifier::Notifier;
use tracyd_recording::{FrameId, ModuleId, Recording, Symbol};
use tracyd_symbolize::{Image, ModuleOffset, Search, Symbols};
use tracyd_sys::allocator::return_free_memory;

use super::annotate::Catalog;
use super::batch::{FrameBatch, to_symbol, unnamed};
use super::debug_files::{DebugFiles, Delay};
use super::kallsyms::Kallsyms;
use super::module_worker::ModuleWorker;
use super::perf_map::{JitMap, JitNames};
use super::shared_symbols::SharedSymbols;
use super::variables::VariableJob;
use crate::files::root::Root;
use crate::options::{CaptureOptions, Opening};
use crate::process::budget::Budget;

/// The capture thread wakes an idle symbolizer for new frames, but nothing does for a perf map that is due.
const IDLE_WAIT: Duration = PERF_MAP_INTERVAL.checked_div(2).unwrap();
const BUSY_WAIT: Duration = Duration::from_millis(5);
const FINAL_WAIT: Duration = Duration::from_millis(1);
/// The end of a session waits while symbolization uses CPU time. After this long with next to none,
/// a file system is taken to hang, and the remaining frames stay unnamed, with a notice.
const MAX_STANDSTILL: Duration = Duration::from_secs(15);
/// The most modules that are worked on at once.
const MAX_THREADS: usize = 64;
/// The most crashes whose variables are read at once.
const MAX_VARIABLE_THREADS: usize = 8;
/// Each crash that waits for its variables holds a copy of its stack. Further crashes get none, and
/// a note says so.
const MAX_WAITING_CRASHES: usize = 256;
/// How long frames wait for a large file or a download, before the symbol table names them. For a
/// file that is expected to take longer, they do not wait.
const TIMEOUT: Duration = Duration::from_secs(1);
/// How long a lazy capture keeps what it has parsed of a module, usually and while it is over its budget.
const KEEPING_TIME: Duration = Duration::from_secs(60);
const SHORT_KEEPING_TIME: Duration = Duration::from_secs(1);
/// It keeps them longer by this many times what the parsing took.
const IDLE_PER_PARSING: u32 = 50;
/// Free memory goes back to the system this long after a module is dropped. By then the annotator
/// has dropped it too.
const TIDY_DELAY: Duration = Duration::from_secs(10);
const PERF_MAP_INTERVAL: Duration = Duration::from_millis(250);

/// Where a module's names come from.
pub enum SymbolOrigin {
    Elf {
        image: Arc<Image>,
        path: Arc<str>,
        /// The root directory of the process that mapped the file.
        root: Option<Arc<Root>>,
    },
    Jit(Arc<JitMap>),
}

/// Tells the symbolizer of the modules that capture opens and closes.
#[derive(Default)]
pub struct Images {
    pub budget: Budget,
    pub listings: Arc<Catalog>,
    pub kernel: OnceLock<Arc<Kallsyms>>,
    added: Mutex<Vec<(ModuleId, SymbolOrigin)>>,
    retired: Mutex<Vec<ModuleId>>,
    crashes: Mutex<Vec<VariableJob>>,
}

impl Images {
    pub fn add(&self, module: ModuleId, origin: SymbolOrigin) {
        self.added.lock().unwrap().push((module, origin));
    }

    /// Has a crash's variables read. The modules on its stack must still be open.
    pub fn add_crash(&self, job: VariableJob) {
        self.crashes.lock().unwrap().push(job);
    }

    /// Notes that no new frame will lie in this module.
    pub fn retire(&self, module: ModuleId) {
        self.retired.lock().unwrap().push(module);
    }
}

/// The handle of the thread that hands the recording's new frames to each module's worker.
pub struct Symbolizer {
    finishing: Arc<AtomicBool>,
    thread: JoinHandle<()>,
}

impl Symbolizer {
    pub fn start(
        recording: Recording,
        images: Arc<Images>,
        files: Arc<DebugFiles>,
        notices: Arc<dyn Notifier>,
        options: &CaptureOptions,
    ) -> std::io::Result<Self> {
        let finishing = Arc::new(AtomicBool::new(false));
        let is_finishing = finishing.clone();
        let scheduler = BatchScheduler {
            shared: Arc::new(SymbolizerContext {
                recording,
                files,
                notices,
                listings: images.listings.clone(),
            }),
            images,
            modules: HashMap::default(),
            sleeps_until_woken: options.max_sleep.is_some(),
            drops_idle_symbols: options.opening != Opening::AtOnce,
            freed_at: None,
            crashes: Vec::new(),
            variable_threads: Vec::new(),
        };
        let thread = thread::Builder::new()
            .name("names".into())
            .spawn(move || scheduler.run(&is_finishing))?;
        Ok(Self { finishing, thread })
    }

    /// Returns the symbolizer's thread. Unpark it to start a pass.
    pub fn thread(&self) -> thread::Thread {
        self.thread.thread().clone()
    }

    /// Returns when every frame so far is symbolized, or when a hung mount holds up the rest.
    pub fn finish(self) {
        self.finishing.store(true, Ordering::Release);
        self.thread.thread().unpark();
        // A panic has been printed, and the frames so far are still worth saving.
        let _ = self.thread.join();
    }
}

struct SymbolizerContext {
    recording: Recording,
    files: Arc<DebugFiles>,
    notices: Arc<dyn Notifier>,
    listings: Arc<Catalog>,
}

impl SymbolizerContext {
    /// Tells the user now, and whoever reads the recording later.
    fn tell(&self, text: &str) {
        self.notices.tell(text);
        self.recording.note(self.recording.end_time(), text);
    }
}

struct BatchScheduler {
    shared: Arc<SymbolizerContext>,
    images: Arc<Images>,
    modules: HashMap<ModuleId, ModuleNames>,
    sleeps_until_woken: bool,
    drops_idle_symbols: bool,
    /// When a module's symbols were dropped, if the allocator may still hold their memory.
    freed_at: Option<Instant>,
    /// The crashes that wait for the symbols of their modules, or for a thread.
    crashes: Vec<VariableJob>,
    variable_threads: Vec<JoinHandle<()>>,
}

struct ModuleNames {
    kind: SymbolWorker,
    is_retired: bool,
}

enum SymbolWorker {
    Elf(Box<ElfNames>),
    Jit {
        worker: ModuleWorker<JitNames>,
        /// Whether the map was read after the module's last frame.
        is_settled: bool,
    },
    Kallsyms(ModuleWorker<Arc<Kallsyms>>),
}

impl BatchScheduler {
    fn run(mut self, finishing: &AtomicBool) {
        let mut is_busy = false;
        while !finishing.load(Ordering::Acquire) {
            thread::park_timeout(match (is_busy, self.sleeps_until_woken) {
                (true, _) => BUSY_WAIT,
                (false, true) => KEEPING_TIME,
                (false, false) => IDLE_WAIT,
            });
            self.take_new_frames();
            is_busy = self.dispatch();
            let delay = if self.images.budget.is_exceeded() {
                SHORT_KEEPING_TIME
            } else {
                TIDY_DELAY
            };
            if (self.freed_at.take_if(|at| at.elapsed() > delay)).is_some() {
                return_free_memory();
            }
        }
        self.shared.files.hurry();
        self.take_new_frames();
        self.modules
            .values_mut()
            .for_each(|module| module.is_retired = true);
        let (mut rounds, mut worked) = (0, cpu_time_of_others());
        while self.dispatch() {
            thread::sleep(FINAL_WAIT);
            rounds += 1;
            if FINAL_WAIT * rounds < MAX_STANDSTILL {
                continue;
            }
            let before = mem::replace(&mut worked, cpu_time_of_others());
            if worked.saturating_sub(before) < MAX_STANDSTILL / 100 {
                return self.shared.tell(
                    "some frames lack their names, since a file system does not answer; \
                     `tracyd symbolize` adds them later",
                );
            }
            rounds = 0;
        }
    }

    fn take_new_frames(&mut self) {
        let recording = &self.shared.recording;
        // The order of these reads matters: a module is added before its frames and its crashes,
        // and retired after them.
        let retired = mem::take(&mut *self.images.retired.lock().unwrap());
        self.crashes
            .append(&mut self.images.crashes.lock().unwrap());
        if self.crashes.len() > MAX_WAITING_CRASHES {
            self.crashes.truncate(MAX_WAITING_CRASHES);
            (self.shared).tell("some crashes have no variables, since too many waited for theirs");
        }
        let frames = recording.take_unresolved_frames();
        for (id, origin) in mem::take(&mut *self.images.added.lock().unwrap()) {
            let kind = match origin {
                SymbolOrigin::Elf { image, path, root } => SymbolWorker::Elf(Box::new(
                    ElfNames::new(id, image, &path, root, &self.shared.files),
                )),
                SymbolOrigin::Jit(map) => SymbolWorker::Jit {
                    worker: ModuleWorker::new(JitNames::new(map)),
                    is_settled: false,
                },
            };
            self.modules.insert(id, ModuleNames::new(kind));
        }
        if let Some(kernel) = self.images.kernel.get() {
            let names =
                || ModuleNames::new(SymbolWorker::Kallsyms(ModuleWorker::new(kernel.clone())));
            self.modules.entry(kernel.module).or_insert_with(names);
        }
        for &(id, frame) in &frames {
            match self
                .modules
                .get_mut(&frame.module)
                .map(|module| &mut module.kind)
            {
                Some(SymbolWorker::Elf(names)) => names.add(id, frame.offset),
                Some(SymbolWorker::Jit { worker, .. }) => worker.waiting.push((id, frame.offset)),
                Some(SymbolWorker::Kallsyms(worker)) => worker.waiting.push((id, frame.offset)),
                None => recording.set_symbol(id, Symbol::default()),
            }
        }
        for id in retired {
            match self.modules.get_mut(&id) {
                Some(module) => module.is_retired = true,
                None => recording.release(id),
            }
        }
    }

    /// Starts on the crashes whose modules' symbols are at hand. Returns whether any is unfinished.
    fn dispatch_crashes(&mut self) -> bool {
        for job in &mut self.crashes {
            job.wanted.retain(|id| {
                let module = self.modules.get_mut(id).map(|it| &mut it.kind);
                let Some(SymbolWorker::Elf(names)) = module else {
                    return false;
                };
                (names.share_symbols().map(|it| job.symbols.insert(*id, it))).is_none()
            });
        }
        self.variable_threads.retain(|it| !it.is_finished());
        let free = MAX_VARIABLE_THREADS - self.variable_threads.len();
        for job in (self.crashes.extract_if(.., |it| it.wanted.is_empty())).take(free) {
            let started = thread::Builder::new()
                .name("variables".into())
                .spawn(|| job.run());
            self.variable_threads.extend(started);
        }
        !self.crashes.is_empty() || !self.variable_threads.is_empty()
    }

    /// Returns whether any work is left.
    fn dispatch(&mut self) -> bool {
        let busy = self
            .modules
            .values_mut()
            .map(|module| match &mut module.kind {
                SymbolWorker::Elf(names) => {
                    usize::from(names.full.is_busy()) + usize::from(names.quick.is_busy())
                }
                SymbolWorker::Jit { worker, .. } => usize::from(worker.is_busy()),
                SymbolWorker::Kallsyms(worker) => usize::from(worker.is_busy()),
            });
        let mut free_threads = MAX_THREADS.saturating_sub(busy.sum());
        let mut any_work = self.dispatch_crashes();
        let keeping_time = match self.images.budget.is_exceeded() {
            _ if !self.drops_idle_symbols => Duration::MAX,
            true => SHORT_KEEPING_TIME,
            false => KEEPING_TIME,
        };
        self.modules.retain(|&id, module| {
            let has_work = module.dispatch(&self.shared, &mut free_threads, keeping_time);
            any_work |= has_work;
            let is_wanted = || self.crashes.iter().any(|it| it.wanted.contains(&id));
            let is_done = module.is_retired && !has_work && !is_wanted();
            if is_done || self.drops_idle_symbols {
                self.freed_at.get_or_insert_with(Instant::now);
            }
            if is_done {
                self.shared.listings.retire(id);
                self.shared.recording.release(id);
            }
            !is_done
        });
        any_work
    }
}

fn cpu_time_of_others() -> Duration {
    let read = |clock| clock_gettime(clock).map_or(Duration::ZERO, Duration::from);
    read(ClockId::CLOCK_PROCESS_CPUTIME_ID).saturating_sub(read(ClockId::CLOCK_THREAD_CPUTIME_ID))
}

impl ModuleNames {
    fn new(kind: SymbolWorker) -> Self {
        let is_retired = false;
        Self { kind, is_retired }
    }

    fn dispatch(
        &mut self,
        shared: &Arc<SymbolizerContext>,
        free_threads: &mut usize,
        keeping_time: Duration,
    ) -> bool {
        let (worker, is_settled) = match &mut self.kind {
            SymbolWorker::Elf(names) => {
                return names.dispatch(shared, free_threads, keeping_time);
            }
            SymbolWorker::Jit { worker, is_settled } => (worker, is_settled),
            SymbolWorker::Kallsyms(worker) => return name_in_kernel(worker, shared, free_threads),
        };
        if worker.is_busy() || *free_threads == 0 {
            return true;
        }
        let is_due = if self.is_retired {
            !*is_settled
        } else {
            worker.idle_time() > PERF_MAP_INTERVAL
        };
        if worker.waiting.is_empty()
            && !(is_due && worker.peek(|it| it.wants_another_scan(self.is_retired)) == Some(true))
        {
            return false;
        }
        let (shared, is_last) = (shared.clone(), self.is_retired);
        *is_settled = self.is_retired;
        worker.start(free_threads, move |names, batch| {
            let owner = shared.files.owner();
            if let Some(problem) = names.name(batch, is_last, &shared.recording, owner) {
                shared.tell(&problem);
            }
        });
        true
    }
}

/// Returns whether any work is left.
fn name_in_kernel(
    worker: &mut ModuleWorker<Arc<Kallsyms>>,
    shared: &SymbolizerContext,
    free_threads: &mut usize,
) -> bool {
    if !worker.waiting.is_empty() {
        let recording = shared.recording.clone();
        worker.start(free_threads, move |kernel, batch| {
            let (ids, offsets): (Vec<_>, Vec<_>) = batch.into_iter().unzip();
            for (id, symbol) in ids.into_iter().zip(kernel.symbols(&offsets)) {
                recording.set_symbol(id, symbol);
            }
        });
    }
    worker.has_work()
}

struct ElfNames {
    image: Arc<Image>,
    search: Search,
    delay: Arc<Delay>,
    full: ModuleWorker<Parsed>,
    /// Gives interim names from the symbol table while `full` is slow.
    quick: ModuleWorker<Parsed>,
    /// The frames that `full` may not have symbolized yet, and since when they wait.
    owed: Option<(FrameBatch, Instant)>,
}

struct Parsed {
    module: ModuleId,
    symbols: Option<Arc<SharedSymbols>>,
    parsing_time: Duration,
    problems_told: Vec<String>,
}

impl ElfNames {
    fn new(
        module: ModuleId,
        image: Arc<Image>,
        path: &str,
        root: Option<Arc<Root>>,
        files: &Arc<DebugFiles>,
    ) -> Self {
        let delay = Arc::<Delay>::default();
        Self {
            image,
            search: files.search(path, root, delay.clone()),
            delay,
            full: ModuleWorker::new(Parsed::new(module)),
            quick: ModuleWorker::new(Parsed::new(module)),
            owed: None,
        }
    }

    /// Returns `None` while the symbols are in use, or about to be loaded.
    fn share_symbols(&mut self) -> Option<Arc<SharedSymbols>> {
        let load = || SharedSymbols::new(Symbols::with_search(&self.image, self.search.clone()));
        let loaded = self.full.peek(|parsed| parsed.symbols.clone())?;
        loaded.or_else(|| self.full.waiting.is_empty().then(load))
    }

    fn add(&mut self, id: FrameId, offset: u64) {
        self.full.waiting.push((id, offset));
        let (owed, _) = self
            .owed
            .get_or_insert_with(|| (FrameBatch::new(), Instant::now()));
        owed.push((id, offset));
    }

    fn dispatch(
        &mut self,
        shared: &Arc<SymbolizerContext>,
        free_threads: &mut usize,
        keeping_time: Duration,
    ) -> bool {
        if !self.full.has_work() {
            self.owed = None;
            *self.delay.lock().unwrap() = None;
            self.quick.waiting.clear();
            self.quick.peek(|parsed| parsed.symbols = None);
            if let Some(overdue) = self.full.idle_time().checked_sub(keeping_time) {
                // Parsing a large file again and again must not fill a core.
                self.full.peek(|parsed| {
                    parsed
                        .symbols
                        .take_if(|_| overdue > parsed.parsing_time * IDLE_PER_PARSING)
                });
            }
            return self.quick.is_busy();
        }
        if let Some((owed, since)) = &mut self.owed
            && let Some(estimate) = *self.delay.lock().unwrap()
            && since.elapsed().max(estimate) > TIMEOUT
        {
            self.quick.waiting.append(owed);
        }
        for (worker, name) in [
            (&mut self.full, Parsed::name as fn(&mut _, _, &_, &_, &_)),
            (&mut self.quick, Parsed::name_for_now),
        ] {
            if !worker.waiting.is_empty() {
                let (image, search, shared) =
                    (self.image.clone(), self.search.clone(), shared.clone());
                worker.start(free_threads, move |parsed, batch| {
                    name(parsed, batch, &image, &search, &shared)
                });
            }
        }
        true
    }
}

impl Parsed {
    fn new(module: ModuleId) -> Self {
        Self {
            module,
            symbols: None,
            parsing_time: Duration::ZERO,
            problems_told: Vec::new(),
        }
    }

    fn name(
        &mut self,
        batch: FrameBatch,
        image: &Arc<Image>,
        search: &Search,
        shared: &SymbolizerContext,
    ) {
        let symbols = self.symbols.get_or_insert_with(|| {
            let (began, mut symbols) =
                (Instant::now(), Symbols::with_search(image, search.clone()));
            // The first lookup reads the files, which listings of other modules must not wait for.
            if let Some(&(_, offset)) = batch.first() {
                symbols.resolve(ModuleOffset(offset));
            }
            self.parsing_time = began.elapsed();
            let symbols = SharedSymbols::new(symbols);
            shared.listings.add(self.module, &symbols);
            symbols
        });
        let mut symbols = symbols.lock();
        for (id, offset) in batch {
            let symbol = symbols.resolve(ModuleOffset(offset)).map(to_symbol);
            let symbol =
                symbol.unwrap_or_else(|| unnamed(symbols.function_range(ModuleOffset(offset))));
            shared.recording.set_symbol(id, symbol);
        }
        for problem in symbols.problems() {
            if !self.problems_told.contains(problem) {
                shared.tell(&format!("{}: {problem}", search.path.display()));
                self.problems_told.push(problem.clone());
            }
        }
    }

    fn name_for_now(
        &mut self,
        batch: FrameBatch,
        image: &Arc<Image>,
        search: &Search,
        shared: &SymbolizerContext,
    ) {
        let load =
            || SharedSymbols::new(Symbols::with_search(image, search.clone()).without_lines());
        let mut symbols = self.symbols.get_or_insert_with(load).lock();
        for (id, offset) in batch {
            if let Some(found) = symbols.resolve(ModuleOffset(offset)) {
                shared.recording.set_interim_symbol(id, to_symbol(found));
            }
        }
    }
}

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
use super::batch::{FrameBatch, to_symbol};
use super::debug_files::{DebugFiles, Delay};
use super::kallsyms::Kallsyms;
use super::module_worker::ModuleWorker;
use super::perf_map::{JitMap, JitNames};
use super::shared_symbols::SharedSymbols;
use crate::files::root::Root;
use crate::options::CaptureOptions;

/// An idle symbolizer waits this long for new frames. The wait is short, since it may delay the end
/// of a session.
const IDLE_WAIT: Duration = Duration::from_millis(20);
const BUSY_WAIT: Duration = Duration::from_millis(5);
const FINAL_WAIT: Duration = Duration::from_millis(1);
/// The end of a session waits while symbolization uses CPU time. After this long with next to none,
/// a file system is taken to hang, and the remaining frames stay unnamed, with a notice.
const MAX_STANDSTILL: Duration = Duration::from_secs(15);
/// The most modules that are worked on at once.
const MAX_THREADS: usize = 64;
/// How long frames wait for a large file or a download, before the symbol table names them. For a
/// file that is expected to take longer, they do not wait.
const TIMEOUT: Duration = Duration::from_secs(1);
/// How long a lazy capture keeps what it has parsed of a module.
const KEEPING_TIME: Duration = Duration::from_secs(60);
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
    pub listings: Arc<Catalog>,
    pub kernel: OnceLock<Arc<Kallsyms>>,
    added: Mutex<Vec<(ModuleId, SymbolOrigin)>>,
    retired: Mutex<Vec<ModuleId>>,
}

impl Images {
    pub fn add(&self, module: ModuleId, origin: SymbolOrigin) {
        self.added.lock().unwrap().push((module, origin));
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
            sleeps_until_woken: options.sleeps_until_woken,
            drops_idle_symbols: options.opens_lazily,
            freed_at: None,
        };
        let thread = thread::Builder::new()
            .name("names".into())
            .spawn(move || scheduler.run(&is_finishing))?;
        Ok(Self { finishing, thread })
    }

    /// Returns the symbolizer's thread. With `sleeps_until_woken`, unpark it to start a pass.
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
        let (mut is_busy, mut dispatched) = (false, Instant::now());
        while !finishing.load(Ordering::Acquire) {
            let mut wait = if is_busy { BUSY_WAIT } else { IDLE_WAIT };
            if self.sleeps_until_woken && !is_busy {
                thread::park_timeout(KEEPING_TIME);
                wait = Duration::ZERO;
            }
            let has_frames = self.take_new_frames(wait);
            if has_frames
                || is_busy
                || self.sleeps_until_woken
                || dispatched.elapsed() > PERF_MAP_INTERVAL / 2
            {
                (is_busy, dispatched) = (self.dispatch(), Instant::now());
            }
            if (self.freed_at.take_if(|at| at.elapsed() > TIDY_DELAY)).is_some() {
                return_free_memory();
            }
        }
        self.shared.files.hurry();
        self.take_new_frames(Duration::ZERO);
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

    /// Returns whether there were new frames.
    fn take_new_frames(&mut self, wait: Duration) -> bool {
        let recording = &self.shared.recording;
        // The order of these three reads matters: a module is added before its frames, and retired
        // after them.
        let retired = mem::take(&mut *self.images.retired.lock().unwrap());
        let frames = recording.take_unresolved_frames(wait);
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
        !frames.is_empty()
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
        let mut any_work = false;
        self.modules.retain(|&id, module| {
            let has_work =
                module.dispatch(&self.shared, &mut free_threads, self.drops_idle_symbols);
            any_work |= has_work;
            let is_done = module.is_retired && !has_work;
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
        drops_idle_symbols: bool,
    ) -> bool {
        let (worker, is_settled) = match &mut self.kind {
            SymbolWorker::Elf(names) => {
                return names.dispatch(shared, free_threads, drops_idle_symbols);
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
            && !(is_due && worker.peek(|it| it.wants_another_scan()) == Some(true))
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
            for (id, offset) in batch {
                recording.set_symbol(id, kernel.symbol(offset));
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
        drops_idle_symbols: bool,
    ) -> bool {
        if !self.full.has_work() {
            self.owed = None;
            *self.delay.lock().unwrap() = None;
            self.quick.waiting.clear();
            self.quick.peek(|parsed| parsed.symbols = None);
            if drops_idle_symbols && self.full.idle_time() >= KEEPING_TIME {
                self.full.peek(|parsed| parsed.symbols = None);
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
            let mut symbols = Symbols::with_search(image, search.clone());
            // The first lookup reads the files, which listings of other modules must not wait for.
            if let Some(&(_, offset)) = batch.first() {
                symbols.resolve(ModuleOffset(offset));
            }
            let symbols = SharedSymbols::new(symbols);
            shared.listings.add(self.module, &symbols);
            symbols
        });
        let mut symbols = symbols.lock();
        for (id, offset) in batch {
            let symbol = symbols.resolve(ModuleOffset(offset)).map(to_symbol);
            shared.recording.set_symbol(id, symbol.unwrap_or_default());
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

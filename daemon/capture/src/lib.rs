//! The kernel as a source: samples, switches and the lives of threads. It needs no privilege.
//!
//! One thread polls the rings, merges them by time, unwinds each sample against the mappings of
//! its moment, and appends to the recording. Under a large host's load, more threads unwind for it.

mod crash;
mod dispatch;
mod files;
mod input;
mod inspect;
mod poller;
mod process;
mod rate_control;
mod sched;
mod session_info;
mod snapshot;
mod symbols;
mod unwind;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, TryRecvError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use tracyd_broker::Broker;
use tracyd_common::notifier::Notifier;
use tracyd_ebpf::Task;
use tracyd_program::Target;
use tracyd_recording::{Recording, Source, Time};
use tracyd_sys::user::Owner;

pub use self::crash::host_events::{HostEvent, Identity, OnHostEvent};
use self::dispatch::Dispatcher;
use self::files::copies::{FileCopies, MONITOR_COPY_BYTES, SESSION_COPY_BYTES};
pub use self::input::merge::{Merge, follow};
pub use self::input::perf_only::PerfOnly;
use self::poller::{Command, Poller, PollerContext};
use self::process::modules::Modules;
use self::process::program::{self, SessionContext};
use self::process::tasks::Tasks;
use self::sched::timeline::Timeline;
pub use self::session_info::session_info;
pub use self::snapshot::snapshot;
use self::symbols::annotate::Annotator;
pub use self::symbols::debug_files::DebugFiles;
use self::symbols::kallsyms::Kallsyms;
pub use self::symbols::restore::Restorer;
pub use self::symbols::symbolizer::to_symbol;
use self::symbols::symbolizer::{Images, Symbolizer};
pub use self::unwind::parallel::MAX_UNWIND_THREADS;

/// Capture that stands still for this long waits for a hung mount, and is given up.
pub const MAX_STALL: Duration = Duration::from_secs(30);
/// A longer pause between two looks at capture means that the whole process stood still.
const MAX_CHECK_INTERVAL: Duration = Duration::from_secs(6);

pub struct CaptureConfig {
    pub broker: Arc<dyn Broker>,
    /// Opened before the tasks are listed: until then, perf drops the names that they take.
    pub merge: Merge,
    pub recording: Recording,
    pub debug_files: Arc<DebugFiles>,
    pub notices: Arc<dyn Notifier>,
    /// The one that was asked for, which a crash monitor lacks.
    pub period_ns: Option<u64>,
    /// From [`Merge::follow`].
    pub tasks: Vec<Task>,
    /// The name of the program that the one task waits to run, if it does.
    pub held: Option<String>,
    /// Gets each program that starts, and again with `true` when it shows a Tracy client's thread.
    pub on_program: Box<dyn Fn(Arc<dyn Target>, bool) + Send + Sync>,
    /// For probes that watch every process.
    pub watch: Option<OnHostEvent>,
    /// With whose rights source files are read. Without one, no code or source text is kept.
    pub owner: Option<Owner>,
}

pub struct Capture {
    commands: Sender<Command>,
    any_alive: Arc<AtomicBool>,
    /// Closes when the thread ends. A panic has been printed, and the rest is still worth saving.
    ended: Receiver<()>,
    /// How far capture was at the last look, when that was, and how long it had stood still by then.
    pulse: (Time, Instant, Duration),
    symbolizer: Symbolizer,
    annotator: Option<Annotator>,
    context: Arc<SessionContext>,
}

impl Capture {
    pub fn start(setup: CaptureConfig) -> Result<Self> {
        let CaptureConfig {
            broker,
            merge,
            recording,
            debug_files,
            notices,
            period_ns,
            tasks: listed,
            held,
            on_program,
            watch,
            owner,
        } = setup;
        let images = Arc::new(Images::default());
        let symbols = broker.kernel_symbols().ok().filter(|_| watch.is_none());
        let kernel = symbols
            .and_then(|symbols| Kallsyms::new(symbols, &recording))
            .map(Arc::new);
        let _ = kernel.clone().map(|kernel| images.kernel.set(kernel));
        let context = Arc::new(SessionContext::new(broker.clone(), recording.clone()));
        context.advance_to(recording.info().start);
        let reader = owner.clone().unwrap_or(Owner::Current);
        let copies = Arc::new(FileCopies::new(match watch {
            Some(_) => MONITOR_COPY_BYTES,
            None => SESSION_COPY_BYTES,
        }));
        debug_files.keep_in(copies.clone());
        let mut modules = Modules::new(broker, reader, recording.clone(), images.clone(), copies);
        if watch.is_none() {
            modules.follow_perf_maps(debug_files.owner().clone())?;
        }
        let on_program = Box::new(move |program: &Arc<_>, has_client| {
            on_program(Arc::<program::Program>::clone(program), has_client)
        });
        let mut tasks = Tasks::new(context.clone(), modules, on_program);
        tasks.is_watching = watch.is_some();
        let start = recording.info().start;
        let mut timeline = Timeline::new(recording.lane(Source::Kernel), start);
        match (held, listed.first()) {
            (Some(name), Some(task)) => tasks.add_held(&mut timeline, task, &name),
            _ => tasks.reconcile(&mut timeline, &listed),
        }
        let any_alive = Arc::new(AtomicBool::new(true));
        let list = |owner| Annotator::start(recording.clone(), images.listings.clone(), owner);
        let annotator = owner.map(list).transpose()?;
        let symbolizer = Symbolizer::start(
            recording,
            images,
            debug_files,
            notices.clone(),
            tasks.is_watching,
        )?;
        let mut dispatcher = Dispatcher::new(timeline, tasks, watch);
        dispatcher.kernel = kernel;
        let shared = PollerContext {
            symbolizer: symbolizer.thread(),
            context: context.clone(),
            notices,
            any_alive: any_alive.clone(),
        };
        let poller = Poller::new(merge, dispatcher, period_ns, shared)?;
        let ((commands, inbox), (running, ended)) = (mpsc::channel(), mpsc::channel());
        thread::Builder::new()
            .name("capture".into())
            .spawn(move || {
                let _running: Sender<()> = running;
                poller.run(&inbox);
            })?;
        Ok(Self {
            commands,
            any_alive,
            symbolizer,
            annotator,
            context,
            ended,
            pulse: (0, Instant::now(), Duration::ZERO),
        })
    }

    /// Takes in more processes, with their descendants.
    pub fn follow(&self, pids: Vec<u32>) {
        let _ = self.commands.send(Command::Follow(pids));
    }

    /// Whether any followed process lived a moment ago.
    pub fn any_alive(&self) -> bool {
        self.any_alive.load(Ordering::Relaxed) && self.ended.try_recv() == Err(TryRecvError::Empty)
    }

    /// Ask every few seconds at least.
    pub fn is_keeping_up(&mut self) -> bool {
        let ((before, asked, mut stalled), now) = (self.pulse, self.context.captured_until());
        stalled += asked.elapsed().min(MAX_CHECK_INTERVAL);
        self.pulse = (now, Instant::now(), stalled * u32::from(now == before));
        self.pulse.2 < MAX_STALL
    }

    /// Records all that has happened so far, and no more.
    pub fn stop(&self) {
        let _ = self.commands.send(Command::Stop);
    }

    /// Stops, and waits until every frame has its names.
    pub fn finish(mut self) {
        self.stop();
        while self.is_keeping_up()
            && self.ended.recv_timeout(Duration::from_secs(1)) == Err(RecvTimeoutError::Timeout)
        {
        }
        self.symbolizer.finish();
        if let Some(annotator) = self.annotator {
            annotator.finish();
        }
    }
}

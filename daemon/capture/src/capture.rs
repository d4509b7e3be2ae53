//! Starts and ends the threads of one capture.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender, TryRecvError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use tracyd_broker::Broker;
use tracyd_common::notifier::Notifier;
use tracyd_ebpf::Task;
use tracyd_recording::{Recording, Source, Time};
use tracyd_symbolize::Folding;
use tracyd_sys::user::Owner;

use crate::dispatch::Dispatcher;
use crate::files::copies::{FileCopies, HOST_COPY_BYTES, SESSION_COPY_BYTES};
use crate::input::merge::Merge;
use crate::inspect::Inspection;
use crate::io_pool::IoPool;
use crate::options::{CaptureOptions, Opening, Sampling, Scope};
use crate::poller::{Command, Poller, PollerContext};
use crate::process::modules::Modules;
use crate::process::program::SessionContext;
use crate::process::tasks::Tasks;
use crate::sched::timeline::Timeline;
use crate::scripts::sources::SourceOrigins;
use crate::scripts::survey::Survey;
use crate::symbols::annotate::Annotator;
use crate::symbols::debug_files::DebugFiles;
use crate::symbols::kallsyms::Kallsyms;
use crate::symbols::symbolizer::{Images, Symbolizer};
use crate::uprobes::prober::{ProbeStart, Prober};
use crate::uprobes::recorder::HitRecorder;

/// The unwinder reads unwind tables and machine code from open files that were not copied, so a
/// hung mount can stall the capture thread. After this long without progress, the session ends
/// without it.
pub const MAX_STALL: Duration = Duration::from_secs(30);
/// A longer pause between two checks on capture means that the whole process was stopped.
const MAX_CHECK_INTERVAL: Duration = Duration::from_secs(6);

/// What a capture reads from and writes to.
pub struct CaptureConfig {
    pub broker: Arc<dyn Broker>,
    /// Open the merge before the tasks are listed. Until then, perf drops thread renames.
    pub merge: Merge,
    pub recording: Recording,
    pub debug_files: Arc<DebugFiles>,
    pub notices: Arc<dyn Notifier>,
    /// The result of [`Merge::follow`].
    pub tasks: Vec<Task>,
    pub options: CaptureOptions,
}

/// A running capture, which appends the kernel's events to a recording until it is finished.
pub struct Capture {
    commands: Sender<Command>,
    any_alive: Arc<AtomicBool>,
    /// Closes when the capture thread ends, also by a panic.
    ended: Receiver<()>,
    progress: LastCheck,
    symbolizer: Symbolizer,
    annotator: Option<Annotator>,
    prober: Option<Arc<Prober>>,
    context: Arc<SessionContext>,
}

/// What the last check on the capture thread saw.
struct LastCheck {
    captured_until: Time,
    checked: Instant,
    stalled_for: Duration,
}

impl Capture {
    /// Returns once the files of the listed tasks are open, or overdue.
    pub fn start(config: CaptureConfig) -> Result<Self> {
        let CaptureConfig {
            broker,
            mut merge,
            recording,
            debug_files,
            notices,
            tasks: listed,
            mut options,
        } = config;
        tracing::debug!(threads = listed.len(), scope = ?options.scope, sampling = ?options.sampling, "capture starts");
        let is_profile = matches!(options.sampling, Sampling::Profile { .. });
        let images = Arc::new(Images::default());
        let kernel = (is_profile.then(|| broker.kernel_symbols().ok()).flatten())
            .and_then(|symbols| Kallsyms::new(symbols, broker.clone(), &recording))
            .map(|kernel| images.kernel.get_or_init(|| kernel.into()).clone());
        let copies = Arc::new(FileCopies::new(match options.scope {
            // A snapshot is too short to keep a mount busy.
            Scope::Process(_) => 0,
            Scope::Descendants => SESSION_COPY_BYTES,
            Scope::Host | Scope::HostByUser => HOST_COPY_BYTES,
        }));
        debug_files.keep_in(copies.clone());
        let folding = if options.shows_interpreter_frames {
            Folding::None
        } else {
            Folding::All
        };
        let context = SessionContext::new(broker, recording.clone(), IoPool::new()?, folding);
        let reader = options.owner.clone().unwrap_or(Owner::Current);
        let mut modules = Modules::new(&context, reader, images.clone(), copies);
        if is_profile {
            modules.follow_perf_maps(debug_files.owner().clone())?;
        }

        let uprobes = options.uprobes.take();
        let start_prober = |uprobes| Prober::start(&context, &debug_files, uprobes);
        let prober = uprobes.as_ref().map(start_prober).transpose()?.flatten();
        modules.observer = prober.clone().map(|it| it as _);

        if options.opening == Opening::WhenSampled {
            modules.images.budget.limit(recording.buffer_bytes());
        }
        let mut tasks = Tasks::new(context.clone(), modules, &mut options);
        let mut timeline = Timeline::new(recording.lane(Source::Kernel), recording.info().start);
        timeline.has_switches &= options.sampling != Sampling::Off;
        match (&options.held, listed.first()) {
            (Some(name), Some(task)) => tasks.add_held(&mut timeline, task, name),
            _ => tasks.reconcile(&mut timeline, &listed),
        }
        let loading = tasks.busy_queues();
        let hits = prober.clone().zip(uprobes).map(|(prober, uprobes)| {
            if let Some(held) = tasks.processes.values().find(|_| options.held.is_some()) {
                prober.plan_ahead(held.program.clone(), uprobes.program_files);
            }
            HitRecorder::new(prober, recording.clone(), uprobes.client)
        });

        let script_sources = Arc::<SourceOrigins>::default();
        let annotate = |owner| {
            Annotator::start(
                recording.clone(),
                images.listings.clone(),
                script_sources.clone(),
                owner,
            )
        };
        let annotator = options.owner.clone().map(annotate).transpose()?;
        let script_sources = annotator.is_some().then_some(script_sources);
        let languages = merge.bpf().and_then(|it| it.languages.take());
        let survey = (options.sampling != Sampling::Off)
            .then(|| Survey::new(languages, context.pool.queue()));
        let symbolizer =
            Symbolizer::start(recording, images, debug_files, notices.clone(), &options)?;
        let any_alive = Arc::new(AtomicBool::new(true));
        let shared = PollerContext {
            symbolizer: symbolizer.thread(),
            context: context.clone(),
            notices,
            any_alive: any_alive.clone(),
        };
        let dispatcher = Dispatcher::new(
            timeline,
            tasks,
            kernel,
            hits,
            survey,
            script_sources,
            &mut options,
        );
        let poller = Poller::new(merge, dispatcher, shared, &options)?;
        let ((commands, inbox), (running, ended)) = (mpsc::channel(), mpsc::channel());
        let run = move || {
            let _running: Sender<()> = running;
            poller.run(&inbox);
        };
        thread::Builder::new().name("capture".into()).spawn(run)?;
        loading.iter().for_each(|queue| queue.wait());
        Ok(Self {
            commands,
            any_alive,
            ended,
            progress: LastCheck {
                captured_until: 0,
                checked: Instant::now(),
                stalled_for: Duration::ZERO,
            },
            symbolizer,
            annotator,
            prober,
            context,
        })
    }

    /// Waits until the functions that the user has named are probed in the files known so far.
    pub fn settle_probes(&self) -> ProbeStart {
        self.prober
            .as_ref()
            .map_or(ProbeStart::Ready, |it| it.settle())
    }

    /// Follows more processes, with their descendants.
    pub fn follow(&self, pids: Vec<u32>) {
        self.send(Command::Follow(pids));
    }

    /// Reads the stacks of a process's threads that are off their CPUs. `None` if it has gone.
    pub(crate) fn inspect(&self, pid: u32) -> Option<io::Result<Inspection>> {
        let (reply, started) = mpsc::channel();
        self.send(Command::Inspect { pid, reply });
        started.recv().ok()?.recv().ok()
    }

    /// Whether any followed process was alive at the capture thread's last check.
    pub fn any_alive(&self) -> bool {
        self.any_alive.load(Ordering::Relaxed) && self.ended.try_recv() == Err(TryRecvError::Empty)
    }

    /// False once capture has stood still for [`MAX_STALL`]. Call it every few seconds at least.
    pub fn is_keeping_up(&mut self) -> bool {
        let (last, captured_until) = (&self.progress, self.context.captured_until());
        let stalled_for = match captured_until == last.captured_until {
            true => last.stalled_for + last.checked.elapsed().min(MAX_CHECK_INTERVAL),
            false => Duration::ZERO,
        };
        self.progress = LastCheck {
            captured_until,
            checked: Instant::now(),
            stalled_for,
        };
        stalled_for < MAX_STALL
    }

    /// Asks the capture thread to record the events up to now and then to end.
    pub fn stop(&self) {
        self.send(Command::Stop);
    }

    /// Stops, and waits until every frame is symbolized. Returns why some of the functions that the
    /// user has named were never probed, if any was not.
    pub fn finish(mut self) -> Option<String> {
        self.stop();
        while self.is_keeping_up()
            && self.ended.recv_timeout(Duration::from_secs(1)) == Err(RecvTimeoutError::Timeout)
        {
        }
        self.symbolizer.finish();
        if let Some(annotator) = self.annotator {
            annotator.finish();
        }
        self.prober?.explain_unmatched()
    }

    fn send(&self, command: Command) {
        // A capture thread that has ended needs no command.
        let _ = self.commands.send(command);
        self.context.pool.wake();
    }
}

//! The kernel as a source: samples, switches and the lives of threads. It needs no privilege.
//!
//! One thread polls the rings, merges them by time, unwinds each sample against the mappings of
//! its moment, and appends to the recording. Under a large host's load, more threads unwind for it.

mod code;
mod crashes;
mod debug;
mod desk;
mod fault;
mod inspect;
mod jit;
mod kernel;
mod listings;
mod merge;
mod modules;
mod names;
mod program;
mod schedule;
mod shards;
mod sideband;
mod stacks;
mod strangers;
mod tasks;
mod timeline;
mod tracker;
mod watch;

use std::io::{self, Read};
use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::Result;
use nix::sys::epoll::{Epoll, EpollEvent};
use tracyd_ebpf::{Losses, Task};
use tracyd_recording::{Event, Loss, Recording, Source, Time};

pub use self::debug::{DebugFiles, DebugOptions};
pub use self::inspect::{SNAPSHOT_PERIOD_NS, snapshot};
use self::kernel::Kernel;
use self::listings::Lister;
pub use self::merge::Merge;
use self::modules::Modules;
pub use self::names::to_symbol;
use self::names::{Images, Namer};
use self::program::Context;
pub use self::shards::MAX_SHARDS;
use self::tasks::Tasks;
use self::timeline::Timeline;
use self::tracker::Tracker;
pub use self::watch::{Identity, OnSighting, Sighting};
use crate::client::{Notices, Target};
use crate::door::Door;
use crate::linux;
use crate::owner::Owner;

const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// Used while some ring fills further than `BUSY_FULLNESS` between two polls.
const BUSY_POLL_INTERVAL: Duration = Duration::from_millis(1);
const BUSY_FULLNESS: f32 = 0.1;
/// Records younger than this wait for the next poll, in case an older one is still being written.
const SETTLING_TIME: Time = 500_000;
const UPKEEP_INTERVAL: Time = 100_000_000;
/// How long a watcher sleeps when nothing wakes it, and just after something has.
const WATCH_INTERVALS_MS: [u16; 2] = [1000, 100];
const LONGEST_STALL: Time = 60_000_000_000;

/// Follows processes, and lists the threads of all that are followed.
pub fn follow(door: &dyn Door, pids: &[u32]) -> io::Result<Vec<Task>> {
    let mut bytes = Vec::new();
    door.follow(pids)?.read_to_end(&mut bytes)?;
    Ok(Task::list(&bytes).collect())
}

pub struct Setup {
    pub door: Arc<dyn Door>,
    /// Opened before the tasks are listed: until then, perf drops the names that they take.
    pub merge: Merge,
    pub recording: Recording,
    pub debug_files: Arc<DebugFiles>,
    pub notices: Arc<dyn Notices>,
    /// From [`follow`].
    pub tasks: Vec<Task>,
    /// The name of the program that the one task waits to run, if it does.
    pub held: Option<String>,
    /// Gets each program that starts, and again with `true` when it shows a Tracy client's thread.
    pub on_program: Box<dyn Fn(Arc<dyn Target>, bool) + Send + Sync>,
    /// For probes that watch every process.
    pub watch: Option<OnSighting>,
    /// With whose rights source files are read. Without one, no code or source text is kept.
    pub owner: Option<Owner>,
}

enum Command {
    Follow(Vec<u32>),
    Stop,
}

pub struct Capture {
    commands: Sender<Command>,
    any_alive: Arc<AtomicBool>,
    thread: JoinHandle<()>,
    namer: Namer,
    lister: Option<Lister>,
    context: Arc<Context>,
}

impl Capture {
    pub fn start(setup: Setup) -> Result<Self> {
        let Setup {
            door,
            merge,
            recording,
            debug_files,
            notices,
            tasks: listed,
            held,
            on_program,
            watch,
            owner,
        } = setup;
        let images = Arc::new(Images::default());
        let symbols = door.kernel_symbols().ok().filter(|_| watch.is_none());
        let kernel = symbols
            .and_then(|symbols| Kernel::new(symbols, &recording))
            .map(Arc::new);
        let _ = kernel.clone().map(|kernel| images.kernel.set(kernel));
        let context = Arc::new(Context::new(door.clone(), recording.clone()));
        context.advance_to(recording.info().start);
        let modules = Modules::new(door, recording.clone(), images.clone());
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
        let list = |owner| Lister::start(recording.clone(), images.listings.clone(), owner);
        let lister = owner.map(list).transpose()?;
        let namer = Namer::start(
            recording,
            images,
            debug_files,
            notices.clone(),
            tasks.is_watching,
        )?;
        let alarm = tasks.is_watching.then(|| merge.alarm()).transpose()?;
        let mut tracker = Tracker::new(timeline, tasks, watch);
        tracker.kernel = kernel;
        let poller = Poller {
            merge,
            alarm,
            namer: namer.thread(),
            tracker,
            context: context.clone(),
            notices,
            any_alive: any_alive.clone(),
            losses: Losses::default(),
            next_upkeep: 0,
        };
        let (commands, inbox) = mpsc::channel();
        Ok(Self {
            commands,
            any_alive,
            namer,
            lister,
            context,
            thread: thread::Builder::new()
                .name("capture".into())
                .spawn(move || poller.run(&inbox))?,
        })
    }

    /// Takes in more processes, with their descendants.
    pub fn follow(&self, pids: Vec<u32>) {
        let _ = self.commands.send(Command::Follow(pids));
    }

    /// Whether any followed process lived a moment ago.
    pub fn any_alive(&self) -> bool {
        self.any_alive.load(Ordering::Relaxed) && !self.thread.is_finished()
    }

    pub fn is_keeping_up(&self) -> bool {
        self.context.captured_until().saturating_add(LONGEST_STALL) > linux::now()
    }

    /// Records all that has happened so far, and no more.
    pub fn stop(&self) {
        let _ = self.commands.send(Command::Stop);
    }

    /// Stops, and waits until every frame has its names.
    pub fn finish(self) {
        self.stop();
        // A panic has been printed, and what was captured is still worth saving.
        let _ = self.thread.join();
        self.namer.finish();
        if let Some(lister) = self.lister {
            lister.finish();
        }
    }
}

struct Poller {
    /// A watcher sleeps on this, and calls the naming thread itself.
    alarm: Option<Epoll>,
    namer: thread::Thread,
    merge: Merge,
    tracker: Tracker,
    context: Arc<Context>,
    notices: Arc<dyn Notices>,
    any_alive: Arc<AtomicBool>,
    /// Those that are in the recording.
    losses: Losses,
    next_upkeep: Time,
}

impl Poller {
    fn run(mut self, commands: &Receiver<Command>) {
        linux::process::favour_this_thread();
        let mut was_woken = false;
        loop {
            let fullness = self.poll(linux::now() - SETTLING_TIME);
            let pause = if let Some(alarm) = &self.alarm {
                self.namer.unpark();
                was_woken = alarm.wait(
                    &mut [EpollEvent::empty(); 16],
                    WATCH_INTERVALS_MS[usize::from(was_woken)],
                ) != Ok(0);
                Duration::from_nanos(if was_woken { 2 * SETTLING_TIME } else { 0 })
            } else if fullness > BUSY_FULLNESS {
                BUSY_POLL_INTERVAL
            } else {
                POLL_INTERVAL
            };
            match commands.recv_timeout(pause) {
                Ok(Command::Follow(pids)) => self.follow(&pids),
                Err(RecvTimeoutError::Timeout) => {}
                Ok(Command::Stop) | Err(RecvTimeoutError::Disconnected) => break,
            }
        }
        self.next_upkeep = 0;
        self.poll(linux::now());
        self.tracker.review_crashes(true);
        self.tracker.tell_crashes();
        self.context.advance_to(Time::MAX);
    }

    fn poll(&mut self, horizon: Time) -> f32 {
        self.tracker
            .crashes
            .set_lost(self.merge.losses().last_stacks);
        let batch = self.merge.batch(horizon);
        let fullness = batch.fullness();
        self.tracker.handle_all(batch);
        if horizon >= self.next_upkeep {
            self.next_upkeep = horizon + UPKEEP_INTERVAL;
            self.upkeep(horizon);
        }
        self.tracker.tell_crashes();
        self.tracker.timeline.lane.flush();
        self.context.advance_to(horizon);
        fullness
    }

    fn upkeep(&mut self, horizon: Time) {
        let Tracker {
            timeline,
            tasks,
            stray_samples,
            mappings_were_lost,
            ..
        } = &mut self.tracker;
        timeline.time = timeline.time.max(horizon);
        self.context.recording.advance_to(timeline.time);
        let (before, now) = (self.losses, self.merge.losses());
        self.losses = now;
        let stray_samples = mem::take(stray_samples);
        timeline.lose(Loss::Samples, now.samples - before.samples + stray_samples);
        let missed_switches = mem::take(&mut timeline.missed_switches);
        timeline.lose(
            Loss::Switches,
            missed_switches.max(now.switches - before.switches),
        );
        timeline.lose(Loss::WaitStacks, now.wait_stacks - before.wait_stacks);
        timeline.lose(Loss::Lifecycle, now.lifecycle - before.lifecycle);
        tasks.forget_exited(timeline);
        tasks.open_files_of_lasting(horizon);
        tasks.modules.close_idle(horizon, tasks.is_watching);
        for problem in mem::take(&mut tasks.modules.problems) {
            self.notices.tell(&problem);
            timeline.push(Event::Note {
                time: timeline.time,
                text: &problem,
            });
        }
        let mappings_were_lost = mem::take(mappings_were_lost);
        if mappings_were_lost {
            tasks.reread_mappings(horizon);
        }
        let tasks_were_lost = now.lifecycle > before.lifecycle || tasks.any_lost_exec(horizon);
        if mappings_were_lost || stray_samples > 0 || tasks_were_lost {
            self.follow(&[]);
        }
        self.tracker.review_crashes(false);
        self.any_alive
            .store(self.tracker.tasks.any_alive(), Ordering::Relaxed);
    }

    fn follow(&mut self, pids: &[u32]) {
        match follow(&*self.context.door, pids) {
            Ok(list) => self
                .tracker
                .tasks
                .reconcile(&mut self.tracker.timeline, &list),
            Err(error) => self
                .notices
                .tell(&format!("cannot follow new processes: {error}")),
        }
    }
}

//! The capture thread, which drains the ring buffers in rounds.
//!
//! It neither calls the broker nor opens a file. When a record needs a file that is still being
//! opened, the round pauses there, and the later records stay in their rings. The round goes on
//! without the file if that is overdue, and much sooner if the rings are filling up.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, Sender, TryRecvError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};
use std::{io, mem};

use anyhow::Result;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use tracyd_common::notifier::Notifier;
use tracyd_ebpf::Task;
use tracyd_recording::{Event, Loss, Time};
use tracyd_sys::host::RateLimit;

use crate::dispatch::Dispatcher;
use crate::input::merge::Merge;
use crate::inspect::{self, Inspection};
use crate::io_pool::{JobQueue, OVERDUE_AFTER, take_result};
use crate::losses::LossCounter;
use crate::options::{CaptureOptions, Sampling};
use crate::parked::ParkedThreads;
use crate::process::program::SessionContext;
use crate::rate_control::RateController;

/// The time between two rounds. It is the shortest while heap samples come, which they do in bursts.
const POLL_INTERVAL_MS: RangeInclusive<u16> = 1..=10;
/// Otherwise it is chosen so that the fullest ring gets about this full.
const PLANNED_FULLNESS: f32 = 0.125;
/// How long a capture that waits to be woken sleeps just after a wake-up.
const SHORT_SLEEP_MS: u16 = 100;
/// A profile that sleeps has its new frames named this often, since each batch takes a thread.
const NAMING_INTERVAL: Duration = Duration::from_secs(2);
/// Records younger than this wait for the next round, in case an older one is still being written.
const SETTLING_TIME: Time = 500_000;

/// A round that has paused looks at the rings this often.
const PAUSE_CHECK_INTERVAL_MS: u16 = 5;
/// From this fullness of any ring on, a round pauses only for [`HURRIED_TIMEOUT`].
const HURRIED_FULLNESS: f32 = 0.25;
/// A healthy open is far quicker than this, also on a busy machine.
const HURRIED_TIMEOUT: Duration = Duration::from_millis(100);

/// What other threads ask of the capture thread.
pub enum Command {
    Follow(Vec<u32>),
    /// The reply is dropped if the process is not known.
    Inspect {
        pid: u32,
        reply: Sender<Receiver<io::Result<Inspection>>>,
    },
    Stop,
}

/// What the capture thread shares with other threads.
pub struct PollerContext {
    pub symbolizer: Thread,
    pub context: Arc<SessionContext>,
    pub notices: Arc<dyn Notifier>,
    pub any_alive: Arc<AtomicBool>,
}

/// The state of the capture thread.
pub struct Poller {
    merge: Merge,
    dispatcher: Dispatcher,
    shared: PollerContext,
    /// Set if the probes wake the thread.
    max_sleep_ms: Option<u16>,
    upkeep_interval: Time,
    is_profile: bool,
    epoll: Epoll,
    /// A pause in the last round may have taken a wake-up from the probes.
    has_paused: bool,
    /// The last round has left files for a later upkeep to close.
    owes_upkeep: bool,
    /// Takes the calls to the broker that concern no single process.
    broker_queue: Arc<JobQueue>,
    notice_queue: Arc<JobQueue>,
    /// The processes to follow with the next list of tasks, if one is needed.
    to_follow: Option<Vec<u32>>,
    task_list: Option<Receiver<Result<Vec<Task>>>>,
    rate: Option<RateController>,
    /// Gives the time at which the timers got a new period, and that period.
    timer_change: Option<Receiver<Option<(Time, u64)>>>,
    /// A period for the recording, and since when it holds. The rings may have earlier samples.
    next_period: Option<(Time, u64)>,
    losses: LossCounter,
    parked: ParkedThreads,
    next_upkeep: Time,
}

impl Poller {
    pub fn new(
        mut merge: Merge,
        dispatcher: Dispatcher,
        shared: PollerContext,
        options: &CaptureOptions,
    ) -> Result<Self> {
        let first_period = shared.context.recording.info().sampling_period_ns;
        let rate = match options.sampling {
            Sampling::Profile { period_ns } => period_ns,
            Sampling::Off | Sampling::Snapshot => None,
        };
        Ok(Self {
            epoll: epoll(&mut merge, &shared.context, options.max_sleep.is_some())?,
            max_sleep_ms: options.max_sleep.map(|it| it.as_millis() as u16),
            upkeep_interval: options.upkeep_interval(),
            is_profile: options.sampling != Sampling::Off,
            has_paused: false,
            owes_upkeep: false,
            broker_queue: shared.context.pool.queue(),
            notice_queue: shared.context.pool.queue(),
            to_follow: None,
            task_list: None,
            rate: rate.map(|it| {
                RateController::new(
                    it,
                    first_period,
                    merge.samples_in_kernel() && dispatcher.timeline.has_switches,
                )
            }),
            timer_change: None,
            next_period: None,
            losses: LossCounter::default(),
            parked: ParkedThreads::new(&dispatcher.tasks),
            next_upkeep: 0,
            merge,
            dispatcher,
            shared,
        })
    }

    pub fn run(mut self, commands: &Receiver<Command>) {
        tracyd_sys::process::favour_this_thread();
        let (mut was_woken, mut named) = (false, Instant::now());
        let mut interval_ms = *POLL_INTERVAL_MS.start();
        loop {
            let fullness = self.round(tracyd_sys::now() - SETTLING_TIME);
            if !self.handle_commands(commands) {
                break;
            }
            if let Some(max_sleep_ms) = self
                .max_sleep_ms
                .filter(|_| !self.is_profile || fullness < HURRIED_FULLNESS)
            {
                if !self.is_profile || was_woken || named.elapsed() > NAMING_INTERVAL {
                    self.shared.symbolizer.unpark();
                    named = Instant::now();
                }
                let is_short = was_woken || (self.owes_upkeep && !self.is_profile);
                let sleep_ms = if is_short {
                    SHORT_SLEEP_MS.min(max_sleep_ms)
                } else {
                    max_sleep_ms
                };
                // A record that has left its ring wakes nobody, and a rule may be waiting for an exec.
                was_woken = mem::take(&mut self.has_paused)
                    || self.merge.holds_exec()
                    || self.sleep(sleep_ms);
                if was_woken {
                    thread::sleep(Duration::from_nanos(2 * SETTLING_TIME));
                }
            } else {
                interval_ms = match self.dispatcher.is_allocating() {
                    true => *POLL_INTERVAL_MS.start(),
                    false => next_interval(interval_ms, fullness),
                };
                self.sleep(interval_ms);
            }
            if !self.handle_commands(commands) {
                break;
            }
        }
        self.finish();
    }

    /// Carries out the waiting commands. Returns false if the capture is to end.
    fn handle_commands(&mut self, commands: &Receiver<Command>) -> bool {
        let goes_on = loop {
            match commands.try_recv() {
                Ok(Command::Follow(pids)) => self.to_follow.get_or_insert_default().extend(pids),
                Ok(Command::Inspect { pid, reply }) => {
                    // The caller may have stopped waiting.
                    inspect::start(&self.dispatcher.tasks, pid, self.shared.context.folding)
                        .map(|it| reply.send(it));
                }
                Err(TryRecvError::Empty) => break true,
                Ok(Command::Stop) | Err(TryRecvError::Disconnected) => break false,
            }
        };
        self.ask_for_task_list();
        goes_on
    }

    /// After the last round no ring is left to drain, so this may wait for the queues.
    fn finish(mut self) {
        (self.next_upkeep, self.rate) = (0, None);
        let horizon = tracyd_sys::now();
        self.start_checks_due_by(Time::MAX);
        self.merge.finish();
        self.parked.wait();
        self.round(horizon);
        self.broker_queue.wait();
        (self.dispatcher.tasks.busy_queues().iter()).for_each(|queue| queue.wait());
        self.take_reopened_cpus();
        self.losses.record(&mut self.merge, &mut self.dispatcher);
        if let Some(hits) = &mut self.dispatcher.hits {
            hits.finish(self.dispatcher.timeline.time);
            hits.prober.finish();
        }
        let time = self.dispatcher.timeline.time;
        (self.dispatcher.tasks.resources.iter_mut()).for_each(|it| it.finish(time));
        self.dispatcher.finish_crashes();
        self.tell_problems(true);
        self.dispatcher.timeline.lane.flush();
        self.notice_queue.wait();
        self.shared.context.advance_to(Time::MAX);
    }

    /// Returns whether something ended the sleep early.
    fn sleep(&self, milliseconds: u16) -> bool {
        self.epoll
            .wait(&mut [EpollEvent::empty(); 16], milliseconds)
            != Ok(0)
    }

    fn pause(&mut self) {
        self.has_paused = true;
        self.sleep(PAUSE_CHECK_INTERVAL_MS);
    }

    /// Handles all records up to `horizon`. Returns how full the fullest ring was.
    fn round(&mut self, horizon: Time) -> f32 {
        let began = Instant::now();
        if let Some(bpf) = self.merge.bpf() {
            (self.dispatcher.crashes).set_lost(bpf.rings.losses().last_stacks);
        }
        self.take_timer_change();
        self.merge.begin_round();
        self.dispatcher.missing_pages.forget();
        while self.awaits_broker(began) {
            self.pause();
        }
        self.merge.collect();
        self.dispatcher.tasks.gone_by_now = self.merge.exited_processes().collect();
        self.take_task_list();
        if let Some((time, period_ns)) = self.next_period.take_if(|(time, _)| *time <= horizon) {
            self.drain(time, began);
            let timeline = &mut self.dispatcher.timeline;
            timeline.time = timeline.time.max(time);
            let time = timeline.time;
            timeline.push(Event::SamplingPeriod { time, period_ns });
            self.merge.set_period(period_ns);
        }
        let fullness = self.drain(horizon, began);
        if let Some(hits) = &mut self.dispatcher.hits {
            hits.expect_clients(horizon, self.dispatcher.tasks.processes.values());
            hits.flush(horizon);
            // A reader holds a client's zones back until the probes' zones of that time are there.
            if hits.has_lanes() {
                self.shared.context.recording.advance_to(horizon);
            }
        }
        self.parked
            .review(&mut self.dispatcher.tasks, &mut self.dispatcher.timeline);
        self.owes_upkeep = horizon < self.next_upkeep || !self.shared.context.pool.is_idle();
        if horizon >= self.next_upkeep {
            self.next_upkeep = horizon + self.upkeep_interval;
            self.upkeep(horizon);
        }
        let time = self.dispatcher.timeline.time;
        (self.dispatcher.tasks.resources.iter_mut()).for_each(|it| it.flush(time));
        let has_crashes = !self.dispatcher.crashes.recorded.is_empty();
        if self.max_sleep_ms.is_none()
            && (has_crashes || self.shared.context.recording.has_unresolved_frames())
        {
            self.shared.symbolizer.unpark();
        }
        self.dispatcher.tell_crashes();
        self.dispatcher.timeline.lane.flush();
        self.shared.context.advance_to(horizon);
        fullness
    }

    /// How long a call may take before the round that `began` goes on without its result.
    fn timeout(&mut self, began: Instant) -> Duration {
        match self.merge.fullness() > HURRIED_FULLNESS || began.elapsed() > OVERDUE_AFTER {
            true => HURRIED_TIMEOUT,
            false => OVERDUE_AFTER,
        }
    }

    /// Whether the round must still wait for the routed mappings or for the list of newly followed
    /// threads, both of which samples need.
    fn awaits_broker(&mut self, began: Instant) -> bool {
        let timeout = self.timeout(began);
        let awaits_list =
            self.task_list.is_some() && self.broker_queue.is_worth_waiting_for(timeout);
        awaits_list || (self.merge.awaits_sideband() && began.elapsed() < timeout)
    }

    fn drain(&mut self, horizon: Time, began: Instant) -> f32 {
        let mut collected = Instant::now();
        self.dispatcher.timeout = self.timeout(began);
        let batch = self.merge.batch(horizon);
        let fullness = batch.fullness();
        self.dispatcher.unwind_ahead(&batch);
        let mut is_done = batch.drain(&mut self.dispatcher);
        while !is_done {
            self.pause();
            if collected.elapsed().as_millis() >= PAUSE_CHECK_INTERVAL_MS.into() {
                self.merge.collect_during_pause();
                collected = Instant::now();
            }
            self.dispatcher.timeout = self.timeout(began);
            is_done = self.merge.batch(horizon).drain(&mut self.dispatcher);
        }
        fullness
    }

    /// Looks for new CPUs, and asks the broker how many probes the kernel has skipped.
    fn start_checks_due_by(&mut self, time: Time) {
        if let Some(bpf) = self.merge.bpf() {
            let broker = &self.shared.context.broker;
            bpf.hotplug.check(time, broker, &self.broker_queue);
            (self.losses).ask_for_missed_probes(time, broker, &self.broker_queue);
        }
    }

    fn upkeep(&mut self, horizon: Time) {
        let timeline = &mut self.dispatcher.timeline;
        timeline.time = timeline.time.max(horizon);
        self.shared.context.recording.advance_to(timeline.time);
        self.start_checks_due_by(horizon);
        let has_strays = self.dispatcher.stray_samples > 0;
        let lost = self.losses.record(&mut self.merge, &mut self.dispatcher);
        (self.dispatcher.tasks).upkeep(&mut self.dispatcher.timeline, horizon);
        if let Some(hits) = &mut self.dispatcher.hits {
            hits.upkeep(self.dispatcher.timeline.time);
        }
        let mappings_were_lost = self.dispatcher.tasks.modules.has_recovered()
            | mem::take(&mut self.dispatcher.mappings_were_lost)
            | self.merge.is_out_of_date()
            | self.take_reopened_cpus();
        if mappings_were_lost {
            self.dispatcher.tasks.reread_mappings(horizon);
        }
        let tasks_were_lost = lost.lifecycle > 0 || self.dispatcher.tasks.any_lost_exec(horizon);
        if mappings_were_lost || has_strays || tasks_were_lost {
            self.to_follow.get_or_insert_default();
            self.ask_for_task_list();
        }
        self.review_rate(lost.samples);
        self.tell_problems(false);
        self.dispatcher.review_crashes();
        (self.shared.any_alive).store(self.dispatcher.tasks.any_alive(), Ordering::Relaxed);
    }

    /// Each list walks all of the host's tasks, so one serves all the requests that have come.
    fn ask_for_task_list(&mut self) {
        let Some(mut pids) = self.to_follow.take_if(|_| self.task_list.is_none()) else {
            return;
        };
        pids.sort_unstable();
        pids.dedup();
        tracing::debug!(?pids, "listing the followed threads anew");
        self.dispatcher.tasks.expect_list();
        let broker = &self.shared.context.broker;
        self.task_list = Some(self.merge.start_following(pids, broker, &self.broker_queue));
        self.take_task_list();
    }

    fn take_task_list(&mut self) {
        let Some(list) = take_result(&mut self.task_list) else {
            return;
        };
        match list {
            Ok(list) => {
                self.merge.note_list(&list);
                (self.dispatcher.tasks).reconcile(&mut self.dispatcher.timeline, &list);
            }
            Err(error) => {
                self.dispatcher.tasks.expect_no_list();
                self.notify(format!("cannot follow new processes: {error:#}"));
            }
        }
    }

    /// Returns whether a CPU has run for a while without its perf events.
    fn take_reopened_cpus(&mut self) -> bool {
        let Some(bpf) = self.merge.bpf() else {
            return false;
        };
        let with_rings = bpf.rings.cpus();
        let cpus = match bpf.take_reopened_cpus() {
            None => return false,
            Some(Ok(cpus)) => cpus,
            Some(Err(problem)) => {
                self.tell(&format!(
                    "cannot sample a CPU that has come online: {problem}"
                ));
                return false;
            }
        };
        match epoll(
            &mut self.merge,
            &self.shared.context,
            self.max_sleep_ms.is_some(),
        ) {
            Ok(epoll) => self.epoll = epoll,
            Err(error) => tracing::debug!("the new CPUs cannot wake capture: {error}"),
        }
        let effect = match cpus.iter().all(|&cpu| cpu < with_rings) {
            true => "and its samples until now are missing",
            false => "and only a new session covers one that was added",
        };
        let numbers = Vec::from_iter(cpus.iter().map(u32::to_string)).join(", ");
        self.tell(&format!("CPU {numbers} came online, {effect}"));
        // How many records there would have been is unknown.
        (self.dispatcher.timeline).lose(Loss::Mappings, cpus.len() as u64);
        true
    }

    fn review_rate(&mut self, lost_samples: u64) {
        let is_changing = self.next_period.is_some() || self.timer_change.is_some();
        let Some(rate) = self.rate.as_mut().filter(|_| !is_changing) else {
            return;
        };
        match rate.begin_review(lost_samples, RateLimit::current().ok()) {
            // Without the probes, the timers keep their period.
            Some(period_ns) if self.merge.bpf().is_some() => {
                let broker = self.shared.context.broker.clone();
                self.timer_change = Some(self.broker_queue.call(move || {
                    let outcome = broker.set_period(period_ns);
                    tracing::debug!(period_ns, ?outcome, "changing the sampling period");
                    outcome.ok().map(|()| (tracyd_sys::now(), period_ns))
                }));
            }
            _ => self.state_period(None),
        }
    }

    fn take_timer_change(&mut self) {
        if let Some(change) = take_result(&mut self.timer_change) {
            self.state_period(change);
        }
    }

    fn state_period(&mut self, timer_change: Option<(Time, u64)>) {
        let Some(rate) = &mut self.rate else { return };
        let (time, timer_ns) = timer_change.unzip();
        let change = rate.end_review(timer_ns, &mut self.dispatcher.estimator);
        let time = time.unwrap_or_else(tracyd_sys::now);
        self.next_period = change.period_ns.map(|period_ns| (time, period_ns));
        if let Some(remark) = &change.remark {
            self.tell(remark);
        }
    }

    fn tell_problems(&mut self, is_last: bool) {
        let mut problems = self.dispatcher.tasks.take_problems();
        problems.extend(self.dispatcher.review_interpreters(is_last));
        problems.extend(self.dispatcher.thinning.take_remark());
        problems.extend(
            self.dispatcher
                .hits
                .iter()
                .flat_map(|it| it.prober.take_remarks()),
        );
        for problem in problems {
            self.tell(&problem);
        }
    }

    /// Tells the user now, and whoever reads the recording later.
    fn tell(&mut self, text: &str) {
        self.notify(text.into());
        self.dispatcher.timeline.note(text);
    }

    fn notify(&self, text: String) {
        let notices = self.shared.notices.clone();
        self.notice_queue.push(move || notices.tell(&text));
    }
}

/// It at most doubles, since one quiet round says little about the next.
fn next_interval(last_ms: u16, fullness: f32) -> u16 {
    let scaled = f32::from(last_ms) * (PLANNED_FULLNESS / fullness).min(2.0);
    (scaled as u16).clamp(*POLL_INTERVAL_MS.start(), *POLL_INTERVAL_MS.end())
}

/// Creates an epoll instance over all that may wake the capture thread.
fn epoll(merge: &mut Merge, context: &SessionContext, probes_wake: bool) -> nix::Result<Epoll> {
    let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
    let inputs = merge.bpf().map(|bpf| bpf.wakers(probes_wake));
    for waker in inputs.into_iter().flatten().chain([context.pool.waker()]) {
        let edge = EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0);
        epoll.add(waker, edge)?;
    }
    Ok(epoll)
}

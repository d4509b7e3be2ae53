//! The capture thread: it drains the rings, and now and then accounts for what they lost.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::thread::Thread;
use std::time::Duration;

use anyhow::Result;
use nix::sys::epoll::{Epoll, EpollEvent};
use tracyd_common::notifier::Notifier;
use tracyd_ebpf::Losses;
use tracyd_recording::{Event, Loss, Time};
use tracyd_sys::host::RateLimit;
use tracyd_sys::process;

use crate::dispatch::Dispatcher;
use crate::input::merge::Merge;
use crate::input::missed_probes::MissedProbes;
use crate::process::program::SessionContext;
use crate::rate_control::{Load, RateController};

const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// Used while some ring fills further than `BUSY_FULLNESS` between two polls.
const BUSY_POLL_INTERVAL: Duration = Duration::from_millis(1);
const BUSY_FULLNESS: f32 = 0.1;
/// Records younger than this wait for the next poll, in case an older one is still being written.
const SETTLING_TIME: Time = 500_000;
const UPKEEP_INTERVAL: Time = 100_000_000;
const CPU_CHECK_INTERVAL: Time = 500_000_000;
/// How long a crash monitor sleeps when nothing wakes it, and just after something has.
const WATCH_INTERVALS_MS: [u16; 2] = [1000, 100];

pub enum Command {
    Follow(Vec<u32>),
    Stop,
}

/// The poller's ties to other threads.
pub struct PollerContext {
    pub symbolizer: Thread,
    pub context: Arc<SessionContext>,
    pub notices: Arc<dyn Notifier>,
    pub any_alive: Arc<AtomicBool>,
}

pub struct Poller {
    merge: Merge,
    dispatcher: Dispatcher,
    shared: PollerContext,
    /// A crash monitor sleeps on this, and calls the naming thread itself.
    alarm: Option<Epoll>,
    rate: Option<RateController>,
    /// A period, and when the timers got it. The rings may hold samples from before.
    next_period: Option<(Time, u64)>,
    /// Of the rings for stacks, since the last upkeep.
    highest_fullness: f32,
    /// Those that are in the recording.
    losses: Losses,
    /// Switches that found their ring full, less the gaps that have been put down to them.
    unmatched_switches: u64,
    missed_probes: MissedProbes,
    next_upkeep: Time,
    next_cpu_check: Time,
    cpu_problem: String,
}

impl Poller {
    /// `period_ns` is the one that was asked for.
    pub fn new(
        mut merge: Merge,
        dispatcher: Dispatcher,
        period_ns: Option<u64>,
        shared: PollerContext,
    ) -> Result<Self> {
        let watched = merge.bpf().filter(|_| dispatcher.tasks.is_watching);
        let first_period = shared.context.recording.info().sampling_period_ns;
        Ok(Self {
            alarm: watched.map(|bpf| bpf.alarm()).transpose()?,
            rate: period_ns
                .map(|asked| RateController::new(asked, first_period, merge.samples_in_kernel())),
            missed_probes: MissedProbes::start(shared.context.broker.clone())?,
            merge,
            dispatcher,
            shared,
            next_period: None,
            highest_fullness: 0.0,
            losses: Losses::default(),
            unmatched_switches: 0,
            next_upkeep: 0,
            next_cpu_check: 0,
            cpu_problem: String::new(),
        })
    }

    pub fn run(mut self, commands: &Receiver<Command>) {
        process::favour_this_thread();
        let mut was_woken = false;
        loop {
            let fullness = self.poll(tracyd_sys::now() - SETTLING_TIME);
            let pause = if let Some(alarm) = &self.alarm {
                self.shared.symbolizer.unpark();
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
                Ok(Command::Follow(pids)) if self.follow_queued(&pids, commands) => {}
                Err(RecvTimeoutError::Timeout) => {}
                Ok(_) | Err(RecvTimeoutError::Disconnected) => break,
            }
        }
        (self.next_upkeep, self.next_cpu_check, self.rate) = (0, 0, None);
        self.missed_probes.finish();
        self.merge.finish();
        self.poll(tracyd_sys::now());
        self.dispatcher.review_crashes(true);
        self.dispatcher.tell_crashes();
        self.shared.context.advance_to(Time::MAX);
    }

    fn poll(&mut self, horizon: Time) -> f32 {
        if let Some(bpf) = self.merge.bpf() {
            (self.dispatcher.crashes).set_lost(bpf.rings.losses().last_stacks);
        }
        if let Some((time, period_ns)) = self.next_period.take_if(|(time, _)| *time <= horizon) {
            self.drain(time);
            let timeline = &mut self.dispatcher.timeline;
            timeline.time = timeline.time.max(time);
            let time = timeline.time;
            timeline.push(Event::SamplingPeriod { time, period_ns });
            self.merge.set_period(period_ns);
        }
        let fullness = self.drain(horizon);
        if horizon >= self.next_upkeep {
            self.next_upkeep = horizon + UPKEEP_INTERVAL;
            self.upkeep(horizon);
        }
        self.dispatcher.tell_crashes();
        self.dispatcher.timeline.lane.flush();
        self.shared.context.advance_to(horizon);
        fullness
    }

    fn drain(&mut self, horizon: Time) -> f32 {
        let batch = self.merge.batch(horizon);
        self.highest_fullness = self.highest_fullness.max(batch.stack_fullness());
        let fullness = batch.fullness();
        self.dispatcher.handle_all(batch);
        fullness
    }

    fn upkeep(&mut self, horizon: Time) {
        let timeline = &mut self.dispatcher.timeline;
        timeline.time = timeline.time.max(horizon);
        self.shared.context.recording.advance_to(timeline.time);
        let stray_samples = mem::take(&mut self.dispatcher.stray_samples);
        let lost = self.record_losses(stray_samples);
        let Dispatcher {
            timeline,
            tasks,
            mappings_were_lost,
            ..
        } = &mut self.dispatcher;
        tasks.forget_exited(timeline);
        tasks.open_files_of_lasting(horizon);
        tasks.sweep_mappings(horizon);
        tasks.modules.close_idle(horizon, tasks.is_watching);
        let mappings_were_lost = tasks.modules.has_recovered()
            | mem::take(mappings_were_lost)
            | self.merge.is_out_of_date()
            | self.check_cpus(horizon);
        if mappings_were_lost {
            self.dispatcher.tasks.reread_mappings(horizon);
        }
        let tasks_were_lost = lost.lifecycle > 0 || self.dispatcher.tasks.any_lost_exec(horizon);
        if mappings_were_lost || stray_samples > 0 || tasks_were_lost {
            self.follow(&[]);
        }
        self.review_pace(lost.samples);
        for problem in mem::take(&mut self.dispatcher.tasks.modules.problems) {
            self.tell(&problem);
        }
        self.dispatcher.review_crashes(false);
        (self.shared.any_alive).store(self.dispatcher.tasks.any_alive(), Ordering::Relaxed);
    }

    /// Returns what the rings have lost since the last call.
    fn record_losses(&mut self, stray_samples: u64) -> Losses {
        let mut total = self.merge.losses();
        total.lifecycle += self.missed_probes.count();
        let lost = total.since(mem::replace(&mut self.losses, total));
        // Without the probes, the time of lost samples follows from their threads' switches.
        let in_rings = self.merge.bpf().map_or(0, |_| lost.samples);
        (self.dispatcher).add_unattributed_samples(in_rings + stray_samples);
        let samples = lost.samples + stray_samples + mem::take(&mut self.dispatcher.lost_samples);
        let timeline = &mut self.dispatcher.timeline;
        timeline.lose(Loss::Samples, samples);
        timeline.lose(Loss::Switches, lost.switches);
        // A full ring is counted at once, and the gap that it leaves shows only later.
        self.unmatched_switches += lost.switches;
        let missed = mem::take(&mut timeline.missed_switches);
        let matched = missed.min(self.unmatched_switches);
        self.unmatched_switches -= matched;
        timeline.lose(Loss::UnreportedSwitches, missed - matched);
        timeline.lose(Loss::WaitStacks, lost.wait_stacks);
        timeline.lose(Loss::Lifecycle, lost.lifecycle);
        lost
    }

    /// Returns whether a CPU has run for a while without its perf events.
    fn check_cpus(&mut self, now: Time) -> bool {
        let Some(bpf) = self.merge.bpf().filter(|_| now >= self.next_cpu_check) else {
            return false;
        };
        self.next_cpu_check = now + CPU_CHECK_INTERVAL;
        let with_rings = bpf.rings.cpus();
        let cpus = match bpf.reopen_cpus(&*self.shared.context.broker) {
            Ok(cpus) if cpus.is_empty() => return false,
            Ok(cpus) => cpus,
            Err(error) => {
                let problem = format!("cannot sample a CPU that has come online: {error:#}");
                if problem != mem::replace(&mut self.cpu_problem, problem.clone()) {
                    self.tell(&problem);
                }
                return false;
            }
        };
        if self.alarm.is_some() {
            self.alarm = bpf.alarm().ok().or(self.alarm.take());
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

    fn review_pace(&mut self, lost_samples: u64) {
        let Some(rate) = self.rate.as_mut().filter(|_| self.next_period.is_none()) else {
            return;
        };
        let load = Load {
            fullness: mem::take(&mut self.highest_fullness),
            lost_samples,
        };
        let broker = &self.shared.context.broker;
        let set_timers = |period_ns| broker.set_period(period_ns).is_ok();
        let limit = RateLimit::current().ok();
        let change = rate.review(load, limit, &mut self.dispatcher.estimator, set_timers);
        self.next_period = change
            .period_ns
            .map(|period_ns| (tracyd_sys::now(), period_ns));
        if let Some(remark) = &change.remark {
            self.tell(remark);
        }
    }

    fn tell(&mut self, text: &str) {
        self.shared.notices.tell(text);
        self.dispatcher.timeline.note(text);
    }

    /// Each call walks all of the host's tasks, so one serves all orders that wait. Returns whether
    /// to go on.
    fn follow_queued(&mut self, first: &[u32], commands: &Receiver<Command>) -> bool {
        let mut pids = first.to_vec();
        let goes_on = commands.try_iter().all(|command| match command {
            Command::Follow(more) => {
                pids.extend(more);
                true
            }
            Command::Stop => false,
        });
        pids.sort_unstable();
        pids.dedup();
        self.follow(&pids);
        goes_on
    }

    fn follow(&mut self, pids: &[u32]) {
        match self.merge.follow(&*self.shared.context.broker, pids) {
            Ok(list) => (self.dispatcher.tasks).reconcile(&mut self.dispatcher.timeline, &list),
            Err(error) => {
                (self.shared.notices).tell(&format!("cannot follow new processes: {error:#}"));
            }
        }
    }
}

//! Switches and wake-ups.
//!
//! The viewer wants each CPU's switches to form a chain. The recording has only those that concern
//! the session, less any that were lost, so the chain is mended with switches through "idle".

use foldhash::HashMap;
use tracyd_protocol::Item;
use tracyd_recording::{TaskState, ThreadId};

use super::omissions::Omission;
use super::output::Ticks;
use super::threads::TrackId;
use super::timeline::Timeline;

/// The viewer's "no reason", since reasons are particular to Windows.
const NO_REASON: u8 = 100;

/// The scheduler follows what the viewer was told of who runs where. The viewer holds 256 CPUs, and
/// the events of further ones are counted.
pub struct Scheduler {
    /// Who runs on each CPU, and since when.
    running: [Option<(TrackId, Ticks)>; 256],
    /// The latest switch on each CPU.
    switched: [Ticks; 256],
    cpu_of: HashMap<TrackId, u8>,
    /// The thread that the next switch gives a CPU, and since when it has had it.
    found_running: Option<(u16, ThreadId, Ticks)>,
    latest: Ticks,
}

impl Default for Scheduler {
    fn default() -> Self {
        Self {
            running: [None; 256],
            switched: [0; 256],
            cpu_of: HashMap::default(),
            found_running: None,
            latest: 0,
        }
    }
}

impl Scheduler {
    /// Moves the switch to `thread` that follows back to `since`, as far as what was sent allows.
    /// Without a thread, the run on `cpu` ends where it was last seen.
    pub fn found_running(
        &mut self,
        cpu: u16,
        thread: Option<ThreadId>,
        since: Ticks,
        t: &mut Timeline,
    ) -> Option<()> {
        match thread {
            Some(thread) => self.found_running = Some((cpu, thread, since)),
            None => self.vacate(cpu.try_into().ok()?, t),
        }
        Some(())
    }

    pub fn switch(
        &mut self,
        time: Ticks,
        cpu: u16,
        from: Option<ThreadId>,
        to: Option<ThreadId>,
        state: TaskState,
        t: &mut Timeline,
    ) -> Option<()> {
        let found = self.found_running.take();
        let found = found.filter(|it| (it.0, Some(it.1)) == (cpu, to));
        let (mut time, cpu) = self.place(time, cpu, t)?;
        let [from, to] =
            [from, to].map(|thread| t.threads.scheduled(thread?, cpu, &t.recording, &mut t.out));
        let running = self.running[usize::from(cpu)].map(|(track, _)| track);
        if running != from {
            self.vacate(cpu, t);
        }
        for track in [from, to].iter().flatten() {
            if let Some(&other) = self.cpu_of.get(track).filter(|&&other| other != cpu) {
                self.vacate(other, t);
            }
        }
        if let Some((.., since)) = found {
            let last_seen = [from, to].into_iter().flatten().map(|track| {
                let track = &t.threads[track];
                track.schedule_time.max(track.sample_time)
            });
            let earliest = last_seen.fold(self.switched[usize::from(cpu)], Ticks::max);
            time = time.min(since.max(earliest));
        }
        self.send(time, cpu, to, state, t);
        Some(())
    }

    pub fn wakeup(
        &mut self,
        time: Ticks,
        cpu: u16,
        thread: ThreadId,
        t: &mut Timeline,
    ) -> Option<()> {
        let (time, cpu) = self.place(time, cpu, t)?;
        let track = t.threads.woken(thread, &t.recording, &mut t.out)?;
        t.threads[track].schedule_time = time;
        let thread = t.threads[track].tid;
        t.out.send(Item::ThreadWakeup {
            time,
            thread,
            cpu,
            adjust_reason: -1,
            adjust_increment: 0,
        });
        Some(())
    }

    fn place(&mut self, time: Ticks, cpu: u16, t: &mut Timeline) -> Option<(Ticks, u8)> {
        let cpu = u8::try_from(cpu)
            .ok()
            .or_else(|| t.out.omit(Omission::Cpus))?;
        self.latest = self.latest.max(time);
        Some((self.latest, cpu))
    }

    /// Ends a run whose switch is missing, at the last moment when the thread was seen to run.
    fn vacate(&mut self, cpu: u8, t: &mut Timeline) {
        if let Some((track, since)) = self.running[usize::from(cpu)] {
            let time = t.threads[track].sample_time.clamp(since, self.latest);
            self.send(time, cpu, None, TaskState::Sleeping, t);
        }
    }

    fn send(
        &mut self,
        time: Ticks,
        cpu: u8,
        to: Option<TrackId>,
        state: TaskState,
        t: &mut Timeline,
    ) {
        let slot = &mut self.running[usize::from(cpu)];
        let from = std::mem::replace(slot, to.map(|to| (to, time))).map(|(from, _)| from);
        if let Some(from) = from {
            self.cpu_of.remove(&from);
        }
        if let Some(to) = to {
            self.cpu_of.insert(to, cpu);
            t.threads[to].run_start = time;
        }
        for track in [from, to].into_iter().flatten() {
            let latest = &mut t.threads[track].schedule_time;
            *latest = time.max(*latest);
        }
        if from.or(to).is_some() {
            self.switched[usize::from(cpu)] = time;
            let [old_thread, new_thread] =
                [from, to].map(|track| track.map_or(0, |track| t.threads[track].tid));
            t.out.send(Item::ContextSwitch {
                time,
                old_thread,
                new_thread,
                cpu,
                reason: NO_REASON,
                state: state_code(state),
                previous_c_state: 0,
                new_priority: 0,
                old_priority: 0,
            });
        }
    }
}

fn state_code(state: TaskState) -> u8 {
    match state {
        TaskState::Uninterruptible => 101,
        TaskState::Idle => 102,
        TaskState::Ready => 103,
        TaskState::Sleeping => 104,
        TaskState::Stopped => 105,
        TaskState::Traced => 106,
        TaskState::Dead => 108,
        TaskState::Parked => 110,
    }
}

//! What the kernel saw: samples, context switches and wake-ups.

use foldhash::HashMap;
use tracyd_protocol::{Item, KeyedString};

use super::context::{Context, MAX_THREADS};
use super::model::{Run, Sample, Schedule, Span, Wakeup};
use super::rejection::Checked;

const IDLE: u32 = 0;

/// Checks samples, context switches and wake-ups.
#[derive(Default)]
pub struct Scheduler {
    /// The thread on each CPU that has had one, and since when.
    cpus: HashMap<u8, (u32, i64)>,
    /// Every thread that has been switched in.
    threads: HashMap<u32, State>,
    last_samples: HashMap<u32, i64>,
}

#[derive(Clone, Copy)]
enum State {
    Running,
    Off { since: i64 },
}

impl Scheduler {
    pub fn check(&mut self, cx: &mut Context, item: Item) -> Checked {
        match item {
            Item::CallstackSample {
                time,
                thread,
                at_switch,
            } => {
                // A client that cannot convert the kernel's clock sends 0.
                let timed = time != 0;
                let sample = Sample {
                    time: if timed { cx.time(time)? } else { 0 },
                    stack: cx.slots.stack.take()?,
                };
                let last = self.last_samples.insert(thread, sample.time);
                require!(
                    !timed || last < Some(sample.time),
                    "a thread's samples do not advance in time"
                );
                let kept = cx.keep_events.then_some(sample);
                let track = cx.notice(thread)?;
                if at_switch {
                    cx.model.counts.wait_stacks += 1;
                    cx.track(track).wait_stacks.extend(kept);
                } else {
                    let period = cx.model.welcome.sampling_period;
                    require!(period > 0, "the welcome has no sampling period");
                    cx.model.counts.samples += 1;
                    cx.track(track).samples.extend(kept);
                }
            }
            Item::ContextSwitch {
                time,
                old_thread,
                new_thread,
                cpu,
                state,
                ..
            } => {
                let time = cx.time(time)?;
                cx.model.counts.switches += 1;
                self.switch_out(cx, old_thread, cpu, time, state)?;
                self.switch_in(cx, new_thread, cpu, time)?;
            }
            Item::ThreadWakeup {
                time, thread, cpu, ..
            } => {
                let time = cx.time(time)?;
                cx.model.counts.wakeups += 1;
                let kept = cx.keep_events.then_some(Wakeup { time, cpu });
                schedule(cx, thread).wakeups.extend(kept);
            }
            Item::TidToPid { tid, pid } => {
                let schedule = cx.model.schedules.entry(tid).or_default();
                schedule.pid.get_or_insert(pid);
            }
            Item::HwSample { .. } => cx.model.counts.hardware_samples += 1,
            Item::CpuTopology {
                package,
                die,
                core,
                cpu,
            } => {
                let earlier = cx.model.cpus.insert(cpu, [package, die, core]);
                require!(earlier.is_none(), "a CPU is described twice");
            }
            _ => unreachable!("not an event of the kernel"),
        }
        Ok(())
    }

    fn switch_out(&mut self, cx: &mut Context, id: u32, cpu: u8, time: i64, state: u8) -> Checked {
        let Some(&(current, since)) = self.cpus.get(&cpu) else {
            // It was running when the trace began, so it cannot have been seen elsewhere.
            let seen = self.threads.contains_key(&id);
            require!(!seen, "a thread leaves a CPU that it is not on");
            return Ok(());
        };
        require!(
            current == id,
            "a thread leaves a CPU that it is not on: thread {current} is"
        );
        require!(since <= time, "a CPU goes back in time");
        if id != IDLE {
            self.cpus.insert(cpu, (IDLE, time));
            self.threads.insert(id, State::Off { since: time });
            if let Some(run) = schedule(cx, id).runs.last_mut() {
                (run.time.end, run.state) = (Some(time), Some(state));
            }
        }
        Ok(())
    }

    fn switch_in(&mut self, cx: &mut Context, id: u32, cpu: u8, time: i64) -> Checked {
        if id == IDLE {
            return Ok(());
        }
        self.cpus.insert(cpu, (id, time));
        match self.threads.insert(id, State::Running) {
            Some(State::Running) => return Err("a running thread is switched in".into()),
            Some(State::Off { since }) => require!(since <= time, "a thread goes back in time"),
            None => {
                let scheduled = self.threads.len();
                require!(scheduled <= MAX_THREADS, "too many scheduled threads");
                let names = [KeyedString::ExternalName, KeyedString::ExternalThreadName]
                    .map(|kind| cx.names.text(kind, id.into()));
                let schedule = schedule(cx, id);
                [schedule.process_name, schedule.thread_name] = names;
            }
        }
        let kept = cx.keep_events.then_some(Run {
            time: Span::open(time),
            cpu,
            state: None,
        });
        schedule(cx, id).runs.extend(kept);
        Ok(())
    }
}

fn schedule(cx: &mut Context, thread: u32) -> &mut Schedule {
    cx.model.schedules.entry(thread.into()).or_default()
}

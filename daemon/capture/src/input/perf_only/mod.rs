//! Profiling without the probes, as any user may where the host allows perf at all.
//!
//! Each thread gets three perf events on each CPU, which whatever it starts inherits: two timers that
//! take turns to copy the top of its stack, and one that reports its switches, starts, exits and
//! mappings. Their records are put in the probes' terms, so the same dispatcher and unwinder take them.

mod alternation;
mod charged_time;
mod cpu_time;
mod procs;
mod task_table;
mod usage;

use std::collections::VecDeque;
use std::mem;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use foldhash::HashSet;
use nix::errno::Errno;
use nix::time::{ClockId, clock_gettime};
use tracyd_ebpf::{Losses, Task, present_cpus};
use tracyd_recording::Time;
use tracyd_sys::perf::{self, Inherited, Ring, Sampling};

use self::alternation::Alternation;
use self::procs::ProcessTree;
pub use self::task_table::TaskTable;
use super::owned_record::OwnedRecord;
use super::perf_record;

/// perf copies this much of a stack, and outer frames are cut. It is small because each sample
/// takes this much of its ring, however shallow its stack.
const STACK_BYTES: u32 = 32 << 10;
/// The rings for samples are as large as the limit on locked memory allows, up to this. A sample
/// that finds its ring full is counted as lost.
const MAX_RING_BYTES: usize = 8 << 20;
/// Below this size a ring would hold too few samples, so the session is refused.
const MIN_RING_BYTES: usize = 128 << 10;
/// The ring for the other records is this much smaller.
const TRACE_DIVISOR: usize = 4;
/// A ring that is fuller than this may have had no room for a record with a long path.
const FULL: f32 = 0.85;
/// An attach lists the threads at most this often, since threads without events may start others
/// meanwhile. A thread that starts during the last pass may lack samples.
const PASSES: usize = 4;

/// The perf events and rings of the perf-only mode, which takes the place of the probes.
pub struct PerfOnly {
    pub(crate) task_table: TaskTable,
    pub(crate) in_kernel: bool,
    period_ns: u64,
    alternation: Alternation,
    /// The first channel has the samples, and the second all other records.
    channels: [Channel; 2],
    bytes: Vec<u8>,
    is_out_of_date: bool,
}

#[derive(Default)]
struct Channel {
    rings: Vec<CpuRing>,
    /// The events, each with the index of its timer, or 0 if it takes no samples.
    events: Vec<(usize, Inherited)>,
    lost: u64,
    lost_by_ended_events: u64,
    /// The sum of the rings' own reports, which are all that a kernel before 6.0 has.
    reported_lost: u64,
    /// Set when a ring was so full that the events' loss counts must be read. The kernel reports a
    /// loss only with the next record, which may never come.
    may_have_lost: bool,
}

struct CpuRing {
    cpu: u32,
    ring: Ring,
    last_fullness: f32,
}

impl PerfOnly {
    pub fn open(period_ns: u64) -> Result<Self> {
        // A thread's event survives its CPU's going offline, and needs none to be online.
        let cpus = present_cpus().context("cannot list the CPUs; mount sysfs at /sys")? as u32;
        let mut capacity = MAX_RING_BYTES;
        let channels = loop {
            let open = |capacity| Channel::open(cpus, capacity);
            if let Some(samples) = open(capacity)?
                && let Some(trace) = open(capacity / TRACE_DIVISOR)?
            {
                break [samples, trace];
            }
            capacity /= 2;
            anyhow::ensure!(capacity >= MIN_RING_BYTES, perf::RING_REFUSED);
        };
        let period_ns = Alternation::allowed_period(period_ns);
        let try_it = |in_kernel| {
            let sampling = Sampling {
                registers: &tracyd_ebpf::PERF_REGISTERS,
                period_ns,
                stack_bytes: STACK_BYTES,
                in_kernel,
                is_enabled: false,
            };
            Inherited::sampler(std::process::id(), 0, sampling).map(|_| in_kernel)
        };
        Ok(Self {
            task_table: TaskTable::new(period_ns),
            in_kernel: try_it(true).or_else(|_| try_it(false)).map_err(explain)?,
            period_ns,
            alternation: Alternation::new(period_ns),
            channels,
            bytes: Vec::new(),
            is_out_of_date: false,
        })
    }

    pub fn period_ns(&self) -> u64 {
        self.period_ns
    }

    /// Lists, for the user, what this mode lacks compared with the probes.
    pub fn gaps(&self) -> String {
        let in_kernel = match self.in_kernel {
            true => "",
            false => "stacks of time in the kernel, ",
        };
        let kibibytes = STACK_BYTES >> 10;
        format!(
            "{in_kernel}wait stacks, wakers, crash reports, memory growth, frames from the graphics API, and stack frames past {kibibytes} KiB of stack"
        )
    }

    /// Follows these processes and their descendants, and lists the threads of all that are followed.
    pub(crate) fn follow(&mut self, pids: &[u32]) -> Result<Vec<Task>> {
        self.channels.iter_mut().for_each(Channel::close_ended);
        let known: Vec<u32> = self.task_table.processes().collect();
        let (mut tree, mut covered) = (ProcessTree::now()?, HashSet::default());
        for _ in 0..PASSES {
            let covered_by_inheritance = tree.of(&known);
            let new = tree
                .of(pids)
                .into_iter()
                .filter(|it| !covered_by_inheritance.contains(it));
            let mut threads: Vec<u32> = new.flat_map(procs::thread_ids).collect();
            threads.retain(|&tid| covered.insert(tid));
            if threads.is_empty() {
                break;
            }
            threads.into_iter().try_for_each(|tid| self.cover(tid))?;
            tree = ProcessTree::now()?;
        }
        for &pid in pids {
            self.task_table.charged_time.add_root(pid, &tree);
        }
        let all = tree.of(&[&known, pids].concat());
        Ok(self
            .task_table
            .list(all.into_iter().flat_map(procs::threads)))
    }

    fn cover(&mut self, tid: u32) -> Result<()> {
        let [samples, trace] = &mut self.channels;
        let add_timer = |(timer, period_ns)| {
            let sampling = Sampling {
                registers: &tracyd_ebpf::PERF_REGISTERS,
                period_ns,
                stack_bytes: STACK_BYTES,
                in_kernel: self.in_kernel,
                is_enabled: timer == self.alternation.running,
            };
            samples.add(timer, |cpu| Inherited::sampler(tid, cpu, sampling))
        };
        let mut timers = self.alternation.periods_ns.into_iter().enumerate();
        let covered = (trace.add(0, |cpu| Inherited::tracer(tid, cpu)))
            .and_then(|()| timers.try_for_each(add_timer));
        match covered {
            Ok(()) | Err(Errno::ESRCH) => Ok(()),
            Err(error) => {
                Err(explain(error)).with_context(|| format!("cannot follow thread {tid}"))
            }
        }
    }

    fn alternate(&mut self) {
        if tracyd_sys::now() < self.alternation.turn_ends {
            return;
        }
        let began = thread_cpu_time();
        // The new timer starts before the old one stops, so that no stall here leaves a gap.
        let events = &self.channels[0].events;
        for stops in [false, true] {
            let is_due = |(timer, _): &&(usize, _)| (*timer == self.alternation.running) == stops;
            for (_, event) in events.iter().filter(is_due) {
                // It fails only for an event that has ended.
                let _ = event.set_enabled(!stops);
            }
        }
        (self.alternation).changed(tracyd_sys::now(), thread_cpu_time() - began);
    }

    /// Returns how full the fullest ring was.
    pub(crate) fn collect(&mut self, owned: &mut VecDeque<(Time, OwnedRecord)>) -> f32 {
        self.alternate();
        let mut fullest: f32 = 0.0;
        for (channel, has_switches) in self.channels.iter_mut().zip([false, true]) {
            for it in &mut channel.rings {
                self.bytes.clear();
                let fullness = it.ring.drain_into(&mut self.bytes);
                // The records of the last read took up room until they had been copied.
                channel.may_have_lost |=
                    fullness + mem::replace(&mut it.last_fullness, fullness) > 0.5;
                fullest = fullest.max(fullness);
                channel.reported_lost += perf_record::reported_losses(&self.bytes);
                let records = perf_record::parse(&self.bytes, it.cpu as u16);
                owned.extend(records.map(|(time, record)| (time, OwnedRecord::PerfOnly(record))));
                if has_switches
                    && fullness > FULL
                    && let Some(&(time, _)) = owned.back()
                {
                    owned.push_back((time, OwnedRecord::Gap { cpu: it.cpu as u16 }));
                }
            }
        }
        fullest
    }

    /// Returns the totals of lost records. The few starts, exits and mappings among them count as
    /// switches.
    pub(crate) fn losses(&mut self) -> Losses {
        let before = self.channels[1].lost;
        let [samples, switches] = self.channels.each_mut().map(Channel::count_lost);
        self.is_out_of_date |= switches > before;
        Losses {
            samples,
            switches,
            ..Losses::default()
        }
    }

    /// Whether the threads must be listed anew. That is also so when all processes seem gone, since
    /// a thread that an attach has missed never reports its exit.
    pub(crate) fn is_out_of_date(&mut self) -> bool {
        let mut processes = self.task_table.processes().peekable();
        let are_all_gone = processes.peek().is_some() && !processes.any(procs::is_alive);
        mem::take(&mut self.is_out_of_date) || are_all_gone
    }
}

impl Channel {
    /// Maps a ring for each CPU. Returns `None` if so much memory may not be locked.
    fn open(cpus: u32, capacity: usize) -> Result<Option<Self>> {
        let mut channel = Self::default();
        for cpu in 0..cpus {
            let ring = match Ring::map_exactly(perf::open_carrier(cpu).map_err(explain)?, capacity)
            {
                Err(Errno::EPERM | Errno::ENOMEM) => return Ok(None),
                ring => ring.context(perf::RING_REFUSED)?,
            };
            channel.rings.push(CpuRing {
                cpu,
                ring,
                last_fullness: 0.0,
            });
        }
        Ok(Some(channel))
    }

    fn add(
        &mut self,
        timer: usize,
        open: impl Fn(u32) -> nix::Result<Inherited>,
    ) -> nix::Result<()> {
        for CpuRing { cpu, ring, .. } in &self.rings {
            let event = open(*cpu)?;
            event.write_to(ring)?;
            self.events.push((timer, event));
        }
        Ok(())
    }

    fn count_lost(&mut self) -> u64 {
        if mem::take(&mut self.may_have_lost) {
            let by_open: u64 = self.events.iter().flat_map(|(_, it)| it.lost()).sum();
            self.lost = self.lost.max(self.lost_by_ended_events + by_open);
        }
        self.lost = self.lost.max(self.reported_lost);
        self.lost
    }

    fn close_ended(&mut self) {
        let ended = self.events.extract_if(.., |(_, it)| it.has_ended());
        self.lost_by_ended_events += ended.flat_map(|(_, it)| it.lost()).sum::<u64>();
    }
}

fn thread_cpu_time() -> u64 {
    let time = clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID);
    time.map_or(0, |it| Duration::from(it).as_nanos() as u64)
}

fn explain(error: Errno) -> anyhow::Error {
    match error {
        Errno::EACCES | Errno::EPERM => anyhow!(
            "not permitted to open perf events; start the service, or set \
             kernel.perf_event_paranoid to 2 with sysctl"
        ),
        Errno::EMFILE => anyhow!(
            "out of descriptors for perf events, of which each thread takes three for each CPU; \
             raise `ulimit -n`, or use `tracyd run`"
        ),
        _ => anyhow!(
            "cannot open a perf event ({}); tracyd needs Linux 5.10 or later, with CONFIG_PERF_EVENTS",
            error.desc()
        ),
    }
}

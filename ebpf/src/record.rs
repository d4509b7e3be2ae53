//! The probes' records, as `probes/records.h` lays them out.

use std::borrow::Cow;
use std::num::NonZeroU64;

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use crate::foreign::{Foreign, task_name};
use crate::memory::Quantity;
use crate::{
    Hit, MemoryChange, MessagePages, ProcessOwner, SentSignal, SignalFacts, SignalPhase, StackCopy,
    Usage, Weighted,
};
use crate::{cgroup, stack};

/// Names one task for its whole life. A later task may get the same key.
pub type TaskKey = NonZeroU64;

/// One record from the probes, which borrows its stack from the ring.
#[derive(Debug)]
pub enum Record<'a> {
    /// `kernel` has the addresses of the kernel's frames, innermost first. The sample stands for
    /// `weight` ticks of the timers, which is more than one while its ring fills up.
    Sample {
        task: TaskKey,
        weight: u64,
        stack: StackCopy<'a>,
        kernel: &'a [u64],
        usage: Option<&'a Usage>,
    },
    /// A sample of memory or of a perf event. It has no stack if the ring had no room for that.
    Weighted {
        task: TaskKey,
        stack: Option<StackCopy<'a>>,
        kernel: &'a [u64],
        usage: &'a Usage,
        what: Weighted,
    },
    Memory {
        task: TaskKey,
        change: MemoryChange,
    },
    /// A sample whose stack found no room in the ring.
    LostSample {
        task: TaskKey,
        weight: u64,
    },
    /// Where a task blocked, at the time of its switch. It stands for `weight` of its waits.
    Wait {
        task: TaskKey,
        stack: StackCopy<'a>,
        kernel: &'a [u64],
        usage: &'a Usage,
        weight: u32,
    },
    /// `None` is the idle task, or one outside the session. `foreign` describes `to`.
    Switch {
        from: Option<TaskKey>,
        to: Option<TaskKey>,
        state: SchedState,
        foreign: Option<Foreign>,
        /// `to` is `None`, but the CPU stays busy with tasks outside the session.
        to_others: bool,
    },
    /// The CPU's ring had no room for a switch, and may have none for the next ones.
    SwitchGap,
    /// This task has had the CPU from `since` on, while a followed one waited for it.
    FoundRunning {
        task: TaskKey,
        foreign: Foreign,
        since: u64,
    },
    /// A task that waits for a CPU has moved to the queue of another.
    Migration {
        task: TaskKey,
        from_cpu: u16,
        to_cpu: u16,
    },
    /// `waker` is `None` for an interrupt. `foreign` describes the waker.
    Wakeup {
        task: TaskKey,
        waker: Option<TaskKey>,
        foreign: Option<Foreign>,
    },
    /// A task has hit a breakpoint, which may be one of the session's uprobes.
    Hit(Hit<'a>),
    Start(Task),
    /// The new program is mapped, and about to run.
    Exec(Task),
    /// The last thread of a process is exiting.
    ProcessExit(Task),
    /// A thread other than the last is exiting.
    ThreadExit(Task),
    /// The process has become one that the session's user may not see.
    ProcessLeft {
        pid: u32,
    },
    /// The credentials of a process that may be dying. Only a crash monitor gets this.
    ProcessOwner(ProcessOwner<'a>),
    /// The cgroup of a process, ahead of its first stack in there. Only a profile of the host gets this.
    Cgroup {
        pid: u32,
        path: Box<str>,
    },
    SignalSent(SentSignal),
    Signal {
        phase: SignalPhase,
        task: TaskKey,
        facts: SignalFacts,
        stack: StackCopy<'a>,
    },
    /// This follows the [`Record::Signal`] of a task that aborts.
    Message {
        task: TaskKey,
        pages: MessagePages<'a>,
    },
}

const SAMPLE: u16 = 1;
const SWITCH: u16 = 2;
const WAKEUP: u16 = 3;
const TASK_START: u16 = 5;
const TASK_EXEC: u16 = 6;
const PROCESS_EXIT: u16 = 7;
const SIGNAL_SENT: u16 = 8;
const HANDLED_FAULT: u16 = 9;
const FATAL_SIGNAL: u16 = 10;
const THREAD_KILLED: u16 = 11;
const EXIT_AFTER_FAULT: u16 = 12;
const THREAD_EXIT: u16 = 13;
const PROCESS_LEFT: u16 = 14;
const IDENTITY: u16 = 15;
const WAIT: u16 = 16;
const LOST_SAMPLE: u16 = 17;
const MIGRATION: u16 = 18;
const FOUND_RUNNING: u16 = 19;
const SWITCH_GAP: u16 = 20;
const HIT: u16 = 21;
const MESSAGE_MEMORY: u16 = 22;
const PERF_EVENT: u16 = 23;
const GROWTH: u16 = 24;
const ALLOCATION: u16 = 25;
const MEMORY_CHANGE: u16 = 26;
const CGROUP: u16 = 27;

const SCHED_FOREIGN: u16 = 0x8000;
const SCHED_TO_OTHERS: u16 = 0x4000;
const TASK_NEWLY_FOLLOWED: u16 = 1;
const TASK_OUT_OF_MEMORY: u16 = 2;
const TASK_DEATH_KEPT: u16 = 4;
const TASK_OF_KERNEL: u16 = 8;

impl<'a> Record<'a> {
    /// Reads one whole record, and gives its time with it.
    pub fn parse(bytes: &'a [u8]) -> Option<(u64, Self)> {
        let (header, body) = Header::read_from_prefix(bytes).ok()?;
        let task = || Task::read_from_bytes(bytes).ok();
        let signal = |phase| {
            let (task, rest) = u64::read_from_prefix(body).ok()?;
            let (facts, rest) = SignalFacts::read_from_prefix(rest).ok()?;
            Some(Self::Signal {
                phase,
                task: TaskKey::new(task)?,
                facts,
                stack: StackCopy::parse(header.flags, rest)?,
            })
        };
        let record = match header.kind {
            SAMPLE | WAIT | PERF_EVENT | GROWTH | ALLOCATION => {
                let (head, rest) = StackHead::ref_from_prefix(body).ok()?;
                let (rest, kernel) =
                    rest.split_at(rest.len().checked_sub(head.kernel_bytes as usize)?);
                let flags =
                    header.flags | (stack::IN_HEAP_SAMPLER * u16::from(header.kind == ALLOCATION));
                let (task, stack) = (TaskKey::new(head.task)?, StackCopy::parse(flags, rest)?);
                let (kernel, usage) = (<[u64]>::ref_from_bytes(kernel).ok()?, &head.usage);
                let weighted = |what| Self::Weighted {
                    task,
                    stack: (flags & stack::LOST == 0).then_some(stack),
                    kernel,
                    usage,
                    what,
                };
                match header.kind {
                    SAMPLE => Self::Sample {
                        task,
                        weight: head.quantity.weight,
                        stack,
                        kernel,
                        usage: Some(usage),
                    },
                    WAIT => Self::Wait {
                        task,
                        stack,
                        kernel,
                        usage,
                        weight: head.quantity.weight as u32,
                    },
                    PERF_EVENT => weighted(head.quantity.perf_event()),
                    GROWTH => weighted(head.quantity.growth()),
                    _ => weighted(Weighted::Heap(head.quantity.heap_message()?)),
                }
            }
            MEMORY_CHANGE => {
                let (task, rest) = u64::read_from_prefix(body).ok()?;
                Self::Memory {
                    task: TaskKey::new(task)?,
                    change: Quantity::read_from_bytes(rest).ok()?.change(header.flags)?,
                }
            }
            SWITCH | WAKEUP => {
                let ([first, second], rest) =
                    <[Option<TaskKey>; 2]>::read_from_prefix(body).ok()?;
                let foreign = Foreign::read_from_bytes(rest).ok();
                if header.kind == SWITCH {
                    let state = SchedState(header.flags & !(SCHED_FOREIGN | SCHED_TO_OTHERS));
                    Self::Switch {
                        from: first,
                        to: second,
                        state,
                        foreign,
                        to_others: header.flags & SCHED_TO_OTHERS != 0,
                    }
                } else {
                    Self::Wakeup {
                        task: second?,
                        waker: first,
                        foreign,
                    }
                }
            }
            SWITCH_GAP => Self::SwitchGap,
            LOST_SAMPLE | MIGRATION | FOUND_RUNNING => {
                let ([task, second], rest) = <[u64; 2]>::read_from_prefix(body).ok()?;
                let task = TaskKey::new(task)?;
                match header.kind {
                    LOST_SAMPLE => Self::LostSample {
                        task,
                        weight: second,
                    },
                    MIGRATION => Self::Migration {
                        task,
                        from_cpu: second as u16,
                        to_cpu: (second >> 32) as u16,
                    },
                    _ => Self::FoundRunning {
                        task,
                        foreign: Foreign::read_from_bytes(rest).ok()?,
                        since: second,
                    },
                }
            }
            HIT => Self::Hit(Hit::parse(header.flags, body)?),
            TASK_START => Self::Start(task()?),
            TASK_EXEC => Self::Exec(task()?),
            PROCESS_EXIT => Self::ProcessExit(task()?),
            THREAD_EXIT => Self::ThreadExit(task()?),
            PROCESS_LEFT => Self::ProcessLeft {
                pid: u64::read_from_bytes(body).ok()? as u32,
            },
            IDENTITY => Self::ProcessOwner(ProcessOwner::parse(header.flags, body)?),
            CGROUP => {
                let (pid, names) = u64::read_from_prefix(body).ok()?;
                Self::Cgroup {
                    pid: pid as u32,
                    path: cgroup::path(names.split(|&byte| byte == 0)).into(),
                }
            }
            SIGNAL_SENT => Self::SignalSent(SentSignal::parse(header.flags, body)?),
            HANDLED_FAULT => signal(SignalPhase::HandledFault)?,
            FATAL_SIGNAL => signal(SignalPhase::FatalSignal)?,
            THREAD_KILLED => signal(SignalPhase::Killed)?,
            EXIT_AFTER_FAULT => signal(SignalPhase::ExitAfterFault)?,
            MESSAGE_MEMORY => {
                let (task, rest) = u64::read_from_prefix(body).ok()?;
                Self::Message {
                    task: TaskKey::new(task)?,
                    pages: MessagePages::parse(rest)?,
                }
            }
            _ => return None,
        };
        Some((header.time, record))
    }

    /// The task, the stack and the kernel's frames of a sample of any kind, or of a wait.
    #[inline]
    pub fn sampled_stack(&self) -> Option<(TaskKey, &StackCopy<'a>, &'a [u64])> {
        match self {
            Self::Sample {
                task,
                stack,
                kernel,
                ..
            }
            | Self::Wait {
                task,
                stack,
                kernel,
                ..
            }
            | Self::Weighted {
                task,
                stack: Some(stack),
                kernel,
                ..
            } => Some((*task, stack, kernel)),
            _ => None,
        }
    }
}

/// The fields of `struct stack_record` between its header and its registers.
#[derive(FromBytes, Immutable, KnownLayout)]
#[repr(C)]
struct StackHead {
    task: u64,
    quantity: Quantity,
    usage: Usage,
    kernel_bytes: u64,
}

/// The fields with which every record begins.
#[derive(Clone, Copy, Debug, FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
pub(crate) struct Header {
    pub time: u64,
    pub size: u32,
    kind: u16,
    flags: u16,
}

/// Moves a record to another time, and to a [`Task::twin`] of the tasks that its body begins with.
pub(crate) fn retarget(record: &mut [u8], time: u64, twin: u16, tasks: usize) {
    if let Ok(([own_time, _, keys @ ..], _)) = <[u64; 4]>::mut_from_prefix(record) {
        *own_time = time;
        for key in keys.iter_mut().take(tasks).filter(|key| **key != 0) {
            *key = key.wrapping_add(twin.into());
        }
    }
}

/// The low bits of the kernel's `task_struct::__state`; 0 is runnable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SchedState(pub u16);

/// A followed thread. Ids are those of tracyd's pid namespace.
#[derive(Clone, Copy, Debug, FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
pub struct Task {
    header: Header,
    key: u64,
    pub start_time: u64,
    pub process_start_time: u64,
    pub pid: u32,
    pub tid: u32,
    /// The thread id in the task's own pid namespace.
    pub own_tid: u32,
    /// The process that created it, in a [`Record::Start`].
    pub parent_pid: u32,
    status: u32,
    /// The effective user. Only the probes set it.
    pub uid: u32,
    name: [u8; 16],
    /// Only the probes set it.
    pub usage: Usage,
}

impl Task {
    /// Reads a list from [`crate::Probes::follow`].
    pub fn list(bytes: &[u8]) -> impl Iterator<Item = Self> {
        bytes
            .chunks(size_of::<Self>())
            .filter_map(|task| Self::read_from_bytes(task).ok())
    }

    /// A thread that is known without the probes, since `time`. Its id is its key.
    pub fn new(time: u64, pid: u32, tid: u32, SchedState(state): SchedState) -> Self {
        let mut task = Self::new_zeroed();
        (task.header.time, task.start_time, task.process_start_time) = (time, time, time);
        (task.pid, task.tid, task.own_tid) = (pid, tid, tid);
        (task.key, task.status) = (tid.into(), state.into());
        task
    }

    pub fn set_name(&mut self, name: &str) {
        let length = name.floor_char_boundary(self.name.len());
        self.name.fill(0);
        self.name[..length].copy_from_slice(&name.as_bytes()[..length]);
    }

    /// A made-up thread of the same process, for a [`crate::Feeder`].
    pub fn twin(mut self, number: u16) -> Self {
        const ID_STEP: u32 = 1 << 22;
        self.key = self.key.wrapping_add(number.into());
        self.tid += u32::from(number) * ID_STEP;
        self.own_tid = self.tid;
        self
    }

    /// When the kernel described it.
    pub fn time(&self) -> u64 {
        self.header.time
    }

    pub fn key(&self) -> TaskKey {
        TaskKey::new(self.key).unwrap_or(TaskKey::MAX)
    }

    pub fn name(&self) -> Cow<'_, str> {
        task_name(&self.name)
    }

    /// The scheduler's state of a task that comes from a list.
    pub fn state(&self) -> SchedState {
        SchedState(self.status as u16)
    }

    /// The status of a [`Record::ProcessExit`], as `wait` reports it.
    pub fn exit_status(&self) -> i32 {
        self.status.cast_signed()
    }

    /// Whether the OOM killer had chosen the process of a [`Record::ProcessExit`].
    pub fn was_out_of_memory(&self) -> bool {
        self.header.flags & TASK_OUT_OF_MEMORY != 0
    }

    /// Whether the process of a [`Record::ProcessExit`] died of a signal that these probes capture.
    pub fn is_kept_death(&self) -> bool {
        self.header.flags & TASK_DEATH_KEPT != 0
    }

    pub fn is_kernel_thread(&self) -> bool {
        self.header.flags & TASK_OF_KERNEL != 0
    }

    pub fn is_newly_followed(&self) -> bool {
        self.header.flags & TASK_NEWLY_FOLLOWED != 0
    }
}

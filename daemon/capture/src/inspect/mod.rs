//! Reads the stacks of threads that are off their CPUs, without stopping or waking them.
//!
//! The kernel gives the registers that a thread saved as it left user space. Its stack is read from
//! the live process, and counts only if a second look shows that the thread has not run meanwhile.

mod memory;
mod mutex;
mod x86_64;

use std::io::{self, Read};

use foldhash::HashMap;
use tracyd_broker::Broker;
use tracyd_ebpf::{TaskKey, ThreadSnapshot};
use tracyd_recording::{
    Lane, MutexWait, NoStack, StackEnd, StackId, TaskState, ThreadId, ThreadStack,
};

use self::memory::LiveMemory;
use crate::process::mappings::CodeAt;
use crate::process::tasks::Tasks;
use crate::sched::schedule::task_state;
use crate::unwind::walker::StackWalker;

/// Each attempt reads only the threads that moved during the one before, and so is shorter.
const ATTEMPTS: usize = 4;

/// Lists every thread that `tasks` knows of a process, by thread id. One that is on a CPU, or that
/// keeps waking, comes with [`NoStack::Moving`].
///
/// All the mutex waits in the result held at one instant, so a cycle of them is a deadlock.
pub fn off_cpu_stacks(
    broker: &dyn Broker,
    pid: u32,
    tasks: &Tasks,
    stacks: &mut StackWalker,
    lane: &mut Lane,
) -> io::Result<Vec<ThreadStack>> {
    let Some(process) = tasks.processes.get(&pid) else {
        return Ok(Vec::new());
    };
    let mut threads: Vec<Inspected> = (tasks.threads.iter())
        .filter(|(_, thread)| thread.pid == pid)
        .map(|(&key, thread)| Inspected::new(key, thread.tid, thread.id))
        .collect();
    threads.sort_by_key(|thread| thread.tid);

    let mut before = ThreadScan::at(broker, pid)?;
    let code = process.program.code.read().unwrap();
    let mut reader = Reader {
        memory: LiveMemory::open(broker, pid, before.0.values().map(|it| it.tid))?,
        code: (!process.in_exec).then_some(code.at(tracyd_sys::now())),
        owners: (threads.iter())
            .filter_map(|thread| Some((before.find(thread)?.own_tid, thread.found.thread)))
            .collect(),
        stacks,
        lane,
    };
    for _ in 0..ATTEMPTS {
        let readings: Vec<Option<Reading>> = (threads.iter())
            .map(|thread| reader.read(before.find(thread).filter(|_| thread.is_moving())?))
            .collect();
        let after = ThreadScan::at(broker, pid)?;
        for (thread, reading) in threads.iter_mut().zip(readings) {
            let (before, after) = (before.find(thread), after.find(thread));
            thread.update(before, reading, after);
        }
        if !threads.iter().any(Inspected::is_moving) {
            break;
        }
        before = after;
    }
    Ok(threads.into_iter().map(|thread| thread.found).collect())
}

/// One pass of the kernel over a process's threads.
struct ThreadScan(HashMap<TaskKey, ThreadSnapshot>);

impl ThreadScan {
    fn at(broker: &dyn Broker, pid: u32) -> io::Result<Self> {
        let mut bytes = Vec::new();
        broker.inspect(pid)?.read_to_end(&mut bytes)?;
        Ok(Self(
            ThreadSnapshot::list(&bytes)
                .map(|it| (it.key(), it))
                .collect(),
        ))
    }

    fn find(&self, thread: &Inspected) -> Option<&ThreadSnapshot> {
        self.0.get(&thread.key).filter(|it| it.tid == thread.tid)
    }
}

struct Inspected {
    key: TaskKey,
    tid: u32,
    found: ThreadStack,
}

impl Inspected {
    fn new(key: TaskKey, tid: u32, thread: ThreadId) -> Self {
        let found = ThreadStack {
            thread,
            crashed: false,
            state: Some(TaskState::Ready),
            stack: Err(NoStack::Moving),
            waits_for: None,
        };
        Self { key, tid, found }
    }

    fn is_moving(&self) -> bool {
        self.found.stack == Err(NoStack::Moving)
    }

    fn update(
        &mut self,
        before: Option<&ThreadSnapshot>,
        reading: Option<Reading>,
        after: Option<&ThreadSnapshot>,
    ) {
        let stood_still = before
            .zip(after)
            .is_some_and(|(before, after)| before.stood_still_until(after));
        match reading {
            Some(reading) if stood_still => {
                self.found.state = Some(reading.state);
                self.found.stack = Ok(reading.stack);
                self.found.waits_for = reading.waits_for;
            }
            _ if after.is_none() && self.is_moving() => {
                self.found.state = Some(TaskState::Dead);
                self.found.stack = Err(NoStack::Exited);
            }
            _ if !stood_still => self.found.waits_for = None,
            _ => {}
        }
    }
}

/// What memory said of a thread, which is true if the thread stood still.
struct Reading {
    state: TaskState,
    stack: StackId,
    waits_for: Option<MutexWait>,
}

struct Reader<'a> {
    memory: LiveMemory,
    code: Option<CodeAt<'a>>,
    /// By the ids that the program itself sees, which are those in its mutexes.
    owners: HashMap<u32, ThreadId>,
    stacks: &'a mut StackWalker,
    lane: &'a mut Lane,
}

impl Reader<'_> {
    fn read(&mut self, thread: &ThreadSnapshot) -> Option<Reading> {
        if thread.is_on_cpu() {
            return None;
        }
        self.memory.forget();
        let stack = match self.code.zip(thread.registers()) {
            None => self.lane.intern_stack(&[], StackEnd::NoUserContext),
            Some(_) if thread.is_32_bit() => self.lane.intern_stack(&[], StackEnd::NoUnwindRule),
            Some((code, registers)) => {
                (self.stacks).unwind(self.lane, code, registers, &self.memory, false)
            }
        };
        let state = task_state(thread.state());
        let waits_for = x86_64::futex_call(thread, &self.memory)
            .filter(|_| state != TaskState::Ready)
            .and_then(|call| {
                let owner = mutex::owner(&call, &self.memory.read(call.address)?)?;
                Some(MutexWait {
                    mutex: call.address,
                    owner: self.owners.get(&owner).copied(),
                })
            });
        Some(Reading {
            state,
            stack,
            waits_for,
        })
    }
}

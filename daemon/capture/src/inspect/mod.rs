//! Reads the stacks of threads that are off their CPUs, without stopping or waking them.
//!
//! The kernel gives the registers that a thread saved as it left user space. Its stack is read from
//! the live process, and counts only if a second look shows that the thread has not run meanwhile.

mod futex;
mod mutex;

use std::io::{self, Read};
use std::sync::{Arc, mpsc};

use foldhash::HashMap;
use tracyd_broker::Broker;
use tracyd_ebpf::{ScriptReader, TaskKey, ThreadSnapshot};
use tracyd_program::Target;
use tracyd_recording::{
    Frame, Hold, Lane, MutexWait, NoStack, StackEnd, TaskState, ThreadId, ThreadStack,
};
use tracyd_symbolize::Folding;

use crate::io_pool::JobQueue;
use crate::process::live_memory::LiveMemory;
use crate::process::mappings::{Code, CodeAt};
use crate::process::program::Program;
use crate::process::tasks::Tasks;
use crate::sched::schedule::task_state;
use crate::scripts::survey::languages_of;
use crate::unwind::walker::StackWalker;

/// An inspection makes this many attempts. Each reads only the threads that ran during the one
/// before, and so is shorter.
const ATTEMPTS: usize = 4;

/// Every known thread of a process, by thread id. One that is on a CPU, or that keeps waking, comes
/// with [`NoStack::Moving`].
///
/// All the mutex waits in it held at one instant, so a cycle of them is a deadlock.
pub struct Inspection {
    pub program: Arc<Program>,
    threads: Vec<Inspected>,
    /// These keep the ids of the modules, the threads and the script frames valid.
    _holds: (Code, Hold, Arc<Hold>),
}

impl Inspection {
    /// Puts the stacks in the recording.
    pub fn intern(self, lane: &mut Lane) -> Vec<ThreadStack> {
        let intern = |thread: &Inspected| ThreadStack {
            thread: thread.id,
            crashed: false,
            state: Some(thread.state),
            stack: match &thread.stack {
                Ok((frames, end)) => Ok(lane.intern_stack(frames, *end)),
                Err(reason) => Err(*reason),
            },
            waits_for: thread.waits_for,
        };
        self.threads.iter().map(intern).collect()
    }
}

/// Inspects a process as a job of its queue. Returns `None` if the process is not known.
pub fn start(
    tasks: &Tasks,
    pid: u32,
    folding: Folding,
) -> Option<mpsc::Receiver<io::Result<Inspection>>> {
    start_on(
        &tasks.processes.get(&pid)?.loader.queue,
        tasks,
        pid,
        folding,
    )
}

/// Does the same on another queue, so that the process's samples need not wait for it.
pub fn start_on(
    queue: &Arc<JobQueue>,
    tasks: &Tasks,
    pid: u32,
    folding: Folding,
) -> Option<mpsc::Receiver<io::Result<Inspection>>> {
    let process = tasks.processes.get(&pid)?;
    let mut threads: Vec<Inspected> = (tasks.threads.iter())
        .filter(|(_, thread)| thread.pid == pid)
        .map(|(&key, thread)| Inspected::new(key, thread.tid, thread.id))
        .collect();
    threads.sort_by_key(|thread| thread.tid);
    let hold = tasks.context.recording.empty_hold();
    threads.iter().for_each(|thread| hold.add(thread.id));
    let (program, in_exec) = (process.program.clone(), process.in_exec);
    let context = tasks.context.clone();
    Some(queue.call(move || {
        let code = program.code.read().unwrap().clone();
        let mapped = (!in_exec).then_some(code.at(tracyd_sys::now()));
        let mut stacks = StackWalker::new(&context);
        read_stacks(
            &*context.broker,
            program.pid(),
            mapped,
            (&mut stacks, folding),
            &mut threads,
        )?;
        Ok(Inspection {
            program,
            threads,
            _holds: (code, hold, stacks.names.hold),
        })
    }))
}

fn read_stacks(
    broker: &dyn Broker,
    pid: u32,
    code: Option<CodeAt>,
    (stacks, folding): (&mut StackWalker, Folding),
    threads: &mut [Inspected],
) -> io::Result<()> {
    let languages = code.map_or(0, |it| languages_of(&it.files()));
    let mut before = ThreadScan::at(broker, pid)?;
    let mut reader = StackReader {
        memory: LiveMemory::open(broker, pid, before.0.values().map(|it| it.tid))?,
        code,
        owners: (threads.iter())
            .filter_map(|thread| Some((before.find(thread)?.own_tid, thread.id)))
            .collect(),
        stacks,
        scripts: ScriptReader::default(),
        languages,
        folding,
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
    Ok(())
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
    id: ThreadId,
    state: TaskState,
    stack: Result<(Vec<Frame>, StackEnd), NoStack>,
    waits_for: Option<MutexWait>,
}

impl Inspected {
    fn new(key: TaskKey, tid: u32, id: ThreadId) -> Self {
        Self {
            key,
            tid,
            id,
            state: TaskState::Ready,
            stack: Err(NoStack::Moving),
            waits_for: None,
        }
    }

    fn is_moving(&self) -> bool {
        self.stack == Err(NoStack::Moving)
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
                self.state = reading.state;
                self.stack = Ok(reading.stack);
                self.waits_for = reading.waits_for;
            }
            _ if after.is_none() && self.is_moving() => {
                self.state = TaskState::Dead;
                self.stack = Err(NoStack::Exited);
            }
            _ if !stood_still => self.waits_for = None,
            _ => {}
        }
    }
}

/// What was read of a thread, which is valid only if the thread did not run meanwhile.
struct Reading {
    state: TaskState,
    stack: (Vec<Frame>, StackEnd),
    waits_for: Option<MutexWait>,
}

struct StackReader<'a> {
    memory: LiveMemory,
    code: Option<CodeAt<'a>>,
    /// The threads by their ids in the program's own pid namespace, which are the ids in its
    /// mutexes.
    owners: HashMap<u32, ThreadId>,
    stacks: &'a mut StackWalker,
    scripts: ScriptReader,
    languages: u32,
    folding: Folding,
}

impl StackReader<'_> {
    fn read(&mut self, thread: &ThreadSnapshot) -> Option<Reading> {
        if thread.is_on_cpu() {
            return None;
        }
        self.memory.forget();
        let stack = match self.code.zip(thread.registers()) {
            None => (Vec::new(), StackEnd::NoUserContext),
            Some(_) if thread.is_32_bit() => (Vec::new(), StackEnd::NoUnwindRule),
            Some((code, registers)) => {
                let memory = &mut |address, bytes: &mut [u8]| self.memory.fill(address, bytes);
                let scripts = (thread.for_scripts(self.languages))
                    .map_or(&[][..], |it| self.scripts.read(&it, memory));
                let find_thread = |tid| self.owners.get(&tid).copied();
                (self.stacks).walk_live(
                    code,
                    registers,
                    &self.memory,
                    (scripts, self.folding),
                    &find_thread,
                )
            }
        };
        let state = task_state(thread.state());
        let waits_for = futex::futex_call(thread, &self.memory)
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

//! How a process died, and where each of its threads was.

use crate::key::Key;
use crate::{ModuleId, ProcessId, StackId, TaskState, ThreadId, Time};

/// A crash describes the death of one process, with the stacks of all its threads.
#[derive(Clone, Debug, PartialEq)]
pub struct Crash {
    /// The time of the fault or of the fatal signal.
    pub time: Time,
    pub process: ProcessId,
    /// The true cause, also when a handler then ended the process in some other way.
    pub signal: i32,
    /// The signal's `si_code`.
    pub code: i32,
    /// The address that a fault concerns.
    pub address: Option<u64>,
    pub diagnosis: Option<Diagnosis>,
    /// `None` for a fault, and for a signal that the process sent itself.
    pub killer: Option<Killer>,
    pub ending: Ending,
    /// The crashed thread's registers at the fault, by name.
    pub registers: Vec<(String, u64)>,
    /// At most one is marked as crashed.
    pub threads: Vec<ThreadStack>,
    /// Each module comes with the address at which its offset 0 lay.
    pub modules: Vec<(ModuleId, u64)>,
    pub details: CrashDetails,
}

/// The details are what a crash holds of the program's own data.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct CrashDetails {
    pub message: Option<CrashMessage>,
    /// These belong to the crashed thread, and are in the order of its frames.
    pub variables: Vec<FrameVariables>,
    /// The variables are still being read. No file holds this.
    pub is_pending: bool,
}

/// The message is the reason that the dying program or the kernel gave.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CrashMessage {
    pub kind: MessageKind,
    pub text: String,
}

/// Where the message of a crash comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MessageKind {
    /// A failed assertion, or the C library's own reason to abort.
    Abort,
    Exception,
    Panic,
    Seccomp,
}

/// The variables of one frame of a stack.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FrameVariables {
    /// The frame's index in the stack.
    pub frame: u32,
    /// There is one list for each function of the frame's symbol.
    pub functions: Vec<Vec<Variable>>,
}

/// An argument or a local, with its value as text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Variable {
    pub name: String,
    pub is_argument: bool,
    pub value: Result<String, NoValue>,
}

/// Why a variable is listed without a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoValue {
    OptimizedOut,
    /// The value is not in what tracyd copies of a thread.
    Unavailable,
    NotScalar,
}

impl CrashDetails {
    pub(crate) fn is_empty(&self) -> bool {
        self.message.is_none() && self.variables.is_empty()
    }

    pub(crate) fn bytes(&self) -> usize {
        let of_variable = |it: &Variable| {
            size_of::<Variable>() + it.name.len() + it.value.as_ref().map_or(0, String::len)
        };
        let of_function = |it: &Vec<_>| size_of_val(it) + it.iter().map(of_variable).sum::<usize>();
        let functions = self.variables.iter().flat_map(|it| &it.functions);
        let message = self.message.as_ref().map_or(0, |it| it.text.len());
        message + size_of_val(&*self.variables) + functions.map(of_function).sum::<usize>()
    }
}

impl Crash {
    /// Whether programs end each other so in the normal course of things, as pipelines and
    /// `timeout` do.
    pub fn is_routine(&self) -> bool {
        // These are SIGHUP, SIGINT, SIGUSR1, SIGUSR2, SIGPIPE, SIGALRM and SIGTERM.
        const ROUTINE: [i32; 7] = [1, 2, 10, 12, 13, 14, 15];
        const SIGKILL: i32 = 9;
        let is_sent_kill =
            self.signal == SIGKILL && matches!(self.killer, Some(Killer::Process { .. }));
        (ROUTINE.contains(&self.signal) || is_sent_kill)
            && self.ending == Ending::Signal(self.signal)
    }
}

/// A diagnosis is the likely cause of a fault, as far as its address shows one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Diagnosis {
    NullPointer,
    /// A call or jump to address 0, or near it. The stack begins with the caller.
    NullCall,
    StackOverflow,
}

/// The killer is whoever sent the fatal signal.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Killer {
    /// `pid` is 0 outside tracyd's pid namespace. `name` is empty where it is not to be shown.
    Process {
        pid: u32,
        uid: u32,
        name: String,
    },
    OutOfMemory,
    /// The kernel sent it, as for a terminal's Ctrl-C, a timer or a resource limit.
    Kernel,
}

/// The ending says what finally became of a crashed process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The signal that it died of in the end, which a handler may have raised.
    Signal(i32),
    /// A handler exited with this code.
    Exit(i32),
    /// It is still there, stuck in its Tracy client's handler.
    Hung,
}

/// One thread at one moment: in a crash, or when `tracyd stacks` looked.
#[derive(Clone, Debug, PartialEq)]
pub struct ThreadStack {
    pub thread: ThreadId,
    pub crashed: bool,
    /// `None` for a thread of a process that is dying. [`TaskState::Ready`] includes running.
    pub state: Option<TaskState>,
    pub stack: Result<StackId, NoStack>,
    pub waits_for: Option<MutexWait>,
}

/// Why a thread is listed without a stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoStack {
    /// It was already on its way out.
    Exited,
    /// The kernel's buffer for crashes was full.
    BufferFull,
    /// It stayed in the kernel, and never took the signal.
    Stuck,
    /// It kept moving while its stack was read.
    Moving,
}

/// A thread is blocked on this pthread mutex.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MutexWait {
    /// The address of the pthread mutex.
    pub mutex: u64,
    /// `None` when the owner is no longer a thread of this process.
    pub owner: Option<ThreadId>,
}

impl Crash {
    pub(crate) fn parts(&self, mut visit: impl FnMut(Key)) {
        visit(self.process.into());
        for thread in &self.threads {
            visit(thread.thread.into());
            let stack = thread.stack.ok().map(Key::from);
            let owner = thread.waits_for.and_then(|wait| wait.owner).map(Key::from);
            stack.into_iter().chain(owner).for_each(&mut visit);
        }
        (self.modules.iter()).for_each(|&(module, _)| visit(module.into()));
    }

    pub(crate) fn bytes(&self) -> usize {
        let killer = match &self.killer {
            Some(Killer::Process { name, .. }) => name.len(),
            _ => 0,
        };
        let names: usize = self.registers.iter().map(|(name, _)| name.len()).sum();
        let lists = size_of_val(&*self.registers)
            + size_of_val(&*self.threads)
            + size_of_val(&*self.modules);
        size_of::<Self>() + killer + names + lists + self.details.bytes()
    }
}

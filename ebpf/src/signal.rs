//! What the probes tell of signals that end, or may end, a process.

use zerocopy::FromBytes;

use crate::foreign::Foreign;
use crate::{Ids, cgroup};

const ON_OWN_STACK: u32 = 1;
const HANDLER_REENTRANT: u32 = 2;
const FROM_OTHER_PROCESS: u32 = 4;
const OUT_OF_MEMORY: u32 = 8;

const SENT_BY_KERNEL: u16 = 1;
const SENT_BY_ITSELF: u16 = 2;

/// The point in a signal's handling at which a thread was captured.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SignalPhase {
    /// A handler is about to get a fault. Past a process's budget, only the registers come, and
    /// only if the thread then dies.
    HandledFault,
    /// The thread takes a signal whose action is to end the process.
    FatalSignal,
    /// The thread is killed with the rest of its process.
    Killed,
    /// The thread has had a fault at some time, and exits the process. Only the registers come.
    ExitAfterFault,
}

/// The details of a signal, and the signal state of the thread that takes it.
#[derive(Clone, Copy, Debug, FromBytes)]
#[repr(C)]
pub struct SignalFacts {
    pub number: i32,
    pub code: i32,
    /// The address of a fault.
    pub address: u64,
    blocked: u64,
    /// The top of the thread's stack, or 0 if it is unknown.
    pub stack_top: u64,
    /// The process's wait status, once that is settled.
    pub exit_status: i32,
    flags: u32,
}

impl SignalFacts {
    pub fn blocks(&self, signal: i32) -> bool {
        self.blocked >> ((signal - 1) & 63) & 1 != 0
    }

    pub fn is_on_signal_stack(&self) -> bool {
        self.flags & ON_OWN_STACK != 0
    }

    /// The handler leaves its signal unblocked.
    pub fn handler_is_reentrant(&self) -> bool {
        self.flags & HANDLER_REENTRANT != 0
    }

    /// The OOM killer has chosen its process.
    pub fn is_out_of_memory(&self) -> bool {
        self.flags & OUT_OF_MEMORY != 0
    }

    /// The number and the audit architecture of a system call that seccomp has refused.
    pub fn refused_call(&self) -> Option<(u32, u32)> {
        const SYS_SECCOMP: i32 = 1;
        ((self.number, self.code) == (nix::libc::SIGSYS, SYS_SECCOMP))
            .then_some((self.address as u32, (self.address >> 32) as u32))
    }

    /// The pid and uid of another process that sent it, as the receiver sees them.
    pub fn sender(&self) -> Option<(u32, u32)> {
        (self.flags & FROM_OTHER_PROCESS != 0)
            .then_some((self.address as u32, (self.address >> 32) as u32))
    }
}

/// The origin of a signal: the kernel, the receiving process itself, or another process.
#[derive(Clone, Copy, Debug)]
pub enum Sender {
    Kernel,
    Itself,
    Process { process: Foreign, uid: u32 },
}

/// A signal that may end the process `pid`, as seen when it was sent.
#[derive(Clone, Copy, Debug)]
pub struct SentSignal {
    pub pid: u32,
    pub number: i32,
    pub sender: Sender,
}

impl SentSignal {
    pub(crate) fn parse(flags: u16, bytes: &[u8]) -> Option<Self> {
        let ([pid, number, uid, _], rest) = <[u32; 4]>::read_from_prefix(bytes).ok()?;
        let sender = match flags {
            SENT_BY_KERNEL => Sender::Kernel,
            SENT_BY_ITSELF => Sender::Itself,
            _ => Sender::Process {
                process: Foreign::read_from_bytes(rest).ok()?,
                uid,
            },
        };
        Some(Self {
            pid,
            number: number.cast_signed(),
            sender,
        })
    }
}

/// The credentials and the cgroup of a process.
#[derive(Clone, Copy, Debug)]
pub struct ProcessOwner<'a> {
    pub pid: u32,
    pub ids: Ids,
    /// The user who started the process, also when it is setuid.
    pub real_uid: u32,
    /// Whether the user and group in `ids` could ptrace the process.
    pub is_plain: bool,
    cgroup_names: &'a [u8],
}

impl<'a> ProcessOwner<'a> {
    pub(crate) fn parse(flags: u16, bytes: &'a [u8]) -> Option<Self> {
        let ([pid, uid, gid, real_uid], cgroup_names) = <[u32; 4]>::read_from_prefix(bytes).ok()?;
        Some(Self {
            pid,
            ids: Ids { uid, gid },
            real_uid,
            is_plain: flags != 0,
            cgroup_names,
        })
    }

    /// Returns the process's path in the cgroup v2 hierarchy.
    pub fn cgroup(&self) -> String {
        const NAME_BYTES: usize = 256;
        cgroup::path(self.cgroup_names.chunks(NAME_BYTES))
    }
}

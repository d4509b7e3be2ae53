//! Why a process died, in plain words.

use tracyd_common::text::printable;

use super::signals::fault_meaning;
use super::{CrashReport, DiagnosisReport, EndingReport, KillerReport};

impl CrashReport {
    /// Says who died, of what, and where, in one line without a line break that is safe to print on
    /// a terminal.
    pub fn headline(&self) -> String {
        let mut line = format!("{} (pid {}) {}", self.process, self.pid, self.cause());
        let crashed = self.threads.iter().find(|thread| thread.crashed);
        // A signal from outside meets a thread wherever it happens to be.
        let frames = crashed.filter(|_| self.killer.is_none());
        if let Some(frame) = frames.and_then(|thread| thread.frames.first())
            && fault_meaning(&self.signal, &self.code).is_some()
        {
            line += &format!(", in {}", frame.function);
        }
        printable(&line).into_owned()
    }

    /// What the process did or suffered, such as `crashed: stack overflow (SIGSEGV)`.
    pub fn cause(&self) -> String {
        let signal = &self.signal;
        let diagnosis = self.diagnosis.map(|diagnosis| match diagnosis {
            DiagnosisReport::NullPointer => "null pointer dereference",
            DiagnosisReport::NullCall => "call through a null pointer",
            DiagnosisReport::StackOverflow => "stack overflow",
        });
        let fault = diagnosis.or_else(|| fault_meaning(signal, &self.code));
        match (fault, &self.killer) {
            (_, Some(KillerReport::OutOfMemory)) => {
                format!("was killed by the OOM killer: out of memory ({signal})")
            }
            (Some(fault), _) => format!("crashed: {fault} ({signal})"),
            _ if signal == "SIGPIPE" && !self.was_sent_by_another() => {
                "died of writing to a closed pipe or socket (SIGPIPE)".into()
            }
            (_, Some(KillerReport::Process { pid: 0, uid, .. })) => {
                format!("was killed from outside this pid namespace, by uid {uid} ({signal})")
            }
            (_, Some(KillerReport::Process { pid, uid, name })) if name.is_empty() => {
                format!("was killed by pid {pid}, uid {uid} ({signal})")
            }
            (_, Some(KillerReport::Process { pid, uid, name })) => {
                format!("was killed by {name}, pid {pid}, uid {uid} ({signal})")
            }
            (_, Some(KillerReport::Kernel)) => {
                format!("was killed by {} ({signal})", kernel_reason(signal))
            }
            (_, None) if signal == "SIGABRT" => "crashed: it aborted (SIGABRT)".into(),
            (_, None) if self.code.starts_with("SI_") => format!("killed itself ({signal})"),
            (_, None) => format!("crashed ({signal})"),
        }
    }

    fn was_sent_by_another(&self) -> bool {
        matches!(self.killer, Some(KillerReport::Process { pid, .. }) if pid != self.pid)
    }

    /// What a handler made of the signal, if anything.
    pub fn aftermath(&self) -> Option<String> {
        match &self.ending {
            EndingReport::Signal { signal } if *signal == self.signal => None,
            EndingReport::Signal { signal } if signal == "SIGABRT" => {
                Some("its handler then aborted (SIGABRT)".into())
            }
            EndingReport::Signal { signal } => {
                Some(format!("its handler ran, and it then died of {signal}"))
            }
            EndingReport::Exit { code } => Some(format!("its handler then exited with {code}")),
            EndingReport::Hung => Some("it is hung in Tracy's crash handler".into()),
        }
    }

    pub(super) fn fix(&self) -> Option<String> {
        if self.ending == EndingReport::Hung {
            return Some(format!(
                "end it with `kill -KILL {}`, and build with TRACY_NO_CRASH_HANDLER",
                self.pid
            ));
        }
        let fix = match (self.diagnosis, &self.killer, self.signal.as_str()) {
            (Some(DiagnosisReport::StackOverflow), ..) => {
                "bound the recursion, move large locals to the heap, or give the thread more stack"
            }
            (_, Some(KillerReport::OutOfMemory), _) => {
                "use less memory, or raise the limit of its cgroup (MemoryMax= in a unit)"
            }
            (.., "SIGPIPE") if self.was_sent_by_another() => return None,
            (.., "SIGPIPE") if self.aftermath().is_some() => {
                "if the handler is Tracy's, build with TRACY_NO_CRASH_HANDLER"
            }
            (.., "SIGPIPE") => "ignore SIGPIPE, and handle the EPIPE error",
            (_, Some(KillerReport::Kernel), "SIGXCPU") => "raise the limit with `ulimit -t`",
            _ => return None,
        };
        Some(fix.into())
    }
}

fn kernel_reason(signal: &str) -> &'static str {
    match signal {
        "SIGINT" => "Ctrl-C",
        "SIGQUIT" => "Ctrl-\\",
        "SIGHUP" => "the closing of its terminal",
        "SIGALRM" | "SIGVTALRM" | "SIGPROF" => "a timer",
        "SIGXCPU" => "its limit on CPU time",
        "SIGXFSZ" => "its limit on file size",
        _ => "the kernel",
    }
}

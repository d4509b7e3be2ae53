//! Linux's names for signals and their codes, as x86-64 and arm64 number them.

const NAMES: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT \
                     CHLD CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";

/// The signal, the code, its name, and what it means.
#[rustfmt::skip]
const FAULTS: &[(&str, i32, &str, &str)] = &[
    ("SIGILL", 1, "ILL_ILLOPC", "illegal instruction"),
    ("SIGILL", 2, "ILL_ILLOPN", "illegal instruction"),
    ("SIGILL", 5, "ILL_PRVOPC", "privileged instruction"),
    ("SIGTRAP", 1, "TRAP_BRKPT", "breakpoint without a debugger"),
    ("SIGTRAP", 2, "TRAP_TRACE", "single step without a debugger"),
    ("SIGTRAP", 128, "SI_KERNEL", "breakpoint without a debugger"),
    ("SIGBUS", 1, "BUS_ADRALN", "misaligned access"),
    ("SIGBUS", 2, "BUS_ADRERR", "access to a part of a mapped file that is gone"),
    ("SIGBUS", 3, "BUS_OBJERR", "hardware error"),
    ("SIGBUS", 4, "BUS_MCEERR_AR", "hardware memory error"),
    ("SIGBUS", 5, "BUS_MCEERR_AO", "hardware memory error"),
    ("SIGBUS", 128, "SI_KERNEL", "invalid stack or frame pointer"),
    ("SIGFPE", 1, "FPE_INTDIV", "integer division by zero, or one that overflows"),
    ("SIGFPE", 2, "FPE_INTOVF", "integer overflow"),
    ("SIGFPE", 3, "FPE_FLTDIV", "floating-point division by zero"),
    ("SIGFPE", 4, "FPE_FLTOVF", "floating-point overflow"),
    ("SIGFPE", 5, "FPE_FLTUND", "floating-point underflow"),
    ("SIGFPE", 6, "FPE_FLTRES", "inexact floating-point result"),
    ("SIGFPE", 7, "FPE_FLTINV", "invalid floating-point operation"),
    ("SIGSEGV", 1, "SEGV_MAPERR", "access to unmapped memory"),
    ("SIGSEGV", 2, "SEGV_ACCERR", "access that the memory's protection forbids"),
    ("SIGSEGV", 4, "SEGV_PKUERR", "access that a protection key forbids"),
    ("SIGSEGV", 10, "SEGV_CPERR", "return that the shadow stack forbids"),
    ("SIGSEGV", 128, "SI_KERNEL", "protection fault, such as from a wild or misaligned pointer"),
    ("SIGSYS", 1, "SYS_SECCOMP", "system call that a seccomp filter forbids"),
];

pub(super) fn name(signal: i32) -> String {
    match (1..).zip(NAMES.split(' ')).find(|&(it, _)| it == signal) {
        Some((_, name)) => format!("SIG{name}"),
        None => format!("SIG{signal}"),
    }
}

pub(super) fn code_name(signal: i32, code: i32) -> String {
    let signal = name(signal);
    let fault = FAULTS.iter().find(|it| (it.0, it.1) == (&signal, code));
    let name = match (fault, code) {
        (Some(&(_, _, name, _)), _) => name,
        (_, 0) => "SI_USER",
        (_, 128) => "SI_KERNEL",
        (_, -1) => "SI_QUEUE",
        (_, -2) => "SI_TIMER",
        (_, -6) => "SI_TKILL",
        _ => return format!("code {code}"),
    };
    name.into()
}

/// Returns `None` for a signal that no instruction caused.
pub(super) fn fault_meaning(signal: &str, code: &str) -> Option<&'static str> {
    let fault = FAULTS.iter().find(|it| (it.0, it.2) == (signal, code));
    fault.map(|&(.., meaning)| meaning)
}

//! Restores for a child the state that tracyd was started with. Rust's runtime changes it before
//! `main`: it ignores SIGPIPE, and opens `/dev/null` in place of a closed standard descriptor.

#![expect(
    unsafe_code,
    reason = "it runs before `main`, and between a fork and an exec"
)]

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::libc;

static WAS_SIGPIPE_IGNORED: AtomicBool = AtomicBool::new(false);
static WAS_CLOSED: [AtomicBool; 3] = [const { AtomicBool::new(false) }; 3];

/// The C library runs this before Rust's runtime starts.
#[used]
#[unsafe(link_section = ".init_array")]
static AT_START: extern "C" fn() = remember;

extern "C" fn remember() {
    // SAFETY: all zeros are a valid `sigaction`, and without a new one the call only reads.
    let handler = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGPIPE, std::ptr::null(), &mut action);
        action.sa_sigaction
    };
    WAS_SIGPIPE_IGNORED.store(handler == libc::SIG_IGN, Ordering::Relaxed);
    for (descriptor, was_closed) in (0..).zip(&WAS_CLOSED) {
        // SAFETY: the call takes no pointer, and changes nothing.
        let flags = unsafe { libc::fcntl(descriptor, libc::F_GETFD) };
        was_closed.store(flags == -1, Ordering::Relaxed);
    }
}

/// Makes `command` start with the SIGPIPE disposition and the closed descriptors that tracyd had.
pub fn pass_on(command: &mut Command) {
    let restore = || {
        if WAS_SIGPIPE_IGNORED.load(Ordering::Relaxed) {
            // SAFETY: no handler is installed.
            unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
        }
        for (descriptor, _) in (0..)
            .zip(&WAS_CLOSED)
            .filter(|it| it.1.load(Ordering::Relaxed))
        {
            // SAFETY: the call takes no pointer, and the descriptor stays open until the exec.
            unsafe { libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC) };
        }
        Ok(())
    };
    // SAFETY: the closure makes only calls that are safe after a fork.
    unsafe { command.pre_exec(restore) };
}

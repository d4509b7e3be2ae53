//! Interrupts a thread's blocking calls that have no timeout, but return at a signal.

#![expect(unsafe_code, reason = "it installs a signal handler")]

use std::time::Duration;

use nix::libc::c_int;
use nix::sys::signal::{
    SaFlags, SigAction, SigEvent, SigHandler, SigSet, SigevNotify, Signal, sigaction,
};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::ClockId;
use nix::unistd::gettid;

const SIGNAL: Signal = Signal::SIGURG;
const INTERVAL: Duration = Duration::from_millis(1);

extern "C" fn do_nothing(_: c_int) {}

/// Interrupts this thread every millisecond, until the timer is dropped.
pub fn keep_interrupting() -> nix::Result<Timer> {
    let handler = SigHandler::Handler(do_nothing);
    let action = SigAction::new(handler, SaFlags::SA_RESTART, SigSet::empty());
    // SAFETY: the handler does nothing, and no other code sets one for this signal.
    unsafe { sigaction(SIGNAL, &action) }?;
    SigSet::from(SIGNAL).thread_unblock()?;
    let event = SigEvent::new(SigevNotify::SigevThreadId {
        signal: SIGNAL,
        thread_id: gettid().as_raw(),
        si_value: 0,
    });
    let mut timer = Timer::new(ClockId::CLOCK_MONOTONIC, event)?;
    timer.set(
        Expiration::Interval(INTERVAL.into()),
        TimerSetTimeFlags::empty(),
    )?;
    Ok(timer)
}

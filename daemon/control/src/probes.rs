//! Which probes a session needs.

use nix::libc::{
    SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGQUIT, SIGSEGV, SIGSYS, SIGTRAP, SIGXCPU, SIGXFSZ,
};
use tracyd_ebpf::{Config, Wakeups};

use crate::{Job, Selected};

/// The signals that dump core. systemd's watchdog kills by SIGABRT, which is among them.
pub const CORE_SIGNALS: [i32; 10] = [
    SIGQUIT, SIGILL, SIGTRAP, SIGABRT, SIGBUS, SIGFPE, SIGSEGV, SIGXCPU, SIGXFSZ, SIGSYS,
];

impl Job {
    pub fn probe_config(&self) -> Config {
        let (follows_all, is_sparse) = (self.selection == Selected::All, self.is_sparse());
        Config {
            follows_all,
            traces_switches: self.switches,
            samples_growth: self.growth || self.heap,
            samples_heap: self.heap,
            is_sparse,
            wakeups: if is_sparse {
                Wakeups::Urgent
            } else {
                Wakeups::Never
            },
            // Somewhere on a host, a process is ended by a routine signal all the time.
            kept_signals: if follows_all {
                Config::signal_bits(&CORE_SIGNALS)
            } else {
                u64::MAX
            },
            ..Config::default()
        }
    }
}

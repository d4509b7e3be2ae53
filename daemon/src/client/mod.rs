//! Toward a program's own Tracy client, tracyd is a Tracy server.

mod target;

pub use target::{Host, Target};

/// The name that a stock client gives to the thread that serves its port.
pub const PROFILER_THREAD: &str = "Tracy Profiler";

/// Whether to merge a program's own Tracy events.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Mode {
    /// Unless connecting would change a signal that an attached program has set
    Auto,
    /// Always, also to clients that are not Tracy's own
    On,
    /// Never
    Off,
}

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub mode: Mode,
    /// tracyd started the program, as `run` does, and did not attach to it.
    pub launched: bool,
}

/// The way to the user.
pub trait Notices: Send + Sync {
    /// Shows one line. It may hold a program's own text, unescaped.
    fn tell(&self, text: &str);

    /// Asks for a yes or a no. `None` when there is no terminal to ask on.
    fn ask(&self, question: &str) -> Option<bool>;
}

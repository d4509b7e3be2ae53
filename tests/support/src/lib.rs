//! Programs, viewers and sandboxes for the end-to-end tests.
//!
//! A test builds a [`Program`], enters a [`Sandbox`], and runs [`Tracyd`] there. Everything here
//! reports a problem by panicking, with the output of the process concerned.

mod cache;
mod capture;
mod client;
mod everything;
mod guest;
pub mod large;
mod package;
mod process;
mod program;
pub mod readers;
mod recorded;
mod sandbox;
mod service;
mod tracyd;
mod viewer;

use std::path::Path;
use std::sync::LazyLock;
use std::thread;
use std::time::{Duration, Instant};

pub use cache::CACHE_IS_CLOSED;
pub use capture::{Capture, CaptureTool, Captured};
pub use client::{PROTOCOLS, StockClient};
pub use everything::Everything;
pub use guest::{Guest, Kernel, Machine};
pub use package::{Package, install_from_git, make};
pub use process::{Output, Process};
pub use program::Program;
pub use recorded::last_named_sample;
pub use sandbox::Sandbox;
pub use service::Service;
pub use tracyd::{FoldedStack, Session, Tracyd};
pub use viewer::{Connection, Rejection, StrictViewer, model};

/// How long anything may take before a test fails. It only has to catch hangs.
pub const DEADLINE: Duration = Duration::from_secs(120);

/// Stretches each wait and the pauses within it, in a guest, where polling itself is costly.
static PATIENCE: LazyLock<u32> = LazyLock::new(|| match Path::new("/guest/agent").exists() {
    true => 4,
    false => 1,
});

/// Polls until `probe` gives a value, and panics with `what` at the deadline.
#[track_caller]
pub fn wait_for<T>(what: &str, probe: impl FnMut() -> Option<T>) -> T {
    match poll(DEADLINE, probe) {
        Some(value) => value,
        None => panic!("gave up waiting for {what}"),
    }
}

fn poll<T>(limit: Duration, mut probe: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    let limit = limit * *PATIENCE;
    loop {
        let value = probe();
        if value.is_some() || start.elapsed() > limit {
            return value;
        }
        thread::sleep(Duration::from_millis(10) * *PATIENCE);
    }
}

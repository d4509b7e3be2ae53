//! Summaries and exports of a recording.

mod activity;
mod crash;
mod export;
mod filter;

mod gpu;
mod names;
mod nesting;
mod report;
mod samples;
mod scheduling;
mod stacks;
mod summary;
mod text;
mod thinning;
mod zones;

use std::time::Duration;

use tracyd_recording::{Batch, Cursor, Next};

pub use activity::Waker;
pub use crash::*;
pub use export::{Export, Format};
pub use filter::{Filter, NoMatch, Scope};
pub use gpu::GpuZone;
pub use names::FrameLine;
pub use report::{Counts, Fault, Note, Report, Session};
pub use samples::{CutStacks, Function, Samples};
pub use scheduling::{ThreadTimes, Wait};
pub use stacks::WeightedStack;
pub use text::printable;
pub use zones::Zone;

/// Reads all that there is now. It does not wait for more of a live recording.
fn read_all(mut cursor: Cursor, mut visit: impl FnMut(&Batch)) {
    while let Next::Batch(batch) = cursor.next(Duration::ZERO) {
        visit(&batch);
    }
}

/// Sums of a file's figures, which may be anything.
fn add(total: &mut u64, more: u64) {
    *total = total.saturating_add(more);
}

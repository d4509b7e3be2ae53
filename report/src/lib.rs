//! Summaries and exports of a recording.

mod activity;
mod busy;
mod callers;
mod crash;
mod diff;
mod explain;
mod export;
mod filter;
mod frames;
mod gpu;
mod gpu_pairer;
mod histogram;
mod hot_path;
mod named_zones;
mod names;
mod no_match;
mod occupancy;
mod page;
mod processes;
mod reading;
mod repeats;
mod report;
mod samples;
mod scheduling;
mod spans;
mod stacks;
mod summary;
mod thinning;
mod variety;
mod waits;
mod zones;

pub use activity::Waker;
pub use busy::{BusyStretch, BusyThread, Edge};
pub use callers::Callers;
pub use crash::*;
pub use diff::{
    Basis, Change, DEFAULT_NOISE_PERCENT, Diff, FailedRun, Measure, ProcessRole, Run, Runs, Side,
    Verdict,
};
pub use explain::{Breakdown, Excess, Explanation, Instance, MAX_SLOWEST, Part, Share, WaitedFor};
pub use export::{Export, Format};
pub use filter::{Filter, Scope};
pub use frames::FrameSet;
pub use gpu::{GpuZone, GpuZoneFigures};
pub use histogram::Percentiles;
pub use hot_path::{HotFrame, HotPath};
pub use names::FrameLine;
pub use no_match::NoMatch;
pub use processes::{InProcess, ProcessGroup};
pub use repeats::SampleRepeats;
pub use report::{Counts, Fault, Note, Report, Session};
pub use samples::{CutStacks, Function, Samples};
pub use scheduling::ThreadTimes;
pub use stacks::WeightedStack;
pub use waits::Wait;
pub use zones::{Zone, ZoneFigures};

use reading::{add, read_all};

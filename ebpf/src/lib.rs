//! The kernel probes, their records and their loader.
//!
//! [`Probes`] needs privilege, and hands out descriptors. [`Rings`] and [`Events`] read from those
//! descriptors, and need none. The probes detach when the process that loaded them ends.

mod btf;
mod config;
mod events;
mod foreign;
mod hit;
mod host;
mod inspect;
mod load;
mod members;
mod multi_link;
mod record;
mod rings;
mod signal;
mod stack;
mod x86_64;

pub use config::{Config, Ids, Wakeups};
pub use events::Events;
pub use foreign::Foreign;
pub use hit::Hit;
pub use host::present_cpus;
pub use inspect::ThreadSnapshot;
pub use load::{Error, Probes};
pub use members::Members;
pub use multi_link::MultiLinker;
pub use record::{Record, SchedState, Task, TaskKey};
pub use rings::{Backlog, Feeder, Losses, Rings};
pub use signal::{ProcessOwner, Sender, SentSignal, SignalFacts, SignalPhase};
pub use stack::StackCopy;
pub use x86_64::*;

//! The kernel probes, their records and their loader.
//!
//! [`Probes`] needs privilege, and hands out descriptors. [`Rings`] and [`Events`] read from those
//! descriptors, and need none. The probes detach when the process that loaded them ends.

mod arch;
mod bpf;
mod btf;
mod cgroup;
mod config;
mod error;
mod events;
mod features;
mod foreign;
mod hit;
mod host;
mod inspect;
mod links;
mod load;
mod members;
mod memory;
mod message;
mod probes;
mod record;
mod rings;
mod scripts;
mod signal;
mod stack;
mod usage;

pub use arch::*;
pub use cgroup::CUT_CGROUP;
pub use config::{Audience, Config, Ids, Wakeups};
pub use error::Error;
pub use events::Events;
pub use features::kernel_features;
pub use foreign::Foreign;
pub use hit::Hit;
pub use host::present_cpus;
pub use inspect::ThreadSnapshot;
pub use links::{MultiLinker, SampleSource};
pub use load::Programs;
pub use members::Members;
pub use memory::{HeapMessage, HeapOperation, MemoryChange, Weighted};
pub use message::MessagePages;
pub use probes::Probes;
pub use record::{Record, SchedState, Task, TaskKey};
pub use rings::{Backlog, Feeder, Losses, Rings};
pub use scripts::{GO_BIT, LanguageTable, MAX_SCRIPT_BYTES, ScriptReader, ScriptThread};
pub use signal::{ProcessOwner, Sender, SentSignal, SignalFacts, SignalPhase};
pub use stack::StackCopy;
pub use usage::Usage;

//! Finds where uprobes can go in an image.
//!
//! A return probe changes the return address, which breaks exceptions, fibers and goroutines. So a
//! call is timed by plain probes on its function's entry and on each instruction that leaves it. At
//! all of them the stack pointer is at the return address, which pairs an exit with its entry.
//!
//! A probe in the middle of an instruction corrupts the program, so any doubt is a refusal.

mod body;
mod call_sites;
mod dispatch;
mod entry;
mod exit;
mod find;
mod frame;
mod jumps_in;
mod landings;
mod names;
mod near;
mod owner;
mod part;
mod pattern;
mod safety;
mod site;
mod usdt;

pub use self::call_sites::CallSites;
pub use self::exit::Exit;
pub use self::find::FoundFunction;
pub use self::landings::{Landing, LandingKind};
pub use self::owner::Owner;
pub use self::pattern::Pattern;
pub use self::site::{Refusal, Site};
pub use self::usdt::{UsdtPair, UsdtProbe, usdt_pairs};

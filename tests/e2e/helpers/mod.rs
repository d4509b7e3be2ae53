//! What several end-to-end tests share. No test module imports another one.

pub mod alone;
pub mod clients;
pub mod crashes;
pub mod display;
pub mod fuse;
pub mod guest;
pub mod guest_plan;
pub mod ledger;
pub mod memory;
pub mod otlp;
pub mod perf_only;
pub mod processes;
pub mod profile;
pub mod recorded;
pub mod refusals;
pub mod rlimits;
pub mod sources;
pub mod stacks;
pub mod stripped;
pub mod timed;
pub mod unwinding;
pub mod users;
pub mod views;

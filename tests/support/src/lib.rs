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
mod property;
pub mod readers;
mod recorded;
pub mod runtimes;
mod sandbox;
mod service;
mod timing;
mod tracyd;
mod viewer;
mod wine;

pub use cache::{CACHE_IS_CLOSED, follow_recipe};
pub use capture::{Capture, CaptureTool, Captured};
pub use client::{PROTOCOLS, StockClient};
pub use everything::Everything;
pub use guest::{Arm64, Guest, Kernel, Machine};
pub use package::{Package, checkout, install_from_git, linked_crates, make};
pub use process::{Output, Process};
pub use program::Program;
pub use property::for_all;
pub use recorded::last_sample_in;
pub use sandbox::Sandbox;
pub use service::Service;
pub use timing::{DEADLINE, few_samples, is_in_guest, past_the_start, wait_for};
pub use tracyd::{FoldedStack, Session, Tracyd};
pub use viewer::{Connection, Rejection, StrictViewer, model};
pub use wine::Wine;
pub mod workloads;

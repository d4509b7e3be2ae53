//! The `tracyd` command: its command line, its sessions and the service's workers.

pub mod cli;
mod logging;
mod session;
mod worker;

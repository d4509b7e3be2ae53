//! The arm64 unwinder and decoder, on stacks that gdb has recorded in an arm64 guest.

extern crate tracyd_symbolize_aarch64 as tracyd_symbolize;

mod hostile;
mod probes;
mod recorded;
#[path = "../../../tests/symbolize/steps.rs"]
mod steps;

//! Turns the probes' copies of stacks into frames.

pub mod parallel;
pub mod walker;

//! Turns the probes' copies of stacks into frames.

pub mod missing_pages;
pub mod parallel;
pub mod walker;

//! Records which thread runs on which CPU.

pub mod foreign;
pub mod schedule;
pub mod timeline;

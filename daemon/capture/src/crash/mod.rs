//! Puts together what the probes report of a dying process.

pub mod assembler;
pub mod fault;
pub mod identity;
mod message;

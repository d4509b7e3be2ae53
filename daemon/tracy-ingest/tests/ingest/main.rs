//! Tests of decoding and validation, with simulated Tracy clients.

mod limits;
mod property;
mod streams;

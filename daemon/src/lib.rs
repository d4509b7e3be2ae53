//! A Linux profiling daemon for the Tracy viewer.

mod capture;
pub mod cli;
pub mod client;
mod control;
mod door;
mod host;
pub mod linux;
mod memo;
mod owner;
mod select;
mod service;
mod session;
mod units;
pub mod viewer;
mod worker;

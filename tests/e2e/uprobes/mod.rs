//! Zones and frames of programs that have no Tracy client.

mod calls;
mod frames;
mod names;
mod safety;
mod servers;
mod service;

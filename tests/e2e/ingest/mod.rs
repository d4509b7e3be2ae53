//! Programs that have a Tracy client of their own.

mod connect;
mod events;
mod exit_helper;
mod real_programs;
mod versions;

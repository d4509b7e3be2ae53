//! Tests of what a viewer gets from recordings that are made by hand.

mod crashes;
mod events;
mod limits;
mod nesting;
mod port;
mod property;
mod queries;
mod samples;
mod sources;

//! The frames of interpreters: their names in the recording, their source files, and which processes
//! have any. `symbolize/src/scripts` reads and places them.

pub mod names;
pub mod sources;
pub mod survey;

//! The commands, the files that they read and write, and the package.

mod commands;
mod diff;
mod doctor;
mod exports;
mod fixtures;
mod inheritance;
mod logging;
mod package;
mod page;
mod parsers;
mod report;
mod terminal;
mod unharmed;

//! Checks of the repository as a whole, which belong to no single crate.

mod dependencies;
mod links;
mod ring_model;

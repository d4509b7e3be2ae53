//! The event model, its store and its file format.

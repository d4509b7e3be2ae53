//! Profiles of a whole host, which here is a pid namespace, and what carries them to a fleet's tools.

mod merge;
mod metrics;
mod otlp;
mod sessions;

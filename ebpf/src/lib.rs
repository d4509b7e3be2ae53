//! The kernel probes, their records and their loader.

//! A Linux profiling daemon for the Tracy viewer.

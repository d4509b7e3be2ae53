//! End-to-end tests of the `tracyd` binary.

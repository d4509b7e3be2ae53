//! Tracy's wire format, in both directions.

//! Summaries and exports of a recording.

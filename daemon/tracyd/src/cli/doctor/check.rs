//! One line of `doctor`'s output, and the process on which checks are tried.

use std::io::{self, ErrorKind, Write};

use anyhow::{Context, Result};
use tracyd_common::text::printable;
use tracyd_sys::held_child::HeldChild;

/// How much profiling depends on a checked feature.
#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    /// Nothing can be profiled without it.
    Essential,
    Optional,
}

/// The result of trying one feature.
pub struct Check {
    pub feature: &'static str,
    pub need: Need,
    /// A remark on success, or the cause of the failure and its fix.
    pub outcome: Result<String>,
}

impl Check {
    pub fn new(feature: &'static str, need: Need, outcome: Result<String>) -> Self {
        Self {
            feature,
            need,
            outcome,
        }
    }

    pub fn write(&self, out: &mut dyn Write, color: bool) -> io::Result<()> {
        let (verdict, shade, text) = match (&self.outcome, self.need) {
            (Ok(remark), _) => ("ok", 32, remark.clone()),
            (Err(error), Need::Optional) => ("warn", 33, format!("{error:#}")),
            (Err(error), Need::Essential) => ("FAIL", 31, format!("{error:#}")),
        };
        match color {
            true => write!(out, "\x1b[{shade}m{verdict:4}\x1b[m")?,
            false => write!(out, "{verdict:4}")?,
        }
        let separator = if text.is_empty() { "" } else { ": " };
        writeln!(out, "  {}{separator}{}", self.feature, printable(&text))
    }
}

/// Starts a process to try things on, which exits when it is dropped.
pub fn idle_child() -> Result<HeldChild> {
    HeldChild::fork(|| ErrorKind::Unsupported.into()).context("cannot start a process")
}

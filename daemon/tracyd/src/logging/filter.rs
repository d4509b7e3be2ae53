//! Chooses the events that are logged.

use std::ffi::OsString;

use anyhow::{Result, anyhow};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;

pub const VARIABLE: &str = "TRACYD_LOG";

/// Returns the filter in the variable, or else the one that so many `-v` stand for.
pub fn requested(variable: Option<OsString>, verbosity: u8) -> Option<String> {
    let variable = variable.map(|it| it.to_string_lossy().trim().to_owned());
    variable.filter(|it| !it.is_empty()).or(match verbosity {
        0 => None,
        1 => Some("debug".into()),
        _ => Some("trace".into()),
    })
}

/// Parses a list such as `tracyd_capture=trace,info`. `default` holds unless it has a bare level.
pub fn parse(text: &str, default: LevelFilter) -> Result<Targets> {
    let mut all = Targets::new().with_default(default);
    for part in text.split(',').map(str::trim).filter(|it| !it.is_empty()) {
        // The parser takes any unknown word for a module, so a misspelt level would log nothing.
        let is_ours = |one: &Targets| one.iter().all(|(module, _)| module.starts_with("tracyd"));
        let one = part.parse().ok().filter(is_ours).ok_or_else(|| {
            anyhow!(
                "{VARIABLE} has `{part}`; expected a level from error to trace, or a module of \
                 tracyd with one, as in `tracyd_capture=trace,info`"
            )
        })?;
        all = match one.default_level() {
            Some(level) => all.with_default(level),
            None => all.with_targets(one),
        };
    }
    Ok(all)
}

#[cfg(test)]
mod tests {
    use tracing::Level;

    use super::*;

    #[test]
    fn a_filter_for_one_module_leaves_the_others_at_the_default() {
        let enabled = |text| {
            let targets = parse(text, LevelFilter::INFO).unwrap();
            [
                ("tracyd_capture::poller", Level::TRACE),
                ("tracyd_service", Level::INFO),
                ("tracyd_service", Level::DEBUG),
            ]
            .map(|(module, level)| targets.would_enable(module, &level))
        };
        assert_eq!(enabled(" tracyd_capture=trace, "), [true, true, false]);
        assert_eq!(enabled("DEBUG"), [false, true, true]);
        assert_eq!(enabled("tracyd_capture,warn"), [true, false, false]);
    }
}

//! Decides whether and when to connect to a client, which installs its crash handler at that moment.

use std::time::Duration;
use std::{io, thread};

use nix::sys::signal::Signal;
use tracyd_common::options::ClientMode;
use tracyd_program::Target;

use crate::context::ClientContext;
use crate::process::{self, ClientThreads};
use crate::signals;

/// A client listens at about the start of `main`, where most programs set their signals.
const START_UP: Duration = Duration::from_millis(50);
const EXIT_CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// The decision whether to connect to a client.
pub enum Consent {
    /// The warning is to be shown once the connection has been made.
    Given {
        warning: Option<String>,
    },
    Withheld,
}

const HARMLESS: Consent = Consent::Given { warning: None };

/// Decides whether to connect. It may wait for the user's answer, or for the program's exit.
pub fn decide(context: &ClientContext, target: &dyn Target, is_stock: bool) -> Consent {
    let policy = context.policy;
    if !is_stock || process::has_preload(target) {
        return HARMLESS;
    }
    if policy.launched {
        thread::sleep(START_UP);
    }
    let withhold = |text: &str| {
        context.tell(target, text);
        Consent::Withheld
    };
    let danger = match danger(target) {
        Ok(Some(danger)) => danger,
        Ok(None) => return HARMLESS,
        Err(_) if policy.launched || policy.mode == ClientMode::On => return HARMLESS,
        Err(error) => {
            return withhold(&format!(
                "profiling without its zones, because tracyd cannot read which signals \
                 connecting would replace: {error}. `--client on` brings them"
            ));
        }
    };
    if policy.mode == ClientMode::On {
        let warning = Some(format!(
            "warning: while tracyd is connected, {danger}. Build it with TRACY_NO_CRASH_HANDLER, \
             or pass `--client off`"
        ));
        return Consent::Given { warning };
    }
    if policy.launched {
        return wait_for_exit(context, target, &danger);
    }
    let (name, pid) = (target.name(), target.pid());
    let question = format!("{name} ({pid}): once tracyd connects, {danger}. Connect?");
    if context.notices.ask(&question) == Some(true) {
        return HARMLESS;
    }
    withhold(&format!(
        "profiling without its zones, because once tracyd connects, {danger}. \
         `--client on` brings them. Building with TRACY_NO_CRASH_HANDLER ends the risk"
    ))
}

/// Describes what connecting would change for the program, if anything.
fn danger(target: &dyn Target) -> io::Result<Option<String>> {
    let Some(at_stake) = signals::at_stake(target)? else {
        return Ok(None);
    };
    let names = Vec::from_iter(at_stake.iter().copied().map(Signal::as_str)).join(" and ");
    let danger = if !at_stake.is_empty() {
        format!(
            "its Tracy client takes over {names}, which the program ignores or handles, and \
             aborts the program on such a signal"
        )
    } else if ClientThreads::of(target)?.samplers > 0 {
        "a crash would hang the program, since its Tracy client has a sampling thread".into()
    } else {
        return Ok(None);
    };
    Ok(signals::may_have_handler(target).then_some(danger))
}

/// Delays the connection until the program exits. The client keeps its events meanwhile, as it does
/// without tracyd, and waits for a server at the exit.
fn wait_for_exit(context: &ClientContext, target: &dyn Target, danger: &str) -> Consent {
    let is_exiting =
        || ClientThreads::of(target).is_ok_and(|it| it.symbol_workers + it.image_workers == 0);
    if !is_exiting() {
        context.tell(
            target,
            &format!(
                "its zones will come only if it exits within the session, because once tracyd \
                 connects, {danger}. `--client on` brings them at once. Building with \
                 TRACY_NO_CRASH_HANDLER ends the risk"
            ),
        );
    }
    while !is_exiting() {
        if !target.is_alive() || context.end().is_some() {
            return Consent::Withheld;
        }
        thread::sleep(EXIT_CHECK_INTERVAL);
    }
    HARMLESS
}

//! The variables through which `run` configures a program's Tracy client.

use crate::exit_helper::ExitHelper;

/// Returns what `run` adds to the program's environment. Clients wait for a server at their exit
/// only if there is an exit helper to release them.
pub fn environment(exit_helper: Option<&ExitHelper>) -> Vec<(&'static str, String)> {
    let mut switches = vec![
        "TRACY_ONLY_LOCALHOST",
        "TRACY_ONLY_IPV4",
        "TRACY_NO_SYS_TRACE",
        // Tracy 0.10 lacks the switch above.
        "TRACY_NO_SAMPLING",
        "TRACY_NO_SAMPLE_RETIREMENT",
        "TRACY_NO_SAMPLE_CACHE",
        "TRACY_NO_SAMPLE_BRANCH",
        "TRACY_NO_CONTEXT_SWITCH",
        "TRACY_NO_VSYNC_CAPTURE",
    ];
    switches.extend(exit_helper.map(|_| "TRACY_NO_EXIT"));
    let switches = switches.into_iter().map(|name| (name, "1".to_owned()));
    switches.chain(exit_helper.map(ExitHelper::mark)).collect()
}

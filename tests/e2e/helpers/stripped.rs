//! A stripped program whose debug information is in a separate file.

use std::path::PathBuf;

use tracyd_test_support::{Sandbox, Session, few_samples};

use super::profile::{Profile, optimized, passes_through, text, tracyd};

/// Builds a program whose hot function has this name. Every such build has the same build id.
pub fn named(function: &str) -> PathBuf {
    let flags = [&*format!("-DNAME={function}"), "-Wl,--build-id=0x7e57ab1e"];
    optimized("named.c").flags(&flags).build()
}

pub fn shell(sandbox: &Sandbox, script: &str) {
    sandbox.spawn("sh", &["-ec", script]).success();
}

/// Leaves the program as `named`, and its debug information in `debug/`.
pub fn strip(sandbox: &Sandbox) {
    sandbox.copy(&named("hidden"));
    shell(
        sandbox,
        "mkdir debug; objcopy --only-keep-debug named debug/named.debug; strip named",
    );
}

/// Runs the program to its end. Returns also what tracyd said.
pub fn run_named(
    sandbox: &Sandbox,
    options: &[&str],
    environment: &[(&str, &str)],
) -> (Profile, String) {
    let (tracyd, recording) = (tracyd(sandbox), sandbox.path("recording"));
    let mut command = tracyd.command(&["run", "-o", text(&recording)]);
    command
        .args(options)
        .arg("./named")
        .envs(environment.iter().copied());
    command
        .env("XDG_CACHE_HOME", sandbox.path("cache"))
        .env("NO_PROXY", "127.0.0.1");
    let session = Session::start(&mut command, recording);
    session.send_line("");
    (Profile::read(&tracyd, session.finish()), session.stderr())
}

pub fn assert_named(profile: &Profile, function: &str) {
    let count = profile.count(|stack| passes_through(stack, &["_start", "main", function]));
    assert!(count > few_samples(50), "{:?}", profile.stacks);
}

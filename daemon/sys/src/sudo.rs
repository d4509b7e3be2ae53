//! Recovers the environment and the limits that sudo replaced, for a program that is to run as the
//! user who typed it.
//!
//! sudo stays as an ancestor of its command, and `/proc` shows the environment that it was given.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::{env, fs, iter};

use nix::sys::stat::{Mode, umask};
use procfs::process::Process;

use crate::process::copy_limits;

/// Processes that come and go could otherwise make a loop of parents.
const MAX_ANCESTORS: usize = 256;

/// A process's environment variables, by name.
pub type Environment = BTreeMap<OsString, OsString>;

/// The call of sudo that this process descends from.
pub struct Invocation {
    /// The environment that the user's program would have had without sudo.
    pub environment: Environment,
    /// The user's process that ran sudo, unless sudo replaced it.
    caller: Option<Process>,
}

impl Invocation {
    /// Returns `None` unless the nearest sudo among the ancestors was run by `uid`.
    pub fn find(uid: u32) -> Option<Self> {
        let parent = |it: &Process| Process::new(it.stat().ok()?.ppid).ok();
        let line = iter::successors(Process::myself().ok(), parent);
        let mut line = Vec::from_iter(line.take(MAX_ANCESTORS));
        let index = 1 + line.iter().skip(1).position(is_sudo)?;
        let given = environment_of(&line[index - 1])?;
        (*given.get(OsStr::new("SUDO_UID"))? == *uid.to_string()).then_some(())?;
        let words = fs::read(format!("/proc/{}/cmdline", line[index].pid)).ok()?;
        let original = environment_of(&line[index])?;
        // With a terminal of its own, sudo is two processes.
        let caller = line.drain(index..).find(|it| !is_sudo(it));
        Some(Self {
            environment: restore(original, &given, &assignments(&words), env::vars_os()),
            caller: caller.filter(|it| it.status().is_ok_and(|it| it.ruid == uid)),
        })
    }

    /// Takes over the caller's limits and umask, which sudo changes by its own policy.
    pub fn restore_limits_and_umask(&self) {
        if let Some(caller) = &self.caller {
            copy_limits(caller.pid.cast_unsigned());
            if let Some(mask) = caller.status().ok().and_then(|it| it.umask) {
                umask(Mode::from_bits_truncate(mask));
            }
        }
    }
}

/// Whether sudo sets this variable to describe its own call.
pub fn is_its_own_variable(name: &OsStr) -> bool {
    ["UID", "GID", "USER", "COMMAND", "HOME", "TTY"]
        .iter()
        .any(|it| *name == *format!("SUDO_{it}"))
}

/// Any process can take the name, but only sudo runs as root with it.
fn is_sudo(process: &Process) -> bool {
    (process.status()).is_ok_and(|it| it.name == "sudo" && it.euid == 0)
}

fn environment_of(process: &Process) -> Option<Environment> {
    let bytes = fs::read(format!("/proc/{}/environ", process.pid)).ok()?;
    Some(assignments(&bytes))
}

/// Parses the words of the form `NAME=VALUE`, among words that each end in a NUL.
fn assignments(words: &[u8]) -> Environment {
    let pairs = words.split(|&byte| byte == 0).filter_map(|word| {
        let equals = word
            .iter()
            .position(|&byte| byte == b'=')
            .filter(|&it| it > 0)?;
        let [name, value] = [&word[..equals], &word[equals + 1..]].map(OsStr::from_bytes);
        Some((name.into(), value.into()))
    });
    pairs.collect()
}

/// Returns the user's `original` variables, with those that were set on purpose on the way here.
/// Those were `typed` on sudo's command line, or have changed since sudo had `given` them to its
/// command.
fn restore(
    mut original: Environment,
    given: &Environment,
    typed: &Environment,
    current: impl Iterator<Item = (OsString, OsString)>,
) -> Environment {
    for (name, value) in current.filter(|(name, _)| !is_its_own_variable(name)) {
        if typed.get(&name) == Some(&value) || given.get(&name) != Some(&value) {
            original.insert(name, value);
        }
    }
    original
}

//! Options that pass from a command, through the service, to a session.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// The sampling period of `stacks`. It is not round, so it stays out of phase with programs'
/// timers.
pub const SNAPSHOT_PERIOD_NS: u64 = 487_000;

/// The choice of whether to merge a program's own Tracy events.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ClientMode {
    /// Unless connecting would change how the program ends
    Auto,
    /// Always, also to clients that are not Tracy's own
    On,
    /// Never
    Off,
}

/// The places in which to look for debug files. They are passed on in full, since a worker has
/// neither its caller's environment nor its directory.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DebugOptions {
    pub directories: Vec<PathBuf>,
    pub debuginfod: Option<Servers>,
}

/// The debuginfod servers to ask, with the settings for asking and the cache for their files.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Servers {
    /// The words of `DEBUGINFOD_URLS`, including its `ima:` policies.
    pub urls: Vec<String>,
    pub cache: PathBuf,
    /// The time to connect, and then to begin the answer. This and the next two are 0 for no limit.
    pub timeout_s: u64,
    #[serde(default)]
    pub max_time_s: u64,
    #[serde(default)]
    pub max_bytes: u64,
    #[serde(default)]
    pub headers: Vec<(String, String)>,
}

impl Servers {
    /// Lists each server's address, and whether the user accepts only signed files from it.
    pub fn each(&self) -> impl Iterator<Item = (&str, bool)> {
        let mut needs_signature = false;
        self.urls.iter().filter_map(move |word| {
            let Some(policy) = word.strip_prefix("ima:") else {
                return Some((&**word, needs_signature));
            };
            needs_signature = policy == "enforcing";
            None
        })
    }
}

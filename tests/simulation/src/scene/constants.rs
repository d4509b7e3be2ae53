//! The start time and the source file that every scene has.

use std::sync::Arc;

use tracyd_recording::*;
use tracyd_tracy_server::Sources;

pub const SECOND: u64 = 1_000_000_000;

/// When the session starts. Viewers show times from here.
pub const START: Time = 1000 * SECOND;

pub const SOURCE_FILE: &str = "/src/game.cpp";

pub const SOURCE_TEXT: &str = "int main() {}\n";

pub fn sources() -> Sources {
    Arc::new(|path| (path == SOURCE_FILE).then(|| SOURCE_TEXT.into()))
}

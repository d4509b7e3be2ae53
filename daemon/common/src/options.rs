//! Options that pass from a command, through the service, to a session.

use std::path::PathBuf;
use std::str::FromStr;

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

/// A session takes this many values of `--zone-at`, since each is tried on every symbol.
pub const MAX_ZONE_PATTERNS: usize = 2000;

/// A value of `--zone-at`, which chooses calls to time.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum ZoneAt {
    /// The functions whose names match this pattern.
    Functions(String),
    /// The time from one USDT probe to another. Without `done`, `start` is the stem of both names.
    Usdt {
        provider: String,
        start: String,
        done: Option<String>,
    },
}

impl FromStr for ZoneAt {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = function_name(text)?;
        // A C++ namespace may be called `usdt` too.
        let Some(probes) = text.strip_prefix("usdt:").filter(|it| !it.starts_with(':')) else {
            return Ok(Self::Functions(text.into()));
        };
        let (provider, names) = probes.split_once(':').unwrap_or_default();
        // Documentation often writes a probe's `__` as a hyphen.
        let mut names = names.split(',').map(|name| name.trim().replace('-', "__"));
        match (names.next(), names.next(), names.next()) {
            (Some(start), done, None)
                if !start.is_empty()
                    && done
                        .as_ref()
                        .is_none_or(|it| !it.is_empty() && *it != start) =>
            {
                Ok(Self::Usdt {
                    provider: provider.into(),
                    start,
                    done,
                })
            }
            _ => Err("expected usdt:PROVIDER:START,DONE, such as \
                      usdt:postgresql:query__start,query__done"
                .into()),
        }
    }
}

impl TryFrom<String> for ZoneAt {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<ZoneAt> for String {
    fn from(zone_at: ZoneAt) -> Self {
        match zone_at {
            ZoneAt::Functions(pattern) => pattern,
            ZoneAt::Usdt {
                provider,
                start,
                done: Some(done),
            } => format!("usdt:{provider}:{start},{done}"),
            ZoneAt::Usdt {
                provider, start, ..
            } => format!("usdt:{provider}:{start}"),
        }
    }
}

/// The value of `--frame-at`, which says where a frame ends.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum FrameAt {
    /// At the present call of GLX, EGL or Vulkan.
    #[default]
    Auto,
    None,
    /// At each call of the function whose name matches this pattern.
    Function(String),
}

impl FromStr for FrameAt {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Ok(match function_name(text)? {
            text if text.eq_ignore_ascii_case("auto") => Self::Auto,
            text if text.eq_ignore_ascii_case("none") => Self::None,
            text => Self::Function(text.into()),
        })
    }
}

impl TryFrom<String> for FrameAt {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<FrameAt> for String {
    fn from(frame_at: FrameAt) -> Self {
        match frame_at {
            FrameAt::Auto => "auto".into(),
            FrameAt::None => "none".into(),
            FrameAt::Function(pattern) => pattern,
        }
    }
}

fn function_name(text: &str) -> Result<&str, String> {
    // The symbolizer cuts longer names, so nothing could match.
    const MAX_BYTES: usize = 4096;
    match text.trim() {
        "" => Err("expected the name of a function".into()),
        text if text.len() > MAX_BYTES => Err(format!("expected at most {MAX_BYTES} bytes")),
        text => Ok(text),
    }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_of_zone_at_has_one_form_however_it_is_typed() {
        for (typed, clean) in [
            (" physics::* ", "physics::*"),
            ("usdt::Parser::run", "usdt::Parser::run"),
            (
                "usdt:pg:query-start, query-done",
                "usdt:pg:query__start,query__done",
            ),
            ("usdt:pg:query", "usdt:pg:query"),
        ] {
            let value: ZoneAt = typed.parse().unwrap();
            assert_eq!(String::from(value.clone()), clean);
            assert_eq!(clean.parse(), Ok(value));
        }
        for text in [
            "",
            " ",
            "usdt:pg",
            "usdt:pg:a,",
            "usdt:pg:a,a",
            "usdt:pg:a,b,c",
        ] {
            assert!(text.parse::<ZoneAt>().is_err(), "{text}");
        }
    }
}

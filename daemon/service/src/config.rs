//! The service's configuration file.

use std::fs::File;
use std::io::Read;
use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use clap::ValueEnum;
use glob::Pattern;
use nix::sys::signal::Signal;
use nix::unistd::User;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use toml::{Spanned, Value};
use tracing::warn;
use tracyd_common::options::{ClientMode, FrameAt, MAX_ZONE_PATTERNS, ZoneAt};
use tracyd_common::units::{parse_address, parse_size};
use tracyd_control::otlp::ExportPolicy;
use tracyd_control::setting::{duration, scalar};
use tracyd_control::worker::SaveWhen;
use tracyd_control::{Job, MAX_RATE, MIN_BUDGET, Selected};

use crate::otlp_config::{Otlp, OtlpTable};

/// The service reads the file whole, so a larger one is refused.
const MAX_FILE_BYTES: u64 = 1 << 20;
const DEFAULT_CONFIG: &str = "/etc/tracyd/tracyd.toml";
/// The samples per second of a rule, and of one for the whole host.
const RULE_RATE: u32 = 199;
const HOST_RATE: u32 = 20;

/// The contents of the configuration file.
#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Config {
    #[serde(deserialize_with = "choice")]
    pub access: Access,
    pub limits: Limits,
    pub store: StoreLimits,
    pub metrics: Metrics,
    #[serde(rename = "otlp")]
    otlp_table: OtlpTable,
    /// It is set if the table or the environment names an endpoint.
    #[serde(skip)]
    pub otlp: Option<Otlp>,
    rule: Vec<Spanned<Rule>>,
}

/// The `[metrics]` table.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Metrics {
    #[serde(deserialize_with = "address")]
    pub listen: Option<SocketAddr>,
}

/// The users whom the service serves.
#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum)]
pub enum Access {
    /// Every user, to their own processes.
    #[default]
    User,
    /// Only root and the tracyd group.
    Group,
}

/// The limits on each user. Root's sessions are limited in memory only.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Limits {
    pub sessions: usize,
    #[serde(deserialize_with = "rate")]
    pub rate: u32,
    /// The memory of one worker. A worker that runs out ends, and is logged.
    #[serde(deserialize_with = "memory")]
    pub memory: u64,
    /// Whether users outside the tracyd group get probed functions and frames.
    pub uprobes: bool,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            sessions: 4,
            rate: 10_000,
            memory: 2 << 30,
            uprobes: true,
        }
    }
}

/// The limits on each of the two stores. Past either, old entries are removed and logged.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct StoreLimits {
    #[serde(deserialize_with = "budget")]
    pub max_size: u64,
    #[serde(deserialize_with = "duration")]
    pub max_age: Duration,
}

impl Default for StoreLimits {
    fn default() -> Self {
        Self {
            max_size: 1 << 30,
            max_age: Duration::from_secs(30 * 86400),
        }
    }
}

/// A `[[rule]]` of the file, which chooses processes and says what to do for them.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Rule {
    /// One session profiles every process and kernel thread.
    pub all: bool,
    #[serde(deserialize_with = "pattern")]
    pub exe: Option<Pattern>,
    #[serde(deserialize_with = "pattern")]
    pub name: Option<Pattern>,
    #[serde(deserialize_with = "pattern")]
    pub unit: Option<Pattern>,
    #[serde(deserialize_with = "pattern")]
    pub cgroup: Option<Pattern>,
    #[serde(deserialize_with = "user")]
    pub user: Option<u32>,
    pub crashes: bool,
    /// Deaths by these signals are kept too, besides those that dump core.
    #[serde(deserialize_with = "signals")]
    pub signals: Vec<i32>,
    pub profile: bool,
    #[serde(deserialize_with = "given_rate")]
    rate: Option<u32>,
    switches: Option<bool>,
    growth: Option<bool>,
    export: Option<bool>,
    #[serde(deserialize_with = "choice")]
    pub client: ClientMode,
    #[serde(deserialize_with = "one_or_more")]
    pub zone_at: Vec<ZoneAt>,
    pub frame_at: FrameAt,
    #[serde(deserialize_with = "budget")]
    pub buffer: u64,
    pub embed_source: bool,
    pub save_when: Option<SaveWhen>,
    #[serde(deserialize_with = "duration")]
    pub cool_down: Duration,
}

impl Default for Rule {
    fn default() -> Self {
        Self {
            all: false,
            exe: None,
            name: None,
            unit: None,
            cgroup: None,
            user: None,
            crashes: false,
            signals: Vec::new(),
            profile: false,
            rate: None,
            switches: None,
            growth: None,
            export: None,
            client: ClientMode::Off,
            zone_at: Vec::new(),
            frame_at: FrameAt::Auto,
            buffer: 32 << 20,
            embed_source: false,
            save_when: None,
            cool_down: Duration::from_secs(60),
        }
    }
}

impl Config {
    /// Reads the given file, or else the default one, and the environment. Without a file there are no rules.
    pub fn load(given: Option<&Path>) -> Result<Self> {
        let default = Some(Path::new(DEFAULT_CONFIG)).filter(|path| path.exists());
        let mut config = given
            .or(default)
            .map_or_else(|| Ok(Self::default()), Self::read)?;
        let environment = |name: &str| std::env::var(name).ok();
        config.otlp = match config
            .otlp_table
            .resolve(&environment, config.limits.memory)
        {
            // The variables may be meant for other programs, and must not keep crashes from being stored.
            Err(error) if !config.otlp_table.has_endpoint() => {
                warn!("no profiles are exported: {error:#}");
                None
            }
            otlp => otlp?,
        };
        Ok(config)
    }

    fn read(path: &Path) -> Result<Self> {
        let mut text = String::new();
        let read = File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_string(&mut text));
        read.with_context(|| format!("cannot read {} as UTF-8 text", path.display()))?;
        ensure!(
            text.len() as u64 <= MAX_FILE_BYTES,
            "{} is larger than 1 MiB",
            path.display()
        );
        Self::parse(&text).with_context(|| path.display().to_string())
    }

    fn parse(text: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}');
        let at = |offset, message: &str| mistake(text, offset, message);
        let config: Self = toml::from_str(text)
            .map_err(|error| at(error.span().map_or(0, |span| span.start), error.message()))?;
        for rule in &config.rule {
            if let Some(problem) = rule.get_ref().problem(&config.limits) {
                return Err(at(rule.span().start, problem));
            }
        }
        Ok(config)
    }

    pub fn rules(&self) -> impl Iterator<Item = &Rule> {
        self.rule.iter().map(Spanned::get_ref)
    }

    /// Says how a session of the rule exports, if it does. Processes that another rule exports, as one for
    /// the whole host does, would count twice. They are exported again only where the rule says so.
    pub fn export_policy(&self, rule: &Rule, is_exported: bool) -> Option<ExportPolicy> {
        let of_host = self.rules().find(|it| it.all && it.export != Some(false));
        let exports = rule
            .export
            .unwrap_or(!is_exported && of_host.is_none_or(|it| it == rule));
        Some(self.otlp.as_ref().filter(|_| exports)?.policy.clone())
    }
}

/// Names the line of a mistake. Only its key is shown if its value may be a secret: in the `[otlp]` table, and
/// wherever the line may have been meant for that table.
fn mistake(text: &str, offset: usize, message: &str) -> anyhow::Error {
    let number = text.bytes().take(offset).filter(|&it| it == b'\n').count();
    let lines = Vec::from_iter(text.lines().take(number + 1).map(str::trim));
    let line = lines.get(number).copied().unwrap_or_default();
    let table = lines.iter().rfind(|it| it.starts_with('['));
    let is_secret = table.unwrap_or(&line).contains("otlp")
        || message.starts_with("unknown field")
        || text.parse::<toml::Table>().is_err();
    let (line, message) = match line.split_once(['=', ':']) {
        _ if !is_secret || line.starts_with('[') => (line, message),
        parts => (
            parts.unwrap_or_default().0.trim(),
            message.split('"').next().unwrap_or_default(),
        ),
    };
    let line = String::from_iter(line.chars().take(100));
    match line.is_empty() {
        true => anyhow!("line {}: {message}", number + 1),
        false => anyhow!("line {}, `{line}`: {message}", number + 1),
    }
}

impl Rule {
    /// The settings of a session that the rule starts.
    pub fn job(&self, name: String) -> Job {
        Job {
            name,
            selection: if self.all {
                Selected::All
            } else {
                Selected::Rule
            },
            rate: self
                .rate
                .unwrap_or(if self.all { HOST_RATE } else { RULE_RATE }),
            duration_ns: None,
            buffer_bytes: self.buffer,
            max_file_bytes: 0,
            embed_source: self.embed_source,
            interpreter_frames: false,
            client: self.client,
            zone_at: self.zone_at.clone(),
            frame_at: self.frame_at.clone(),
            switches: self.switches.unwrap_or(!self.all),
            growth: self.growth.unwrap_or(!self.all),
            events: Vec::new(),
            heap: false,
            program_files: Vec::new(),
            background: true,
            has_exit_helper: false,
            debug: Default::default(),
            clock_error_ns: None,
            owner: None,
        }
    }

    fn problem(&self, limits: &Limits) -> Option<&'static str> {
        let selects = [&self.exe, &self.name, &self.unit, &self.cgroup]
            .iter()
            .any(|it| it.is_some())
            || self.user.is_some();
        let saves = self.save_when.as_ref();
        let has_client = self.client != ClientMode::Off;
        let problems = [
            (
                !self.crashes && !self.profile,
                "the rule does nothing; set `crashes = true` or `profile = true`",
            ),
            (
                self.profile && !selects && !self.all,
                "`profile` needs `exe`, `name`, `unit`, `cgroup` or `user` to choose processes, or `all = true`",
            ),
            (
                self.all && (selects || !self.profile),
                "`all` needs `profile = true`, and no other choice of processes",
            ),
            (
                self.all
                    && (has_client
                        || saves.is_some()
                        || !self.zone_at.is_empty()
                        || matches!(self.frame_at, FrameAt::Function(_))),
                "`all` has no zones or frames; give `client`, `zone_at`, `frame_at` and `save_when` to a rule for the program",
            ),
            (
                [self.switches, self.growth, self.export].contains(&Some(true)) && !self.profile,
                "`switches`, `growth` and `export` need `profile = true`",
            ),
            (
                !self.signals.is_empty() && !self.crashes,
                "`signals` needs `crashes = true`",
            ),
            (
                self.embed_source && !self.profile,
                "`embed_source` needs `profile = true`",
            ),
            (
                saves.is_some() && !self.profile,
                "`save_when` needs `profile = true`",
            ),
            (
                (!self.zone_at.is_empty() || self.frame_at != FrameAt::Auto) && !self.profile,
                "`zone_at` and `frame_at` need `profile = true`",
            ),
            (
                self.zone_at.len() > MAX_ZONE_PATTERNS,
                "`zone_at` has too many names; use patterns such as \"physics::*\"",
            ),
            (
                saves.is_some_and(|it| it.zone_over.is_some())
                    && !has_client
                    && self.zone_at.is_empty(),
                "`zone_over` needs the program's zones; set `zone_at`, or `client = \"on\"`",
            ),
            (
                saves.is_some_and(|it| it.frame_over.is_some())
                    && !has_client
                    && self.frame_at == FrameAt::None,
                "`frame_over` needs the program's frames; set `frame_at`, or `client = \"on\"`",
            ),
            (
                saves.is_some_and(|it| it.frame_over.is_none() && it.zone_over.is_none()),
                "`save_when` needs `frame_over` or `zone_over`",
            ),
            (
                self.profile && self.buffer > limits.memory / 2,
                "`buffer` may be at most half of `limits.memory`",
            ),
        ];
        problems
            .into_iter()
            .find_map(|(applies, problem)| applies.then_some(problem))
    }
}

fn size_from<'de, D: Deserializer<'de>>(input: D, least: u64) -> Result<u64, D::Error> {
    scalar(input, |text| {
        Some(parse_size(text)?)
            .filter(|&size| size >= least)
            .ok_or(format!("expected at least {}MiB", least >> 20))
    })
}

fn budget<'de, D: Deserializer<'de>>(input: D) -> Result<u64, D::Error> {
    size_from(input, MIN_BUDGET)
}

fn memory<'de, D: Deserializer<'de>>(input: D) -> Result<u64, D::Error> {
    size_from(input, 128 << 20)
}

fn rate<'de, D: Deserializer<'de>>(input: D) -> Result<u32, D::Error> {
    let valid = |text: &str| {
        text.parse()
            .ok()
            .filter(|rate| (1..=MAX_RATE).contains(rate))
    };
    scalar(input, |text| {
        valid(text).ok_or(format!("expected samples per second, from 1 to {MAX_RATE}"))
    })
}

fn given_rate<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u32>, D::Error> {
    rate(input).map(Some)
}

fn address<'de, D: Deserializer<'de>>(input: D) -> Result<Option<SocketAddr>, D::Error> {
    scalar(input, parse_address).map(Some)
}

fn choice<'de, D: Deserializer<'de>, T: ValueEnum>(input: D) -> Result<T, D::Error> {
    let names = || {
        T::value_variants()
            .iter()
            .filter_map(|it| Some(format!("{:?}", it.to_possible_value()?.get_name())))
    };
    scalar(input, |text| {
        T::from_str(text, true)
            .map_err(|_| format!("expected {}", names().collect::<Vec<_>>().join(" or ")))
    })
}

fn pattern<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Pattern>, D::Error> {
    scalar(input, Pattern::new).map(Some)
}

fn one_or_more<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<ZoneAt>, D::Error> {
    let values = match Value::deserialize(input)? {
        Value::Array(values) => values,
        value => vec![value],
    };
    let parse = |value: Value| {
        value
            .as_str()
            .ok_or("expected the name of a function, in quotes")?
            .parse()
    };
    values
        .into_iter()
        .map(parse)
        .collect::<Result<_, String>>()
        .map_err(D::Error::custom)
}

fn user<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u32>, D::Error> {
    let named = |name: &str| {
        User::from_name(name)
            .ok()
            .flatten()
            .map(|user| user.uid.as_raw())
    };
    scalar(input, |text| {
        text.parse()
            .ok()
            .or_else(|| named(text))
            .ok_or(format!("there is no user {text}"))
    })
    .map(Some)
}

fn signals<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<i32>, D::Error> {
    let parse = |text: &str| {
        let name = text.to_uppercase();
        let named = format!("SIG{}", name.strip_prefix("SIG").unwrap_or(&name))
            .parse::<Signal>()
            .map(|signal| signal as i32);
        let number = named
            .ok()
            .or(text.parse().ok())
            .filter(|number| (1..=64).contains(number));
        number.ok_or(format!("{text} is no signal; `kill -l` lists them"))
    };
    Vec::<Value>::deserialize(input)?
        .into_iter()
        .map(|value| scalar(value, parse).map_err(D::Error::custom))
        .collect()
}

#[cfg(test)]
mod tests {
    use tracyd_control::worker::Threshold;

    use super::*;

    const GAME: &str = "access = \"group\"\n\n[[rule]]\nexe = \"/opt/game/bin/*\"\ncrashes = true\nsignals = [\"SIGTERM\"]\n\
                        profile = true\nclient = \"on\"\nsave_when = { frame_over = \"50ms\" }\n\
                        zone_at = [\"Game::*\", \"usdt:game:load\"]\nframe_at = \"none\"\n";

    #[test]
    fn a_file_as_people_save_it_means_the_same() {
        let clean = Config::parse(GAME).unwrap();
        let rule = clean.rules().next().unwrap();
        assert_eq!(
            rule.save_when.as_ref().unwrap().frame_over,
            Some(Threshold(Duration::from_millis(50)))
        );
        let recased = GAME
            .replace("\"on\"", "\"On\"")
            .replace("SIGTERM", "term")
            .replace("50ms", "50 MS")
            .replace("none", "None")
            .replace("group", "GROUP");
        for text in [
            GAME.replace('\n', "\r\n"),
            format!("\u{feff}{GAME}"),
            recased,
        ] {
            let config = Config::parse(&text).unwrap();
            assert_eq!(
                (config.access, config.rules().next()),
                (Access::Group, Some(rule))
            );
        }
    }

    #[test]
    fn a_mistake_names_its_line_and_its_key() {
        for (from, to, words) in [
            ("crashes", "crash", ["line 5", "crash"]),
            ("\"on\"", "true", ["line 8", "client"]),
            ("50ms", "soon", ["line 9", "frame_over"]),
            ("SIGTERM", "SIGNAL", ["line 6", "signals"]),
            ("profile = true", "rate = 0", ["line 7", "rate"]),
            ("client = \"on\"", "", ["line 3", "client"]),
            ("usdt:game:load", "usdt:game", ["line 10", "zone_at"]),
            ("\"none\"", "\"\"", ["line 11", "frame_at"]),
            (
                "exe = \"/opt/game/bin/*\"",
                "user = \"no-such-user\"",
                ["line 4", "user"],
            ),
        ] {
            let error = Config::parse(&GAME.replace(from, to))
                .unwrap_err()
                .to_string();
            assert!(words.iter().all(|word| error.contains(word)), "{error}");
        }
    }

    #[test]
    fn a_mistake_in_the_otlp_table_shows_no_value() {
        for text in [
            "[otlp]\nheaders = { key = 'hunter2' }",
            "[otlp.headers]\nkey = 'hunter2'",
            "[otlp]\nattributes = 'hunter2'",
            "\u{feff}[otlp]\nattributes = 'hunter2'",
            "[otlp]\nAuthorization: Bearer hunter2",
            "[otlp]\nhunter2",
            "[limits]\n#[otlp]\nendpoint = 'https://x?key=hunter2'",
        ] {
            let error = Config::parse(text).unwrap_err().to_string();
            assert!(
                error.contains("line") && !error.contains("hunter2"),
                "{error}"
            );
        }
    }

    #[test]
    fn a_file_or_a_value_past_its_limits_is_refused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(MAX_FILE_BYTES + 1).unwrap();
        assert!(format!("{:#}", Config::read(file.path()).unwrap_err()).contains("1 MiB"));
        for (line, words) in [("rate = 25001", "25000"), ("memory = '127MiB'", "128MiB")] {
            let error = Config::parse(&format!("[limits]\n{line}")).unwrap_err();
            assert!(error.to_string().contains(words), "{error}");
        }
    }
}

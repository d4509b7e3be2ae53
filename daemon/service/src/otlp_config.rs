//! Reads where profiles are exported to, from the `[otlp]` table and OpenTelemetry's variables. The table wins.
//!
//! No message here repeats a value, since it may be a secret.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use http::{HeaderName, HeaderValue, Uri};
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use tracing::warn;
use tracyd_common::units::{parse_duration, parse_size};
use tracyd_control::otlp::{Backend, ExportPolicy};
use tracyd_control::setting::scalar;

/// The path of the protocol's present version, below a base URL.
const PATH: &str = "/v1development/profiles";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_TIME: Duration = Duration::from_secs(3600);
const MIN_REQUEST_BYTES: u64 = 16 << 10;
/// The protocol advises receivers to refuse more.
const MAX_REQUEST_BYTES: u64 = 64 << 20;
const MAX_FILE_BYTES: u64 = 1 << 20;

/// The `[otlp]` table.
#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct OtlpTable {
    endpoint: Option<String>,
    headers_file: Option<PathBuf>,
    certificate: Option<PathBuf>,
    client_certificate: Option<PathBuf>,
    client_key: Option<PathBuf>,
    compression: Option<String>,
    timeout: Option<Time>,
    interval: Option<Time>,
    queue: Option<Size>,
    max_request: Option<Size>,
    attributes: std::collections::BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug)]
struct Time(Duration);

#[derive(Clone, Copy, Debug)]
struct Size(u64);

impl<'de> Deserialize<'de> for Time {
    fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        scalar(input, parse_duration).map(Self)
    }
}

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        scalar(input, parse_size).map(Self)
    }
}

/// The settings of an export that is turned on.
#[derive(Debug)]
pub struct Otlp {
    pub policy: ExportPolicy,
    pub backend: Backend,
}

/// Gives the value of an environment variable.
pub type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

impl OtlpTable {
    pub fn has_endpoint(&self) -> bool {
        self.endpoint.is_some()
    }

    /// Returns `None` unless an endpoint is given.
    pub fn resolve(&self, environment: Environment, memory_limit: u64) -> Result<Option<Otlp>> {
        let variable = |name: &str| {
            environment(name)
                .map(|it| it.trim().to_owned())
                .filter(|it| !it.is_empty())
        };
        let option = |name: &str| {
            variable(&format!("OTEL_EXPORTER_OTLP_PROFILES_{name}"))
                .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
        };
        let is = |name: &str, value: &str| {
            variable(name).is_some_and(|it| it.eq_ignore_ascii_case(value))
        };
        let url = match &self.endpoint {
            Some(whole) if whole.trim_end_matches('/').ends_with("/profiles") => {
                Some(whole.clone())
            }
            Some(base) => Some(below(base.trim())),
            None => variable("OTEL_EXPORTER_OTLP_PROFILES_ENDPOINT")
                .or_else(|| variable("OTEL_EXPORTER_OTLP_ENDPOINT").map(|it| below(&it))),
        };
        let Some(url) = url
            .filter(|_| !is("OTEL_SDK_DISABLED", "true") && !is("OTEL_PROFILES_EXPORTER", "none"))
        else {
            return Ok(None);
        };
        check_url(&url)?;
        ensure!(
            self.endpoint.is_some()
                || option("PROTOCOL").is_none_or(|it| it.eq_ignore_ascii_case("http/protobuf")),
            "tracyd exports by HTTP and protobuf only; set OTEL_EXPORTER_OTLP_PROFILES_PROTOCOL to http/protobuf, and name the backend's HTTP port"
        );
        let headers = match &self.headers_file {
            Some(path) => {
                parse_header_lines(&read(path)?).with_context(|| path.display().to_string())?
            }
            None => parse_pairs(option("HEADERS")).context("OTEL_EXPORTER_OTLP_HEADERS")?,
        };
        let is_valid = |(name, value): &(String, String)| {
            HeaderName::try_from(name).is_ok() && HeaderValue::try_from(value).is_ok()
        };
        ensure!(
            headers.iter().all(is_valid),
            "a header for the OTLP backend has a character that HTTP does not allow"
        );
        let compresses = match self
            .compression
            .clone()
            .or_else(|| option("COMPRESSION"))
            .map(|it| it.to_lowercase())
            .as_deref()
        {
            None | Some("gzip") => true,
            Some("none") => false,
            Some(_) if self.compression.is_none() => {
                warn!(
                    "OTEL_EXPORTER_OTLP_COMPRESSION is ignored, since it is neither gzip nor none"
                );
                true
            }
            Some(_) => bail!("`otlp.compression` has to be \"gzip\" or \"none\""),
        };
        let timeout = match (self.timeout, option("TIMEOUT").map(|it| it.parse())) {
            (Some(Time(timeout)), _) => timeout,
            (None, None) => DEFAULT_TIMEOUT,
            (None, Some(Ok(0))) => MAX_TIME,
            (None, Some(Ok(milliseconds))) => Duration::from_millis(milliseconds),
            (None, Some(Err(_))) => {
                warn!(
                    "OTEL_EXPORTER_OTLP_TIMEOUT is ignored, since it is no number of milliseconds"
                );
                DEFAULT_TIMEOUT
            }
        };
        let file = |path: &Option<PathBuf>, name| {
            path.clone()
                .or_else(|| option(name).map(PathBuf::from))
                .map(|it| read(&it))
                .transpose()
        };
        let identity = match (
            file(&self.client_certificate, "CLIENT_CERTIFICATE")?,
            file(&self.client_key, "CLIENT_KEY")?,
        ) {
            (Some(certificate), Some(key)) => Some((certificate, key)),
            (None, None) => None,
            _ => bail!("the OTLP client's certificate and its key have to be given together"),
        };
        let mut attributes = parse_pairs(variable("OTEL_RESOURCE_ATTRIBUTES"))
            .inspect_err(|error| warn!("OTEL_RESOURCE_ATTRIBUTES is ignored, since {error}"))
            .unwrap_or_default();
        attributes.extend(variable("OTEL_SERVICE_NAME").map(|name| ("service.name".into(), name)));
        attributes.extend(self.attributes.clone());
        let policy = ExportPolicy {
            interval: self.interval.map_or(Duration::from_secs(10), |it| it.0),
            max_request_bytes: self.max_request.map_or(4 << 20, |it| it.0),
            attributes,
        };
        let backend = Backend {
            url,
            headers,
            timeout: timeout.min(MAX_TIME),
            compresses,
            certificate: file(&self.certificate, "CERTIFICATE")?,
            identity,
            queue_bytes: self.queue.map_or(32 << 20, |it| it.0),
        };
        ensure!(
            (Duration::from_secs(1)..=MAX_TIME).contains(&policy.interval),
            "`otlp.interval` has to be from 1s to 1h"
        );
        ensure!(
            (MIN_REQUEST_BYTES..=MAX_REQUEST_BYTES).contains(&policy.max_request_bytes),
            "`otlp.max_request` has to be from 16KiB to 64MiB"
        );
        ensure!(
            backend.queue_bytes <= memory_limit / 2,
            "`otlp.queue` may be at most half of `limits.memory`"
        );
        Ok(Some(Otlp { policy, backend }))
    }
}

/// Puts the protocol's path behind that of a base URL.
fn below(base: &str) -> String {
    let (base, query) = base.split_at(base.find('?').unwrap_or(base.len()));
    format!("{}{PATH}{query}", base.trim_end_matches('/'))
}

fn check_url(url: &str) -> Result<()> {
    let is_http = |it: &Uri| {
        it.scheme_str()
            .is_some_and(|it| ["http", "https"].contains(&&*it.to_lowercase()))
    };
    let uri = url.parse::<Uri>().ok().filter(is_http);
    let authority = uri
        .as_ref()
        .and_then(Uri::authority)
        .context("the OTLP endpoint has to be a URL such as https://collector.example:4318")?;
    ensure!(
        !authority.as_str().contains('@'),
        "the OTLP endpoint may not hold a password; give an Authorization header in `otlp.headers_file`"
    );
    Ok(())
}

fn read(path: &Path) -> Result<String> {
    let text = File::open(path).and_then(|file| io::read_to_string(file.take(MAX_FILE_BYTES + 1)));
    let text = text.with_context(|| format!("cannot read {} as UTF-8 text", path.display()))?;
    ensure!(
        text.len() as u64 <= MAX_FILE_BYTES,
        "{} is larger than 1 MiB",
        path.display()
    );
    Ok(text.trim_start_matches('\u{feff}').into())
}

/// Parses lines of `Name: value`.
fn parse_header_lines(text: &str) -> Result<Vec<(String, String)>> {
    let lines = text
        .lines()
        .map(str::trim)
        .zip(1..)
        .filter(|(line, _)| !line.is_empty() && !line.starts_with('#'));
    let parse = |(line, number): (&str, u32)| {
        let (name, value) = line
            .split_once(':')
            .ok_or_else(|| anyhow!("line {number} is not `Name: value`"))?;
        Ok((name.trim().into(), value.trim().into()))
    };
    lines.map(parse).collect()
}

/// Parses `key=value,key=value`, whose parts are percent-encoded.
fn parse_pairs(text: Option<String>) -> Result<Vec<(String, String)>> {
    let decode = |part: &str| {
        Some(
            percent_decode_str(part.trim())
                .decode_utf8()
                .ok()?
                .into_owned(),
        )
    };
    let parse = |pair: &str| {
        pair.split_once('=')
            .and_then(|(key, value)| decode(key).zip(decode(value)))
    };
    let pairs = text
        .iter()
        .flat_map(|it| it.split(','))
        .filter(|it| !it.trim().is_empty());
    pairs
        .map(parse)
        .collect::<Option<_>>()
        .context("it is not a list of `key=value` with commas between")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(table: &str, variables: &[(&str, &str)]) -> Result<Option<Otlp>> {
        let environment = |name: &str| {
            variables
                .iter()
                .find(|it| name.strip_prefix("OTEL_") == Some(it.0))
                .map(|it| it.1.to_owned())
        };
        toml::from_str::<OtlpTable>(table)
            .unwrap()
            .resolve(&environment, 2 << 30)
    }

    #[test]
    fn the_table_wins_over_the_signals_variable_and_that_over_the_general_one() {
        let variables = [
            ("EXPORTER_OTLP_ENDPOINT", "http://general/x/"),
            ("EXPORTER_OTLP_PROFILES_ENDPOINT", "http://own/p"),
        ];
        let url = |table, count| {
            resolve(table, &variables[..count])
                .unwrap()
                .map(|it| it.backend.url)
        };
        assert_eq!(url("", 0), None);
        assert_eq!(
            url("", 1).unwrap(),
            "http://general/x/v1development/profiles"
        );
        assert_eq!(url("", 2).unwrap(), "http://own/p");
        assert_eq!(
            url("endpoint = 'https://file?k=v'", 2).unwrap(),
            "https://file/v1development/profiles?k=v"
        );
        assert!(
            resolve("endpoint = 'https://file'", &[("SDK_DISABLED", "TRUE")])
                .unwrap()
                .is_none()
        );
    }

    #[test]
    fn headers_read_the_same_from_a_variable_and_from_a_file_as_people_save_it() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(
            &file,
            "\u{feff}# Ours.\r\nAuthorization: Bearer a=b\r\n\r\nX-Scope:1\r\n",
        )
        .unwrap();
        let table = format!("endpoint = 'http://x'\nheaders_file = {:?}", file.path());
        let variable = [(
            "EXPORTER_OTLP_HEADERS",
            "Authorization=Bearer%20a=b, X-Scope = 1",
        )];
        for otlp in [
            resolve(&table, &[]),
            resolve("endpoint = 'http://x'", &variable),
        ] {
            let expected = [("Authorization", "Bearer a=b"), ("X-Scope", "1")];
            assert_eq!(
                otlp.unwrap().unwrap().backend.headers,
                expected.map(|(name, value)| (name.into(), value.into()))
            );
        }
    }

    #[test]
    fn a_variable_that_makes_no_sense_leaves_the_default() {
        let variables = [
            ("EXPORTER_OTLP_TIMEOUT", "10s"),
            ("EXPORTER_OTLP_COMPRESSION", "zstd"),
            ("RESOURCE_ATTRIBUTES", "a=b,c"),
        ];
        let otlp = resolve("endpoint = 'http://x'", &variables)
            .unwrap()
            .unwrap();
        assert_eq!(otlp.backend.timeout, DEFAULT_TIMEOUT);
        assert!(otlp.backend.compresses && otlp.policy.attributes.is_empty());
    }

    #[test]
    fn no_refusal_repeats_a_secret() {
        for (name, value, cause) in [
            (
                "EXPORTER_OTLP_PROFILES_ENDPOINT",
                "https://me:hunter2@x",
                "password",
            ),
            ("EXPORTER_OTLP_PROFILES_ENDPOINT", "x:4318/hunter2", "URL"),
            ("EXPORTER_OTLP_HEADERS", "hunter2", "key=value"),
            (
                "EXPORTER_OTLP_HEADERS",
                "key=hunter2%0D%0AHost: y",
                "character",
            ),
            ("EXPORTER_OTLP_PROTOCOL", "grpc", "http/protobuf"),
        ] {
            let error = format!(
                "{:#}",
                resolve("", &[("EXPORTER_OTLP_ENDPOINT", "http://x"), (name, value)]).unwrap_err()
            );
            assert!(
                error.contains(cause) && !error.contains("hunter2"),
                "{error}"
            );
        }
    }
}

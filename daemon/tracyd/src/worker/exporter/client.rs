//! Sends one request over HTTP, and judges the answer as OTLP's specification says.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use tracyd_control::otlp::Backend;
use ureq::Agent;
use ureq::http::HeaderMap;
use ureq::tls::{Certificate, ClientCert, PrivateKey, RootCerts, TlsConfig};

use super::queue::Request;
use super::response;

const PROTOBUF: &str = "application/x-protobuf";
const RETRYABLE: [u16; 4] = [429, 502, 503, 504];
const MAX_RESPONSE_BYTES: u64 = 4 << 20;
const MAX_REMARK_CHARACTERS: usize = 300;
/// A word of a header's value is taken for a secret from this length on.
const MIN_SECRET_BYTES: usize = 4;

/// What came of one request.
pub enum Outcome {
    /// The request must not be sent again, whatever was rejected.
    Answered { rejected: u64, remark: String },
    Retry {
        reason: String,
        after: Option<Duration>,
        /// Whether the backend was reached and gave no answer, which may be due to this request.
        is_broken_off: bool,
    },
}

/// A client of one backend.
pub struct Client {
    pub backend: Backend,
    agent: Agent,
}

impl Client {
    pub fn new(backend: &Backend) -> Result<Self> {
        #[expect(deprecated, reason = "the default provider takes minutes to compile")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let roots = match &backend.certificate {
            Some(text) => RootCerts::new_with_certs(&for_ureq(
                &certificates(text).context("cannot use the backend's certificate")?,
            )),
            None => RootCerts::PlatformVerifier,
        };
        let identity = backend.identity.as_ref().map(|(chain, key)| {
            let chain = certificates(chain)?;
            // ureq panics at a key that rustls refuses. The parser's message might quote it.
            let parsed = PrivateKeyDer::from_pem_slice(key.as_bytes())
                .ok()
                .context("the key is not in PEM format, or has a password")?;
            CertifiedKey::from_der(chain.clone(), parsed, &provider)?;
            anyhow::Ok(ClientCert::new_with_certs(
                &for_ureq(&chain),
                PrivateKey::from_pem(key.as_bytes())?,
            ))
        });
        let tls = TlsConfig::builder()
            .root_certs(roots)
            .client_cert(
                identity
                    .transpose()
                    .context("cannot use the client's certificate and key")?,
            )
            .unversioned_rustls_crypto_provider(provider);
        let config = Agent::config_builder()
            .user_agent(concat!("tracyd/", env!("CARGO_PKG_VERSION")))
            .tls_config(tls.build())
            .timeout_global(Some(backend.timeout))
            .http_status_as_error(false)
            // A redirect would take the profiles and the headers to a host that nobody has configured.
            .max_redirects(0);
        Ok(Self {
            backend: backend.clone(),
            agent: config.build().into(),
        })
    }

    pub fn send(&self, request: &Request) -> Outcome {
        let encoding = request
            .is_compressed
            .then_some(("Content-Encoding", "gzip"));
        let headers = self
            .backend
            .headers
            .iter()
            .map(|(name, value)| (&**name, &**value))
            .chain(encoding);
        let post = self.agent.post(&self.backend.url).content_type(PROTOBUF);
        let mut answer = match headers
            .fold(post, |it, (name, value)| it.header(name, value))
            .send(&request.body[..])
        {
            Ok(answer) => answer,
            Err(error) => {
                return Outcome::Retry {
                    reason: self.for_log(&error.to_string()),
                    after: None,
                    is_broken_off: is_broken_off(&error),
                };
            }
        };
        let status = answer.status();
        if RETRYABLE.contains(&status.as_u16()) {
            return Outcome::Retry {
                reason: format!("HTTP {status}"),
                after: retry_after(answer.headers()),
                is_broken_off: false,
            };
        }
        let is_protobuf = answer.body().mime_type() == Some(PROTOBUF);
        let body = answer
            .body_mut()
            .with_config()
            .limit(MAX_RESPONSE_BYTES)
            .read_to_vec();
        let (rejected, remark) = match body {
            Err(ureq::Error::BodyExceedsLimit(_)) => (u64::MAX, "its answer is over 4 MiB".into()),
            Ok(body) if is_protobuf && status.is_success() => response::partial_success(&body),
            Ok(body) if is_protobuf => (
                u64::MAX,
                format!("HTTP {status} {}", response::status_message(&body)),
            ),
            _ if status.is_success() => (0, String::new()),
            _ => (u64::MAX, format!("HTTP {status}")),
        };
        let advice = match status.as_u16() {
            404 => {
                "; a collector needs a profiles pipeline and --feature-gates=service.profilesSupport"
            }
            413 => "; lower `otlp.max_request`",
            _ => "",
        };
        Outcome::Answered {
            rejected,
            remark: self.for_log(&remark) + advice,
        }
    }

    /// Cuts a text that the backend may have written, and takes out any secret that it repeats.
    fn for_log(&self, text: &str) -> String {
        let query = self.backend.url.split_once('?').map(|it| it.1);
        let values = self.backend.headers.iter().map(|it| &*it.1).chain(query);
        let secrets = values
            .flat_map(|it| it.split([' ', '=', '&', ',']))
            .filter(|it| it.len() >= MIN_SECRET_BYTES);
        let text = secrets.fold(text.trim().to_owned(), |text, secret| {
            text.replace(secret, "***")
        });
        text.chars().take(MAX_REMARK_CHARACTERS).collect()
    }
}

fn is_broken_off(error: &ureq::Error) -> bool {
    use std::io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    match error {
        ureq::Error::Io(error) => {
            matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof)
        }
        error => matches!(error, ureq::Error::Timeout(_)),
    }
}

fn certificates(pem: &str) -> Result<Vec<CertificateDer<'static>>> {
    let found = Vec::from_iter(CertificateDer::pem_slice_iter(pem.as_bytes()).flatten());
    ensure!(
        !found.is_empty(),
        "the file has no certificate in PEM format"
    );
    Ok(found)
}

fn for_ureq(certificates: &[CertificateDer]) -> Vec<Certificate<'static>> {
    certificates
        .iter()
        .map(|it| Certificate::from_der(it).to_owned())
        .collect()
}

/// The header has a number of seconds or a date.
fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get("Retry-After")?.to_str().ok()?.trim();
    let from_date = || {
        httpdate::parse_http_date(text)
            .ok()?
            .duration_since(SystemTime::now())
            .ok()
    };
    text.parse()
        .ok()
        .map(Duration::from_secs)
        .or_else(from_date)
}

//! Downloads debug files by build id, into a cache that belongs to the session's owner.

mod cache;

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use percent_encoding::percent_decode_str;
use tracyd_common::options::Servers;
use tracyd_symbolize::{Image, hex};
use tracyd_sys::fs::open_in_root;
use tracyd_sys::user::Owner;
use ureq::Agent;
use ureq::tls::{RootCerts, TlsConfig};

use self::cache::CacheEntry;

/// A larger download fails with a notice, so that a server cannot fill the disk.
const MAX_FILE_BYTES: u64 = 2 << 30;
/// A longer download fails with a notice, unless the user has set another limit. A server may
/// otherwise trickle for ever.
const MAX_TRANSFER: Duration = Duration::from_secs(600);
/// The end of a session waits this long for downloads. It then gives a notice, and leaves the rest
/// to `tracyd symbolize`.
const FINAL_TIMEOUT: Duration = Duration::from_secs(10);
/// The pauses before a server that has failed a request gets it again.
const RETRY_PAUSES: [Duration; 2] = [Duration::from_millis(100), Duration::from_millis(500)];
/// Longer limits count as none, since a deadline so far away overflows.
const MAX_LIMIT_S: u64 = u32::MAX as u64;
const CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// A client of the user's debuginfod servers.
pub struct Debuginfod {
    servers: Servers,
    owner: Owner,
    agent: Agent,
    deadline: OnceLock<Instant>,
}

/// A file on its way, and its size if that is known.
type Answer = (Box<dyn Read>, Option<u64>);

impl Debuginfod {
    pub fn new(servers: Servers, owner: Owner) -> Self {
        let limit = |seconds| {
            (1..MAX_LIMIT_S)
                .contains(&seconds)
                .then(|| Duration::from_secs(seconds))
        };
        let timeout = limit(servers.timeout_s);
        #[expect(deprecated, reason = "the default provider takes minutes to compile")]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into());
        let config = Agent::config_builder()
            .user_agent(concat!("tracyd/", env!("CARGO_PKG_VERSION")))
            .tls_config(tls.build())
            .timeout_resolve(timeout)
            .timeout_connect(timeout)
            .timeout_recv_response(timeout)
            .timeout_recv_body(limit(servers.max_time_s).or(Some(MAX_TRANSFER)));
        Self {
            servers,
            owner,
            agent: config.build().into(),
            deadline: OnceLock::new(),
        }
    }

    pub fn hurry(&self) {
        self.deadline.get_or_init(|| Instant::now() + FINAL_TIMEOUT);
    }

    /// Finds a debug file in the cache or downloads it. The transfer has a thread of its own, since
    /// a read from a server cannot be cancelled.
    pub fn debug_file(self: &Arc<Self>, build_id: &[u8]) -> io::Result<Option<File>> {
        let (client, build_id) = (self.clone(), build_id.to_vec());
        let (sender, outcome) = mpsc::channel();
        thread::Builder::new()
            .name("debuginfod".into())
            .spawn(move || {
                let fetched = client.owner.with_own_rights(|| {
                    (client.fetch(&build_id)).map_err(|it| io::Error::other(format!("{it:#}")))
                });
                let _ = sender.send(fetched);
            })?;
        loop {
            match outcome.recv_timeout(CHECK_INTERVAL) {
                Ok(outcome) => return outcome,
                Err(RecvTimeoutError::Timeout)
                    if self.deadline.get().is_none_or(|it| Instant::now() < *it) => {}
                Err(_) => {
                    return Err(io::Error::other(
                        "debuginfod was not done in time; `tracyd symbolize` waits for it",
                    ));
                }
            }
        }
    }

    fn fetch(&self, build_id: &[u8]) -> Result<Option<File>> {
        let entry = CacheEntry::new(&self.servers.cache, build_id);
        let cached = entry.open();
        if cached.is_some() || entry.was_missed_lately(None) {
            return Ok(cached);
        }
        let (mut failure, mut missed) = (None, Vec::new());
        let servers = self.servers.each();
        for (url, needs_signature) in servers.filter(|it| !entry.was_missed_lately(Some(it.0))) {
            // No signature is checked here, so clients that do check must not find this file.
            match self.download(url, build_id, &entry, !needs_signature) {
                Ok(Some(file)) => return Ok(Some(file)),
                Ok(None) => missed.push(url),
                Err(error) => failure = Some(error.context(format!("debuginfod at {url} failed"))),
            }
        }
        let Some(error) = failure else {
            return self.in_cache(entry.remember_miss(None)).map(|()| None);
        };
        // The server that failed is asked again next time, but the others need not hear the id again.
        for url in missed {
            self.in_cache(entry.remember_miss(Some(url)))?;
        }
        Err(error)
    }

    fn download(
        &self,
        url: &str,
        build_id: &[u8],
        entry: &CacheEntry,
        is_shared: bool,
    ) -> Result<Option<File>> {
        let url = format!(
            "{}/buildid/{}/debuginfo",
            url.trim_end_matches('/'),
            hex(build_id)
        );
        let answer = match url.strip_prefix("file://") {
            Some(path) => open_local(path)?,
            None if url.contains("://") => self.request(&url)?,
            None => self.request(&format!("http://{url}"))?,
        };
        let Some((body, size)) = answer else {
            return Ok(None);
        };
        let (size, most) = (size.unwrap_or(0), self.max_bytes());
        ensure!(
            size <= most,
            "its file of {size} bytes is over the limit of {most}"
        );
        let mut file = self.in_cache(entry.new_file(size))?;
        let copied = io::copy(&mut body.take(most + 1), &mut file)?;
        ensure!(copied <= most, "its file is over the limit of {most} bytes");
        let sent = Image::open(file.reopen()?)?.stated_build_id();
        ensure!(
            sent.as_deref() == Some(build_id),
            "its file is from another build"
        );
        self.in_cache(entry.keep(file, is_shared)).map(Some)
    }

    fn request(&self, url: &str) -> Result<Option<Answer>> {
        const NOT_FOUND: u16 = 404;
        const TOO_LARGE: u16 = 406;
        let (most, mut pauses) = (self.max_bytes(), RETRY_PAUSES.into_iter());
        loop {
            let request = self.agent.get(url).header("X-DEBUGINFOD-MAXSIZE", most);
            let headers = self.servers.headers.iter();
            let error = match headers
                .fold(request, |it, (name, value)| it.header(name, value))
                .call()
            {
                Ok(response) => {
                    let size = response.body().content_length();
                    return Ok(Some((Box::new(response.into_body().into_reader()), size)));
                }
                Err(ureq::Error::StatusCode(NOT_FOUND)) => return Ok(None),
                Err(ureq::Error::StatusCode(TOO_LARGE)) => {
                    bail!("its file is over the limit of {most} bytes")
                }
                Err(error) => error,
            };
            match (&error, pauses.next()) {
                (ureq::Error::StatusCode(429 | 500..), Some(pause)) => thread::sleep(pause),
                _ => return Err(error.into()),
            }
        }
    }

    fn max_bytes(&self) -> u64 {
        match self.servers.max_bytes {
            0 => MAX_FILE_BYTES,
            asked => asked.min(MAX_FILE_BYTES),
        }
    }

    fn in_cache<T>(&self, outcome: io::Result<T>) -> Result<T> {
        let cache = self.servers.cache.display();
        outcome.with_context(|| format!("cannot write to {cache}; set DEBUGINFOD_CACHE_PATH"))
    }
}

/// `path` is what follows `file://`.
fn open_local(path: &str) -> Result<Option<Answer>> {
    let path = percent_decode_str(path.strip_prefix("localhost").unwrap_or(path)).decode_utf8()?;
    match open_in_root(&File::open("/")?, Path::new(&*path)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error.into()),
        Ok(file) => {
            let size = file.metadata()?.len();
            Ok(Some((Box::new(file), Some(size))))
        }
    }
}

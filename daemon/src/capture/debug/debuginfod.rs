//! Downloads debug files by build id, into a cache that belongs to the session's owner.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use foldhash::HashMap;
use tracyd_symbolize::{Image, hex};
use ureq::Agent;
use ureq::tls::{RootCerts, TlsConfig};

use super::Servers;
use crate::owner::Owner;

const MAX_FILE_BYTES: u64 = 2 << 30;
/// Past this, the oldest files leave the cache.
const MAX_CACHE_BYTES: u64 = 4 << 30;
const LONGEST_TRANSFER: Duration = Duration::from_secs(600);
/// How long the end of a session waits for downloads.
const FINAL_PATIENCE: Duration = Duration::from_secs(10);
/// How long a server that did not answer is left alone.
const REST: Duration = Duration::from_secs(60);
const CHECK_INTERVAL: Duration = Duration::from_millis(100);

pub struct Debuginfod {
    servers: Servers,
    owner: Owner,
    agent: Agent,
    failed_at: Mutex<HashMap<String, Instant>>,
    deadline: OnceLock<Instant>,
}

impl Debuginfod {
    pub fn new(servers: Servers, owner: Owner) -> Self {
        let timeout = Some(Duration::from_secs(servers.timeout_s.into()));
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
            .timeout_recv_body(Some(LONGEST_TRANSFER));
        Self {
            servers,
            owner,
            agent: config.build().into(),
            failed_at: Mutex::default(),
            deadline: OnceLock::new(),
        }
    }

    pub fn hurry(&self) {
        self.deadline
            .get_or_init(|| Instant::now() + FINAL_PATIENCE);
    }

    /// The transfer has a thread of its own, since a read from a server cannot be called off.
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
        let path = self.servers.cache.join(hex(build_id));
        if let Ok(file) = File::open(&path) {
            return Ok(Some(file));
        }
        let mut outcome = Ok(None);
        for url in self.servers.urls.iter().filter(|url| !self.is_resting(url)) {
            match self.download(url, build_id, &path) {
                Ok(Some(file)) => return Ok(Some(file)),
                Ok(None) => {}
                Err(error) => outcome = Err(error.context(format!("debuginfod at {url} failed"))),
            }
        }
        outcome
    }

    fn is_resting(&self, url: &str) -> bool {
        (self.failed_at.lock().unwrap().get(url)).is_some_and(|time| time.elapsed() < REST)
    }

    fn download(&self, url: &str, build_id: &[u8], path: &Path) -> Result<Option<File>> {
        let base = url.trim_end_matches('/');
        let request = (self.agent).get(format!("{base}/buildid/{}/debuginfo", hex(build_id)));
        let mut body = match request.call() {
            Ok(response) => response.into_body(),
            Err(ureq::Error::StatusCode(404)) => return Ok(None),
            Err(error) => {
                self.failed_at
                    .lock()
                    .unwrap()
                    .insert(url.into(), Instant::now());
                return Err(error.into());
            }
        };
        let size = body.content_length().unwrap_or(0);
        ensure!(
            size <= MAX_FILE_BYTES,
            "its file of {size} bytes is over the limit of {MAX_FILE_BYTES}"
        );
        let cache = &self.servers.cache;
        let create = || {
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(cache)?;
            make_room(cache, size)?;
            tempfile::NamedTempFile::new_in(cache)
        };
        let mut file = create()
            .with_context(|| format!("cannot write to {}; set XDG_CACHE_HOME", cache.display()))?;
        io::copy(
            &mut body.with_config().limit(MAX_FILE_BYTES).reader(),
            &mut file,
        )?;
        let sent = Image::open(file.reopen()?)?.stated_build_id();
        ensure!(
            sent.as_deref() == Some(build_id),
            "its file is from another build"
        );
        let file = file.persist(path)?;
        // Its size may not have been stated, and others may have come meanwhile.
        make_room(cache, 0)?;
        Ok(Some(file))
    }
}

fn make_room(cache: &Path, mut total: u64) -> io::Result<()> {
    let entries = fs::read_dir(cache)?.filter_map(|entry| {
        let (path, metadata) = entry.and_then(|it| Ok((it.path(), it.metadata()?))).ok()?;
        Some((metadata.modified().ok()?, metadata.len(), path))
    });
    let mut entries: Vec<_> = entries.collect();
    entries.sort_unstable();
    for (_, size, path) in entries.into_iter().rev() {
        total = total.saturating_add(size);
        if total > MAX_CACHE_BYTES
            && let Err(error) = fs::remove_file(path)
            && error.kind() != ErrorKind::NotFound
        {
            return Err(error);
        }
    }
    Ok(())
}

#[cfg(test)]
mod limits {
    use super::*;

    #[test]
    fn the_oldest_file_makes_room_in_the_cache() {
        let cache = tempfile::tempdir().unwrap();
        for (name, second) in [("old", 1), ("new", 2)] {
            let file = File::create(cache.path().join(name)).unwrap();
            file.set_len(MAX_CACHE_BYTES / 2 + 1).unwrap();
            file.set_modified(std::time::UNIX_EPOCH + Duration::from_secs(second))
                .unwrap();
        }
        make_room(cache.path(), 0).unwrap();
        assert_eq!(
            ["old", "new"].map(|it| cache.path().join(it).exists()),
            [false, true]
        );
    }
}

//! Starts the viewers' server, for a live session or for a replay.

use std::fs::Metadata;
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result};
use tracing::debug;
use tracyd_common::notifier::Notifier;
use tracyd_recording::Recording;
use tracyd_sys::user::Owner;

/// A test of whether a user may view a session.
pub type Audience = Arc<dyn Fn(u32) -> bool + Send + Sync>;

pub fn root_and(owner: &Owner) -> Audience {
    let owner = owner.uid();
    Arc::new(move |uid| uid == 0 || uid == owner)
}

/// Starts the server. Viewers get what `read_source` gives for a path, unless the file is newer
/// than the session.
pub fn serve_viewers(
    listener: TcpListener,
    recording: &Recording,
    read_source: impl Fn(&str) -> Option<(Vec<u8>, Metadata)> + Send + Sync + 'static,
    audience: Audience,
    notices: Arc<dyn Notifier>,
    awaited_clients: Arc<AtomicUsize>,
) -> Result<tracyd_tracy_server::Server> {
    let start = UNIX_EPOCH + Duration::from_nanos(recording.info().start_unix_ns);
    let options = tracyd_tracy_server::Options {
        allows: Arc::new(move |uid| {
            let is_allowed = audience(uid);
            debug!(is_allowed, "user {uid} connects a viewer");
            is_allowed
        }),
        sources: Arc::new(move |path| {
            let (text, metadata) = read_source(path)?;
            (metadata.modified().ok()? <= start).then_some(text)
        }),
        notify: Arc::new(move |text| notices.tell(text)),
        announce: true,
        awaited_clients,
    };
    tracyd_tracy_server::Server::start(listener, recording.clone(), options)
        .context("cannot serve viewers")
}

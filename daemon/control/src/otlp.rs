//! The settings and the counts of the export of profiles over OTLP.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// What a session needs to know to make its requests. It holds no secret.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ExportPolicy {
    pub interval: Duration,
    /// The size of a request before compression.
    pub max_request_bytes: u64,
    /// Each resource gets these attributes, in the place of any of its own with the same key.
    pub attributes: Vec<(String, String)>,
}

/// Where and how the exporter sends. Only the service and the exporter may hold this.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Backend {
    pub url: String,
    pub headers: Vec<(String, String)>,
    pub timeout: Duration,
    pub compresses: bool,
    /// The PEM text of the certificates to trust, in the place of the system's.
    pub certificate: Option<String>,
    /// The PEM texts of the client's certificate and of its key.
    pub identity: Option<(String, String)>,
    pub queue_bytes: u64,
}

/// Any part may be a secret, even the URL's query.
impl fmt::Debug for Backend {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_struct("Backend").finish_non_exhaustive()
    }
}

/// What has become of the profiles that the exporter was given, and what it holds now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ExportCounts {
    pub delivered: u64,
    /// The backend has turned these down for good.
    pub rejected: u64,
    /// These made room in the queue, or were in it when the exporter ended.
    pub dropped: u64,
    /// This counts requests, and not profiles.
    pub retries: u64,
    pub queued: u64,
    pub queued_bytes: u64,
}

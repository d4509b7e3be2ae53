//! Sends a worker's notices to the service's log.

use tracing::debug;
use tracyd_common::notifier::Notifier;
use tracyd_control::worker::WorkerEvent;
use tracyd_sys::ipc::Sender;

/// The notifier of a worker that has no caller to tell.
pub struct ToService(pub Sender);

impl Notifier for ToService {
    fn tell(&self, text: &str) {
        if let Err(error) = self.0.send(&WorkerEvent::Notice { text: text.into() }) {
            debug!("cannot pass a notice to the service ({error}): {text}");
        }
    }

    fn ask(&self, _question: &str) -> Option<bool> {
        None
    }
}

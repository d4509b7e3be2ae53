//! Sends a worker's notices to the service's log.

use tracyd_common::notifier::Notifier;
use tracyd_control::worker::WorkerEvent;
use tracyd_sys::ipc::Sender;

/// For a session that nobody watches.
pub struct ToService(pub Sender);

impl Notifier for ToService {
    fn tell(&self, text: &str) {
        let _ = self.0.send(&WorkerEvent::Notice { text: text.into() });
    }

    fn ask(&self, _question: &str) -> Option<bool> {
        None
    }
}

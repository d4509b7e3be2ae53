//! How a session reaches its user.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

const MAX_RATIONED_NOTICES: u64 = 20;

/// A receiver of notices and questions for the user, such as a terminal or the service's log.
pub trait Notifier: Send + Sync {
    /// Shows one line. It may hold a program's own text, unescaped.
    fn tell(&self, text: &str);

    /// Asks for a yes or a no. Returns `None` when there is no terminal to ask on.
    fn ask(&self, question: &str) -> Option<bool>;
}

/// Passes on only the first notices. In a profile of the host, any user's programs could fill the log.
pub struct RationedNotifier {
    inner: Arc<dyn Notifier>,
    told: AtomicU64,
}

impl RationedNotifier {
    pub fn new(inner: Arc<dyn Notifier>) -> Self {
        Self {
            inner,
            told: 0.into(),
        }
    }
}

impl Notifier for RationedNotifier {
    fn tell(&self, text: &str) {
        match self.told.fetch_add(1, Ordering::Relaxed) {
            ..MAX_RATIONED_NOTICES => self.inner.tell(text),
            MAX_RATIONED_NOTICES => self.inner.tell(
                "further notices are only in the recording, where `tracyd report` lists them",
            ),
            _ => {}
        }
    }

    fn ask(&self, question: &str) -> Option<bool> {
        self.inner.ask(question)
    }
}

//! How a session reaches its user.

/// A receiver of notices and questions for the user, such as a terminal or the service's log.
pub trait Notifier: Send + Sync {
    /// Shows one line. It may hold a program's own text, unescaped.
    fn tell(&self, text: &str);

    /// Asks for a yes or a no. Returns `None` when there is no terminal to ask on.
    fn ask(&self, question: &str) -> Option<bool>;
}

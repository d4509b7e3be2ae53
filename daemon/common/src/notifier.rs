//! The way from a session to its user.

/// The way to the user.
pub trait Notifier: Send + Sync {
    /// Shows one line. It may hold a program's own text, unescaped.
    fn tell(&self, text: &str);

    /// Asks for a yes or a no. `None` when there is no terminal to ask on.
    fn ask(&self, question: &str) -> Option<bool>;
}

//! Messages and questions, on standard error.

use std::io::{self, IsTerminal, Write};

use tracyd_report::printable;

use crate::client::Notices;

/// Prints one line. A closed terminal must not end a recording, so failure is ignored.
pub fn say(text: &str) {
    print(&format!("tracyd: {}\n", printable(text)));
}

/// Prints text that is already safe for a terminal, in one write.
pub fn print(text: &str) {
    let _ = io::stderr().write_all(text.as_bytes());
}

/// `None` without a terminal.
pub fn ask(question: &str) -> Option<bool> {
    if !(io::stdin().is_terminal() && io::stderr().is_terminal()) {
        return None;
    }
    print(&format!("tracyd: {} [y/N] ", printable(question)));
    let mut answer = String::new();
    io::stdin().read_line(&mut answer).ok()?;
    Some(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
}

pub struct Terminal;

impl Notices for Terminal {
    fn tell(&self, text: &str) {
        say(text);
    }

    fn ask(&self, question: &str) -> Option<bool> {
        ask(question)
    }
}

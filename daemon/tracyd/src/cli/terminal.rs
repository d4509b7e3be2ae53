//! Messages and questions, on standard error.

use std::env;
use std::io::{self, IsTerminal, Write};

use nix::sys::termios::{LocalFlags, tcgetattr};
use nix::unistd::{getpgrp, tcgetpgrp};
use rustix::termios::tcgetwinsize;
use tracyd_common::notifier::Notifier;
use tracyd_common::text::printable;

/// Prints one line. A closed terminal must not end a recording, so failure is ignored.
pub fn say(text: &str) {
    print(&format!("tracyd: {}\n", printable(text)));
}

/// Prints text that is already safe for a terminal, in one write.
pub fn print(text: &str) {
    let _ = io::stderr().write_all(text.as_bytes());
}

/// Asks for a yes or a no. Returns `None` without a terminal.
pub fn ask(question: &str) -> Option<bool> {
    if !(io::stdin().is_terminal() && io::stderr().is_terminal()) {
        return None;
    }
    print(&format!("tracyd: {} [y/N] ", printable(question)));
    let mut answer = String::new();
    io::stdin().read_line(&mut answer).ok()?;
    Some(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
}

pub fn has_color(stream: &impl IsTerminal) -> bool {
    is_capable(stream) && env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}

fn is_capable(stream: &impl IsTerminal) -> bool {
    stream.is_terminal() && env::var_os("TERM").is_some_and(|name| name != "dumb")
}

/// Returns the terminal's rows and columns, if transient text may be drawn on it now. It may not
/// from the background, or while a program that reads single keys, such as a pager, has the screen.
pub fn free_screen() -> Option<(u16, u16)> {
    let stderr = io::stderr();
    let is_free = is_capable(&stderr)
        && tcgetpgrp(&stderr) == Ok(getpgrp())
        && tcgetattr(&stderr).is_ok_and(|it| it.local_flags.contains(LocalFlags::ICANON));
    let size = tcgetwinsize(&stderr).ok().map(|it| (it.ws_row, it.ws_col));
    size.filter(|&(rows, columns)| is_free && rows > 2 && columns > 0)
}

/// The notifier that uses this process's terminal.
pub struct Terminal;

impl Notifier for Terminal {
    fn tell(&self, text: &str) {
        say(text);
    }

    fn ask(&self, question: &str) -> Option<bool> {
        ask(question)
    }
}

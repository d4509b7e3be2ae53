//! The text of one logged event, made safe for a terminal and for the journal.

use std::fmt::{self, Write};

use tracing::Event;
use tracing::field::{Field, Visit};
use tracyd_common::text::printable;

/// A user chooses the length of many values, so longer ones are cut.
const MAX_VALUE_CHARS: usize = 4096;

/// An event's values. None holds a newline, so none can add a line or a journal field.
pub struct LogEntry {
    /// The message, followed by the ordinary fields as `name=value`.
    pub message: String,
    pub journal_fields: Vec<(&'static str, String)>,
}

#[derive(Default)]
struct Collector {
    message: String,
    fields: String,
    journal_fields: Vec<(&'static str, String)>,
}

impl LogEntry {
    pub fn of(event: &Event) -> Self {
        let mut collector = Collector::default();
        event.record(&mut collector);
        Self {
            message: escape(&(collector.message + &collector.fields)),
            journal_fields: collector.journal_fields,
        }
    }
}

impl Visit for Collector {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.record_debug(field, &format_args!("{value}"));
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        match field.name() {
            "message" => self.message = format!("{value:?}"),
            name if name.starts_with(char::is_uppercase) => {
                self.journal_fields
                    .push((name, escape(&format!("{value:?}"))));
            }
            name => _ = write!(self.fields, " {name}={value:?}"),
        }
    }
}

fn escape(text: &str) -> String {
    printable(text).chars().take(MAX_VALUE_CHARS).collect()
}

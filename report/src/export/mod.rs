//! A recording in the formats of other tools.

mod entry;
mod firefox;
mod flame;
mod folded;
mod html;
mod longest_zones;
mod otlp;
mod perfetto;
mod pprof;
mod protobuf;
mod zone_labels;

use std::io::{self, BufWriter, Write};

use flate2::Compression;
use flate2::write::GzEncoder;

use self::folded::Folded;
pub use self::html::{HtmlPage, RunTree};
pub use self::otlp::{OtlpWindow, OtlpWindows};
use self::pprof::Pprof;
use crate::{NoMatch, Scope, Weight};

/// A format that a recording can be exported to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Folded,
    Svg,
    Pprof,
    Otlp,
    Perfetto,
    Html,
    Firefox,
    /// The same, compressed.
    FirefoxGzip,
}

/// An export that can no longer be refused, so its file may now be replaced.
pub struct Export<'a> {
    scope: &'a Scope<'a>,
    content: Content,
}

/// What an export holds until it is written. A profile takes memory for each distinct stack, but a
/// timeline is read while it is written.
enum Content {
    Folded(Folded),
    Svg(Folded),
    Pprof(Pprof),
    Otlp(OtlpWindow),
    Perfetto,
    Html(HtmlPage),
    Firefox { is_compressed: bool },
}

impl<'a> Export<'a> {
    pub fn new(scope: &'a Scope<'a>, format: Format) -> Result<Self, NoMatch> {
        let content = match format {
            Format::Folded => Content::Folded(Folded::of(scope)),
            Format::Svg => Content::Svg(Folded::of(scope)),
            Format::Pprof => Content::Pprof(Pprof::of(scope)),
            Format::Otlp => Content::Otlp(OtlpWindow::of(scope)),
            Format::Perfetto => Content::Perfetto,
            Format::Html => Content::Html(HtmlPage::of(scope)),
            Format::Firefox | Format::FirefoxGzip => Content::Firefox {
                is_compressed: format == Format::FirefoxGzip,
            },
        };
        if matches!(&content, Content::Svg(folded) if folded.lines.is_empty()) {
            return Err(NoMatch(match scope.filter.weight {
                Weight::OffCpu => {
                    "there are no waits to draw; widen the filters, or drop --off-cpu".into()
                }
                Weight::Cpu => {
                    "there are no samples to draw; widen the filters, or try --off-cpu".into()
                }
                ref weight => format!(
                    "there is nothing to draw: {} is 0 within the filters",
                    weight.title().to_lowercase()
                ),
            }));
        }
        Ok(Self { scope, content })
    }

    /// Makes many small writes, so `out` should be buffered.
    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        match &self.content {
            Content::Folded(folded) => folded.write(out),
            Content::Svg(folded) => flame::write(self.scope, folded, out),
            Content::Pprof(profile) => profile.write(self.scope, out),
            Content::Otlp(window) => window.write(self.scope.recording, out),
            Content::Perfetto => perfetto::write(self.scope, out),
            Content::Html(page) => page.write(out),
            Content::Firefox {
                is_compressed: false,
            } => firefox::write(self.scope, out),
            Content::Firefox {
                is_compressed: true,
            } => {
                let mut compressed = BufWriter::new(GzEncoder::new(out, Compression::fast()));
                firefox::write(self.scope, &mut compressed)?;
                compressed
                    .into_inner()
                    .map_err(io::IntoInnerError::into_error)?
                    .try_finish()
            }
        }
    }
}

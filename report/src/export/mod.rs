//! A recording in the formats of other tools.

mod entry;
mod flame;
mod folded;
mod perfetto;
mod pprof;
mod protobuf;
mod zone_labels;

use std::io::{self, Write};

use self::folded::Folded;
use self::pprof::Pprof;
use crate::{NoMatch, Scope};

/// A format that a recording can be exported to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Folded,
    Svg,
    Pprof,
    Perfetto,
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
    Perfetto,
}

impl<'a> Export<'a> {
    pub fn new(scope: &'a Scope<'a>, format: Format) -> Result<Self, NoMatch> {
        let content = match format {
            Format::Folded => Content::Folded(Folded::of(scope)),
            Format::Svg => Content::Svg(Folded::of(scope)),
            Format::Pprof => Content::Pprof(Pprof::of(scope)),
            Format::Perfetto => Content::Perfetto,
        };
        if matches!(&content, Content::Svg(folded) if folded.lines.is_empty()) {
            return Err(NoMatch(match scope.filter.off_cpu {
                true => "there are no waits to draw; widen the filters, or drop --off-cpu".into(),
                false => "there are no samples to draw; widen the filters, or try --off-cpu".into(),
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
            Content::Perfetto => perfetto::write(self.scope, out),
        }
    }
}

//! Passes merged events to the reader.

use super::nesting::Nesting;
use super::queue::Queued;
use crate::{Batch, Origin, ProcessId, Source};

/// The reader of a merged cursor, with the mending that it asked for.
pub(super) struct Output<'a> {
    pub nesting: Option<&'a mut Nesting>,
    pub visit: &'a mut dyn FnMut(&Batch),
}

impl Output<'_> {
    /// Passes on a batch of a lane whose zones may share threads with another lane's.
    pub fn mended(&mut self, batch: &Batch) {
        let Some(nesting) = &mut self.nesting else {
            return (self.visit)(batch);
        };
        let mut released = Vec::new();
        let events = nesting.mend(batch, &mut released);
        (self.visit)(&Batch { events, ..*batch });
    }

    /// Passes on events that have left the queue, in a batch for each run of one lane.
    pub fn queued(&mut self, process: ProcessId, events: &[Queued]) {
        for run in events.chunk_by(|a, b| (a.lane, a.origin) == (b.lane, b.origin)) {
            self.mended(&Batch {
                lane: run[0].lane,
                source: Source::Probes { process },
                origin: origin_of_part(run[0].origin),
                events: run.iter().map(|it| it.event.event()).collect(),
            });
        }
    }
}

/// The origin of a part of a batch that more may follow. Only a lane's last batch may be its end.
pub(super) fn origin_of_part(origin: Origin) -> Origin {
    match origin {
        Origin::End => Origin::Gap,
        other => other,
    }
}

//! Events that hold from then on, so that a reader who starts late needs them too.

use std::collections::BTreeMap;

use super::room::{ITEM_BYTES, Room};
use crate::codec::{Columns, Decoder, Encoder, Position};
use crate::{Event, NameId};

/// What a setting is about. A later event on the same subject replaces the earlier one.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Subject {
    SamplingPeriod,
    AppInfo(u64, Box<str>),
    Plot(NameId),
    SectionCategory(u16),
    Parameter(u32),
}

/// App info is a log that every checkpoint repeats, so only this much is kept. Later app info goes
/// when its history does.
const MAX_APP_INFO_BYTES: usize = 256 << 10;

/// The latest event about each subject, in encoded form.
#[derive(Clone, Default)]
pub(super) struct Settings {
    encoded: BTreeMap<Subject, Columns>,
    app_info_bytes: usize,
}

impl Settings {
    pub fn apply(&mut self, event: &Event, room: &mut Room) -> Option<()> {
        let subject = match *event {
            Event::SamplingPeriod { .. } => Subject::SamplingPeriod,
            Event::AppInfo { time, text } if self.app_info_bytes < MAX_APP_INFO_BYTES => {
                self.app_info_bytes += ITEM_BYTES + text.len();
                Subject::AppInfo(time, text.into())
            }
            Event::PlotConfig { plot, .. } => Subject::Plot(plot),
            Event::SectionSetup { category, .. } => Subject::SectionCategory(category),
            Event::Parameter { index, .. } => Subject::Parameter(index),
            _ => return Some(()),
        };
        let mut encoder = Encoder::default();
        encoder.put_event(event);
        let bytes = |columns: &Columns| ITEM_BYTES + columns.len();
        let old = self.encoded.get(&subject).map_or(0, bytes);
        room.exchange(old, bytes(&encoder.columns))?;
        self.encoded.insert(subject, encoder.columns);
        Some(())
    }

    pub fn reopen(&self, before: &Self, emit: &mut dyn FnMut(Event)) {
        for (subject, columns) in &self.encoded {
            let old = before.encoded.get(subject);
            if old.is_none_or(|old| old.fields != columns.fields)
                && let Some(event) = Decoder::new(columns, Position::default())
                    .known_events()
                    .next()
            {
                emit(event);
            }
        }
    }
}

//! The sections of one lane.

use foldhash::HashMap;
use tracyd_protocol::{Item, Kind};

use super::omissions::Omission;
use super::output::{Output, Ticks};
use super::timeline::Timeline;

/// The sections of one lane, as the viewer knows them.
#[derive(Default)]
pub struct Sections {
    /// The viewer's id and the start of each open section.
    open: HashMap<u32, (u32, Ticks)>,
    categories: HashMap<u16, u16>,
}

impl Sections {
    pub fn set_up(&mut self, category: u16, name: &str, t: &mut Timeline) -> Option<()> {
        let category = self.category(category, t)?;
        t.out.send_with_text(name, Item::SectionSetup { category });
        Some(())
    }

    pub fn enter(
        &mut self,
        time: Ticks,
        key: u32,
        category: u16,
        text: &str,
        t: &mut Timeline,
    ) -> Option<()> {
        let category = self.category(category, t)?;
        let id = t.issued.sections.checked_add(1)?;
        t.issued.sections = id;
        self.open.insert(key, (id, time));
        t.out
            .send_with_text(text, Item::SectionEnter { time, id, category });
        Some(())
    }

    pub fn leave(&mut self, time: Ticks, key: u32, out: &mut Output) -> Option<()> {
        out.require(Kind::SectionLeave, Omission::OldSections)?;
        let (id, start) = out.paired(self.open.remove(&key))?;
        out.send(Item::SectionLeave {
            time: time.max(start),
            id,
        });
        Some(())
    }

    /// A category keeps its number if that is above all that were issued, as it is with one lane
    /// that sets them up in order. Category 0 is the default one of all lanes.
    fn category(&mut self, category: u16, t: &mut Timeline) -> Option<u16> {
        t.out.require(Kind::SectionEnter, Omission::OldSections)?;
        if category == 0 {
            return Some(0);
        }
        Some(*self.categories.entry(category).or_insert_with(|| {
            t.issued.section_categories =
                t.issued.section_categories.saturating_add(1).max(category);
            t.issued.section_categories
        }))
    }
}

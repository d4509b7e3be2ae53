//! A section is entered once and left once. Any thread may leave it, so the leave may come first.

use foldhash::HashMap;
use tracyd_recording::{Event, Time};

use super::checker::Checker;
use super::output::Output;
use super::rule::Rule;

/// This bounds the leaves that wait for their enters. Further ones are dropped, and count as a
/// fault.
const MAX_EARLY_LEAVES: usize = 1 << 16;

/// A client's open sections, and the leaves that came before their enters.
#[derive(Default)]
pub struct Sections {
    /// This maps the client's numbers to the lane's, which are never 0 and never used twice.
    open: HashMap<u32, u32>,
    last_number: u32,
    left_early: HashMap<u32, Time>,
}

impl Sections {
    pub fn finish(&self, out: &mut Output) {
        for _ in &self.left_early {
            out.unpaired(Rule::SectionUnpaired, None);
        }
    }
}

impl Checker<'_, Sections> {
    pub fn enter(&mut self, time: Time, id: u32, category: u16, text: &str) {
        let sections = &mut *self.state;
        if sections.open.contains_key(&id) {
            return self.out.fault(Rule::SectionUnpaired, None);
        }
        sections.last_number = sections.last_number.saturating_add(1);
        let section = sections.last_number;
        let enter = Event::SectionEnter {
            time,
            section,
            category,
            text,
        };
        if self.out.has_room_for("open sections") && self.out.lane.push(&enter) {
            sections.open.insert(id, section);
            if let Some(time) = sections.left_early.remove(&id) {
                self.leave(time, id);
            }
        }
    }

    pub fn leave(&mut self, time: Time, id: u32) {
        let sections = &mut *self.state;
        if let Some(section) = sections.open.remove(&id) {
            let entered = self.out.lane.state().section(section);
            let entered = entered.map_or(0, |section| section.time);
            let time = self.out.in_order(time, entered, "section");
            self.out.lane.push(&Event::SectionLeave { time, section });
        } else if sections.left_early.len() >= MAX_EARLY_LEAVES
            || sections.left_early.insert(id, time).is_some()
        {
            self.out.unpaired(Rule::SectionUnpaired, None);
        }
    }
}

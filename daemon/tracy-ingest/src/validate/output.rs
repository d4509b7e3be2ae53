//! Writes checked events to the lane, and counts faults.

use foldhash::HashMap;
use tracyd_recording::{Event, Hold, Lane, LocationId, MAX_FAULT_KINDS, NameId, Time};

use super::rule::Rule;

/// A fault is recorded when it first occurs. Its repeats are summed up over this long.
const FAULT_INTERVAL_NS: Time = 10_000_000_000;

/// Clocks of different CPUs disagree by less, and that is not the program's fault.
const SKEW_NS: Time = 100_000;

/// A client's lane, with the counts of its faults.
pub struct Output {
    pub lane: Lane,
    /// Whether the client records only while connected, so that things end that tracyd never saw
    /// begin.
    pub joined_late: bool,
    forgiven: u64,
    /// The time of the last [`flush`](Self::flush).
    pub now: Time,
    repeats: HashMap<(Rule, Option<LocationId>), (NameId, u64)>,
    locations: Hold,
    repeats_due: Time,
}

impl Output {
    pub fn new(lane: Lane, joined_late: bool, now: Time) -> Self {
        Self {
            locations: lane.recording().empty_hold(),
            lane,
            joined_late,
            forgiven: 0,
            now,
            repeats: HashMap::default(),
            repeats_due: now + FAULT_INTERVAL_NS,
        }
    }

    #[cold]
    pub fn fault(&mut self, rule: Rule, location: Option<LocationId>) {
        let mut place = (rule, location);
        // The last kind that fits counts all further ones.
        if self.repeats.len() >= MAX_FAULT_KINDS - 1 && !self.repeats.contains_key(&place) {
            let what = "kinds of fault";
            place = (Rule::TooMany { what }, None);
        }
        if let Some((_, repeats)) = self.repeats.get_mut(&place) {
            *repeats += 1;
            return;
        }
        let (rule, location) = (self.lane.intern_name(&place.0.to_string()), place.1);
        location.inspect(|&location| self.locations.add(location));
        self.repeats.insert(place, (rule, 0));
        let time = self.lane.state().last_time();
        self.lane.push(&Event::Fault {
            time: if time == 0 { self.now } else { time },
            rule,
            location,
            count: 1,
        });
    }

    /// Counts a fault, unless the event's beginning may lie before the connection.
    pub fn unpaired(&mut self, rule: Rule, location: Option<LocationId>) {
        match self.joined_late {
            true => self.forgiven += 1,
            false => self.fault(rule, location),
        }
    }

    pub fn note_forgiven(&mut self) {
        if let count @ 1.. = self.forgiven {
            let text = &format!(
                "events of a Tracy client that were left out, as their beginnings may lie before \
                 the connection: {count}"
            );
            let time = self.now;
            self.lane.push(&Event::Note { time, text });
        }
    }

    /// Whether a lock or a section can open. The last of the lane's room is kept for zones.
    pub fn has_room_for(&mut self, what: &'static str) -> bool {
        let is_full = self.lane.state().is_full();
        if is_full {
            self.fault(Rule::TooMany { what }, None);
        }
        !is_full
    }

    /// Returns `time`, or `previous` if that is later.
    #[inline(always)]
    pub fn in_order(&mut self, time: Time, previous: Time, of: &'static str) -> Time {
        if time + SKEW_NS < previous {
            self.fault(Rule::TimeReversed { of }, None);
        }
        time.max(previous)
    }

    pub fn flush(&mut self, now: Time) {
        self.now = now;
        if now >= self.repeats_due {
            self.record_repeats();
        }
        self.lane.flush();
    }

    pub fn record_repeats(&mut self) {
        self.repeats_due = self.now + FAULT_INTERVAL_NS;
        for (&(_, location), (rule, repeats)) in &mut self.repeats {
            if *repeats > 0 {
                self.lane.push(&Event::Fault {
                    time: self.now,
                    rule: *rule,
                    location,
                    count: std::mem::take(repeats),
                });
            }
        }
    }
}

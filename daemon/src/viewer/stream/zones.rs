//! The zones of one lane.

use foldhash::HashMap;
use tracyd_protocol::Item;
use tracyd_recording::{LocationId, StackId, ThreadId};

use super::names::Place;
use super::omissions::Omission;
use super::output::Ticks;
use super::threads::TrackId;
use super::timeline::Timeline;

#[derive(Default)]
pub struct Zones {
    /// How many of a thread's innermost open zones were not sent.
    hidden: HashMap<ThreadId, u64>,
}

impl Zones {
    /// `time` is `None` past the end of the timeline.
    #[inline]
    pub fn begin(
        &mut self,
        time: Option<Ticks>,
        thread: ThreadId,
        location: LocationId,
        stack: Option<StackId>,
        t: &mut Timeline,
    ) -> Option<()> {
        let id = t.track(thread);
        let track = &mut t.threads[id];
        let owner = Some(thread);
        let time = match time {
            Some(time)
                if track.zone_owner != owner
                    && track.zone_owner.is_some()
                    && (track.open_zones > 0 || time < track.zone_time) =>
            {
                t.out.omit(Omission::ThreadZones)
            }
            Some(_) if self.is_hidden(thread) => t.out.omit(Omission::ThreadZones),
            time => time,
        };
        let Some(time) = time else {
            *self.hidden.entry(thread).or_default() += 1;
            return None;
        };
        let time = time.max(track.zone_time);
        (track.zone_owner, track.zone_time) = (owner, time);
        track.open_zones += 1;

        t.threads.select(id, time, &mut t.out);
        let callstack = t.park_stack(stack, Item::Callstack);
        let place = t.names.place(location, &t.recording, &mut t.out);
        t.out.send(match place.id() {
            Some(location) => Item::ZoneBegin {
                time,
                location,
                callstack,
            },
            None => Item::ZoneBeginAlloc { time, callstack },
        });
        if let Place::Shared(_, name) = place {
            t.out.send_with_text(&name, Item::ZoneName);
        }
        t.threads.introduced(id, &mut t.out);
        Some(())
    }

    #[inline]
    pub fn end(&mut self, time: Option<Ticks>, thread: ThreadId, t: &mut Timeline) -> Option<()> {
        if self.is_hidden(thread) {
            let depth = self.hidden.get_mut(&thread)?;
            *depth -= 1;
            if *depth == 0 {
                self.hidden.remove(&thread);
            }
            return None;
        }
        let id = innermost(thread, t)?;
        let track = &mut t.threads[id];
        let time = time.unwrap_or(t.out.latest).max(track.zone_time);
        track.zone_time = time;
        track.open_zones -= 1;
        t.threads.select(id, time, &mut t.out);
        t.out.send(Item::ZoneEnd { time });
        Some(())
    }

    /// Directs the next item at the thread's innermost zone, if the viewer has that.
    pub fn select(&self, thread: ThreadId, t: &mut Timeline) -> Option<()> {
        if self.is_hidden(thread) {
            return None;
        }
        let track = innermost(thread, t)?;
        t.threads
            .select(track, t.threads[track].zone_time, &mut t.out);
        Some(())
    }

    #[inline]
    fn is_hidden(&self, thread: ThreadId) -> bool {
        !self.hidden.is_empty() && self.hidden.contains_key(&thread)
    }
}

/// The track that holds the thread's innermost open zone.
#[inline]
fn innermost(thread: ThreadId, t: &mut Timeline) -> Option<TrackId> {
    let id = t.track(thread);
    let track = &t.threads[id];
    t.out
        .paired((track.open_zones > 0 && track.zone_owner == Some(thread)).then_some(id))
}

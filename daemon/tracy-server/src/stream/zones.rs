//! The zones of all lanes, which the cursor has nested on each thread.

use std::hash::{BuildHasher, Hash};

use foldhash::HashMap;
use foldhash::quality::FixedState;
use tracyd_protocol::Item;
use tracyd_recording::{Event, LocationId, StackId, ThreadId, Time};

use super::names::ZoneLocation;
use super::omissions::Omission;
use super::output::Ticks;
use super::threads::TrackId;
use super::timeline::Timeline;

/// Sends zones, and hides those that the viewer has no place for.
#[derive(Default)]
pub struct ZoneSender {
    /// How many of a thread's innermost open zones were not sent.
    hidden: HashMap<ThreadId, u64>,
}

impl ZoneSender {
    /// Sends a begin. `time` is `None` past the end of the timeline.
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
        if let ZoneLocation::Shared(_, name) = place {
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
        (track.zone_texts).pop_if(|(depth, _)| *depth == track.open_zones);
        track.open_zones -= 1;
        t.threads.select(id, time, &mut t.out);
        t.out.send(Item::ZoneEnd { time });
        Some(())
    }

    /// Directs the next item at the thread's innermost zone, if the viewer has that.
    pub fn select(&self, thread: ThreadId, t: &mut Timeline) -> Option<TrackId> {
        if self.is_hidden(thread) {
            return None;
        }
        let track = innermost(thread, t)?;
        t.threads
            .select(track, t.threads[track].zone_time, &mut t.out);
        Some(track)
    }

    #[inline]
    fn is_hidden(&self, thread: ThreadId) -> bool {
        !self.hidden.is_empty() && self.hidden.contains_key(&thread)
    }
}

/// Goes on from a begin or an end that has just been sent, while the events are plain zones of the
/// same thread that need no mending. Returns the rest.
#[inline(never)]
pub fn send_run<'a, 'e>(
    thread: ThreadId,
    mut events: &'a [Event<'e>],
    t: &mut Timeline,
) -> &'a [Event<'e>] {
    let id = t.track(thread);
    let track = &mut t.threads[id];
    let (mut depth, mut previous) = (track.open_zones, track.zone_time as Time);
    let text_depth = track.zone_texts.last().map_or(0, |&(depth, _)| depth);
    while let [event, rest @ ..] = events {
        let (time, owner, location, next_depth) = match *event {
            Event::ZoneBegin {
                time,
                thread,
                location,
                stack: None,
            } => match t.names.recent(location) {
                None => break,
                issued => (time, thread, issued, depth + 1),
            },
            Event::ZoneEnd { time, thread } if depth > text_depth => {
                (time, thread, None, depth - 1)
            }
            _ => break,
        };
        if owner != thread || time < previous || t.out.is_past_end(time) {
            break;
        }
        t.out.writer.push_plain_zone(time as Ticks, location);
        (events, depth, previous) = (rest, next_depth, time);
    }
    (track.open_zones, track.zone_time) = (depth, previous as Ticks);
    t.out.latest = t.out.latest.max(track.zone_time);
    events
}

/// The viewer joins each further text or value of a zone with those before, into a new string.
/// `None` if it has no room for that.
pub fn admit_joined(track: TrackId, text: impl Hash, t: &mut Timeline) -> Option<()> {
    let track = &mut t.threads[track];
    let hash = |before: u64| FixedState::default().hash_one((before, &text));
    match track.zone_texts.last_mut() {
        Some((depth, joined)) if *depth == track.open_zones => {
            *joined = Some(hash(*joined)).filter(|&joined| t.out.admit_text(joined))?;
        }
        _ => track.zone_texts.push((track.open_zones, hash(0))),
    }
    Some(())
}

/// The track that holds the thread's innermost open zone.
#[inline]
fn innermost(thread: ThreadId, t: &mut Timeline) -> Option<TrackId> {
    let id = t.track(thread);
    let track = &t.threads[id];
    t.out
        .paired((track.open_zones > 0 && track.zone_owner == Some(thread)).then_some(id))
}

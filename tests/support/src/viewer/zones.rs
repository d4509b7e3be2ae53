//! Events on the track of a thread or a fiber: zones, messages and crashes.

use foldhash::HashMap;
use tracyd_protocol::{Item, KeyedString};

use super::context::Context;
use super::model::{Crash, Message, Model, Span, Zone};
use super::rejection::Checked;

const FIRST_FIBER_TRACK: u64 = 1 << 32;

/// Checks zones, messages and crashes, and keeps the open zones of each track.
#[derive(Default)]
pub struct Zones {
    tracks: HashMap<u64, Track>,
    fiber_tracks: HashMap<u64, u64>,
}

#[derive(Default)]
struct Track {
    open: Vec<OpenZone>,
    /// The zone that the next event claims to be about.
    validation: u32,
}

struct OpenZone {
    start: i64,
    validation: u32,
    index: usize,
}

impl Zones {
    pub fn check(&mut self, cx: &mut Context, item: Item) -> Checked {
        match item {
            Item::ZoneBegin {
                time,
                location,
                callstack,
            } => self.begin(cx, time, Some(location), callstack)?,
            Item::ZoneBeginAlloc { time, callstack } => self.begin(cx, time, None, callstack)?,
            Item::ZoneEnd { time } => {
                let end = cx.time(time)?;
                let track = self.change(cx, |zone| zone.time.end = Some(end))?;
                let start = track.open.pop().expect("it was just changed").start;
                require!(start <= end, "a zone ends before it begins");
            }
            Item::ZoneValidation { id } => {
                let track = self.tracks.entry(cx.current_track()?).or_default();
                track.validation = id;
            }
            Item::ZoneText => {
                let text = cx.slots.single.take()?;
                self.change(cx, |zone| zone.texts.push(text))?;
            }
            Item::ZoneName => {
                let name = cx.slots.single.take()?;
                self.change(cx, |zone| zone.custom_name = Some(name))?;
            }
            Item::ZoneColor { color } => {
                self.change(cx, |zone| zone.color = Some(color))?;
            }
            Item::ZoneValue { value } => {
                self.change(cx, |zone| zone.values.push(value))?;
            }
            Item::Message {
                time,
                literal,
                color,
                metadata,
                callstack,
            } => {
                require!(metadata.is_valid(), "a message has unknown metadata");
                let message = Message {
                    time: cx.time(time)?,
                    thread: cx.current_track()?,
                    text: match literal {
                        Some(id) => cx.names.string(id)?,
                        None => cx.slots.single.take()?.into(),
                    },
                    color,
                    metadata,
                    stack: cx.event_stack(callstack, false)?,
                };
                cx.model.messages.push(message);
            }
            Item::AppInfo { .. } => cx.model.app_info.push(cx.slots.single.take()?),
            Item::CrashReport { time, text } => {
                cx.model.crash = Some(Crash {
                    time: cx.time(time)?,
                    text: cx.names.string(text)?,
                    thread: cx.current_track()?,
                    stack: cx.parked_stack()?,
                });
            }
            Item::FiberEnter {
                time,
                fiber,
                thread,
                group,
            } => {
                let time = cx.time(time)?;
                let fresh = FIRST_FIBER_TRACK + self.fiber_tracks.len() as u64;
                let track = *self.fiber_tracks.entry(fiber).or_insert(fresh);
                if track == fresh {
                    let name = cx.names.text(KeyedString::FiberName, fiber);
                    cx.add_track(track, name)?;
                    cx.track(track).group = group;
                }
                let thread = cx.notice(thread)?;
                leave_fiber(cx, thread, time);
                cx.fibers.insert(thread, track);
                cx.track(track).fiber_runs.push((Span::open(time), thread));
            }
            Item::FiberLeave { time, thread } => {
                let left = leave_fiber(cx, thread.into(), cx.time(time)?);
                require!(left, "a thread leaves a fiber without being in one");
            }
            Item::ThreadGroupHint { thread, group } => {
                let thread = cx.model.threads.get_mut(&thread.into());
                thread.ok_or("a group hint names an unknown thread")?.group = group;
            }
            _ => unreachable!("not an event of a track"),
        }
        Ok(())
    }

    pub fn open_zone(&self, model: &Model) -> Option<String> {
        let (id, _) = self.tracks.iter().find(|(_, t)| !t.open.is_empty())?;
        Some(format!("the end of a zone on {:?}", model.threads[id].name))
    }

    fn begin(&mut self, cx: &mut Context, time: i64, id: Option<u64>, stack: bool) -> Checked {
        let start = cx.time(time)?;
        let location = cx.location(id)?;
        let stack = cx.event_stack(stack, false)?;
        let track_id = cx.current_track()?;
        cx.model.counts.zones += 1;
        cx.model.locations[location].zones += 1;

        let track = self.tracks.entry(track_id).or_default();
        let index = cx.track(track_id).zones.len();
        if cx.keep_events {
            let zone = Zone {
                time: Span::open(start),
                depth: track.open.len(),
                location: cx.model.locations[location].location.clone(),
                custom_name: None,
                texts: Vec::new(),
                values: Vec::new(),
                color: None,
                stack,
            };
            cx.track(track_id).zones.push(zone);
        }
        track.open.push(OpenZone {
            start,
            validation: std::mem::take(&mut track.validation),
            index,
        });
        Ok(())
    }

    /// Applies an event to the innermost open zone.
    fn change(&mut self, cx: &mut Context, apply: impl FnOnce(&mut Zone)) -> Checked<&mut Track> {
        let id = cx.current_track()?;
        let track = self.tracks.entry(id).or_default();
        let open = track.open.last().ok_or("no zone is open")?;
        require!(
            open.validation == std::mem::take(&mut track.validation),
            "the event is for a zone that is not the innermost"
        );
        if cx.keep_events {
            apply(&mut cx.track(id).zones[open.index]);
        }
        Ok(track)
    }
}

/// Returns whether the thread was in a fiber.
fn leave_fiber(cx: &mut Context, thread: u64, time: i64) -> bool {
    let Some(fiber) = cx.fibers.remove(&thread) else {
        return false;
    };
    let (run, _) = cx.track(fiber).fiber_runs.last_mut().expect("it ran");
    run.end = Some(time);
    true
}

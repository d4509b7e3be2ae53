//! Notices a frame or a zone that took longer than a rule allows.

use std::time::Duration;

use foldhash::HashMap;
use tracyd_control::worker::SaveWhen;
use tracyd_recording::{
    Cursor, Event, FrameMark, LaneId, LocationId, NameId, Next, Origin, Recording, Source,
    ThreadId, Time,
};

/// What is saved around the slow stretch.
const LEAD_IN: Time = 3_000_000_000;
const AFTERMATH: Time = 1_000_000_000;
/// So that a flood of zones cannot keep the session from its orders.
const BATCHES_PER_CHECK: usize = 256;

pub struct Slow {
    pub pid: u32,
    pub name: String,
    pub headline: String,
    pub since: Time,
    save_at: Time,
}

pub struct Trigger {
    when: SaveWhen,
    cool_down: Time,
    cursor: Option<Cursor>,
    lanes: HashMap<LaneId, Open>,
    pending: Option<Slow>,
    quiet_until: Time,
    unsaved: u64,
}

/// When what is open on one lane began.
#[derive(Default)]
struct Open {
    frames: HashMap<Option<NameId>, Time>,
    zones: HashMap<ThreadId, Vec<OpenZone>>,
}

struct OpenZone {
    start: Time,
    location: LocationId,
    /// Whether a name given at run time is the one looked for.
    is_named: bool,
}

impl Trigger {
    pub fn new(when: SaveWhen, cool_down: Duration) -> Self {
        let cool_down = cool_down.as_nanos().try_into().unwrap_or(Time::MAX);
        Self {
            when,
            cool_down,
            cursor: None,
            lanes: HashMap::default(),
            pending: None,
            quiet_until: 0,
            unsaved: 0,
        }
    }

    /// Gives something slow once its aftermath has been recorded too.
    pub fn check(&mut self, recording: &Recording, now: Time) -> Option<Slow> {
        let cursor = self.cursor.get_or_insert_with(|| {
            recording
                .cursor()
                .only(|source| matches!(source, Source::Client { .. }))
        });
        for _ in 0..BATCHES_PER_CHECK {
            let Next::Batch(batch) = cursor.next(Duration::ZERO) else {
                break;
            };
            let Source::Client { process, .. } = batch.source else {
                continue;
            };
            if matches!(batch.origin, Origin::Gap | Origin::End) {
                self.lanes.remove(&batch.lane);
                continue;
            }
            let open = self.lanes.entry(batch.lane).or_default();
            for event in &batch.events {
                let Some((what, start, end)) = open.find_slow(event, &self.when, recording) else {
                    continue;
                };
                if self.pending.is_none()
                    && end >= self.quiet_until.max(recording.info().start)
                    && let Some(process) = recording.process(process)
                {
                    self.quiet_until = end.saturating_add(self.cool_down);
                    self.pending = Some(Slow {
                        pid: process.pid,
                        headline: format!(
                            "{} ({}): {what} took {:.1} ms",
                            process.name,
                            process.pid,
                            (end - start) as f64 / 1e6
                        ),
                        name: process.name.to_string(),
                        since: start.saturating_sub(LEAD_IN),
                        save_at: end.min(now).saturating_add(AFTERMATH),
                    });
                } else if end >= recording.info().start {
                    self.unsaved += 1;
                }
            }
        }
        self.pending.take_if(|slow| now >= slow.save_at)
    }

    /// Once a cool-down is over, how many slow stretches it passed over.
    pub fn take_unsaved(&mut self, now: Time) -> u64 {
        match self.pending.is_none() && now >= self.quiet_until {
            true => std::mem::take(&mut self.unsaved),
            false => 0,
        }
    }
}

impl Open {
    /// What this event ends, with its start and its end, if that was too slow.
    fn find_slow(
        &mut self,
        event: &Event,
        when: &SaveWhen,
        recording: &Recording,
    ) -> Option<(String, Time, Time)> {
        let exceeds = |start: Time, end: Time, limit: Duration| {
            Duration::from_nanos(end.saturating_sub(start)) > limit
        };
        match (*event, when.frame_over, &when.zone_over) {
            (Event::Frame { time, set, mark }, Some(limit), _) => {
                let start = if mark == FrameMark::End {
                    self.frames.remove(&set)
                } else {
                    self.frames.insert(set, time)
                };
                let start = start
                    .filter(|&start| mark != FrameMark::Start && exceeds(start, time, limit.0))?;
                let name = set.and_then(|set| recording.name(set));
                Some((
                    name.map_or("a frame".into(), |name| format!("a frame of {name}")),
                    start,
                    time,
                ))
            }
            (
                Event::ZoneBegin {
                    time,
                    thread,
                    location,
                    ..
                },
                _,
                Some(_),
            ) => {
                self.zones.entry(thread).or_default().push(OpenZone {
                    start: time,
                    location,
                    is_named: false,
                });
                None
            }
            (Event::ZoneName { thread, name }, _, Some(wanted)) => {
                self.zones.get_mut(&thread)?.last_mut()?.is_named = name == wanted.name;
                None
            }
            (Event::ZoneEnd { time, thread }, _, Some(wanted)) => {
                let zones = self.zones.get_mut(&thread)?;
                let zone = zones.pop();
                if zones.is_empty() && self.zones.len() > 1024 {
                    self.zones.remove(&thread);
                }
                let zone = zone.filter(|zone| exceeds(zone.start, time, wanted.time.0))?;
                let place = recording.location(zone.location)?;
                let name = if place.name.is_empty() {
                    place.function
                } else {
                    place.name
                };
                (zone.is_named || *name == wanted.name)
                    .then(|| (format!("the zone {}", wanted.name), zone.start, time))
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod limits {
    use tracyd_recording::Process;

    use super::*;

    #[test]
    fn slow_frames_within_the_cool_down_are_counted() {
        const SECOND: Time = 1_000_000_000;
        let recording = Recording::new(Default::default(), 1 << 20);
        let process = recording.add_process(Process::new(1, "game".into()));
        let mut lane = recording.lane(Source::Client {
            process,
            protocol: 83,
        });
        for time in (1..=5).map(|it| it * SECOND) {
            lane.push(&Event::Frame {
                time,
                set: None,
                mark: FrameMark::Boundary,
            });
        }
        lane.flush();
        let when = toml::from_str("frame_over = '50ms'").unwrap();
        let mut trigger = Trigger::new(when, Duration::from_secs(60));
        assert!(trigger.check(&recording, 10 * SECOND).is_some());
        assert_eq!(
            [10, 70, 80].map(|it| trigger.take_unsaved(it * SECOND)),
            [0, 3, 0]
        );
    }
}

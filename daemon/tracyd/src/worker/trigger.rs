//! Notices a frame or a zone that took longer than a rule allows.

use std::time::Duration;

use foldhash::HashMap;
use tracyd_control::worker::SaveWhen;
use tracyd_recording::{
    Batch, Cursor, Event, FrameMark, LaneId, LocationId, NameId, Next, Origin, ProcessId,
    Recording, Source, Time, ZonePairer,
};

/// So much of the history before and after a slow frame or zone is saved with it.
const LEAD_IN: Time = 3_000_000_000;
const AFTERMATH: Time = 1_000_000_000;
/// Bounds the work of one check, so that a flood of zones cannot delay the session's commands.
const MAX_BATCHES_PER_CHECK: usize = 256;

/// A frame or a zone that took too long, and the history that is to be saved for it.
pub struct Slow {
    pub pid: u32,
    pub name: String,
    pub headline: String,
    pub since: Time,
    save_at: Time,
}

/// Follows a live recording for a rule's `save_when`, and gives one save in each cool-down.
pub struct Trigger {
    cool_down: Time,
    cursor: Option<Cursor>,
    detector: Detector,
    pending: Option<Slow>,
    quiet_until: Time,
    unsaved: u64,
}

/// Times frames and zones against a rule's limits.
struct Detector {
    when: SaveWhen,
    /// The start of the current frame of each set.
    frames: HashMap<LaneId, HashMap<Option<NameId>, Time>>,
    /// Each zone has its location, and whether the name that it got at run time is the wanted one.
    zones: ZonePairer<(LocationId, bool)>,
}

/// A frame or a zone that went past its limit.
struct Overrun {
    what: String,
    process: Option<ProcessId>,
    start: Time,
    end: Time,
}

impl Trigger {
    pub fn new(when: SaveWhen, cool_down: Duration) -> Self {
        Self {
            cool_down: cool_down.as_nanos().try_into().unwrap_or(Time::MAX),
            cursor: None,
            detector: Detector {
                when,
                frames: HashMap::default(),
                zones: ZonePairer::default(),
            },
            pending: None,
            quiet_until: 0,
            unsaved: 0,
        }
    }

    /// Returns a slow frame or zone once its aftermath has been recorded too.
    pub fn check(&mut self, recording: &Recording, now: Time) -> Option<Slow> {
        let new_cursor = || recording.cursor().only(Source::may_have_zones);
        let (cursor, info) = (self.cursor.get_or_insert_with(new_cursor), recording.info());
        for _ in 0..MAX_BATCHES_PER_CHECK {
            let Next::Batch(batch) = cursor.next(Duration::ZERO) else {
                break;
            };
            for overrun in self.detector.find_overruns(&batch, recording) {
                let Overrun {
                    what,
                    process,
                    start,
                    end,
                } = overrun;
                if self.pending.is_none() && end >= self.quiet_until.max(info.start) {
                    let process = process.and_then(|id| recording.process(id));
                    let (pid, name) = process.map_or_else(
                        || (info.pid, info.name.clone()),
                        |it| (it.pid, it.name.to_string()),
                    );
                    let milliseconds = (end - start) as f64 / 1e6;
                    self.quiet_until = end.saturating_add(self.cool_down);
                    self.pending = Some(Slow {
                        pid,
                        headline: format!("{name} ({pid}): {what} took {milliseconds:.1} ms"),
                        name,
                        since: start.saturating_sub(LEAD_IN),
                        save_at: end.min(now).saturating_add(AFTERMATH),
                    });
                } else if end >= info.start {
                    self.unsaved += 1;
                }
            }
        }
        self.pending.take_if(|slow| now >= slow.save_at)
    }

    /// Returns how many slow frames and zones a cool-down passed over, once it has ended.
    pub fn take_unsaved(&mut self, now: Time) -> u64 {
        match self.pending.is_none() && now >= self.quiet_until {
            true => std::mem::take(&mut self.unsaved),
            false => 0,
        }
    }
}

impl Detector {
    fn find_overruns(&mut self, batch: &Batch, recording: &Recording) -> Vec<Overrun> {
        if matches!(batch.origin, Origin::Gap | Origin::End) {
            self.frames.remove(&batch.lane);
        }
        let overruns = batch.events.iter().filter_map(|event| match *event {
            Event::Frame { time, set, mark } => self.slow_frame(batch, time, set, mark, recording),
            Event::FrameCut { .. } => self.frames.remove(&batch.lane).and(None),
            _ => self.slow_zone(batch, event, recording),
        });
        overruns.collect()
    }

    fn slow_frame(
        &mut self,
        batch: &Batch,
        time: Time,
        set: Option<NameId>,
        mark: FrameMark,
        recording: &Recording,
    ) -> Option<Overrun> {
        let limit = self.when.frame_over?;
        let start = match mark {
            FrameMark::End => self.frames.get_mut(&batch.lane)?.remove(&set)?,
            _ => self
                .frames
                .entry(batch.lane)
                .or_default()
                .insert(set, time)?,
        };
        (mark != FrameMark::Start && exceeds(start, time, limit.0)).then(|| Overrun {
            what: (set.and_then(|set| recording.name(set)))
                .map_or("a frame".into(), |name| format!("a frame of {name}")),
            process: batch.source.process(),
            start,
            end: time,
        })
    }

    fn slow_zone(
        &mut self,
        batch: &Batch,
        event: &Event,
        recording: &Recording,
    ) -> Option<Overrun> {
        let wanted = self.when.zone_over.as_ref()?;
        if let Event::ZoneName { thread, name } = *event {
            self.zones.innermost(batch.lane, thread)?.1 = name == wanted.name;
            return None;
        }
        let zone = (self.zones).add(batch.lane, batch.origin, event, |location| {
            (location, false)
        });
        let zone = zone.filter(|it| it.has_end && exceeds(it.start, it.end, wanted.time.0))?;
        let (location, is_named) = zone.data;
        (is_named || **recording.location(location)?.zone_name() == wanted.name).then(|| Overrun {
            what: format!("the zone {}", wanted.name),
            process: (batch.source.process())
                .or_else(|| Some(recording.thread(zone.thread)?.process)),
            start: zone.start,
            end: zone.end,
        })
    }
}

fn exceeds(start: Time, end: Time, limit: Duration) -> bool {
    Duration::from_nanos(end.saturating_sub(start)) > limit
}

#[cfg(test)]
mod tests {
    use tracyd_recording::{Location, Process, Thread, ThreadKind};

    use super::*;

    #[test]
    #[rustfmt::skip]
    fn slow_zones_and_frames_of_any_source_are_noticed() {
        const MS: Time = 1_000_000;
        let cases = [
            ("frame_over = '50ms'", "game (1): a frame took 90.0 ms"),
            ("zone_over = { name = 'tick', time = '50ms' }", "game (1): the zone tick took 70.0 ms"),
        ];
        for (when, headline) in cases {
            let recording = Recording::new(Default::default(), 1 << 20);
            let process = recording.add_process(Process::new(1, "game".into()));
            let kind = ThreadKind::Profiled;
            let thread = recording.add_thread(Thread { process, tid: 1, name: "main".into(), kind });
            let mut lane = recording.lane(Source::Probes { process });
            let location = lane.intern_location(&Location {
                name: "".into(), function: "tick".into(), file: "".into(), line: 0, color: 0,
            });
            let begin = |time| Event::ZoneBegin { time, thread, location, stack: None };
            let mark = |time| Event::Frame { time, set: None, mark: FrameMark::Boundary };
            let end = Event::ZoneEnd { time: 80 * MS, thread };
            // The outer zone is cut, so its length is unknown.
            for event in [mark(0), begin(MS), begin(10 * MS), end, mark(90 * MS)] {
                assert!(lane.push(&event));
            }
            // So is that of the second frame.
            lane.push(&Event::FrameCut { time: 100 * MS });
            lane.push(&mark(800 * MS));
            lane.push(&Event::ZoneCut { thread });
            lane.push(&Event::ZoneEnd { time: 900 * MS, thread });
            drop(lane);
            let mut trigger = Trigger::new(toml::from_str(when).unwrap(), Duration::ZERO);
            assert_eq!(trigger.check(&recording, 2000 * MS).unwrap().headline, headline);
            assert_eq!(trigger.take_unsaved(2000 * MS), 0);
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

//! Finds the innermost zone around each sample or wait.

use std::mem;
use std::sync::Arc;

use foldhash::HashMap;
use tracyd_recording::{Event, LaneId, Recording, Source, ThreadId, Time};

use crate::named_zones::{NamedZone, NamedZones};
use crate::{Scope, WeightedStack};

/// The zones are read once for each so many stacks, which take about 100 MB.
const STACKS_PER_PASS: usize = 1 << 20;

/// Works like [`Scope::visit_stacks`], and also passes the name of the zone.
pub(super) fn visit_stacks(scope: &Scope, mut visit: impl FnMut(WeightedStack, Option<Arc<str>>)) {
    let recording = scope.recording;
    // The memory of a call path is taken at many moments.
    if recording.totals().zones == 0 || scope.filter.weight.view().is_some() {
        return scope.visit_stacks(|stack| visit(stack, None));
    }
    let mut waiting = Vec::new();
    let mut label = |stacks: Vec<WeightedStack>| {
        let zones = Labels::find(recording, &stacks);
        (stacks.into_iter().zip(zones)).for_each(|(stack, zone)| visit(stack, zone));
    };
    scope.visit_stacks(|stack| {
        waiting.push(stack);
        if waiting.len() == STACKS_PER_PASS {
            label(mem::take(&mut waiting));
        }
    });
    label(waiting);
}

#[derive(Clone, Copy)]
struct Label {
    name: usize,
    lane: LaneId,
    start: Time,
}

struct Labels {
    /// The times and indices of each thread's or fiber's stacks, in order.
    moments: HashMap<ThreadId, Vec<(Time, usize)>>,
    /// The thread that each running fiber is on, as which lane tells it, and since when.
    hosts: HashMap<ThreadId, (ThreadId, LaneId, Time)>,
    /// The innermost zone so far around each stack.
    zones: Vec<Option<Label>>,
}

impl Labels {
    fn find(
        recording: &Recording,
        stacks: &[WeightedStack],
    ) -> impl Iterator<Item = Option<Arc<str>>> + use<> {
        let mut labels = Self {
            moments: HashMap::default(),
            hosts: HashMap::default(),
            zones: vec![None; stacks.len()],
        };
        for (index, stack) in stacks.iter().enumerate() {
            let moments = labels.moments.entry(stack.thread).or_default();
            moments.push((stack.time, index));
        }
        (labels.moments.values_mut()).for_each(|moments| moments.sort_unstable());

        let mut named_zones = NamedZones::default();
        let cursor = recording.cursor().only(Source::may_have_zones);
        cursor.merged().read_all(|batch| {
            for event in &batch.events {
                if let Event::FiberEnter { time, thread, .. } | Event::FiberLeave { time, thread } =
                    *event
                {
                    labels.leave_fiber(thread, batch.lane, time);
                    if let Event::FiberEnter { fiber, .. } = *event {
                        labels.hosts.insert(fiber, (thread, batch.lane, time));
                    }
                } else if let Some(zone) =
                    named_zones.add(recording, batch.lane, batch.origin, event)
                {
                    labels.close(zone);
                }
            }
        });
        let still_open = named_zones.close_all(recording.end_time());
        still_open.into_iter().for_each(|zone| labels.close(zone));
        let names = named_zones.names.texts;
        (labels.zones.into_iter()).map(move |zone| zone.map(|label| names[label.name].clone()))
    }

    /// The fiber keeps the stacks of this run, for its zones that end in a later one.
    fn leave_fiber(&mut self, thread: ThreadId, lane: LaneId, time: Time) {
        let left = self
            .hosts
            .extract_if(|_, host| (host.0, host.1) == (thread, lane));
        for (fiber, (.., since)) in left {
            let run = between(&self.moments, thread, since, time).to_vec();
            self.moments.entry(fiber).or_default().extend(run);
        }
    }

    /// Within a lane, inner zones close first. Among lanes, the inner zone is the one that began later.
    fn close(&mut self, zone: NamedZone) {
        let own = between(&self.moments, zone.thread, zone.start, zone.end);
        let hosted = self
            .hosts
            .get(&zone.thread)
            .map(|&(host, _, since)| between(&self.moments, host, since.max(zone.start), zone.end));
        for &(_, index) in own.iter().chain(hosted.unwrap_or_default()) {
            let label = &mut self.zones[index];
            if label.is_none_or(|it| it.lane != zone.lane && it.start < zone.start) {
                *label = Some(Label {
                    name: zone.data,
                    lane: zone.lane,
                    start: zone.start,
                });
            }
        }
    }
}

fn between(
    moments: &HashMap<ThreadId, Vec<(Time, usize)>>,
    thread: ThreadId,
    start: Time,
    end: Time,
) -> &[(Time, usize)] {
    let all = moments.get(&thread).map_or(&[][..], Vec::as_slice);
    let later = &all[all.partition_point(|&(time, _)| time < start)..];
    let count = later.iter().take_while(|&&(time, _)| time < end).count();
    &later[..count]
}

#[cfg(test)]
mod tests {
    use tracyd_recording::*;

    use super::*;

    #[test]
    #[rustfmt::skip]
    fn a_zone_of_a_fiber_follows_it_from_thread_to_thread() {
        let recording = Recording::new(SessionInfo::default(), 1 << 20);
        let process = recording.add_process(Process::new(1, "game".into()));
        let [a, b, fiber] = [ThreadKind::Profiled, ThreadKind::Profiled, ThreadKind::Fiber]
            .map(|kind| recording.add_thread(Thread { process, tid: 1, name: "".into(), kind }));
        let mut client = recording.lane(Source::Client { process, protocol: 83 });
        let [outer, job] = ["outer", "job"].map(|name| client.intern_location(&Location {
            name: name.into(), function: "".into(), file: "".into(), line: 0, color: 0,
        }));
        for event in [
            Event::ZoneBegin { time: 10, thread: a, location: outer, stack: None },
            Event::FiberEnter { time: 20, thread: a, fiber, group: 0 },
            Event::ZoneBegin { time: 30, thread: fiber, location: job, stack: None },
            Event::FiberLeave { time: 40, thread: a },
            Event::FiberEnter { time: 50, thread: b, fiber, group: 0 },
            Event::ZoneEnd { time: 60, thread: fiber },
            Event::FiberLeave { time: 70, thread: b },
            Event::ZoneEnd { time: 80, thread: a },
        ] {
            assert!(client.push(&event));
        }
        let mut kernel = recording.lane(Source::Kernel);
        let stack = kernel.intern_stack(&[], StackEnd::Complete);
        for (time, thread) in [(5, a), (25, a), (35, a), (45, a), (46, b), (55, b), (65, b)] {
            kernel.push(&Event::cpu_sample(time, thread, stack, None));
        }
        drop((client, kernel));
        recording.finish().unwrap();

        let mut zones = Vec::new();
        visit_stacks(&Scope::whole(&recording), |_, zone| zones.push(zone.unwrap_or_default().to_string()));
        assert_eq!(zones, ["", "outer", "job", "outer", "", "job", ""]);
    }
}

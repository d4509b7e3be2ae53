//! The zones of a client and of the probes nest by their times, in the viewer as in a report.

use std::collections::BTreeMap;

use proptest::collection::vec;
use proptest::prelude::any;
use tracyd_recording::*;
use tracyd_report::Report;
use tracyd_test_simulation::scene::*;
use tracyd_test_support::for_all;
use tracyd_test_support::model::Model;

const US: u64 = 1_000;
const MS: u64 = 1_000_000;
const CLIENT: usize = 0;
const FUNCTIONS: usize = 1;

fn probes(scene: &Scene) -> Lane {
    let process = scene.process;
    scene.recording.lane(Source::Probes { process })
}

fn end(lane: &mut Lane, time: Time, thread: ThreadId) {
    push(lane, &[Event::ZoneEnd { time, thread }]);
}

/// A zone as the viewer shows it, or should. Its times count from the session's start.
#[derive(Clone, Debug, Default, PartialEq)]
struct Shown {
    start: u64,
    end: u64,
    depth: usize,
    texts: Vec<String>,
}

fn shown(model: &Model) -> BTreeMap<String, Shown> {
    let zones = model.zones().map(|zone| {
        let shown = Shown {
            start: zone.time.start as u64,
            end: zone.time.end.unwrap_or(0) as u64,
            depth: zone.depth,
            texts: zone.texts.iter().map(|it| it.to_string()).collect(),
        };
        (zone.name().to_string(), shown)
    });
    zones.collect()
}

/// The start, the end and the depth of each zone, in the order of their names.
fn spans(model: &Model) -> Vec<(u64, u64, usize)> {
    let zones = shown(model).into_values();
    zones.map(|it| (it.start, it.end, it.depth)).collect()
}

/// A program with a client and two lanes of probes, which notes what really happened.
struct Program {
    lanes: [Lane; 3],
    /// Two threads and two fibers.
    threads: [ThreadId; 4],
    /// The lane and the name of each zone that is open on each of them.
    open: [Vec<(usize, String)>; 4],
    last_times: [u64; 4],
    /// The lane, the zone and its own time, by the zone's name.
    zones: BTreeMap<String, (usize, Shown, u64)>,
    /// The client's events that have not arrived yet.
    unsent: Vec<Event<'static>>,
    now: u64,
}

impl Program {
    fn new(scene: &Scene) -> Self {
        let fiber = |name| scene.thread(0, name, ThreadKind::Fiber);
        let worker = scene.thread(101, "worker", ThreadKind::Profiled);
        Self {
            lanes: [scene.client(), probes(scene), probes(scene)],
            threads: [scene.main, worker, fiber("one"), fiber("two")],
            open: Default::default(),
            last_times: [0; 4],
            zones: BTreeMap::new(),
            unsent: Vec::new(),
            now: 0,
        }
    }

    fn send(&mut self, lane: usize, event: Event<'static>) {
        match lane {
            CLIENT => self.unsent.push(event),
            _ => push(&mut self.lanes[lane], &[event]),
        }
    }

    fn deliver(&mut self) {
        push(&mut self.lanes[CLIENT], &std::mem::take(&mut self.unsent));
        self.lanes[CLIENT].flush();
    }

    /// Returns the time of the next event of a thread, whose innermost zone has run until then.
    fn tick(&mut self, on: usize) -> Time {
        self.now += MS;
        let since = std::mem::replace(&mut self.last_times[on], self.now);
        if let Some((_, name)) = self.open[on].last() {
            self.zones.get_mut(name).unwrap().2 += self.now - since;
        }
        START + self.now
    }

    #[rustfmt::skip]
    fn begin(&mut self, lane: usize, on: usize) {
        let (time, name) = (self.tick(on), format!("zone {}", self.zones.len()));
        let location = location(&mut self.lanes[lane], &name);
        self.send(lane, Event::ZoneBegin { time, thread: self.threads[on], location, stack: None });
        let zone = Shown { start: self.now, depth: self.open[on].len(), ..Shown::default() };
        self.zones.insert(name.clone(), (lane, zone, 0));
        self.open[on].push((lane, name));
    }

    fn innermost(&self, lane: usize, on: usize) -> Option<usize> {
        self.open[on].iter().rposition(|it| it.0 == lane)
    }

    fn end(&mut self, lane: usize, on: usize, is_cut: bool) -> Option<()> {
        let index = self.innermost(lane, on)?;
        let (time, thread) = (self.tick(on), self.threads[on]);
        let (_, name) = self.open[on].remove(index);
        self.zones.get_mut(&name)?.1.end = self.now;
        if is_cut {
            self.send(lane, Event::ZoneCut { thread });
        }
        self.send(lane, Event::ZoneEnd { time, thread });
        Some(())
    }

    fn annotate(&mut self, lane: usize, on: usize) -> Option<()> {
        let name = &self.open[on][self.innermost(lane, on)?].1;
        let (thread, text) = (self.threads[on], ["client", "function", "pair"][lane]);
        self.zones.get_mut(name)?.1.texts.push(text.into());
        self.send(lane, Event::ZoneText { thread, text });
        Some(())
    }

    #[rustfmt::skip]
    fn switch(&mut self, on: usize, enters: bool) {
        self.now += MS;
        let (time, thread, fiber) = (START + self.now, self.threads[on % 2], self.threads[2 + on / 2]);
        self.lanes[FUNCTIONS].push(&match enters {
            true => Event::FiberEnter { time, thread, fiber, group: 0 },
            false => Event::FiberLeave { time, thread },
        });
    }
}

#[test]
fn zones_of_three_lanes_nest_by_time_and_only_those_that_cross_are_changed() {
    let steps = vec((0..16, 0..3usize, 0..4usize), 0..1500);
    let mut count = 0;
    for_all(60, (any::<bool>(), steps), |(may_cross, steps)| {
        let scene = Scene::new();
        let (mut program, mut live) = (Program::new(&scene), scene.watch(83));
        for (index, (kind, lane, on)) in steps.into_iter().enumerate() {
            let last = program.open[on].last().map_or(lane, |it| it.0);
            match kind {
                0..4 => program.begin(lane, on),
                4..9 => _ = program.end(if may_cross { lane } else { last }, on, kind == 4),
                9..11 => _ = program.annotate(lane, on),
                11 => program.switch(on, lane > 0),
                12 => program.lanes[lane].flush(),
                13 if lane == 0 => {
                    program.lanes.iter_mut().for_each(Lane::flush);
                    scene.recording.advance_to(START + program.now);
                }
                _ => {
                    live.now = START + program.now;
                    live.settle();
                }
            }
            // The client and the capture each lag by up to 100 ms.
            if index % 100 == 0 || (kind, lane) == (12, CLIENT) {
                program.deliver();
            } else if index % 100 == 50 {
                program.lanes.iter_mut().for_each(Lane::flush);
                scene.recording.advance_to(START + program.now);
            }
        }
        for on in 0..4 {
            while let Some(&(lane, _)) = program.open[on].last() {
                program.end(lane, on, false);
            }
        }
        program.deliver();
        scene.finish(program.lanes);

        for model in [live.finish(), scene.view(83)] {
            assert_eq!(model.counts.zones, program.zones.len() as u64);
            let shown = shown(&model);
            for (name, (lane, zone, _)) in &program.zones {
                let found = &shown[name];
                let depth = if may_cross { found.depth } else { zone.depth };
                if !may_cross || *lane == CLIENT {
                    assert_eq!(
                        *found,
                        Shown {
                            depth,
                            ..zone.clone()
                        },
                        "{name}"
                    );
                }
                assert_eq!(found.start, zone.start, "{name}");
            }
        }
        let report = Report::of(&scene.recording);
        assert_eq!(report.zones.len(), program.zones.len());
        for zone in report.zones {
            let (_, real, self_ns) = &program.zones[&*zone.name];
            let figures = (zone.figures.total_ns, zone.figures.self_ns);
            assert_eq!(figures, (real.end - real.start, *self_ns), "{}", zone.name);
            count += 1;
        }
    });
    assert!(count > 5000, "{count} zones");
}

#[test]
fn a_begin_that_a_clock_error_puts_before_an_end_moves_to_that_end() {
    for is_client_first in [false, true] {
        let scene = Scene::new();
        let mut lanes = [probes(&scene), scene.client()];
        lanes.rotate_left(is_client_first.into());
        for (lane, (name, start, stop)) in lanes.iter_mut().zip([("a", 10, 102), ("b", 100, 900)]) {
            begin(lane, START + start * US, scene.main, name);
            end(lane, START + stop * US, scene.main);
        }
        scene.finish(lanes);
        let expected = [(10 * US, 102 * US, 0), (102 * US, 900 * US, 0)];
        assert_eq!(spans(&scene.view(83)), expected);
    }
}

#[test]
fn a_client_that_comes_later_nests_in_a_probed_zone_that_was_shown_at_once() {
    let scene = Scene::new();
    let (mut functions, mut live) = (probes(&scene), scene.watch(83));
    begin(&mut functions, START + MS, scene.main, "a");
    functions.flush();
    assert_eq!(live.settle().counts.zones, 1);

    let mut client = scene.client();
    zone(&mut functions, START + 3 * MS, scene.main, "c");
    functions.flush();
    scene.recording.advance_to(START + 5 * MS);
    live.now = START + 50 * MS;
    assert_eq!(live.settle().counts.zones, 1);
    begin(&mut client, START + 2 * MS, scene.main, "b");
    client.flush();
    assert_eq!(live.settle().counts.zones, 2);
    // A client that stays quiet holds nothing back for long.
    live.now += SECOND;
    assert_eq!(live.settle().counts.zones, 3);

    end(&mut client, START + 4 * MS, scene.main);
    end(&mut functions, START + 6 * MS, scene.main);
    scene.finish([client, functions]);
    let expected = [
        (MS, 6 * MS, 0),
        (2 * MS, 4 * MS, 1),
        (3 * MS, 3 * MS + 10, 2),
    ];
    assert_eq!(spans(&live.finish()), expected);
}

#[test]
fn a_client_waits_for_the_capture_only_for_a_moment() {
    let scene = Scene::new();
    let (mut client, mut live) = (scene.client(), scene.watch(83));
    begin(&mut client, START + MS, scene.main, "a");
    client.flush();
    assert_eq!(live.settle().counts.zones, 1);

    let mut functions = probes(&scene);
    begin(&mut functions, START + 2 * MS, scene.main, "b");
    zone(&mut client, START + 3 * MS, scene.main, "c");
    client.flush();
    functions.flush();
    assert_eq!(live.settle().counts.zones, 1);
    live.now += SECOND;
    assert_eq!(live.settle().counts.zones, 3);

    // The client's first zone was shown before there were probes, and still gets its text.
    let (thread, text) = (scene.main, "late");
    push(&mut client, &[Event::ZoneText { thread, text }]);
    end(&mut functions, START + 4 * MS, thread);
    end(&mut client, START + 5 * MS, thread);
    scene.finish([client, functions]);
    let model = live.finish();
    let expected = [
        (MS, 5 * MS, 0),
        (2 * MS, 4 * MS, 1),
        (3 * MS, 3 * MS + 10, 2),
    ];
    assert_eq!(spans(&model), expected);
    assert_eq!(shown(&model)["a"].texts, [text]);
}

#[test]
fn zones_of_all_lanes_last_until_a_crash() {
    let scene = Scene::new();
    let (mut kernel, mut functions, mut client) = (scene.kernel(), probes(&scene), scene.client());
    begin(&mut functions, START + 100, scene.main, "a");
    begin(&mut client, START + 200, scene.main, "b");
    zone(&mut functions, START + 300, scene.main, "c");
    zone(&mut client, START + 400, scene.main, "d");
    let crash = fault(&scene, &mut kernel, scene.main, &[0x100]);
    kernel.push_crash(crash);
    scene.finish([kernel, functions, client]);
    let expected = [(100, 500, 0), (200, 500, 1), (300, 310, 2), (400, 410, 2)];
    assert_eq!(spans(&scene.view(83)), expected);
}

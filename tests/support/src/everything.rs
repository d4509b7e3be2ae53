//! The program that sends every kind of event, and what a viewer must show of it.

use std::collections::BTreeMap;
use std::fs;

use crate::model::{LockAction, Model, PlotConfig, Stack, Thread};
use crate::{Captured, Program, StockClient};

/// `tests/programs/everything.cpp` with one client.
#[derive(Clone, Copy, Debug)]
pub struct Everything {
    pub protocol: u32,
    /// A client built for fibers sends all its events through one queue.
    pub fibers: bool,
}

impl Everything {
    pub fn program(self) -> Program {
        let client = StockClient::new(self.protocol);
        Program::new("everything.cpp").client(match self.fibers {
            true => client.define("TRACY_FIBERS"),
            false => client,
        })
    }

    /// What Tracy's capture tool must count.
    pub fn captured(self) -> Captured {
        Captured {
            zones: self.zone_counts().values().sum(),
            frame_marks: 10,
        }
    }

    /// Asserts that a viewer of the given protocol shows all that both ends have.
    pub fn check(self, model: &Model, viewer: u32) {
        let common = self.protocol.min(viewer);
        assert_eq!(model.zone_counts(), self.zone_counts());
        self.check_zones(model);
        check_frames(model);
        check_messages(model, common);
        check_plots(model);
        check_locks(model);
        check_memory(model, common);
        check_gpu(model, common);

        assert!(model.app_info.iter().any(|info| info == "build 42"));
        let parameters = model.parameters.iter().map(|p| (&*p.name, p.value));
        assert_eq!(Vec::from_iter(parameters), [("quality", 9)]);
        if common >= 69 {
            assert_eq!(model.thread("worker").group, 7);
        }
        if common >= 82 {
            let [section] = &model.sections[..] else {
                panic!("{:?}", model.sections);
            };
            assert_eq!(section.text, "level 1");
            assert_eq!(model.section_categories[&section.category], "levels");
            assert!(section.time.duration() > 10_000_000);
        }
        if self.fibers {
            let job = model.thread("job");
            let [(first, from), (second, to)] = job.fiber_runs[..] else {
                panic!("{job:?}");
            };
            assert_ne!(from, to);
            assert!(first.contains(job.zones[0].time.start));
            assert!(second.contains(job.zones[0].time.end.unwrap()));
        }
    }

    fn zone_counts(self) -> BTreeMap<&'static str, u64> {
        let repeated = [("frame", 10), ("inner", 10), ("odd", 5), ("even", 5)];
        let single = ["with stack", "dynamic with stack", "from C", "script"].into_iter();
        let single = single.chain(["contend"]);
        let single = single.chain(self.fibers.then_some("migrates"));
        single.map(|name| (name, 1)).chain(repeated).collect()
    }

    fn check_zones(self, model: &Model) {
        let source = fs::read_to_string(self.program().source()).unwrap();
        let game = main_thread(model);
        for (number, zones) in game.zones.chunks(3).take(10).enumerate() {
            let [frame, inner, transient] = zones else {
                panic!("{zones:?}");
            };
            let location = &frame.location;
            assert_eq!((location.name(), location.function()), ("frame", "frames"));
            assert_eq!(location.color(), 0x102030);
            assert!(location.file().ends_with("everything.cpp"));
            let line = source.lines().nth(location.line() as usize - 1).unwrap();
            assert!(line.contains("ZoneScopedNC"), "{line}");
            assert_eq!(frame.texts, ["first", "second"]);
            assert_eq!(frame.values, [number as u64]);

            assert_eq!((inner.name(), inner.color), ("renamed", Some(0x405060)));
            assert_eq!(transient.name(), ["even", "odd"][number % 2]);
            assert_eq!([frame.depth, inner.depth, transient.depth], [0, 1, 1]);
            assert!(inner.time.duration() > 900_000, "it sleeps for 1 ms");
            assert!(frame.time.contains(inner.time.start));
            assert!(frame.time.contains(transient.time.end.unwrap()));
        }

        assert_eq!(model.thread("worker").zones[0].name(), "contend");
        assert_eq!(model.zones_named("from C")[0].texts, ["checked"]);
        for name in ["with stack", "dynamic with stack", "script"] {
            assert_called(&model.zones_named(name)[0].stack, "other_zones");
        }
        let script = model.zones_named("script")[0].stack.as_ref().unwrap();
        let tick = script.frames().next().unwrap();
        assert_eq!(
            (&*tick.function, &*tick.file, tick.line),
            ("tick", "npc.lua", 7)
        );
    }
}

/// Some clients call it "Main thread", whatever the program names it.
fn main_thread(model: &Model) -> &Thread {
    let mut threads = model.threads.values();
    let main = threads.find(|thread| matches!(model.thread_name(thread), "game" | "Main thread"));
    main.expect("the main thread has its name")
}

#[track_caller]
fn assert_called(stack: &Option<Stack>, function: &str) {
    let stack = stack.as_ref().expect("the event has a stack");
    assert!(
        stack.mentions(function) && stack.mentions("main"),
        "{stack:?}"
    );
}

fn check_frames(model: &Model) {
    assert_eq!(model.frame_marks().len(), 10);
    for (name, continuous) in [("physics", true), ("audio", false)] {
        let set = model.frame_set(name);
        assert_eq!((set.frames.len(), set.continuous), (10, continuous));
    }
    let audio = &model.frame_set("audio").frames;
    for (frame, zone) in audio.iter().zip(model.zones_named("frame")) {
        assert!(frame.end.is_some() && frame.contains(zone.time.start));
    }
    let mut sets = model.frame_sets.values();
    let vsync = sets.find(|set| set.name.to_lowercase().contains("vsync"));
    assert_eq!(vsync.map(|set| set.frames.len()), Some(10));

    let [image] = &model.images[..] else {
        panic!("{:?}", model.images);
    };
    assert_eq!((image.width, image.height, image.flip), (8, 4, true));
    let shown_from = model.frame_sets[&0].frames[image.frame];
    assert_eq!(shown_from, model.frame_marks()[2], "the fourth frame's");
}

fn check_messages(model: &Model, common: u32) {
    let game = main_thread(model).id;
    for origin in ["copied", "literal"] {
        for (colored, color) in [("", None), (", coloured", Some(0x112233))] {
            let plain = model.message(&format!("{origin}{colored}"));
            assert_eq!((plain.thread, plain.color), (game, color));
            assert!(plain.stack.is_none());
            let traced = model.message(&format!("{origin}{colored}, with stack"));
            assert_eq!((traced.thread, traced.color), (game, color));
            assert_called(&traced.stack, "messages");
        }
    }
    assert_eq!(model.message(&"x".repeat(300)).metadata.severity(), 2);
    if common >= 82 {
        assert_eq!(model.message("an error").metadata.severity(), 4);
    }
}

fn check_plots(model: &Model) {
    for (name, first) in [("integer", 0.0), ("float", 0.5), ("double", 0.25)] {
        let values = model.plot(name).points.iter().map(|&(_, value)| value);
        assert_eq!(Vec::from_iter(values), [first, first + 1.0, first + 2.0]);
    }
    let config = PlotConfig {
        format: 1,
        step: true,
        fill: false,
        color: 0x123456,
    };
    assert_eq!(model.plot("integer").config, Some(config));
}

fn check_locks(model: &Model) {
    let (queue, table) = (model.lock("queue"), model.lock("table"));
    assert_eq!((queue.shared, table.shared), (false, true));
    assert!(queue.lifetime.end.is_some() && table.lifetime.end.is_some());
    for (lock, shared, turns) in [(queue, false, 2), (table, false, 1), (table, true, 2)] {
        for action in [LockAction::Wait, LockAction::Obtain, LockAction::Release] {
            let events = lock.events.iter();
            let count = events.filter(|e| (e.action, e.shared) == (action, shared));
            assert_eq!(count.count(), turns, "{action:?} of {lock:?}");
        }
    }
    let marks = queue.events.iter().filter_map(|event| event.mark.as_ref());
    assert_eq!(Vec::from_iter(marks.map(|m| m.function())), ["locks"]);
}

fn check_memory(model: &Model, common: u32) {
    for name in ["", "arena"] {
        let pool = model.pool(name);
        let [plain, traced, kept] = &pool.allocations[..] else {
            panic!("{pool:?}");
        };
        assert_eq!([plain.size, traced.size, kept.size], [16, 32, 5 << 32]);
        assert!(plain.lifetime.end.is_some() && traced.lifetime.end.is_some());
        assert_called(&traced.stack, "memory");
        assert_called(&traced.free_stack, "memory");
        if common >= 74 {
            assert_eq!(kept.lifetime.end.is_some(), name == "arena");
        }
    }
}

fn check_gpu(model: &Model, common: u32) {
    for name in ["graphics", "compute"] {
        let zones = &model.gpu_context(name).zones;
        let shown = zones.iter().map(|zone| {
            let duration = zone.gpu_time.expect("it has times").duration();
            (zone.location.name(), zone.depth, duration)
        });
        assert_eq!(Vec::from_iter(shown), [("pass", 0, 1000), ("draw", 1, 400)]);
        // The context's clock was set shortly before the zone was issued.
        let gpu_start = zones[0].gpu_time.unwrap().start;
        let earliest = model.message("copied").time;
        assert!((earliest..zones[0].cpu_time.start + 100_000).contains(&gpu_start));
    }
    let compute = model.gpu_context("compute");
    assert_called(&compute.zones[1].stack, "gpu");
    if common >= 76 {
        assert_eq!(compute.note_names[&3], "waves");
        assert_eq!(compute.notes[&(compute.zones[0].query, 3)], 64.5);
    }
}

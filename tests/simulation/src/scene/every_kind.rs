//! Writes a few events of every kind into a scene.

use tracyd_recording::*;

use super::constants::START;
use super::events::*;
use super::recording::Scene;

/// A few events of every kind, in the 1,000 ns from `t`. `first` adds what is said only once.
pub fn every_kind(
    scene: &Scene,
    kernel: &mut Lane,
    client: &mut Lane,
    fiber: ThreadId,
    t: Time,
    first: bool,
) {
    let thread = scene.main;
    let stack = scene.stack(kernel, &[0x101, 0x210], StackEnd::Complete);
    push(
        kernel,
        &[
            Event::Wakeup {
                time: t,
                cpu: 1,
                thread,
                waker: None,
            },
            switch(t + 1, 0, None, Some(thread)),
            Event::cpu_sample(t + 50, thread, stack, None),
            switch(t + 900, 0, Some(thread), None),
            Event::WaitStack {
                time: t + 900,
                thread,
                stack,
                weight: 1,
            },
        ],
    );

    let stack = Some(scene.stack(client, &[0x310], StackEnd::Client));
    let location = location(client, "work");
    let [plot, set, pool, name] =
        ["load", "audio", "arena", "speed"].map(|name| client.intern_name(name));
    let lock = |event| Event::Lock { lock: 9, event };
    let gpu = |event| Event::Gpu { context: 3, event };
    let memory = |time, pool, event| Event::Memory {
        time,
        thread,
        pool,
        event,
        stack,
    };
    if first {
        push(
            client,
            &[
                Event::AppInfo {
                    time: t,
                    text: "build 7",
                },
                Event::PlotConfig {
                    plot,
                    format: 2,
                    step: true,
                    fill: false,
                    color: 0x445566,
                },
                Event::Parameter {
                    index: 4,
                    name,
                    kind: 0,
                    value: 11,
                },
                Event::SectionSetup {
                    category: 2,
                    name: "levels",
                },
                Event::ThreadGroup { thread, group: 5 },
                lock(LockEvent::Announce {
                    time: t,
                    location,
                    shared: true,
                }),
                lock(LockEvent::Name { name: "world" }),
                gpu_context(3),
                gpu(GpuEvent::Name { name: "graphics" }),
                gpu(GpuEvent::AnnotationName {
                    note: 1,
                    name: "triangles",
                }),
            ],
        );
    }
    let ticks = (t - START) as i64;
    push(
        client,
        &[
            Event::ZoneBegin {
                time: t + 10,
                thread,
                location,
                stack,
            },
            Event::ZoneText {
                thread,
                text: "text",
            },
            Event::ZoneName {
                thread,
                name: "renamed",
            },
            Event::ZoneValue { thread, value: 42 },
            Event::ZoneColor {
                thread,
                color: 0x778899,
            },
            Event::SectionEnter {
                time: t + 11,
                section: 0,
                category: 2,
                text: "level 1",
            },
            Event::Frame {
                time: t + 12,
                set: Some(set),
                mark: FrameMark::Start,
            },
            Event::Frame {
                time: t + 13,
                set: None,
                mark: FrameMark::Boundary,
            },
            Event::FrameImage {
                offset: 0,
                width: 4,
                height: 4,
                flip: true,
                pixels: &[7; 8],
            },
            Event::Message {
                time: t + 14,
                thread,
                text: "hello",
                color: Some(0xff0000),
                severity: Severity::Error,
                stack,
            },
            Event::Plot {
                time: t + 15,
                plot,
                value: f64::NAN,
            },
            Event::Plot {
                time: t + 16,
                plot,
                value: 0.5,
            },
            memory(
                t + 20,
                None,
                MemoryEvent::Alloc {
                    address: 0x1000,
                    size: 64,
                },
            ),
            memory(
                t + 21,
                Some(pool),
                MemoryEvent::Alloc {
                    address: 0x1000,
                    size: 32,
                },
            ),
            lock(LockEvent::Wait {
                time: t + 30,
                thread,
                shared: false,
            }),
            lock(LockEvent::Obtain {
                time: t + 31,
                thread,
                shared: false,
            }),
            lock(LockEvent::Mark { thread, location }),
            Event::FiberEnter {
                time: t + 40,
                thread,
                fiber,
                group: 1,
            },
        ],
    );
    zone(client, t + 41, fiber, "job");
    gpu_zone(client, 3, t + 60, thread, 0);
    push(
        client,
        &[
            Event::FiberLeave {
                time: t + 80,
                thread,
            },
            gpu(GpuEvent::Annotation {
                thread,
                query: 0,
                note: 1,
                value: 3.0,
            }),
            gpu_time(3, 1, ticks + 200),
            gpu_time(3, 0, ticks + 100),
            gpu(GpuEvent::Calibration {
                time: t + 1000,
                gpu_time: ticks + 1000,
                cpu_delta_ns: 1000,
            }),
            gpu(GpuEvent::Sync {
                time: t + 1000,
                gpu_time: ticks + 1000,
            }),
            lock(LockEvent::Release {
                time: t + 90,
                thread,
                shared: false,
            }),
            lock(LockEvent::Wait {
                time: t + 91,
                thread,
                shared: true,
            }),
            lock(LockEvent::Obtain {
                time: t + 92,
                thread,
                shared: true,
            }),
            lock(LockEvent::Release {
                time: t + 93,
                thread,
                shared: true,
            }),
            memory(t + 94, None, MemoryEvent::Free { address: 0x1000 }),
            memory(t + 95, Some(pool), MemoryEvent::Discard),
            Event::Frame {
                time: t + 96,
                set: Some(set),
                mark: FrameMark::End,
            },
            Event::SectionLeave {
                time: t + 97,
                section: 0,
            },
            Event::Untimed {
                time: t + 98,
                location,
            },
            Event::FrameCut { time: t + 99 },
            Event::ZoneCut { thread },
            Event::ZoneEnd {
                time: t + 950,
                thread,
            },
        ],
    );
}

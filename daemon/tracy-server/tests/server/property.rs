//! Whatever a recording holds, and wherever a viewer joins or stalls, its stream is accepted.

use fastrand::Rng;
use proptest::collection::vec;
use proptest::prelude::{Strategy, any};
use proptest::sample::{Index, select};
use tracyd_recording::*;
use tracyd_test_simulation::scene::*;
use tracyd_test_support::{PROTOCOLS, for_all};

const CASES: u32 = 140;

/// One event, and what happens after it.
#[derive(Debug)]
struct Step {
    lane: usize,
    /// [`Dice`] makes the event from this. Shrinking drops whole steps, which is what helps.
    event_seed: u64,
    then: Then,
}

#[derive(Debug)]
enum Then {
    Nothing,
    ViewerJoins,
    LaneIsReplaced,
    ViewerReads(Index),
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let then = (0..2000u32, any::<Index>()).prop_map(|(kind, viewer)| match kind {
        0..1990 => Then::Nothing,
        1990 => Then::ViewerJoins,
        1991 => Then::LaneIsReplaced,
        _ => Then::ViewerReads(viewer),
    });
    let step = (0..5usize, any::<u64>().no_shrink(), then);
    vec(
        step.prop_map(|(lane, event_seed, then)| Step {
            lane,
            event_seed,
            then,
        }),
        0..8000,
    )
}

/// Makes arbitrary events. It uses few distinct ids, so that events often refer to the same things.
struct Dice<'a> {
    rng: Rng,
    scene: &'a Scene,
    threads: Vec<ThreadId>,
    long_text: &'a str,
    now: Time,
}

impl<'a> Dice<'a> {
    fn pick<T: Copy>(&mut self, values: &[T]) -> T {
        values[self.rng.usize(..values.len())]
    }

    fn time(&mut self) -> Time {
        self.now += self.rng.u64(..1000);
        match self.rng.u32(..2000) {
            0 => self.pick(&[0, START - 1, START + (1 << 48), u64::MAX]),
            1..200 => self.now - self.rng.u64(..5000),
            _ => self.now,
        }
    }

    fn text(&mut self) -> &'a str {
        match self.rng.u32(..200) {
            0 => self.long_text,
            _ => self.pick(&[
                "",
                "a",
                "a\0b",
                "Frame",
                "a (game 100)",
                "Default allocator",
            ]),
        }
    }

    fn event(&mut self, lane: &mut Lane) -> Event<'a> {
        let (time, text, flag) = (self.time(), self.text(), self.rng.bool());
        let crowd = self.pick(&[5, 5, self.threads.len()]);
        let [thread, other] = [(); 2].map(|()| self.threads[self.rng.usize(..crowd)]);
        let (small, byte) = (self.rng.u8(..3), self.pick(&[0, 1, 2, 9, 255]));
        let name = lane.intern_name(self.text());
        let location = location(lane, self.text());
        let offsets = [(); 3].map(|()| self.pick(&[0, 0x101, 0x110, 1 << 32, u64::MAX]));
        let end = self.pick(&[StackEnd::Complete, StackEnd::Truncated]);
        let some_stack = self
            .scene
            .stack(lane, &offsets[..self.rng.usize(..=3)], end);
        let stack = self.rng.bool().then_some(some_stack);
        let (set, cpu) = (flag.then_some(name), self.pick(&[0, 1, 2, 300]));
        match self.rng.u32(..40) {
            0 if small == 0 => Event::SamplingPeriod {
                time,
                period_ns: self.pick(&[0, 300_000, 2_500_000, u64::MAX]),
            },
            0 => Event::cpu_sample(time, thread, some_stack, None),
            1 => Event::WaitStack {
                time,
                thread,
                stack: some_stack,
                weight: self.pick(&[0, 1, 8, u32::MAX]),
            },
            2..5 => switch(
                time,
                cpu,
                flag.then_some(thread),
                (small > 0).then_some(other),
            ),
            5 => Event::Wakeup {
                time,
                cpu,
                thread,
                waker: None,
            },
            6..9 => Event::ZoneBegin {
                time,
                thread,
                location,
                stack,
            },
            9..12 => Event::ZoneEnd { time, thread },
            12 => self.pick(&[
                Event::ZoneText { thread, text },
                Event::ZoneName { thread, name: text },
                Event::ZoneCut { thread },
                Event::Untimed { time, location },
                Event::FrameCut { time },
                Event::ZoneValue {
                    thread,
                    value: time,
                },
                Event::ZoneColor {
                    thread,
                    color: u32::MAX,
                },
            ]),
            13..15 => Event::Frame {
                time,
                set,
                mark: self.pick(&[FrameMark::Boundary, FrameMark::Start, FrameMark::End]),
            },
            15 => Event::FrameImage {
                offset: self.rng.i32(-3..2),
                width: self.pick(&[0, 3, 4, 4]),
                height: 4,
                flip: flag,
                pixels: &[1; 8],
            },
            16 => Event::Message {
                time,
                thread,
                text,
                color: None,
                severity: Severity::Fatal,
                stack,
            },
            17 => Event::Plot {
                time,
                plot: name,
                value: self.pick(&[1.0, f64::NAN, f64::INFINITY]),
            },
            18 => self.pick(&[
                Event::AppInfo { time, text },
                Event::PlotConfig {
                    plot: name,
                    format: byte,
                    step: flag,
                    fill: flag,
                    color: 0,
                },
                Event::SectionSetup {
                    category: byte.into(),
                    name: text,
                },
                Event::Parameter {
                    index: small.into(),
                    name,
                    kind: byte,
                    value: 0,
                },
                Event::ThreadGroup { thread, group: 1 },
                Event::Fault {
                    time,
                    rule: name,
                    location: Some(location),
                    count: 1,
                },
                Event::Note { time, text },
            ]),
            19..21 => Event::FiberEnter {
                time,
                thread,
                fiber: other,
                group: 0,
            },
            21 => Event::FiberLeave { time, thread },
            22 => Event::SectionEnter {
                time,
                section: small.into(),
                category: byte.into(),
                text,
            },
            23 => Event::SectionLeave {
                time,
                section: small.into(),
            },
            24..27 => {
                let (address, size) = (small.into(), self.pick(&[0, 64, u64::MAX]));
                let event = self.pick(&[
                    MemoryEvent::Alloc { address, size },
                    MemoryEvent::Free { address },
                    MemoryEvent::Discard,
                ]);
                Event::Memory {
                    time,
                    thread,
                    pool: set,
                    event,
                    stack,
                }
            }
            27..34 => {
                let shared = flag;
                let [wait, obtain, release] = lock_use(time, thread, shared);
                let event = match self.rng.u32(..100) {
                    0 => LockEvent::Terminate { time },
                    _ => self.pick(&[
                        LockEvent::Announce {
                            time,
                            location,
                            shared,
                        },
                        LockEvent::Name { name: text },
                        wait,
                        obtain,
                        release,
                        LockEvent::Mark { thread, location },
                    ]),
                };
                Event::Lock {
                    lock: (small / 2).into(),
                    event,
                }
            }
            _ => {
                let query = self.rng.u16(..4);
                let gpu_time = match self.rng.u32(..30) {
                    0 => self.pick(&[0, -1, 1 << 40, i64::MAX, i64::MIN]),
                    _ => time as i64,
                };
                let tick_ns = self.pick(&[1.0, 1.0, 52.08, 0.0, f32::NAN]);
                let event = self.pick(&[
                    GpuEvent::Context {
                        time,
                        gpu_time,
                        tick_ns,
                        thread: (small == 0).then_some(other),
                        api: byte,
                        calibrated: flag,
                    },
                    GpuEvent::ZoneBegin {
                        time,
                        thread,
                        query,
                        location,
                        stack,
                    },
                    GpuEvent::ZoneEnd {
                        time,
                        thread,
                        query,
                    },
                    GpuEvent::Time { query, gpu_time },
                    GpuEvent::Time { query, gpu_time },
                    GpuEvent::Calibration {
                        time,
                        gpu_time,
                        cpu_delta_ns: i64::from(byte) * 1000,
                    },
                    GpuEvent::Sync { time, gpu_time },
                    GpuEvent::Annotation {
                        thread,
                        query,
                        note: 0,
                        value: 0.0,
                    },
                ]);
                Event::Gpu {
                    context: self.rng.u8(..2),
                    event,
                }
            }
        }
    }
}

#[test]
fn any_recording_gives_a_stream_that_the_viewer_accepts() {
    let long_text = "é".repeat(40_000);
    let (mut zones, mut gaps) = (0, 0);
    let buffer_sizes = select(vec![16 << 10, 1 << 20, 64 << 20]);
    let sessions = (
        select(PROTOCOLS.to_vec()),
        buffer_sizes,
        any::<bool>(),
        steps(),
    );
    for_all(
        CASES,
        sessions,
        |(protocol, buffer_bytes, has_probes, steps)| {
            let scene = Scene::with(START, buffer_bytes);
            let kinds = [
                ThreadKind::Profiled,
                ThreadKind::Fiber,
                ThreadKind::Profiled,
                ThreadKind::Fiber,
                ThreadKind::Foreign,
            ];
            let threads = (0..150)
                .map(|index| scene.thread(index / 2, "thread", kinds[index as usize % 5]))
                .collect();
            let mut dice = Dice {
                rng: Rng::with_seed(0),
                scene: &scene,
                threads,
                long_text: &long_text,
                now: START,
            };
            let open_lane = |index| match index {
                3.. if has_probes => scene.recording.lane(Source::Probes {
                    process: scene.process,
                }),
                _ => scene.client(),
            };
            let mut lanes = [
                scene.kernel(),
                open_lane(1),
                open_lane(2),
                open_lane(3),
                open_lane(4),
            ];
            let mut watchers = vec![scene.watch(protocol)];
            for step in steps {
                dice.rng.seed(step.event_seed);
                let lane = &mut lanes[step.lane];
                let event = dice.event(lane);
                if let Event::Switch { time, cpu, to, .. } = event
                    && dice.rng.bool()
                {
                    let since = dice.time().saturating_sub(dice.rng.u64(..100_000));
                    let thread = to.filter(|_| dice.rng.u8(..4) > 0);
                    lane.push(&Event::FoundRunning {
                        time,
                        cpu,
                        thread,
                        since,
                    });
                }
                lane.push(&event);
                match step.then {
                    Then::Nothing => {}
                    Then::ViewerJoins => watchers.push(scene.watch(protocol)),
                    Then::LaneIsReplaced => *lane = open_lane(step.lane),
                    Then::ViewerReads(viewer) => {
                        lane.flush();
                        let watcher = viewer.get_mut(&mut watchers);
                        watcher.now += dice.rng.u64(..SECOND / 5);
                        watcher.settle();
                    }
                }
            }
            scene.finish(lanes);
            for watcher in watchers {
                let model = watcher.finish();
                zones += model.counts.zones;
                gaps += u32::from(told(&model, "left the history").is_some());
            }
        },
    );
    assert!(
        zones > 100 * u64::from(CASES) && gaps > CASES / 4,
        "{zones} zones, {gaps} gaps"
    );
}

//! Recordings made by hand, and a strict viewer joined to them in memory.

use std::sync::Arc;

use tracyd_protocol::{Hello, Version};
use tracyd_recording::*;
use tracyd_test_support::StrictViewer;
use tracyd_test_support::model::Model;
use tracyd_tracy_server::{Sources, Stream};

pub const SECOND: u64 = 1_000_000_000;
/// When the session starts. Viewers show times from here.
pub const START: Time = 1000 * SECOND;
pub const SOURCE_FILE: &str = "/src/game.cpp";
pub const SOURCE_TEXT: &str = "int main() {}\n";

pub struct Scene {
    pub recording: Recording,
    pub process: ProcessId,
    pub main: ThreadId,
    pub module: ModuleId,
}

impl Scene {
    pub fn new() -> Self {
        Self::with(START, 256 << 20)
    }

    /// `origin` is when the program started.
    pub fn with(origin: Time, buffer_bytes: u64) -> Self {
        Self::with_cpus(origin, buffer_bytes, 300)
    }

    pub fn with_cpus(origin: Time, buffer_bytes: u64, cpus: u32) -> Self {
        let info = SessionInfo {
            name: "game".into(),
            pid: 100,
            start: START,
            origin,
            start_unix_ns: 1_700_000_000 * SECOND,
            sampling_period_ns: 1_000_000,
            host: "test".into(),
            cpus: Vec::from_iter((0..cpus).map(|id| Cpu {
                id,
                package: 0,
                die: 0,
                core: id / 2,
            })),
        };
        let recording = Recording::new(info, buffer_bytes);
        let process = recording.add_process(Process {
            pid: 100,
            name: "game".into(),
        });
        let main = recording.add_thread(Thread {
            process,
            tid: 100,
            name: "main".into(),
            kind: ThreadKind::Profiled,
        });
        let module = recording.add_module(Module {
            path: "/bin/game".into(),
            build_id: Vec::new(),
            kind: ModuleKind::Elf,
        });
        Self {
            recording,
            process,
            main,
            module,
        }
    }

    pub fn thread(&self, tid: u32, name: &str, kind: ThreadKind) -> ThreadId {
        self.recording.add_thread(Thread {
            process: self.process,
            tid,
            name: name.into(),
            kind,
        })
    }

    pub fn kernel(&self) -> Lane {
        self.recording.lane(Source::Kernel)
    }

    pub fn client(&self) -> Lane {
        self.recording.lane(Source::Client {
            process: self.process,
            protocol: 76,
        })
    }

    /// Another process, with its client and its thread.
    pub fn child(&self, pid: u32, name: &str) -> (Lane, ThreadId) {
        let process = self.recording.add_process(Process {
            pid,
            name: name.into(),
        });
        let thread = Thread {
            process,
            tid: pid,
            name: name.into(),
            kind: ThreadKind::Profiled,
        };
        (
            self.recording.lane(Source::Client {
                process,
                protocol: 76,
            }),
            self.recording.add_thread(thread),
        )
    }

    pub fn stack(&self, lane: &mut Lane, offsets: &[u64], end: StackEnd) -> StackId {
        let module = self.module;
        lane.intern_stack(
            &Vec::from_iter(offsets.iter().map(|&offset| Frame { module, offset })),
            end,
        )
    }

    /// Names each new frame after its function, of which there is one in every 0x100 bytes. At an
    /// odd offset, `helper` is inlined.
    pub fn resolve(&self) {
        for (id, frame) in self
            .recording
            .take_unresolved_frames(std::time::Duration::ZERO)
        {
            let function_start = frame.offset & !0xff;
            let source = |function: String| SourceFrame {
                function: function.into(),
                file: SOURCE_FILE.into(),
                line: frame.offset as u32,
            };
            let inlined = (frame.offset % 2 == 1).then(|| source("helper".into()));
            let frames = inlined
                .into_iter()
                .chain([source(format!("f{:x}", function_start >> 8))])
                .collect();
            self.recording.set_symbol(
                id,
                Symbol {
                    function_start,
                    function_size: 0x100,
                    frames,
                },
            );
        }
    }

    pub fn finish(&self, lanes: impl IntoIterator<Item = Lane>) {
        lanes.into_iter().for_each(drop);
        self.resolve();
        self.recording.finish().unwrap();
    }

    pub fn watch(&self, protocol: u32) -> Watcher {
        let mut viewer = StrictViewer::new(protocol);
        assert_eq!(viewer.take_output(), Hello { protocol }.encode());
        let version = Version::from_number(protocol).unwrap();
        Watcher {
            stream: Stream::new(self.recording.clone(), version, sources()),
            viewer,
            now: START,
        }
    }

    /// What a viewer shows of the finished recording.
    #[track_caller]
    pub fn view(&self, protocol: u32) -> Model {
        self.watch(protocol).finish()
    }
}

pub fn sources() -> Sources {
    Arc::new(|path| (path == SOURCE_FILE).then(|| SOURCE_TEXT.into()))
}

pub struct Watcher {
    pub stream: Stream,
    viewer: StrictViewer,
    pub now: Time,
}

impl Watcher {
    /// For when the answers would take the viewer gigabytes.
    pub fn without_queries(self) -> Self {
        let viewer = self.viewer.credits(0);
        Self { viewer, ..self }
    }

    /// Runs both sides until neither has anything to say.
    #[track_caller]
    pub fn settle(&mut self) -> &Model {
        loop {
            let is_busy = self.stream.advance(self.now).unwrap();
            let output = self.stream.output();
            if !is_busy && output.is_empty() {
                return self.viewer.model().unwrap();
            }
            if let Err(reason) = self.viewer.feed(output) {
                panic!("the strict viewer rejects the stream: {reason}");
            }
            self.stream.consume(output.len());
            self.stream.receive(&self.viewer.take_output());
        }
    }

    #[track_caller]
    pub fn finish(mut self) -> Model {
        self.settle();
        let model = self.viewer.finish().unwrap();
        assert!(self.stream.is_done());
        model
    }
}

#[track_caller]
pub fn push(lane: &mut Lane, events: &[Event]) {
    for event in events {
        assert!(lane.push(event), "the recording refuses {event:?}");
    }
}

pub fn location(lane: &mut Lane, name: &str) -> LocationId {
    lane.intern_location(&Location {
        name: name.into(),
        function: "run".into(),
        file: SOURCE_FILE.into(),
        line: 7,
        color: 0x112233,
    })
}

pub fn begin(lane: &mut Lane, time: Time, thread: ThreadId, name: &str) {
    let location = location(lane, name);
    push(
        lane,
        &[Event::ZoneBegin {
            time,
            thread,
            location,
            stack: None,
        }],
    );
}

/// One that lasts 10 ns.
pub fn zone(lane: &mut Lane, time: Time, thread: ThreadId, name: &str) {
    begin(lane, time, thread, name);
    push(
        lane,
        &[Event::ZoneEnd {
            time: time + 10,
            thread,
        }],
    );
}

pub fn switch(
    time: Time,
    cpu: u16,
    from: Option<ThreadId>,
    to: Option<ThreadId>,
) -> Event<'static> {
    Event::Switch {
        time,
        cpu,
        from,
        to,
        state: TaskState::Sleeping,
    }
}

/// Announces a Vulkan context whose ticks are nanoseconds since the session's start.
pub fn gpu_context(context: u8) -> Event<'static> {
    let event = GpuEvent::Context {
        time: START,
        gpu_time: 0,
        tick_ns: 1.0,
        thread: None,
        api: 2,
        calibrated: true,
    };
    Event::Gpu { context, event }
}

/// A zone that holds `query` and the next one.
pub fn gpu_zone(lane: &mut Lane, context: u8, time: Time, thread: ThreadId, query: u16) {
    let location = location(lane, "draw");
    let begin = GpuEvent::ZoneBegin {
        time,
        thread,
        query,
        location,
        stack: None,
    };
    let end = GpuEvent::ZoneEnd {
        time: time + 10,
        thread,
        query: query + 1,
    };
    push(
        lane,
        &[begin, end].map(|event| Event::Gpu { context, event }),
    );
}

pub fn gpu_time(context: u8, query: u16, gpu_time: i64) -> Event<'static> {
    Event::Gpu {
        context,
        event: GpuEvent::Time { query, gpu_time },
    }
}

/// The count in tracyd's last message that contains `text`.
pub fn told(model: &Model, text: &str) -> Option<u64> {
    let message = model
        .messages
        .iter()
        .rfind(|message| message.text.contains(text))?;
    message
        .text
        .rsplit(": ")
        .find_map(|part| part.split(' ').next()?.parse().ok())
}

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
            Event::Sample {
                time: t + 50,
                thread,
                stack,
            },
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
            Event::ZoneEnd {
                time: t + 950,
                thread,
            },
        ],
    );
}

/// A thread's wait for a lock, its hold and its release, all in one instant.
pub fn lock_use(time: Time, thread: ThreadId, shared: bool) -> [LockEvent<'static>; 3] {
    [
        LockEvent::Wait {
            time,
            thread,
            shared,
        },
        LockEvent::Obtain {
            time,
            thread,
            shared,
        },
        LockEvent::Release {
            time,
            thread,
            shared,
        },
    ]
}

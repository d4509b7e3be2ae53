//! A source that makes up valid events of every kind.

use fastrand::Rng;
use tracyd_recording::*;

use crate::reading::describe;

pub fn recording(buffer_bytes: u64) -> Recording {
    let info = SessionInfo {
        name: "game".into(),
        start: 1000,
        ..SessionInfo::default()
    };
    Recording::new(info, buffer_bytes)
}

pub fn add_process(recording: &Recording) -> ProcessId {
    let name = "game".into();
    recording.add_process(Process::new(7, name))
}

pub fn add_thread(recording: &Recording, process: ProcessId, name: &str) -> ThreadId {
    recording.add_thread(Thread {
        process,
        tid: 8,
        name: name.into(),
        kind: ThreadKind::Profiled,
    })
}

pub fn add_module(recording: &Recording) -> ModuleId {
    recording.add_module(Module {
        path: "/opt/game".into(),
        build_id: vec![0xab, 0xcd],
        kind: ModuleKind::Elf,
    })
}

pub fn location(line: u32) -> Location {
    Location {
        name: "".into(),
        function: "update".into(),
        file: "game.cpp".into(),
        line,
        color: 0,
    }
}

pub fn symbol(function: &str) -> Symbol {
    let frame = SourceFrame {
        function: function.into(),
        file: "game.cpp".into(),
        line: 3,
    };
    Symbol {
        function_start: 16,
        function_size: 32,
        frames: vec![frame],
        definitions: Vec::new(),
    }
}

pub struct Program {
    pub lane: Lane,
    /// A description of each event that the lane took.
    pub sent: Vec<String>,
    rng: Rng,
    time: Time,
    process: ProcessId,
    module: ModuleId,
    threads: Vec<ThreadId>,
    names: Vec<NameId>,
}

impl Program {
    pub fn new(recording: &Recording, seed: u64) -> Self {
        let (process, protocol) = (add_process(recording), 83);
        let mut lane = recording.lane(Source::Client { process, protocol });
        Self {
            sent: Vec::new(),
            rng: Rng::with_seed(seed),
            time: 1000,
            process,
            module: add_module(recording),
            threads: (["a", "b", "c"].map(|it| add_thread(recording, process, it))).into(),
            names: ["x", "y"].map(|name| lane.intern_name(name)).into(),
            lane,
        }
    }

    /// Sends `count` more events, and flushes.
    pub fn run(&mut self, count: usize) {
        let goal = self.sent.len() + count;
        while self.sent.len() < goal {
            let event = self.any_event();
            if self.is_plausible(&event) && self.lane.state().clone().apply(&event) {
                assert!(self.lane.push(&event));
                self.sent.push(describe(self.lane.recording(), &event));
            }
        }
        self.lane.flush();
    }

    /// Rules out what no real program does, though a lane would take it.
    fn is_plausible(&self, event: &Event) -> bool {
        let state = self.lane.state();
        match *event {
            Event::Switch { cpu, from, to, .. } => {
                let is_free = to.is_none() || (0..2).all(|cpu| state.running(cpu) != to);
                from == state.running(cpu) && is_free
            }
            Event::Lock { lock, event } => state.lock(lock).is_none_or(|lock| match event {
                LockEvent::Wait { thread, .. } => lock.waiters.iter().all(|it| it.thread != thread),
                LockEvent::Obtain { .. } => lock.holders.is_empty(),
                _ => true,
            }),
            _ => true,
        }
    }

    #[rustfmt::skip]
    fn any_event(&mut self) -> Event<'static> {
        let rng = &mut self.rng;
        self.time += rng.u64(..100_000);
        let (time, process) = (self.time, self.process);
        let [thread, other] = [(); 2].map(|()| self.threads[rng.usize(..3)]);
        let name = self.names[rng.usize(..2)];
        let text = ["", "level 1", "größe\n"][rng.usize(..3)];
        let location = self.lane.intern_transient_location(&location(rng.u32(..6)));
        let frames = [rng.u64(..4), 100].map(|offset| Frame { module: self.module, offset });
        let known = self.lane.intern_stack(&frames, StackEnd::Complete);
        let (stack, maybe) = (rng.bool().then_some(known), rng.bool().then_some(other));
        let (cpu, query, small) = (rng.u16(..2), rng.u16(..6), rng.u32(..3));
        let (wide, gpu_time, flag) = (rng.u64(..), rng.i64(..), rng.bool());
        let (state, shared) = (TaskState::Sleeping, false);
        let lock = |event| Event::Lock { lock: small, event };
        let gpu = |event| Event::Gpu { context: cpu as u8, event };
        let memory = |event| Event::Memory { time, thread, pool: Some(name), event, stack };
        let frame = |set, mark| Event::Frame { time, set, mark };
        match rng.u8(..58) {
            0 => Event::cpu_sample(time, thread, known, None),
            1 => Event::SamplingPeriod { time, period_ns: wide },
            2 => Event::Switch { time, cpu, from: self.lane.state().running(cpu), to: maybe, state },
            3 if small == 0 => Event::Migration { time, thread, from_cpu: cpu, to_cpu: query },
            3 if small == 1 => Event::FoundRunning { time, cpu, thread: maybe, since: wide },
            3 if small == 2 => Event::SwitchGap { time, cpu },
            3 => Event::Wakeup { time, cpu, thread, waker: maybe },
            4 => Event::WaitStack { time, thread, stack: known, weight: small },
            5 => Event::ThreadStart { time, thread, state },
            6 => Event::ProcessExit { time, process, status: -1 },
            7 => Event::ZoneText { thread, text },
            8 => Event::ZoneName { thread, name: text },
            9 => Event::ZoneValue { thread, value: wide },
            10 if small == 0 => Event::ZoneCut { thread },
            10 if small == 1 => Event::Untimed { time, location },
            10 if small == 2 => Event::FrameCut { time },
            10 => Event::ZoneColor { thread, color: small },
            11 => frame(None, FrameMark::Boundary),
            12 => frame(Some(name), FrameMark::Start),
            13 => frame(Some(name), FrameMark::End),
            14 => Event::FrameImage { offset: -1, width: 4, height: 4, flip: flag, pixels: &[0xff; 8] },
            15 => Event::Message { time, thread, text, color: Some(1), severity: Severity::Fatal, stack },
            16 if small == 0 && query == 0 => Event::AppInfo { time, text },
            17 => Event::Plot { time, plot: name, value: rng.f64() },
            18 => Event::PlotConfig { plot: name, format: 1, step: flag, fill: !flag, color: small },
            19 => lock(LockEvent::Announce { time, location, shared: flag }),
            20 if query == 0 => lock(LockEvent::Terminate { time }),
            21 => lock(LockEvent::Name { name: text }),
            22 => lock(LockEvent::Wait { time, thread, shared }),
            23 => lock(LockEvent::Obtain { time, thread, shared }),
            24 => lock(LockEvent::Release { time, thread, shared }),
            25 => lock(LockEvent::Mark { thread, location }),
            26 => memory(MemoryEvent::Alloc { address: wide, size: 8 }),
            27 => memory(MemoryEvent::Free { address: wide }),
            28 => memory(MemoryEvent::Discard),
            29 => Event::FiberEnter { time, thread, fiber: other, group: -3 },
            30 => Event::FiberLeave { time, thread },
            31 => Event::SectionSetup { category: cpu, name: text },
            32 => Event::SectionEnter { time, section: small, category: cpu, text },
            33 => Event::SectionLeave { time, section: small },
            34 => Event::ThreadGroup { thread, group: 2 },
            35 => Event::Parameter { index: small, name, kind: 1, value: i32::MIN },
            36 => gpu(GpuEvent::Context { time, gpu_time, tick_ns: 0.5, thread: maybe, api: 2, calibrated: true }),
            37 => gpu(GpuEvent::Name { name: text }),
            38 => gpu(GpuEvent::ZoneBegin { time, thread, query, location, stack }),
            39 | 40 => gpu(GpuEvent::ZoneEnd { time, thread, query }),
            41 | 42 => gpu(GpuEvent::Time { query, gpu_time }),
            43 => gpu(GpuEvent::Calibration { time, gpu_time, cpu_delta_ns: 5 }),
            44 => gpu(GpuEvent::Sync { time, gpu_time }),
            45 => gpu(GpuEvent::AnnotationName { note: 1, name: text }),
            46 => gpu(GpuEvent::Annotation { thread, query, note: 1, value: 0.25 }),
            47 => Event::Loss { time, cause: Loss::Samples, count: 3 },
            48 => Event::Fault { time, rule: name, location: Some(location), count: 2 },
            49 => Event::Note { time, text },
            50..=52 => Event::ZoneBegin { time, thread, location, stack },
            _ => Event::ZoneEnd { time, thread },
        }
    }
}

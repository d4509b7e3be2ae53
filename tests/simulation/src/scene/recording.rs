//! Builds a recording by hand.

use tracyd_protocol::{Hello, Version};
use tracyd_recording::*;
use tracyd_test_support::StrictViewer;
use tracyd_test_support::model::Model;
use tracyd_tracy_server::Stream;

use super::constants::{SECOND, SOURCE_FILE, START, sources};
use super::watcher::Watcher;

/// A recording under construction. It starts with one process, one thread and one module.
pub struct Scene {
    pub recording: Recording,
    pub process: ProcessId,
    pub main: ThreadId,
    pub module: ModuleId,
}

impl Default for Scene {
    fn default() -> Self {
        Self::new()
    }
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
            sampled: Default::default(),
            name: "game".into(),
            pid: 100,
            start: START,
            origin,
            start_unix_ns: 1_700_000_000 * SECOND,
            clock_error_ns: None,
            sampling_period_ns: 1_000_000,
            host: "test".into(),
            arch: tracyd_recording::Arch::X86_64,
            cpus: Vec::from_iter((0..cpus).map(|id| Cpu {
                id,
                package: 0,
                die: 0,
                core: id / 2,
            })),
        };
        let recording = Recording::new(info, buffer_bytes);
        let process = recording.add_process(Process::new(100, "game".into()));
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
        let process = self.recording.add_process(Process::new(pid, name.into()));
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
        for (id, frame) in self.recording.take_unresolved_frames() {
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
                    definitions: Vec::new(),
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

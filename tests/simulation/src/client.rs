//! A client, tracyd's ingest and a viewer, joined in memory on a made-up clock.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::io::ErrorKind::Unsupported;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::{Arc, Mutex};

use tracyd_program::{ProcessAccess, Target};
use tracyd_protocol::{FrameWriter, Hello, Item, KeyedString, OnDemand, Query, Version};
use tracyd_recording::*;
use tracyd_sys::ticks::{Anchor, Clock};
use tracyd_test_support::StrictViewer;
use tracyd_test_support::model::Model;
use tracyd_tracy_ingest::decode::{AddressSpace, Ids, Ingest, IngestConfig};
use tracyd_tracy_server::Stream;

/// The time of a client's tick 0. A tick is a nanosecond.
pub const START: Time = 1_000_000_000_000;

/// Makes an empty recording that starts at [`START`].
pub fn recording(buffer_bytes: u64) -> Recording {
    let info = SessionInfo {
        start: START,
        origin: START,
        ..SessionInfo::default()
    };
    Recording::new(info, buffer_bytes)
}

/// The process of a simulated client. It has no files and no sockets.
struct SimulatedProcess {
    recording: Recording,
    process: ProcessId,
    module: ModuleId,
    threads: Mutex<HashMap<u32, ThreadId>>,
}

impl ProcessAccess for SimulatedProcess {
    fn open_proc(&self, _: &str) -> io::Result<File> {
        Err(Unsupported.into())
    }

    fn socket_inodes(&self) -> io::Result<Vec<u64>> {
        Err(Unsupported.into())
    }

    fn socket_diag(&self) -> io::Result<OwnedFd> {
        Err(Unsupported.into())
    }

    fn connect(&self, _: SocketAddr) -> io::Result<TcpStream> {
        Err(Unsupported.into())
    }
}

impl Target for SimulatedProcess {
    fn process(&self) -> ProcessId {
        self.process
    }

    fn pid(&self) -> u32 {
        1
    }

    fn name(&self) -> String {
        "imagined".into()
    }

    fn is_alive(&self) -> bool {
        true
    }

    fn known_until(&self) -> Time {
        Time::MAX
    }

    fn open_file(&self, _: &Path) -> io::Result<File> {
        Err(Unsupported.into())
    }

    fn open_executable(&self) -> io::Result<File> {
        Err(Unsupported.into())
    }

    fn thread(&self, tid: u32, _: Time) -> ThreadId {
        let add = || {
            self.recording.add_thread(Thread {
                process: self.process,
                tid,
                name: "".into(),
                kind: ThreadKind::Profiled,
            })
        };
        *self.threads.lock().unwrap().entry(tid).or_insert_with(add)
    }

    fn name_thread(&self, thread: ThreadId, name: &str) {
        self.recording.rename_thread(thread, name);
    }

    fn frames(&self, addresses: &[u64], _: Time) -> Vec<Frame> {
        let module = self.module;
        let frame = |&offset| Frame { module, offset };
        addresses.iter().map(frame).collect()
    }
}

/// A simulated Tracy client that is joined to an [`Ingest`].
///
/// The string with the id 7 is "s7". The location with the id 7 is named "s7", and is at line 7.
pub struct Client {
    pub ingest: Ingest,
    pub writer: FrameWriter,
    pub now: Time,
    /// The queries that the client has not answered yet.
    pub asked: Vec<Query>,
}

impl Client {
    pub fn new(recording: &Recording) -> Self {
        Self::with(recording, Version::LATEST, None, Box::new(Ids))
    }

    pub fn with(
        recording: &Recording,
        version: Version,
        on_demand: Option<OnDemand>,
        space: Box<dyn AddressSpace>,
    ) -> Self {
        let (ticks, time) = (0, START);
        let setup = IngestConfig {
            version,
            on_demand,
            clock: Clock::new(Anchor { ticks, time }, 1.0),
            space,
        };
        Self::set_up(recording, setup)
    }

    pub fn set_up(recording: &Recording, setup: IngestConfig) -> Self {
        let version = setup.version;
        let target = SimulatedProcess {
            recording: recording.clone(),
            process: recording.add_process(Process::new(1, "imagined".into())),
            module: recording.add_module(Module {
                path: "imagined".into(),
                build_id: Vec::new(),
                kind: ModuleKind::Elf,
            }),
            threads: Mutex::default(),
        };
        Self {
            ingest: Ingest::new(recording, Arc::new(target), setup, START),
            writer: FrameWriter::new(version),
            now: START,
            asked: Vec::new(),
        }
    }

    /// Sends one frame, without the items that the version lacks.
    pub fn send(&mut self, items: &[Item]) {
        for item in items {
            let _ = self.writer.push(item);
        }
        self.writer.flush();
        self.ingest.receive(self.writer.output(), self.now).unwrap();
        self.writer.consume(usize::MAX);
        self.asked.extend(self.ingest.take_queries());
    }

    pub fn answer(&mut self) {
        for query in std::mem::take(&mut self.asked) {
            let (kind, id) = match query {
                Query::String(id) => (KeyedString::String, id),
                Query::ThreadString(id) => (KeyedString::ThreadName, id),
                Query::PlotName(id) => (KeyedString::PlotName, id),
                Query::FrameName(id) => (KeyedString::FrameName, id),
                Query::FiberName(id) => (KeyedString::FiberName, id),
                Query::SourceLocation(id) => {
                    self.send(&[Item::SourceLocation {
                        name: id,
                        function: id,
                        file: id,
                        line: id as u32,
                        color: 0,
                    }]);
                    continue;
                }
                _ => panic!("tracyd asked for {query:?}"),
            };
            let text = format!("s{id}");
            let text = text.as_bytes();
            self.send(&[Item::String { kind, id, text }]);
        }
    }

    pub fn wait(&mut self, ns: Time) {
        self.now += ns;
        self.ingest.flush(self.now);
    }

    pub fn finish(mut self) {
        while !self.asked.is_empty() {
            self.answer();
        }
        self.ingest.finish(self.now);
    }
}

/// What the strict viewer shows of a finished recording.
pub fn view(recording: &Recording, version: Version) -> Result<Model, String> {
    let mut viewer = StrictViewer::new(version.number());
    assert_eq!(viewer.take_output().len(), Hello::SIZE);
    let mut stream = Stream::new(recording.clone(), version, Arc::new(|_| None));
    for second in 0..100_000 {
        if viewer.is_done() {
            break;
        }
        stream.receive(&viewer.take_output());
        stream.advance(second * 1_000_000_000).unwrap();
        viewer.feed(stream.output()).map_err(|it| it.to_string())?;
        stream.consume(stream.output().len());
    }
    viewer.finish().map_err(|it| it.to_string())
}

pub fn begin(time: i64, location: u64) -> Item<'static> {
    let callstack = false;
    Item::ZoneBegin {
        time,
        location,
        callstack,
    }
}

pub fn end(time: i64) -> Item<'static> {
    Item::ZoneEnd { time }
}

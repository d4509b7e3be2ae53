//! One program image of a process, as the capture thread and the Tracy client side share it.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read};
use std::net::{SocketAddr, TcpStream};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, RwLock};
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use tracyd_broker::Broker;
use tracyd_program::{ProcessAccess, Target};
use tracyd_recording::{Frame, Hold, ProcessId, Recording, Thread, ThreadId, ThreadKind, Time};
use tracyd_symbolize::{Folding, ProcessAddress};
use tracyd_sys::fs::open_in_root;
use tracyd_sys::ipc::Handover;
use tracyd_sys::network::{self, SocketKind};
use tracyd_sys::procfs::ProcResource;

use super::generated::Generated;
use super::mappings::Code;
use super::open_module::OpenModule;
use super::prune::Pruner;
use crate::input::mapped_code::MappedCode;
use crate::io_pool::{IoPool, JobQueue};
use crate::scripts::names::ScriptModules;

/// A thread is remembered for this long after its end, since a Tracy client's events may arrive
/// late. Later events go to a thread that is named by its id.
const ENDED_THREAD_MEMORY: Time = 60_000_000_000;
/// How far a client's times may be from the kernel's.
const CLOCK_SLACK: Time = 100_000;
const MAX_CATCH_UP: Duration = Duration::from_secs(2);

/// What all programs of a session share.
pub struct SessionContext {
    pub broker: Arc<dyn Broker>,
    pub recording: Recording,
    pub pool: Arc<IoPool>,
    pub script_modules: Arc<ScriptModules>,
    pub folding: Folding,
    /// The capture thread has handled all that happened until then.
    captured_until: Mutex<Time>,
    advanced: Condvar,
}

impl SessionContext {
    pub fn new(
        broker: Arc<dyn Broker>,
        recording: Recording,
        pool: Arc<IoPool>,
        folding: Folding,
    ) -> Arc<Self> {
        Arc::new(Self {
            broker,
            captured_until: Mutex::new(recording.info().start),
            recording,
            pool,
            script_modules: Arc::default(),
            folding,
            advanced: Condvar::new(),
        })
    }

    pub fn captured_until(&self) -> Time {
        *self.captured_until.lock().unwrap()
    }

    pub fn advance_to(&self, time: Time) {
        *self.captured_until.lock().unwrap() = time;
        self.advanced.notify_all();
    }

    fn wait_until_captured(&self, time: Time) {
        let time = time.saturating_add(CLOCK_SLACK).min(tracyd_sys::now());
        let captured = self.captured_until.lock().unwrap();
        drop(
            self.advanced
                .wait_timeout_while(captured, MAX_CATCH_UP, |captured| *captured < time),
        );
    }
}

/// What a process runs from its fork or exec to its next exec or its exit.
pub struct Program {
    context: Arc<SessionContext>,
    process: ProcessId,
    pid: u32,
    alive: AtomicBool,
    replaced: AtomicBool,
    has_own_frames: AtomicBool,
    has_scripts: AtomicBool,
    /// When uprobes were last attached to code that it could already run, and since when it could.
    pub probed_late: Mutex<Option<Range<Time>>>,
    /// The queue of the program's process. Only its jobs change `code`.
    queue: Arc<JobQueue>,
    pub code: RwLock<Code>,
    /// The mappings whose files a lazy capture has yet to open. Only the queue's jobs change them.
    pub unopened: Mutex<Vec<MappedCode>>,
    pub pruner: Mutex<Pruner>,
    threads: Mutex<ThreadLifetimes>,
    _process: Hold,
}

/// A program's threads, by their ids in its own pid namespace.
#[derive(Default)]
struct ThreadLifetimes {
    lifetimes: HashMap<u32, VecDeque<Lifetime>>,
    ended: VecDeque<(Time, u32)>,
    named_by_client: HashSet<ThreadId>,
}

struct Lifetime {
    start: Time,
    ended: bool,
    id: ThreadId,
    _thread: Hold,
}

impl Program {
    pub fn new(
        context: &Arc<SessionContext>,
        process: ProcessId,
        pid: u32,
        queue: &Arc<JobQueue>,
        start: Time,
    ) -> Arc<Self> {
        Arc::new(Self {
            context: context.clone(),
            process,
            pid,
            alive: AtomicBool::new(true),
            replaced: AtomicBool::new(false),
            has_own_frames: AtomicBool::new(false),
            has_scripts: AtomicBool::new(false),
            probed_late: Mutex::default(),
            queue: queue.clone(),
            code: RwLock::new(Code::new(start)),
            unopened: Mutex::default(),
            pruner: Mutex::default(),
            threads: Mutex::default(),
            _process: context.recording.hold(process),
        })
    }

    /// Notes that the program was gone by `time`.
    pub fn end(self: &Arc<Self>, time: Time) {
        self.alive.store(false, Ordering::Release);
        let this = self.clone();
        (self.queue).run_in_order(move || this.code.read().unwrap().end(time));
    }

    /// Notes that the process began to execute another program at `time`.
    pub fn replace(self: &Arc<Self>, time: Time) {
        self.replaced.store(true, Ordering::Release);
        self.end(time);
    }

    /// See [`Code::map`].
    pub fn map(
        &self,
        mapped: &MappedCode,
        module: Option<Arc<OpenModule>>,
        generated: Option<Generated>,
    ) {
        let mut code = self.code.write().unwrap();
        code.map(mapped, module, generated);
        code.record_runtime(&self.context.recording);
        self.pruner.lock().unwrap().note(mapped, &code);
    }

    pub fn was_replaced(&self) -> bool {
        self.replaced.load(Ordering::Acquire)
    }

    /// Waits briefly until `code` has all that the program had mapped at `time`.
    pub fn wait_for_mappings(&self, time: Time) {
        self.context.wait_until_captured(time);
        self.queue.wait();
    }

    /// Whether its Tracy client has marked a frame.
    pub fn has_own_frames(&self) -> bool {
        self.has_own_frames.load(Ordering::Relaxed)
    }

    /// Notes that a stack has script frames, and returns whether it is the first.
    pub fn begins_scripts(&self) -> bool {
        !self.has_scripts.swap(true, Ordering::Relaxed)
    }

    pub fn add_thread(&self, own_tid: u32, start: Time, id: ThreadId) {
        let lifetime = Lifetime {
            start,
            ended: false,
            id,
            _thread: self.context.recording.hold(id),
        };
        self.threads
            .lock()
            .unwrap()
            .lifetimes
            .entry(own_tid)
            .or_default()
            .push_back(lifetime);
    }

    pub fn end_thread(&self, own_tid: u32, id: ThreadId, time: Time) {
        let threads = &mut *self.threads.lock().unwrap();
        let mut lifetimes = threads.lifetimes.get_mut(&own_tid).into_iter().flatten();
        if let Some(lifetime) = lifetimes.rfind(|lifetime| lifetime.id == id) {
            lifetime.ended = true;
            threads.ended.push_back((time, own_tid));
        }
        while let Some((_, tid)) = threads
            .ended
            .pop_front_if(|(end, _)| *end + ENDED_THREAD_MEMORY < time)
        {
            let lifetimes = threads.lifetimes.entry(tid).or_default();
            if let Some(forgotten) = lifetimes.pop_front() {
                threads.named_by_client.remove(&forgotten.id);
            }
            if lifetimes.is_empty() {
                threads.lifetimes.remove(&tid);
            }
        }
    }

    /// Renames a thread, unless a Tracy client has named it: the kernel's names are cut at 15
    /// bytes.
    pub fn rename_from_kernel(&self, thread: ThreadId, name: &str) {
        let threads = self.threads.lock().unwrap();
        if !threads.named_by_client.contains(&thread) {
            self.context.recording.rename_thread(thread, name);
        }
    }

    /// The thread, and whether it has ended.
    fn find_thread(&self, own_tid: u32, time: Time) -> Option<(ThreadId, bool)> {
        let threads = self.threads.lock().unwrap();
        let lifetimes = threads.lifetimes.get(&own_tid)?;
        let latest = lifetimes
            .iter()
            .rfind(|lifetime| lifetime.start <= time.saturating_add(CLOCK_SLACK));
        latest
            .or(lifetimes.front())
            .map(|lifetime| (lifetime.id, lifetime.ended))
    }

    fn open(&self, part: ProcResource) -> io::Result<File> {
        self.context.broker.open(self.living_pid()?, &part)
    }

    /// Fails once the program has ended, since its pid may then be another process's.
    fn living_pid(&self) -> io::Result<u32> {
        match self.is_alive() {
            true => Ok(self.pid),
            false => Err(nix::Error::ESRCH.into()),
        }
    }
}

impl ProcessAccess for Program {
    fn open_proc(&self, file: &str) -> io::Result<File> {
        self.open(ProcResource::Proc(file.to_owned()))
    }

    fn socket_inodes(&self) -> io::Result<Vec<u64>> {
        let mut bytes = Vec::new();
        self.open(ProcResource::SocketList)?
            .read_to_end(&mut bytes)?;
        Ok(bytes
            .as_chunks()
            .0
            .iter()
            .copied()
            .map(u64::from_ne_bytes)
            .collect())
    }

    fn socket_diag(&self) -> io::Result<OwnedFd> {
        self.open(ProcResource::Socket(SocketKind::Diagnostics))
            .map(OwnedFd::from)
    }

    fn connect(&self, address: SocketAddr) -> io::Result<TcpStream> {
        network::connect(
            |kind| Ok(self.open(ProcResource::Socket(kind))?.into()),
            address,
        )
    }
}

impl Target for Program {
    fn process(&self) -> ProcessId {
        self.process
    }

    fn pid(&self) -> u32 {
        self.pid
    }

    fn name(&self) -> String {
        self.context
            .recording
            .process(self.process)
            .map(|process| process.name.to_string())
            .unwrap_or_default()
    }

    fn is_alive(&self) -> bool {
        self.alive.load(Ordering::Acquire)
    }

    fn known_until(&self) -> Time {
        self.context.captured_until()
    }

    fn open_file(&self, path: &Path) -> io::Result<File> {
        open_in_root(&self.open(ProcResource::Root)?, path)
    }

    fn open_executable(&self) -> io::Result<File> {
        self.open(ProcResource::Executable)
    }

    fn thread(&self, tid: u32, time: Time) -> ThreadId {
        if let Some((id, false)) = self.find_thread(tid, time) {
            return id;
        }
        self.context.wait_until_captured(time);
        if let Some((id, _)) = self.find_thread(tid, time) {
            return id;
        }
        // The thread ended before the session began, or has been forgotten.
        let recording = &self.context.recording;
        let name = tid.to_string().into();
        let id = recording.add_thread(Thread {
            process: self.process,
            tid,
            name,
            kind: ThreadKind::Profiled,
        });
        self.add_thread(tid, 0, id);
        self.end_thread(tid, id, tracyd_sys::now());
        recording.release(id);
        id
    }

    fn share_client(&self, port: u16, handover: Option<Handover>) -> io::Result<OwnedFd> {
        self.context
            .broker
            .share_client(self.living_pid()?, port, handover)
    }

    fn name_thread(&self, thread: ThreadId, name: &str) {
        let mut threads = self.threads.lock().unwrap();
        threads.named_by_client.insert(thread);
        self.context.recording.rename_thread(thread, name);
    }

    fn note_own_frames(&self) {
        self.has_own_frames.store(true, Ordering::Relaxed);
    }

    fn frames(&self, addresses: &[u64], time: Time) -> Vec<Frame> {
        let locate_all = || {
            let code = self.code.read().unwrap();
            let located = addresses
                .iter()
                .map_while(|&address| code.space.locate(ProcessAddress(address)));
            located
                .map(|(module, offset)| code.at(time).frame(module, offset))
                .collect::<Vec<_>>()
        };
        let frames = locate_all();
        if frames.len() == addresses.len() {
            return frames;
        }
        // A library may have been loaded a moment ago.
        self.wait_for_mappings(time);
        locate_all()
    }
}

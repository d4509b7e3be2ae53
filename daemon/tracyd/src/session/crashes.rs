//! Takes the crashes out of a recording, once their frames have names and variables.

use std::sync::Arc;

use foldhash::HashMap;
use tracyd_capture::{DebugFiles, read_source_file};
use tracyd_recording::{
    Crash, CrashId, Frame, Lane, ModuleId, Recording, SessionInfo, Source, StackId, Thread,
    ThreadId,
};
use tracyd_report::{CrashFrame, ModuleReport};

/// A cursor that yields each of a recording's crashes once, when it is complete.
#[derive(Default)]
pub struct NewCrashes {
    last: Option<CrashId>,
}

impl NewCrashes {
    pub fn next(&mut self, recording: &Recording) -> Option<Arc<Crash>> {
        let is_new = |id: &CrashId| self.last.is_none_or(|last| id.0 > last.0);
        let id = recording.crash_ids().into_iter().find(is_new)?;
        // The crash is read afterwards, so that a finished recording gives its variables.
        let (is_finished, crash) = (recording.is_finished(), recording.crash(id)?);
        (is_finished || is_complete(recording, &crash)).then_some(())?;
        self.last = Some(id);
        Some(crash)
    }
}

/// Whether the crash has its names and its variables.
pub fn is_complete(recording: &Recording, crash: &Crash) -> bool {
    let mut stacks = crash
        .threads
        .iter()
        .filter_map(|thread| recording.stack(thread.stack.ok()?));
    !crash.details.is_pending
        && stacks.all(|stack| {
            stack
                .frames
                .iter()
                .all(|&frame| recording.has_final_symbol(frame))
        })
}

/// Reads the source file of a crash's frame from disk. A frame that comes from a file may name any
/// path, and so `is_trusted` only for those of the running session.
pub fn read_source(
    files: &Arc<DebugFiles>,
    frame: &CrashFrame,
    module: &ModuleReport,
    is_trusted: bool,
) -> Option<Vec<u8>> {
    let digits = module.build_id.as_bytes().chunks(2);
    let build_id = digits.map(|it| u8::from_str_radix(str::from_utf8(it).ok()?, 16).ok());
    let build_id: Vec<u8> = build_id.collect::<Option<_>>()?;
    let offset = (!is_trusted).then_some(frame.offset);
    read_source_file(files, (&module.path, &build_id), &frame.file, offset)
}

/// Makes a finished recording of just this crash, which shows nothing of any other process.
pub fn isolate(source: &Recording, crash: &Crash, mut info: SessionInfo) -> Option<Recording> {
    let process = source.process(crash.process)?;
    (info.name, info.pid) = (process.name.to_string(), process.pid);
    let target = Recording::new(info, u64::MAX);
    let process = target.add_process(process);
    let mut copier = Copier {
        source,
        lane: target.lane(Source::Kernel),
        modules: HashMap::default(),
    };
    let mut threads: HashMap<ThreadId, ThreadId> = HashMap::default();
    for thread in crash.threads.iter().map(|it| it.thread) {
        threads.insert(
            thread,
            target.add_thread(Thread {
                process,
                ..source.thread(thread)?
            }),
        );
    }
    let mut copy = Crash {
        process,
        ..crash.clone()
    };
    for thread in &mut copy.threads {
        thread.thread = threads[&thread.thread];
        if let Ok(stack) = &mut thread.stack {
            *stack = copier.stack(*stack)?;
        }
        if let Some(wait) = &mut thread.waits_for {
            wait.owner = wait.owner.and_then(|owner| threads.get(&owner).copied());
        }
    }
    for (module, _) in &mut copy.modules {
        *module = copier.module(*module)?;
    }
    copier.lane.push_crash(copy);
    drop(copier);
    target.finish().ok()?;
    Some(target)
}

struct Copier<'a> {
    source: &'a Recording,
    lane: Lane,
    modules: HashMap<ModuleId, ModuleId>,
}

impl Copier<'_> {
    fn module(&mut self, id: ModuleId) -> Option<ModuleId> {
        let module = self.source.module(id)?;
        Some(
            *self
                .modules
                .entry(id)
                .or_insert_with(|| self.lane.recording().add_module(module)),
        )
    }

    fn stack(&mut self, id: StackId) -> Option<StackId> {
        let stack = self.source.stack(id)?;
        let frames = stack.frames.iter().map(|&id| {
            let frame = self.source.frame(id)?;
            Some(Frame {
                module: self.module(frame.module)?,
                ..frame
            })
        });
        let frames = frames.collect::<Option<Vec<_>>>()?;
        let copy = self.lane.intern_stack(&frames, stack.end);
        let target = self.lane.recording();
        for (&old, &new) in stack.frames.iter().zip(&*target.stack(copy)?.frames) {
            if target.symbol(new).is_none() {
                target.set_symbol(
                    new,
                    self.source
                        .symbol(old)
                        .as_deref()
                        .cloned()
                        .unwrap_or_default(),
                );
            }
        }
        Some(copy)
    }
}

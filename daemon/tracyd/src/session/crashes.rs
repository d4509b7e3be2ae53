//! Takes the crashes out of a recording, once their frames have names.

use std::sync::Arc;

use foldhash::HashMap;
use tracyd_recording::{
    Crash, Frame, Lane, ModuleId, Recording, SessionInfo, Source, StackId, Thread, ThreadId,
};

/// A cursor that yields each of a recording's crashes once, when its frames have their names.
#[derive(Default)]
pub struct NewCrashes {
    last: Option<Arc<Crash>>,
}

impl NewCrashes {
    pub fn next(&mut self, recording: &Recording) -> Option<Arc<Crash>> {
        let crashes = recording.crashes();
        let taken = self
            .last
            .as_ref()
            .and_then(|last| crashes.iter().rposition(|it| Arc::ptr_eq(it, last)));
        let crash = crashes.get(taken.map_or(0, |index| index + 1))?;
        if !recording.is_finished() && !is_named(recording, crash) {
            return None;
        }
        self.last = Some(crash.clone());
        self.last.clone()
    }
}

pub fn is_named(recording: &Recording, crash: &Crash) -> bool {
    let mut stacks = crash
        .threads
        .iter()
        .filter_map(|thread| recording.stack(thread.stack.ok()?));
    stacks.all(|stack| {
        stack
            .frames
            .iter()
            .all(|&frame| recording.has_final_symbol(frame))
    })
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

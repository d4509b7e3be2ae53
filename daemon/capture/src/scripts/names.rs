//! Gives script frames their place in the recording. Each source file is a module, so that functions
//! of the same name in two files stay apart.

use std::sync::{Arc, Mutex};

use foldhash::HashMap;
use tracyd_common::text::{BY_FRAME_POINTERS, GIL_HOLDER};
use tracyd_recording::{
    Frame, Hold, Module, ModuleId, ModuleKind, Recording, SourceFrame, ThreadId,
};
use tracyd_symbolize::{LockWait, ScriptFrame};

/// A program can make up functions without end, so a cache starts anew after this many bytes of keys.
const MAX_CACHE_BYTES: usize = 2 << 20;
/// The modules of code that has no file, and of the frames that describe a wait for the GIL.
const NO_FILE: &str = "[script]";
const GIL: &str = "[GIL]";
const GIL_WAIT: &str = "[waiting for the GIL]";

/// The path of a frame's module, its names, and the first line of its function.
type Description = (Arc<str>, SourceFrame, u32);

/// The modules of a capture's source files. It holds none of them, so each lasts as long as its frames.
#[derive(Default)]
pub struct ScriptModules(Mutex<ModuleTable>);

#[derive(Default)]
struct ModuleTable {
    by_path: HashMap<Arc<str>, ModuleId>,
    /// How many were left when those that had gone were last dropped.
    pruned_to: usize,
}

impl ScriptModules {
    fn frame(
        &self,
        (path, source, first_line): Description,
        recording: &Recording,
        hold: &Hold,
    ) -> Frame {
        let table = &mut *self.0.lock().unwrap();
        if let Some(&module) = table.by_path.get(&path) {
            let _module = recording.hold(module);
            if recording.module(module).is_some() {
                return hold.script_frame(module, &source, first_line);
            }
        }
        if table.by_path.len() > 2 * table.pruned_to {
            table
                .by_path
                .retain(|_, it| recording.module(*it).is_some());
            table.pruned_to = table.by_path.len();
        }
        let module = recording.add_module(Module {
            path: path.clone(),
            build_id: Vec::new(),
            kind: ModuleKind::Script,
        });
        table.by_path.insert(path, module);
        let frame = hold.script_frame(module, &source, first_line);
        recording.release(module);
        frame
    }
}

/// One thread's cache of the script frames that it has put in the recording.
pub struct ScriptNames {
    recording: Recording,
    modules: Arc<ScriptModules>,
    frames: HashMap<Box<[u8]>, Frame>,
    bytes: usize,
    /// Keeps the frames valid until the next [`trim`](Self::trim), or for as long as it is cloned.
    pub hold: Arc<Hold>,
    key: Vec<u8>,
}

impl ScriptNames {
    pub fn new(recording: &Recording, modules: &Arc<ScriptModules>) -> Self {
        Self {
            recording: recording.clone(),
            modules: modules.clone(),
            frames: HashMap::default(),
            bytes: 0,
            hold: recording.empty_hold().into(),
            key: Vec::new(),
        }
    }

    /// Empties the cache if it is full. All frames that it has given must be in stacks by now.
    pub fn trim(&mut self) {
        if self.bytes > MAX_CACHE_BYTES {
            *self = Self::new(&self.recording, &self.modules);
        }
    }

    pub fn frame(&mut self, script: &ScriptFrame) -> Frame {
        self.key.clear();
        script.write_key(&mut self.key);
        self.cached(|| {
            let (function, file) = script.names();
            let module = if file.is_empty() { NO_FILE } else { &file };
            (
                module.into(),
                source(&function, &file, script.line),
                script.first_line(),
            )
        })
    }

    /// Returns the frames that describe a wait for the GIL, innermost first.
    pub fn gil_wait(
        &mut self,
        wait: &LockWait,
        holder: Option<ThreadId>,
    ) -> impl Iterator<Item = Frame> + use<> {
        let held_by = holder
            .and_then(|it| self.recording.thread(it))
            .map(|thread| {
                let who = format!("{GIL_HOLDER}{} ({})", thread.name, thread.tid);
                match wait.function.map(|it| (it.names(), it.line)) {
                    Some(((function, file), line)) => {
                        source(&format!("{who} in {function}]"), &file, line)
                    }
                    None => source(&format!("{who}]"), "", 0),
                }
            });
        let sources = [held_by, Some(source(GIL_WAIT, "", 0))];
        let frames = sources.map(|source| {
            let source = source?;
            // A script frame's key begins with a small number, which no text does.
            self.key = format!("{}{}{}", source.function, source.file, source.line).into_bytes();
            Some(self.cached(|| (GIL.into(), source, 0)))
        });
        frames.into_iter().flatten()
    }

    /// Returns the frame that stands where a stack may lack a caller.
    pub fn by_frame_pointers(&mut self) -> Frame {
        self.key.clear();
        self.key.extend(BY_FRAME_POINTERS.as_bytes());
        self.cached(|| {
            (
                BY_FRAME_POINTERS.into(),
                source(BY_FRAME_POINTERS, "", 0),
                0,
            )
        })
    }

    /// Returns the frame of `key`.
    fn cached(&mut self, describe: impl FnOnce() -> Description) -> Frame {
        if let Some(&frame) = self.frames.get(&*self.key) {
            return frame;
        }
        let frame = self.modules.frame(describe(), &self.recording, &self.hold);
        self.frames.insert(self.key[..].into(), frame);
        self.bytes += self.key.len();
        frame
    }
}

fn source(function: &str, file: &str, line: u32) -> SourceFrame {
    SourceFrame {
        function: function.into(),
        file: file.into(),
        line,
    }
}

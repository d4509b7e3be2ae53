//! Keeps the source files of script frames in the recording, for the viewer's source view.

use std::fs::Metadata;
use std::path::Path;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, SystemTime};

use foldhash::{HashMap, HashSet};
use tracyd_program::Target;
use tracyd_recording::{
    FrameId, ListingBuilder, ModuleId, ModuleKind, ProcessId, Recording, StackId, ThreadId, Time,
};
use tracyd_sys::fs::open_in_root;
use tracyd_sys::user::Owner;

use crate::files::root::Root;
use crate::process::program::Program;
use crate::symbols::function::may_name;

/// Past this many stacks or files, they are forgotten and looked at again.
const MAX_REMEMBERED: usize = 1 << 16;

/// Where a process's source files are, and whose files it may name.
#[derive(Clone)]
pub struct SourceOrigin {
    pub program: Weak<Program>,
    pub root: Option<Arc<Root>>,
    pub uid: Option<u32>,
    /// A file that has changed since then may not be what the process runs.
    pub start: Time,
}

impl SourceOrigin {
    /// Returns the size of a file and the time of its last change, which its copies in containers share.
    fn version_of(&self, path: &str) -> Option<(u64, SystemTime)> {
        let root = self.root.as_ref()?.open().ok()?;
        let file = open_in_root(&root, Path::new(path)).ok()?.metadata().ok()?;
        Some((file.len(), file.modified().ok()?))
    }
}

/// What the processes have had at one path.
#[derive(PartialEq)]
enum Text {
    Of(Option<(u64, SystemTime)>),
    Several,
}

/// The processes that have had script frames. The capture thread adds them.
pub type SourceOrigins = Mutex<HashMap<ProcessId, SourceOrigin>>;

/// Gives the module of each source file a listing without code, which holds the file's text.
pub struct ScriptSources {
    recording: Recording,
    origins: Arc<SourceOrigins>,
    owner: Owner,
    seen: HashSet<StackId>,
    unreadable: HashSet<ModuleId>,
    versions: HashMap<ModuleId, Text>,
    checked: HashSet<(ModuleId, ProcessId)>,
    waiting: Vec<(ThreadId, StackId)>,
    /// These had ended by the last round, so no further stack of theirs will come.
    ended: Vec<ProcessId>,
}

impl ScriptSources {
    pub fn new(recording: Recording, origins: Arc<SourceOrigins>, owner: Owner) -> Self {
        Self {
            recording,
            origins,
            owner,
            seen: HashSet::default(),
            unreadable: HashSet::default(),
            versions: HashMap::default(),
            checked: HashSet::default(),
            waiting: Vec::new(),
            ended: Vec::new(),
        }
    }

    pub fn note(&mut self, thread: ThreadId, stack: StackId) {
        if self.seen.len().max(self.checked.len()) > MAX_REMEMBERED {
            self.seen.clear();
            self.unreadable.clear();
            self.versions.clear();
            self.checked.clear();
        }
        if self.seen.insert(stack) {
            self.waiting.push((thread, stack));
        }
    }

    /// Reads the files of the stacks so far, until `is_late`. Returns how many found no room.
    pub fn round(&mut self, is_late: impl Fn() -> bool) -> u64 {
        let origins = self.origins.lock().unwrap().clone();
        if origins.is_empty() {
            self.waiting.clear();
        }
        let mut left_out = 0;
        while let Some((thread, stack)) = self.waiting.pop_if(|_| !is_late()) {
            let origin =
                (self.recording.thread(thread)).and_then(|it| origins.get_key_value(&it.process));
            if let Some((origin, stack)) = origin.zip(self.recording.stack(stack)) {
                left_out += stack
                    .frames
                    .iter()
                    .filter(|&&it| !self.keep(it, origin))
                    .count() as u64;
            }
        }
        let has_ended = |it: &SourceOrigin| it.program.upgrade().is_none_or(|it| !it.is_alive());
        let origins = &mut *self.origins.lock().unwrap();
        origins.retain(|id, it| !(self.ended.contains(id) && has_ended(it)));
        self.ended = origins
            .iter()
            .filter(|it| has_ended(it.1))
            .map(|it| *it.0)
            .collect();
        left_out
    }

    /// Returns false if the frame's file finds no room.
    fn keep(&mut self, frame: FrameId, (&process, origin): (&ProcessId, &SourceOrigin)) -> bool {
        let recording = &self.recording;
        let module =
            (recording.frame(frame)).and_then(|it| Some((it.module, recording.module(it.module)?)));
        let Some((id, module)) =
            module.filter(|(_, it)| it.kind == ModuleKind::Script && it.path.starts_with('/'))
        else {
            return true;
        };
        // Another process may have another file at the same path, and then neither text is right for all.
        if self.checked.insert((id, process)) {
            let version = origin.version_of(&module.path);
            let known = self.versions.entry(id).or_insert(Text::Of(version));
            if *known != Text::Of(version) {
                *known = Text::Several;
            }
        }
        let has_several = self.versions.get(&id) == Some(&Text::Several);
        let listing = has_several.into();
        if self.unreadable.contains(&id) || recording.share_listing(frame, id, listing) {
            return true;
        }
        let source = self.read(&module.path, origin);
        let (hold, is_readable) = (recording.empty_hold(), source.is_some());
        let file = source.and_then(|(text, metadata)| {
            let is_current = !has_several && is_older(&metadata, recording, origin.start);
            recording.add_source_file(&module.path, is_current.then_some(text), &hold)
        });
        let builder = ListingBuilder::new(id, listing, Vec::new());
        let is_kept = file.is_some_and(|it| recording.add_listing(frame, builder, vec![it]));
        if !is_kept {
            self.unreadable.insert(id);
        }
        is_kept || !is_readable
    }

    fn read(&self, path: &str, origin: &SourceOrigin) -> Option<(Vec<u8>, Metadata)> {
        let root = origin.root.as_ref()?.open().ok()?;
        let source = self.owner.read_source(Some(&root), Path::new(path)).ok()?;
        may_name(origin.uid, &source.1).then_some(source)
    }
}

/// Whether a file was last changed before `time` of the recording.
pub fn is_older(file: &Metadata, recording: &Recording, time: Time) -> bool {
    let info = recording.info();
    let unix_ns = info
        .start_unix_ns
        .saturating_add(time)
        .saturating_sub(info.start);
    (file.modified()).is_ok_and(|it| it <= SystemTime::UNIX_EPOCH + Duration::from_nanos(unix_ns))
}

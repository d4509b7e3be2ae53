//! One stack of native and script frames.

use super::entries::{Entries, RawFrame, State};
use super::interpreter::{Interpreter, interpreters};
use super::language::{Language, NativeFrame, Placement};
use crate::elf::Image;
use crate::runtimes::languages;
use crate::stack::Frame;

/// One stack's lines come from at most this many bytes of tables, and further lines are unknown.
const MAX_DECODED_BYTES: usize = 4 << 20;

/// Which of an interpreter's native frames are left out of a stack that has script frames.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Folding {
    /// Only a function that other native code has called stays, without its callees.
    #[default]
    All,
    /// Those inside the innermost script frame stay, since a crash may have happened there.
    Outer,
    None,
}

impl Folding {
    /// Returns what this choice means for the stacks of a crash.
    pub fn at_crash(self) -> Self {
        if self == Self::All { Self::Outer } else { self }
    }
}

/// The file of a native frame's module.
#[derive(Clone, Copy)]
pub struct ModuleFile<'a> {
    pub image: &'a Image,
    pub file_name: &'a str,
}

/// One call of a script function.
#[derive(Clone, Copy)]
pub struct ScriptFrame<'a> {
    language: &'static dyn Language,
    raw: RawFrame<'a>,
    /// The current line, or 0 if it is unknown.
    pub line: u32,
}

impl ScriptFrame<'_> {
    /// Returns its function and its file.
    pub fn names(&self) -> (String, String) {
        self.language.names(&self.raw)
    }

    /// The line at which its function is defined.
    pub fn first_line(&self) -> u32 {
        self.raw.first_line
    }

    /// Appends bytes that are the same only for frames with the same names and line. That is much
    /// quicker than making the names.
    pub fn write_key(&self, key: &mut Vec<u8>) {
        let RawFrame {
            name,
            file,
            first_line,
            ..
        } = self.raw;
        let units = u32::from(name.unit) << 16 | u32::from(file.unit);
        for number in [
            self.language.id(),
            self.line,
            first_line,
            units,
            name.bytes.len() as u32,
        ] {
            key.extend_from_slice(&number.to_ne_bytes());
        }
        key.extend_from_slice(name.bytes);
        key.extend_from_slice(file.bytes);
    }
}

/// A frame of a [`MixedStack`].
#[derive(Clone, Copy)]
pub enum Mixed<'a> {
    /// The native frame with this index.
    Native(usize),
    Script(ScriptFrame<'a>),
}

/// A wait for Python's global interpreter lock.
pub struct LockWait<'a> {
    /// The holder's id in its own pid namespace. The lock may also be changing hands.
    pub holder: Option<u32>,
    /// The function that the holder was in, at its first line.
    pub function: Option<ScriptFrame<'a>>,
}

/// A native stack with its script frames.
pub struct MixedStack<'a> {
    /// Innermost first.
    pub frames: Vec<Mixed<'a>>,
    /// The script frames were too many, so the outer frames of both kinds are missing.
    pub is_cut: bool,
    pub lock_wait: Option<LockWait<'a>>,
    /// Each language whose interpreter runs in the stack, and whether its frames could be read.
    pub languages: Vec<(&'static str, bool)>,
}

/// A native frame, with what is known of its module.
struct Native<'a> {
    offset: u64,
    interpreters: &'a [Interpreter],
    /// This is `None` for generated code and for a file that cannot be read.
    file_name: Option<&'a str>,
    /// The script frames that it runs, innermost first.
    scripts: Vec<ScriptFrame<'a>>,
}

impl Native<'_> {
    fn is_interpreters(&self) -> bool {
        let file_name = self.file_name.unwrap_or_default();
        !self.scripts.is_empty()
            || self
                .interpreters
                .iter()
                .any(|it| it.owns(file_name, self.offset))
    }

    /// Whether it stays in a stack if other code has called it to run a script.
    fn is_shown_as_entry(&self) -> bool {
        self.scripts.is_empty()
            && self.file_name.is_some_and(|it| it.contains(".so"))
            && self.interpreters.iter().all(|it| it.language.shows_entry())
    }
}

impl<'a> MixedStack<'a> {
    /// Puts the script frames in the readers' `output` among the native `frames`. `is_complete` says
    /// whether those reach the thread's entry. Returns `None` if no interpreter has a part in the stack.
    pub fn new<M: Copy + PartialEq>(
        frames: &[Frame<M>],
        is_complete: bool,
        file_of: impl Fn(M) -> Option<ModuleFile<'a>>,
        output: &'a [u8],
        folding: Folding,
    ) -> Option<Self> {
        let mut native = describe(frames, file_of, output.is_empty())?;
        let entries = Entries::parse(output);
        let mut stack = Self {
            frames: Vec::new(),
            is_cut: false,
            lock_wait: None,
            languages: Vec::new(),
        };
        let (mut beyond, mut lines, mut end) = (Vec::new(), LineReader::default(), native.len());
        for language in languages() {
            let states = Vec::from_iter(
                entries
                    .states
                    .iter()
                    .filter(|it| it.language == language.id()),
            );
            let Some(view) = view_of(language, frames, &native, &states) else {
                continue;
            };
            let mut placements = language.place(&states, &view);
            placements.retain(|it| it.native < view.len() || !is_complete);
            if !placements.is_empty() || view.iter().any(|it| it.is_dispatch_loop) {
                // A state may rightly have no frames, as when it runs the finalizers of C objects.
                let is_empty = !states.is_empty() && states.iter().all(|it| it.frames.is_empty());
                stack
                    .languages
                    .push((language.name(), is_empty || !placements.is_empty()));
            }
            for Placement {
                native: index,
                state,
                frames,
            } in placements
            {
                let state = states[state];
                if state.is_cut && frames.end == state.frames.len() {
                    (stack.is_cut, end) = (true, end.min(index + 1));
                }
                let scripts = native
                    .get_mut(index)
                    .map_or(&mut beyond, |it| &mut it.scripts);
                scripts.extend(
                    state.frames[frames]
                        .iter()
                        .map(|it| lines.frame(language, state, it)),
                );
            }
        }
        stack.lock_wait = lock_wait(&entries, &native);
        stack.fold(&native[..end], folding);
        if end == native.len() {
            stack.frames.extend(beyond.into_iter().map(Mixed::Script));
        }
        Some(stack)
    }

    fn fold(&mut self, native: &[Native<'a>], folding: Folding) {
        let innermost = native.iter().position(|it| !it.scripts.is_empty());
        let first_folded = match (folding, innermost) {
            (Folding::All, Some(_)) => 0,
            (Folding::Outer, Some(innermost)) => innermost + 1,
            _ => native.len(),
        };
        let mut is_own = Vec::from_iter(native.iter().map(Native::is_interpreters));
        // With `-X perf`, CPython calls its dispatch loop through generated code.
        for (index, pair) in native.windows(2).enumerate() {
            is_own[index + 1] |= !pair[0].scripts.is_empty()
                && pair[1].file_name.is_none()
                && is_own.get(index + 2) == Some(&true);
        }
        let mut start = 0;
        for run in is_own.chunk_by(|a, b| a == b) {
            let range = start..start + run.len();
            start = range.end;
            let runs_scripts = native[range.clone()]
                .iter()
                .any(|it| !it.scripts.is_empty());
            // The C library's part in a wait for the lock is as much the interpreter's business.
            let is_in_lock = range.start == 0 && !run[0] && self.lock_wait.is_some();
            for index in range.clone() {
                let is_entry =
                    index + 1 == range.end && (!runs_scripts || native[index].is_shown_as_entry());
                if index < first_folded || !(is_in_lock || run[0] && !is_entry) {
                    self.frames.push(Mixed::Native(index));
                }
                self.frames
                    .extend(native[index].scripts.iter().copied().map(Mixed::Script));
            }
        }
    }
}

/// Without any output of the readers, no image is searched for an interpreter here, since that may
/// take long and most programs have none.
fn describe<'a, M: Copy + PartialEq>(
    frames: &[Frame<M>],
    file_of: impl Fn(M) -> Option<ModuleFile<'a>>,
    has_no_output: bool,
) -> Option<Vec<Native<'a>>> {
    let by_module = || {
        frames.chunk_by(|a, b| a.module == b.module).map(|frames| {
            let file = file_of(frames[0].module);
            let interpreters = file.and_then(|ModuleFile { image, .. }| match has_no_output {
                true => image
                    .derived_if_read::<Vec<Interpreter>>()
                    .map(Vec::as_slice),
                false => Some(interpreters(image)),
            });
            (frames, file, interpreters.unwrap_or_default())
        })
    };
    if has_no_output && by_module().all(|(.., interpreters)| interpreters.is_empty()) {
        return None;
    }
    let native = by_module().flat_map(|(frames, file, interpreters)| {
        frames.iter().map(move |frame| Native {
            offset: frame.offset.0,
            interpreters,
            file_name: file.map(|it| it.file_name),
            scripts: Vec::new(),
        })
    });
    Some(native.collect())
}

/// Returns the native frames as a language sees them, unless it has no part in the stack or its
/// interpreter is of an unknown version.
fn view_of<'a, M>(
    language: &dyn Language,
    frames: &[Frame<M>],
    native: &[Native<'a>],
    states: &[&State],
) -> Option<Vec<NativeFrame<'a>>> {
    let interpreter = |native: &Native<'a>| {
        (native.interpreters.iter()).find(|it| it.language.id() == language.id())
    };
    let mut builds = native
        .iter()
        .filter_map(interpreter)
        .map(|it| &it.build)
        .peekable();
    if (states.is_empty() && builds.peek().is_none()) || builds.any(|it| !it.is_supported) {
        return None;
    }
    let view = frames
        .iter()
        .zip(native)
        .map(|(frame, native)| NativeFrame {
            stack_pointer: frame.stack_pointer,
            build: interpreter(native).map(|it| &it.build),
            is_dispatch_loop: interpreter(native)
                .is_some_and(|it| it.is_dispatch_loop(native.offset)),
        });
    Some(view.collect())
}

fn lock_wait<'a>(entries: &Entries<'a>, native: &[Native]) -> Option<LockWait<'a>> {
    let holder = entries.lock_holder?;
    let function = entries.holder_state.as_ref().and_then(|state| {
        let raw = *state.frames.first()?;
        Some(ScriptFrame {
            language: languages().find(|it| it.id() == state.language)?,
            raw,
            line: raw.first_line,
        })
    });
    let mut interpreters = native.iter().flat_map(|it| it.interpreters);
    interpreters
        .all(|it| it.build.is_supported)
        .then_some(LockWait {
            holder: (holder != 0).then_some(holder),
            function,
        })
}

/// Finds the lines of one stack's frames, within a budget.
#[derive(Default)]
struct LineReader<'a> {
    decoded_bytes: usize,
    last: Option<ScriptFrame<'a>>,
}

impl<'a> LineReader<'a> {
    fn frame(
        &mut self,
        language: &'static dyn Language,
        state: &State,
        raw: &RawFrame<'a>,
    ) -> ScriptFrame<'a> {
        let place = |it: &RawFrame| {
            (
                it.tables[0].as_ptr(),
                it.first_line,
                it.instruction,
                it.line,
            )
        };
        let line = match self.last {
            // A recursion repeats its frame.
            Some(last) if place(&last.raw) == place(raw) => last.line,
            _ if self.decoded_bytes > MAX_DECODED_BYTES => 0,
            _ => {
                self.decoded_bytes += raw.tables[0].len() + raw.tables[1].len();
                language.line(raw, state.version)
            }
        };
        *self.last.insert(ScriptFrame {
            language,
            raw: *raw,
            line,
        })
    }
}

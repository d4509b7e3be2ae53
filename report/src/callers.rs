//! A stack as reports show it.

use serde::Serialize;
use tracyd_recording::{FrameId, ModuleKind, Recording, StackId};

use crate::names::{FrameLine, TRUNCATED, frame_lines, module_path};
use crate::stacks::stack_of;

/// Bounds the size of one stack in a report. `[truncated]` stands for the further frames.
const MAX_FRAMES: usize = 8192;
const MAX_OUTLINED: usize = 5;

const RUNTIME_MODULES: [&str; 10] = [
    "libc.so",
    "libstdc++",
    "libc++",
    "libpthread",
    "ld-linux",
    "ld-musl",
    "libjemalloc",
    "libmimalloc",
    "libtcmalloc",
    "memfd:tracyd-preload",
];
const RUNTIME_FUNCTIONS: [&str; 7] = [
    "std::",
    "core::",
    "alloc::",
    "__",
    "_start",
    "start_thread",
    "operator new",
];
const RUNTIME_FILES: [&str; 2] = ["/rustc/", "/usr/include/"];

/// A stack as a list of functions with their places.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Callers {
    /// Innermost first.
    pub frames: Vec<FrameLine>,
    /// How many of `frames`, from the first on, are the kernel's.
    pub kernel_frames: usize,
    /// These index the few frames that tell most: the program's innermost, and what they called.
    #[serde(skip)]
    pub(crate) outline: Vec<usize>,
    /// How many of `outline` come before the program's own.
    #[serde(skip)]
    outlined_callees: usize,
}

impl Callers {
    /// The outline without what the program called.
    pub(crate) fn own_outline(&self) -> &[usize] {
        &self.outline[self.outlined_callees..]
    }

    pub(crate) fn of(recording: &Recording, stack: Option<StackId>) -> Self {
        let ids = stack
            .map(|id| stack_of(recording, id).frames)
            .unwrap_or_default();
        let (mut frames, mut kernel_frames, mut own) = (Vec::new(), 0, Vec::new());
        'stack: for &id in ids.iter() {
            let (path, in_kernel) = (module_path(recording, id), is_kernel(recording, id));
            for line in frame_lines(recording, id) {
                if frames.len() == MAX_FRAMES {
                    frames.push(FrameLine::bare(TRUNCATED.into()));
                    break 'stack;
                }
                if in_kernel {
                    kernel_frames += 1;
                } else if !is_runtime(&path, &line) && own.len() < MAX_OUTLINED {
                    own.push(frames.len());
                }
                frames.push(line);
            }
        }
        let mut kernel = frames[..kernel_frames].iter();
        let reason = kernel.position(|line| !line.function.contains("schedule"));
        let has_callee = own.first().is_some_and(|&first| first > kernel_frames);
        let user = match own.first() {
            Some(&first) if has_callee => [vec![first - 1], own].concat(),
            Some(_) => own,
            None => (kernel_frames..frames.len()).take(MAX_OUTLINED).collect(),
        };
        let outline = reason.into_iter().chain(user).collect();
        Self {
            frames,
            kernel_frames,
            outline,
            outlined_callees: usize::from(reason.is_some()) + usize::from(has_callee),
        }
    }
}

/// Whether a function belongs to a language's library or an allocator, and so says little of the program.
pub(crate) fn is_runtime(module_path: &str, line: &FrameLine) -> bool {
    starts(
        module_path.rsplit('/').next().unwrap_or_default(),
        &RUNTIME_MODULES,
    ) || starts(line.function.trim_start_matches('<'), &RUNTIME_FUNCTIONS)
        || starts(&line.file, &RUNTIME_FILES)
}

/// How many of a stack's innermost functions are the runtime's. It is 0 if all are.
pub(crate) fn runtime_depth(recording: &Recording, frames: &[FrameId]) -> usize {
    let are_runtime = frames.iter().flat_map(|&id| {
        let path = module_path(recording, id);
        frame_lines(recording, id)
            .into_iter()
            .map(move |line| is_runtime(&path, &line))
    });
    are_runtime.take(MAX_FRAMES).position(|it| !it).unwrap_or(0)
}

pub(crate) fn is_kernel(recording: &Recording, frame: FrameId) -> bool {
    let module = (recording.frame(frame)).and_then(|frame| recording.module(frame.module));
    module.is_some_and(|module| module.kind == ModuleKind::Kernel)
}

fn starts(text: &str, prefixes: &[&str]) -> bool {
    prefixes.iter().any(|prefix| text.starts_with(prefix))
}

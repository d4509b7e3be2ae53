//! A stack as reports show it.

use serde::Serialize;
use tracyd_recording::{FrameId, ModuleKind, Recording, StackId};

use crate::names::{FrameLine, TRUNCATED, frame_lines, module_path};
use crate::stacks::stack_of;

/// Bounds the size of one stack in a report. `[truncated]` stands for the further frames.
const MAX_FRAMES: usize = 8192;
const MAX_OUTLINED: usize = 5;

const RUNTIME_MODULES: [&str; 5] = ["libc.so", "libstdc++", "libc++", "libpthread", "ld-linux"];
const RUNTIME_FUNCTIONS: [&str; 6] = ["std::", "core::", "alloc::", "__", "_start", "start_thread"];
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
}

impl Callers {
    pub(crate) fn of(recording: &Recording, stack: Option<StackId>) -> Self {
        let ids = stack
            .map(|id| stack_of(recording, id).frames)
            .unwrap_or_default();
        let (mut frames, mut kernel_frames, mut own) = (Vec::new(), 0, Vec::new());
        'stack: for &id in ids.iter() {
            let path = module_path(recording, id);
            let file_name = path.rsplit('/').next().unwrap_or_default();
            let (in_kernel, in_runtime) = (
                is_kernel(recording, id),
                starts(file_name, &RUNTIME_MODULES),
            );
            for line in frame_lines(recording, id) {
                if frames.len() == MAX_FRAMES {
                    frames.push(FrameLine::bare(TRUNCATED.into()));
                    break 'stack;
                }
                let is_runtime = in_runtime
                    || starts(line.function.trim_start_matches('<'), &RUNTIME_FUNCTIONS)
                    || starts(&line.file, &RUNTIME_FILES);
                if in_kernel {
                    kernel_frames += 1;
                } else if !is_runtime && own.len() < MAX_OUTLINED {
                    own.push(frames.len());
                }
                frames.push(line);
            }
        }
        let mut kernel = frames[..kernel_frames].iter();
        let reason = kernel.position(|line| !line.function.contains("schedule"));
        let user = match own.first() {
            Some(&first) if first > kernel_frames => [vec![first - 1], own].concat(),
            Some(_) => own,
            None => (kernel_frames..frames.len()).take(MAX_OUTLINED).collect(),
        };
        let outline = reason.into_iter().chain(user).collect();
        Self {
            frames,
            kernel_frames,
            outline,
        }
    }
}

pub(crate) fn is_kernel(recording: &Recording, frame: FrameId) -> bool {
    let module = (recording.frame(frame)).and_then(|frame| recording.module(frame.module));
    module.is_some_and(|module| module.kind == ModuleKind::Kernel)
}

fn starts(text: &str, prefixes: &[&str]) -> bool {
    prefixes.iter().any(|prefix| text.starts_with(prefix))
}

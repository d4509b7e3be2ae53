//! CPython's perf trampolines. With `-X perf`, each Python function is called through a few
//! generated instructions of its own, which a perf map names.

use super::runtime::{Cursor, Runtime};
use crate::arch::Step;
use crate::arch::runtimes::PYTHON_TRAMPOLINE;
use crate::stack::Arrival;

/// The plug-in for CPython.
pub(super) struct Python;

impl Runtime for Python {
    /// Generated code does not tell who wrote it, so any code with the same frame is crossed too.
    fn leave_generated(&self, after_call: bool, cursor: &mut dyn Cursor) -> Option<Arrival> {
        // A trampoline has no frame at its first and last instructions, where it makes no call.
        let has_left = !after_call && cursor.try_step(Step::ON_ENTRY).ok()?
            || cursor.try_step(PYTHON_TRAMPOLINE).ok()?;
        has_left.then_some(Arrival::FramePointer)
    }
}

//! CPython: its script frames, and its perf trampolines. With `-X perf`, each Python function is
//! called through a few generated instructions of its own.

mod language;
mod lines;

use std::ops::Range;

use super::runtime::{Cursor, Runtime, RuntimeRule};
use crate::arch::Step;
use crate::arch::runtimes::PYTHON_TRAMPOLINE;
use crate::elf::{Derived, Image};
use crate::scripts::Language;
use crate::stack::{Arrival, Place};
use crate::symbol_table::own_raw_symbols;

/// The plug-in for CPython.
pub(super) struct Python;

impl Runtime for Python {
    fn language(&self) -> Option<&dyn Language> {
        Some(self)
    }

    /// Above a greenlet's first frame, the stack belongs to whichever greenlet ran there last.
    fn rule(&self, image: &Image, place: Place) -> Option<RuntimeRule> {
        let start = image.derived::<GreenletStart>().0.as_ref()?;
        (place.after_call && start.contains(&place.lookup().0)).then_some(RuntimeRule::Outermost)
    }

    /// Generated code does not tell who wrote it, so any code with the same frame is crossed too.
    fn leave_generated(&self, after_call: bool, cursor: &mut dyn Cursor) -> Option<Arrival> {
        // A trampoline has no frame at its first and last instructions, where it makes no call.
        let has_left = !after_call && cursor.try_step(Step::ON_ENTRY).ok()?
            || cursor.try_step(PYTHON_TRAMPOLINE).ok()?;
        has_left.then_some(Arrival::FramePointer)
    }
}

/// The function in which a new greenlet begins, in greenlet's extension module.
struct GreenletStart(Option<Range<u64>>);

impl Derived for GreenletStart {
    fn read(image: &Image) -> Self {
        let symbols = image
            .has_dynamic_name(b"PyInit__greenlet\0")
            .then(|| own_raw_symbols(image));
        let mut functions = symbols.iter().flat_map(|it| it.functions(image));
        let start =
            functions.find(|it| it.name.ends_with(b"15inner_bootstrapEP9_greenletP7_object"));
        Self(start.map(|it| it.start..it.start.saturating_add(it.size)))
    }
}

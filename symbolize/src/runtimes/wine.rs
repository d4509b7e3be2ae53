//! Wine and Proton, which run PE images. Those have Windows' unwind tables, and run on a stack of
//! their own. A dispatcher in `ntdll.so` switches to another stack for each call to the Unix side.

use std::ops::Range;

use super::runtime::{Cursor, Runtime, RuntimeRule};
use crate::address::ModuleOffset;
use crate::arch::Step;
use crate::arch::runtimes::{Transfer, windows};
use crate::elf::{Derived, Image};
use crate::pe::{self, Exports, Function};
use crate::stack::{Arrival, End, Place};

/// A thread first runs the loader, and then starts anew in the second function.
const THREAD_ENTRIES: [&[u8]; 2] = [b"LdrInitializeThunk", b"RtlUserThreadStart"];
const CALLBACK_ENTRY: &[u8] = b"KiUserCallbackDispatcher";
const UNIX_ENTRY: &[u8] = b"\0__wine_main\0";

/// The plug-in for Wine.
pub(super) struct Wine;

impl Runtime for Wine {
    fn rule(&self, image: &Image, place: Place) -> Option<RuntimeRule> {
        if image.is_pe() {
            return Some(rule_in_pe(image, place));
        }
        // The dispatchers' own tables are wrong in some versions, and stay on the Unix side in others.
        (place.after_call && image.derived::<HasDispatchers>().0).then_some(())?;
        let (step, transfer) = windows::dispatcher_step(image, place.offset.0)?;
        Some(RuntimeRule::Transfer(step, transfer))
    }

    /// Windows' tables say all that is needed, and the other may be large.
    fn has_unusable_debug_frame(&self, image: &Image) -> bool {
        image.is_pe()
    }

    /// Windows takes any function without an entry for one that has no frame.
    fn leave_without_rule(
        &self,
        image: &Image,
        cursor: &mut dyn Cursor,
    ) -> Option<Result<Arrival, End>> {
        image.is_pe().then(|| cursor.take_checked(Step::ON_ENTRY))
    }

    fn function<'a>(
        &self,
        image: &'a Image,
        offset: ModuleOffset,
    ) -> Option<(Range<ModuleOffset>, &'a [u8])> {
        let (range, name) = pe::symbol_at(image, offset.0)?;
        Some((ModuleOffset(range.start)..ModuleOffset(range.end), name))
    }
}

fn rule_in_pe(image: &Image, place: Place) -> RuntimeRule {
    let function = match Function::at(image, place.lookup().0) {
        Ok(Some(function)) => function,
        // Assembly may move the stack pointer without an entry, as mingw's stack probe does.
        Ok(None) => return RuntimeRule::IgnoreTables,
        Err(_) => return RuntimeRule::BadTable,
    };
    let entries = image.derived::<Entries>();
    if entries.of_threads.contains(&Some(function.entry)) {
        return RuntimeRule::Outermost;
    }
    // A jump may also lead to another part of the same function, which keeps the frame.
    let is_entry = |target| match Function::at(image, target) {
        Ok(Some(it)) => windows::body_step(&it.unwind, target) == Some((Step::ON_ENTRY, None)),
        Ok(None) | Err(_) => true,
    };
    let address = place.offset.0;
    let in_epilogue = (!place.after_call).then(|| windows::epilogue_step(image, address, is_entry));
    let found = in_epilogue.flatten().map(|step| (step, None));
    match found.or_else(|| windows::body_step(&function.unwind, address)) {
        Some((step, Some(transfer))) => RuntimeRule::Transfer(step, transfer),
        Some((step, None)) if entries.of_callbacks == Some(function.entry) => {
            RuntimeRule::Transfer(step, Transfer::Callback)
        }
        Some((step, None)) => RuntimeRule::Step(step),
        None => RuntimeRule::BadTable,
    }
}

/// The functions of `ntdll.dll` to which the Unix side sends a thread.
struct Entries {
    of_threads: [Option<u64>; THREAD_ENTRIES.len()],
    of_callbacks: Option<u64>,
}

impl Derived for Entries {
    fn read(image: &Image) -> Self {
        let exports = Exports::load(image).unwrap_or_default();
        Self {
            of_threads: THREAD_ENTRIES.map(|name| exports.address_of(name)),
            of_callbacks: exports.address_of(CALLBACK_ENTRY),
        }
    }
}

struct HasDispatchers(bool);

impl Derived for HasDispatchers {
    fn read(image: &Image) -> Self {
        Self(image.has_dynamic_name(UNIX_ENTRY))
    }
}

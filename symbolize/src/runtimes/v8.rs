//! V8, the JavaScript engine of Node and Chromium. Its built-in functions are JIT code that was
//! compiled in advance: they lie in the image, have no unwind tables, and keep frame pointers.

use super::runtime::{Cursor, Runtime};
use crate::elf::{Derived, Image};
use crate::stack::{Arrival, End, Place};

/// The mangled names of V8's API begin with this.
const API_PREFIX: &[u8] = b"\0_ZN2v87Isolate";

/// The plug-in for V8.
pub(super) struct V8;

impl Runtime for V8 {
    /// A built-in pops its arguments, by a count that is known only at run time.
    fn defeats_code_analysis(&self, image: &Image, place: Place) -> bool {
        let offset = place.lookup().0;
        let is_in = |name| (image.section(name)).is_some_and(|it| it.addresses().contains(&offset));
        // The C runtime's stubs have no tables either, but they keep no frame pointer.
        place.after_call && holds_v8(image) && !is_in(".init") && !is_in(".fini")
    }

    fn leave_without_rule(
        &self,
        image: &Image,
        cursor: &mut dyn Cursor,
    ) -> Option<Result<Arrival, End>> {
        holds_v8(image).then(|| cursor.follow_frame_pointer())
    }
}

struct HoldsV8(bool);

impl Derived for HoldsV8 {
    fn read(image: &Image) -> Self {
        Self(image.has_dynamic_name(API_PREFIX))
    }
}

fn holds_v8(image: &Image) -> bool {
    image.derived::<HoldsV8>().0
}

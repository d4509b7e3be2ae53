//! The frames that language runtimes build on x86-64.

pub(crate) mod luajit;
pub(crate) mod windows;

pub(crate) use self::windows::Transfer;
use super::abi::WORD;
use super::registers::{CALLEE_SAVED, FP};
use super::step::Step;
use crate::arch::common::MachineCode;
use crate::arch::saved::Saved;

/// Go's tables count code in units of this many bytes.
pub(crate) const GO_CODE_UNIT: u64 = 1;
const GO_FUNCTION_ALIGNMENT: u64 = 16;
/// A call that Go's signal handler fakes looks like any other.
pub(crate) const GO_INJECTION: Option<Transfer> = None;

/// The step out of a Python trampoline that is making its call. It keeps no frame pointer, and
/// takes one word to align the stack.
pub(crate) const PYTHON_TRAMPOLINE: Step = Step::over(WORD as i32);

/// Returns the step out of a Go frame of `size` bytes.
///
/// Go keeps only the frame pointer across calls, right below the return address. A leaf may not
/// have saved it yet, and its caller does not need it.
pub(crate) fn go_step(size: i32, after_call: bool) -> Step {
    let saved = CALLEE_SAVED.map(|register| match register {
        FP if size == 0 => Saved::UNCHANGED,
        FP if after_call => Saved::BELOW_RETURN_ADDRESS,
        _ => Saved::LOST,
    });
    Step {
        saved,
        ..Step::over(size)
    }
}

/// Whether a return address is in `runtime.goexit` or `runtime.mstart`, the roots of Go's stacks.
/// Its tables do not mark them, but no other Go function makes a call without a frame.
pub(crate) fn is_go_top_frame(image: &dyn MachineCode, return_address: u64) -> bool {
    let into_function = return_address % GO_FUNCTION_ALIGNMENT;
    if !matches!(into_function, 1 | 5) {
        return false;
    }
    let code = image.code((return_address - into_function).wrapping_sub(1), 8);
    matches!(
        (into_function, code.as_slice()),
        (1, [_, 0x90, 0xe8, _, _, _, _, 0x90]) | (5, [0xcc, 0xe8, _, _, _, _, 0xc3, 0xcc])
    )
}

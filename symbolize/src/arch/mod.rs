//! All that depends on the processor. The rest of the crate uses only the names that are
//! re-exported here, so a new architecture is one more module that provides them:
//!
//! - `NAME`, `MACHINE`, `WORD` and the relocations of PLT slots describe its ELF files.
//! - `Registers` holds a thread's state, and knows the layouts of signal frames and frame records.
//!   It has DWARF's register numbers, of which `SP` and `RETURN_ADDRESS` are known outside.
//! - `Step` is the small, cached form of the common unwind rules. It alone knows where a return
//!   address is, and whether the stack pointer has to move from one frame to the next.
//! - `returns_from_signal`, `follows_call` and `in_program_entry` recognize short runs of code.
//! - `rule_from_code`, `landmark` and `guesses` serve code without unwind tables. `plt_stubs`,
//!   `jump_target`, `straight_line_end` and `instructions_and_targets` serve naming. A port can
//!   begin with versions that find nothing.
//! - `Instruction` tells where control goes and whether a uprobe is safe there. It serves probes,
//!   with `Condition`, `indirect_target`, `possible_jumps`, `dispatch_slot` and
//!   `follows_stack_switch`. A port can begin with a decoder that knows no instruction, so that every
//!   function is refused.
//! - `runtimes` has the frame layouts that language runtimes use on it.

mod common;
#[cfg(target_arch = "x86_64")]
mod x86_64;

pub(crate) use self::common::{
    Flow, Guess, IndirectTarget, JumpTable, Landmark, MachineCode, Probing,
};
#[cfg(target_arch = "x86_64")]
pub use self::x86_64::*;

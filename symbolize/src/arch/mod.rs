//! All that depends on the processor. The rest of the crate uses only the names that are
//! re-exported here, so a new architecture is one more module that provides them:
//!
//! - `NAME`, `MACHINE`, `PE_MACHINE`, `VENDOR`, `WORD`, `STACK_ALIGNMENT`, `ENTRY_MAY_JUMP`,
//!   `is_address` and the relocations of PLT slots describe its programs.
//! - `Registers` holds a thread's state, and knows the layouts of signal frames and frame records.
//!   It has DWARF's register numbers, of which `IP`, `SP`, `FP`, `SYSCALL_RESULT` and `RETURN_ADDRESS`
//!   are known outside.
//!   `constant_register` gives those that it does not hold.
//! - `Step` is the small, cached form of the common unwind rules. It alone knows where a return
//!   address is, and whether the stack pointer has to move from one frame to the next.
//! - `returns_from_signal`, `follows_call`, `in_program_entry` and `is_row_outdated` recognize short
//!   runs of code.
//! - `rule_from_code`, `other_rule_from_code`, `makes_frame`, `starts_fiber`, `landmark` and
//!   `guesses` serve code whose unwind tables are missing or wrong. `plt_stubs`, `jump_target`,
//!   `straight_line_end` and `instructions_and_targets` serve naming. A port can begin with versions
//!   that find nothing.
//! - `Instruction` tells where control goes and whether a uprobe is safe there. It serves probes,
//!   with `Condition`, `indirect_target`, `possible_jumps`, `dispatch_slot`, `follows_stack_switch`,
//!   `entry_return_address` and `holds_call`. A port can begin with a decoder that knows no instruction, so that every
//!   function is refused.
//! - `constant_arguments`, `taken_addresses` and `Getter::run` serve the messages of crashes, and may
//!   find nothing too. `is_scratch` serves their variables.
//! - `runtimes` has the frame layouts that language runtimes use on it. `possible_references` finds
//!   an interpreter without symbols.
//!
//! The crate in `symbolize/aarch64` is this one with the feature `aarch64`, which selects that module on
//! any host.

#[cfg(any(target_arch = "aarch64", feature = "aarch64"))]
mod aarch64;
mod common;
mod saved;
#[cfg(all(target_arch = "x86_64", not(feature = "aarch64")))]
mod x86_64;

#[cfg(any(target_arch = "aarch64", feature = "aarch64"))]
pub use self::aarch64::*;
pub(crate) use self::common::{
    CodeRule, Flow, Getter, Guess, IndirectTarget, JumpTable, Landmark, MachineCode, Probing,
    UnwindInfo,
};
#[cfg(all(target_arch = "x86_64", not(feature = "aarch64")))]
pub use self::x86_64::*;

//! All that is particular to x86-64: registers, the calling convention and machine code.

mod abi;
mod code;
mod indirect;
mod instruction;
mod jump_search;
mod landmarks;
mod path;
mod registers;
pub(crate) mod runtimes;
mod simulate;
mod step;

pub(crate) use self::abi::{MACHINE, NAME, RELATIVE_SLOT, RESOLVER_SLOT, SYMBOL_SLOTS, WORD};
pub(crate) use self::code::{instructions_and_targets, jump_target, plt_stubs, straight_line_end};
pub(crate) use self::indirect::{dispatch_slot, follows_stack_switch, indirect_target};
pub(crate) use self::instruction::{Condition, Instruction};
pub(crate) use self::jump_search::{MAX_JUMP_BYTES, possible_jumps};
pub(crate) use self::landmarks::{follows_call, in_program_entry, landmark, returns_from_signal};
pub(crate) use self::registers::{REGISTER_COUNT, RETURN_ADDRESS, SP, UNSTATED_RETURN_ADDRESS};
pub use self::registers::{RegisterWords, Registers};
pub(crate) use self::simulate::{direct_callee, rule_from_code};
pub(crate) use self::step::{Step, guesses};

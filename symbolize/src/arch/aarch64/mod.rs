//! All that is particular to arm64: registers, the calling convention and machine code.

mod abi;
mod code;
mod indirect;
mod instruction;
mod landmarks;
mod operation;
mod path;
mod registers;
pub(crate) mod runtimes;
mod simulate;
mod step;
mod values;

pub(crate) use self::abi::{
    ENTRY_MAY_JUMP, MACHINE, NAME, PE_MACHINE, RELATIVE_SLOT, RESOLVER_SLOT, STACK_ALIGNMENT,
    SYMBOL_SLOTS, VENDOR, WORD, is_address,
};
pub(crate) use self::code::{
    MAX_JUMP_BYTES, instructions_and_targets, jump_target, makes_frame, plt_stubs, possible_jumps,
    possible_references, straight_line_end,
};
pub(crate) use self::indirect::{dispatch_slot, follows_stack_switch, indirect_target};
pub(crate) use self::instruction::{Condition, Instruction};
pub(crate) use self::landmarks::{
    direct_callee, follows_call, in_program_entry, is_row_outdated, landmark, returns_from_signal,
};
pub(crate) use self::registers::{
    FP, IP, REGISTER_COUNT, RETURN_ADDRESS, SP, SYSCALL_RESULT, UNSTATED_RETURN_ADDRESS,
    constant_register,
};
pub use self::registers::{RegisterWords, Registers, entry_return_address, holds_call};
pub(crate) use self::simulate::{other_rule_from_code, rule_from_code, starts_fiber};
pub(crate) use self::step::{Step, guesses};
pub(crate) use self::values::{constant_arguments, is_scratch, taken_addresses};

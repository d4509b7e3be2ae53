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
mod values;

pub(crate) use self::abi::{
    ENTRY_MAY_JUMP, MACHINE, NAME, PE_MACHINE, RELATIVE_SLOT, RESOLVER_SLOT, STACK_ALIGNMENT,
    SYMBOL_SLOTS, VENDOR, WORD, is_address,
};
pub(crate) use self::code::{
    instructions_and_targets, jump_target, makes_frame, plt_stubs, straight_line_end,
};
pub(crate) use self::indirect::{dispatch_slot, follows_stack_switch, indirect_target};
pub(crate) use self::instruction::{Condition, Instruction};
pub(crate) use self::jump_search::{MAX_JUMP_BYTES, possible_jumps, possible_references};
pub(crate) use self::landmarks::{
    follows_call, in_program_entry, is_row_outdated, landmark, returns_from_signal,
};
pub(crate) use self::registers::{
    FP, IP, REGISTER_COUNT, RETURN_ADDRESS, SP, SYSCALL_RESULT, UNSTATED_RETURN_ADDRESS,
    constant_register,
};
pub use self::registers::{RegisterWords, Registers, entry_return_address, holds_call};
pub(crate) use self::simulate::{
    direct_callee, other_rule_from_code, rule_from_code, starts_fiber,
};
pub(crate) use self::step::{Step, guesses};
pub(crate) use self::values::{constant_arguments, is_scratch, taken_addresses};

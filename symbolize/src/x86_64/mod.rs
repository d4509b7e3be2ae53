//! All that is particular to x86-64: registers, the calling convention and machine code.

mod code;
mod landmarks;
mod path;
mod registers;
mod simulate;

pub(crate) use code::{instructions_and_targets, jump_target, plt_stubs, straight_line_end};
pub(crate) use landmarks::{
    Landmark, follows_call, go_top_frame, in_program_entry, landmark, returns_from_signal,
};
pub(crate) use registers::{CALLEE_SAVED, FP, IP, REGISTER_COUNT, RESULT, SP};
pub use registers::{RegisterWords, Registers};
pub(crate) use simulate::rule_from_code;

use object::elf;

pub(crate) const NAME: &str = "x86-64";
pub(crate) const MACHINE: u16 = elf::EM_X86_64;
pub(crate) const WORD: u64 = 8;

/// Relocations that fill a PLT stub's slot with the address of a symbol.
pub(crate) const SYMBOL_SLOTS: [u32; 2] = [elf::R_X86_64_JUMP_SLOT, elf::R_X86_64_GLOB_DAT];
/// The relocation that fills it with what the resolver at the addend returns.
pub(crate) const RESOLVER_SLOT: u32 = elf::R_X86_64_IRELATIVE;

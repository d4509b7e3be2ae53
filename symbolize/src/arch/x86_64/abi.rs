//! What identifies x86-64 in an ELF file.

use object::elf;

/// The architecture's name in messages.
pub(crate) const NAME: &str = "x86-64";
pub(crate) const MACHINE: u16 = elf::EM_X86_64;
/// The size of a register and of a stack slot, in bytes.
pub(crate) const WORD: u64 = 8;

/// Relocations that fill a PLT stub's slot with the address of a symbol.
pub(crate) const SYMBOL_SLOTS: [u32; 2] = [elf::R_X86_64_JUMP_SLOT, elf::R_X86_64_GLOB_DAT];
/// The relocation that fills it with what the resolver at the addend returns.
pub(crate) const RESOLVER_SLOT: u32 = elf::R_X86_64_IRELATIVE;
/// The relocation that fills a word with the address at which the addend is loaded.
pub(crate) const RELATIVE_SLOT: u32 = elf::R_X86_64_RELATIVE;

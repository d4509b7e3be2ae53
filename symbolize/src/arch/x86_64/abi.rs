//! What identifies x86-64 in an ELF file.

use object::elf;

/// The architecture's name in messages.
pub(crate) const NAME: &str = "x86-64";
pub(crate) const MACHINE: u16 = elf::EM_X86_64;
pub(crate) const PE_MACHINE: Option<u16> = Some(object::pe::IMAGE_FILE_MACHINE_AMD64);
pub(crate) const VENDOR: gimli::Vendor = gimli::Vendor::Default;
/// The size of a register and of a stack slot, in bytes.
pub(crate) const WORD: u64 = 8;

/// Relocations that fill a PLT stub's slot with the address of a symbol.
pub(crate) const SYMBOL_SLOTS: [u32; 2] = [elf::R_X86_64_JUMP_SLOT, elf::R_X86_64_GLOB_DAT];
/// The relocation that fills it with what the resolver at the addend returns.
pub(crate) const RESOLVER_SLOT: u32 = elf::R_X86_64_IRELATIVE;
/// The relocation that fills a word with the address at which the addend is loaded.
pub(crate) const RELATIVE_SLOT: u32 = elf::R_X86_64_RELATIVE;
/// At a call, the stack pointer is a multiple of this.
pub(crate) const STACK_ALIGNMENT: u64 = 16;

/// Whether any process can have memory at `value`, even with five levels of page tables.
pub(crate) fn is_address(value: u64) -> bool {
    value != 0 && value >> 56 == 0
}

/// Whether a program's entry point may jump on with a return address of zero. Here it calls.
pub(crate) const ENTRY_MAY_JUMP: bool = false;

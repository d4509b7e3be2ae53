//! What identifies arm64 in an ELF file.

use object::elf;

/// The architecture's name in messages.
pub(crate) const NAME: &str = "arm64";
pub(crate) const MACHINE: u16 = elf::EM_AARCH64;
/// No PE image is read, since Windows has other unwind tables on arm64.
pub(crate) const PE_MACHINE: Option<u16> = None;
/// With this, gimli accepts the operation that says whether a return address is signed.
pub(crate) const VENDOR: gimli::Vendor = gimli::Vendor::AArch64;
/// The size of a register and of a stack slot, in bytes.
pub(crate) const WORD: u64 = 8;
/// Every instruction has this size and this alignment.
pub(super) const INSTRUCTION: u64 = 4;

/// Relocations that fill a PLT stub's slot with the address of a symbol.
pub(crate) const SYMBOL_SLOTS: [u32; 2] = [elf::R_AARCH64_JUMP_SLOT, elf::R_AARCH64_GLOB_DAT];
/// The relocation that fills it with what the resolver at the addend returns.
pub(crate) const RESOLVER_SLOT: u32 = elf::R_AARCH64_IRELATIVE;
/// The relocation that fills a word with the address at which the addend is loaded.
pub(crate) const RELATIVE_SLOT: u32 = elf::R_AARCH64_RELATIVE;
/// The stack pointer is always a multiple of this.
pub(crate) const STACK_ALIGNMENT: u64 = 16;

/// Whether any process can have memory at `value`, even with 52-bit addresses.
pub(crate) fn is_address(value: u64) -> bool {
    value != 0 && value >> 52 == 0
}

/// Whether a program's entry point may jump on with a return address of zero, as musl's does.
pub(crate) const ENTRY_MAY_JUMP: bool = true;

//! What is particular to the processor. Each module has the same names.

#[cfg(target_arch = "aarch64")]
mod aarch64;
#[cfg(target_arch = "x86_64")]
mod x86_64;

#[cfg(target_arch = "aarch64")]
pub use self::aarch64::*;
#[cfg(target_arch = "x86_64")]
pub use self::x86_64::*;

/// The values of a thread's registers, in the order of [`REGISTER_NAMES`].
pub type RegisterWords = [u64; REGISTER_NAMES.len()];
pub const NO_REGISTERS: RegisterWords = [0; _];

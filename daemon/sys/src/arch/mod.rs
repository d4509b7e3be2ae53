//! What is particular to the processor. Each module has the same names.

#![expect(
    unsafe_code,
    reason = "it has instructions that no safe code can state"
)]

#[cfg(target_arch = "aarch64")]
mod aarch64;
#[cfg(target_arch = "x86_64")]
mod x86_64;

#[cfg(target_arch = "aarch64")]
pub use self::aarch64::*;
#[cfg(target_arch = "x86_64")]
pub use self::x86_64::*;

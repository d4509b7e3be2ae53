//! Reads the processor's cycle counter, with which Tracy clients stamp their events.

#![expect(unsafe_code, reason = "it reads the processor's cycle counter")]

#[cfg(target_arch = "x86_64")]
pub fn cycle_counter() -> i64 {
    use std::arch::x86_64::{_mm_lfence, _rdtsc};
    // SAFETY: neither touches memory, and every x86-64 processor has both. The fences keep the
    // reading between those of the clock that it is compared with.
    unsafe {
        _mm_lfence();
        let ticks = _rdtsc();
        _mm_lfence();
        ticks as i64
    }
}

#![allow(named_asm_labels)]

#[inline(always)]
fn inner() {
    unsafe { std::arch::asm!(".globl marker", "marker: nop") } // innermost
}

#[inline(always)]
fn middle() {
    inner(); // middle
}

#[inline(never)]
fn step() {
    middle(); // outermost
}

fn main() {
    step();
}

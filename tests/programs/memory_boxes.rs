//! Keeps 32 MiB in boxes and 32 MiB in a growing vector, and churns.

use std::hint::black_box;

#[unsafe(no_mangle)]
#[inline(never)]
fn leak_small() {
    (0..32 << 10).for_each(|_| _ = black_box(Box::leak(Box::new([1u8; 1024]))));
}

#[unsafe(no_mangle)]
#[inline(never)]
fn leak_resized() {
    let mut numbers = Vec::new();
    (0..4u64 << 20).for_each(|it| black_box(&mut numbers).push(it));
    black_box(numbers.leak());
}

#[unsafe(no_mangle)]
#[inline(never)]
fn churn_small() {
    (0..200_000).for_each(|_| drop(black_box(vec![0u8; 1024])));
}

fn main() {
    churn_small();
    leak_small();
    leak_resized();
}

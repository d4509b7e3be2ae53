//! Faults below frames with scalars of every kind. With an argument, it panics there.

use std::hint::black_box;

#[derive(Clone, Copy)]
enum Mood {
    Calm,
    Angry,
}

#[inline(always)]
fn store(target: *mut i32, value: i32) {
    let doubled = value * 2;
    unsafe { target.write_volatile(doubled) };
}

#[inline(never)]
fn hit(damage: i32, mood: Mood, grade: char, ratio: f64, name: &str) -> u64 {
    let total = black_box(i64::from(damage) * -1000);
    let (wide, byte) = (black_box(1u128 << 100), black_box(200u8));
    if std::env::args().len() > 1 {
        panic!("level {} is missing\nfrom {name}", damage + 3);
    }
    for round in 0..damage {
        if black_box(round) == 2 {
            store(black_box(8 as *mut i32), round + damage);
        }
    }
    black_box((total, wide, byte, mood, grade, ratio, name)).2.into()
}

fn main() {
    let count = std::env::args().len();
    let is_calm = black_box(count > 5);
    let mood = if is_calm { Mood::Calm } else { Mood::Angry };
    let result = hit(black_box(4), mood, black_box('b'), black_box(0.1), black_box("the disk"));
    println!("{result} {count} {is_calm}");
}

//! Methods of both kinds, and calls that a panic leaves.

use std::hint::black_box;

mod physics {
    pub struct World(pub u32);

    pub trait Body {
        fn step(&self) -> u32;
    }

    impl Body for World {
        #[inline(never)]
        fn step(&self) -> u32 {
            self.0 + 1
        }
    }

    impl World {
        #[inline(never)]
        pub fn scale<T: Into<u64>>(&self, by: T) -> u64 {
            u64::from(self.0) * by.into()
        }
    }
}

#[inline(never)]
fn t_panics(n: u32) {
    if n == 1 {
        std::panic::resume_unwind(Box::new(n));
    }
}

#[inline(never)]
fn t_catches(n: u32) -> bool {
    std::panic::catch_unwind(move || t_panics(n)).is_ok()
}

fn main() {
    let world = black_box(physics::World(1));
    black_box((physics::Body::step(&world), world.scale(black_box(2u8))));
    black_box(t_catches(black_box(1)));
    unsafe { std::arch::asm!("int3") };
    for n in 0..3 {
        black_box(t_catches(black_box(n)));
    }
    unsafe { std::arch::asm!("int3") };
}

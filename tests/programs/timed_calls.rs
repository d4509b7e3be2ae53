//! Panics through two functions in every second round.

use std::hint::black_box;
use std::time::Duration;
use std::{panic, thread};

mod jobs {
    use super::*;

    #[inline(never)]
    pub fn outer(round: u32) -> u32 {
        black_box(inner(round)) + 1
    }

    #[inline(never)]
    fn inner(round: u32) -> u32 {
        thread::sleep(Duration::from_millis(2));
        assert!(round % 2 == 0);
        round
    }
}

fn main() {
    panic::set_hook(Box::new(|_| {}));
    let results = (0..40).map(|round| {
        thread::sleep(Duration::from_millis(10));
        panic::catch_unwind(|| jobs::outer(black_box(round)))
    });
    println!("{} panics", results.filter(Result::is_err).count());
}

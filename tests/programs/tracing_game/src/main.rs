//! Prints "ready" and waits for a line, runs 100 frames, then waits for the end of its input.

use std::hint::black_box;
use std::io;

use tracing_subscriber::layer::SubscriberExt;

struct World<T> {
    state: T,
}

trait Simulate {
    fn step(&mut self);
}

impl Simulate for World<u64> {
    #[inline(never)]
    fn step(&mut self) {
        let _span = tracing::info_span!("step").entered();
        let mut turn = 0;
        while turn < 1_000_000 {
            self.state = black_box(self.state ^ turn);
            turn += 1;
        }
    }
}

fn main() {
    let subscriber = tracing_subscriber::registry().with(tracing_tracy::TracyLayer::default());
    tracing::subscriber::set_global_default(subscriber).unwrap();
    let mut lines = io::stdin().lines();
    println!("ready");
    lines.next();

    let mut world = World { state: 1 };
    for _ in 0..100 {
        let _span = tracing::info_span!("frame").entered();
        world.step();
    }
    tracing::info!("game over");
    lines.for_each(drop);
}

//! Panics, or with an argument overflows the stack of its second thread.

use std::hint::black_box;

#[inline(never)]
fn recurse(depth: u64) -> u64 {
    let locals = black_box([depth; 32]);
    if black_box(true) { recurse(depth + 1) + black_box(&locals)[0] } else { 0 }
}

#[inline(never)]
fn give_up() {
    panic!("no way on");
}

fn main() {
    if std::env::args().len() > 1 {
        let worker = std::thread::Builder::new().name("deep".into());
        worker.spawn(|| recurse(0)).unwrap().join().unwrap();
    }
    give_up();
    println!("went on");
}

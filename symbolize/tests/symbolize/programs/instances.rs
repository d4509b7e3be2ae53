use std::hint::black_box;

#[inline(never)]
fn work<T>(value: T) {
    black_box(value);
}

fn main() {
    let closures: [&dyn Fn(); 2] = [&|| work(1u8), &|| work(1u64)];
    for closure in black_box(closures) {
        closure();
    }
}

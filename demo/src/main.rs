//! A flock of birds at 60 frames a second. Now and then a loader thread holds up a frame.

use std::hint::black_box;
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use tracy_client::{Client, frame_mark, plot, span};

const BIRDS: usize = 1200;
const FRAMES: u32 = 180;
const FRAME_TIME: Duration = Duration::from_micros(16_667);

static TEXTURES: Mutex<Vec<u32>> = Mutex::new(Vec::new());

#[derive(Clone, Copy)]
struct Bird {
    position: [f32; 2],
    heading: f32,
}

fn main() {
    let _client = Client::start();
    let loader = thread::Builder::new()
        .name("loader".into())
        .spawn(load_textures);
    let mut flock: Vec<Bird> = (0..BIRDS)
        .map(|index| index as f32)
        .map(|n| Bird {
            position: [n.sin() * 90.0, (n * 0.7).cos() * 90.0],
            heading: n,
        })
        .collect();
    for _ in 0..FRAMES {
        let start = Instant::now();
        simulate(&mut flock);
        render(&flock);
        wait_for_display(start);
        frame_mark();
    }
    loader
        .expect("a thread can start")
        .join()
        .expect("the loader does not panic");
}

#[inline(never)]
fn simulate(flock: &mut [Bird]) {
    let _zone = span!("simulate");
    for index in 0..flock.len() {
        let heading = steer(flock[index], flock);
        let [x, y] = flock[index].position;
        flock[index] = Bird {
            position: [x + heading.cos(), y + heading.sin()],
            heading,
        };
    }
    plot!("lead heading", f64::from(flock[0].heading));
}

#[inline(never)]
fn steer(bird: Bird, flock: &[Bird]) -> f32 {
    let (mut total, mut weights) = (0.0, 0.0);
    for other in flock {
        let [dx, dy] = [0, 1].map(|axis| other.position[axis] - bird.position[axis]);
        let weight = 1.0 / (1.0 + (dx * dx + dy * dy).sqrt());
        total += weight * other.heading;
        weights += weight;
    }
    total / weights
}

#[inline(never)]
fn render(flock: &[Bird]) {
    let _zone = span!("render");
    let textures = TEXTURES.lock().expect("the loader does not panic");
    for bird in flock {
        black_box(shade(bird.heading, textures.len()));
    }
}

#[inline(never)]
fn shade(heading: f32, textures: usize) -> f32 {
    (0..100).fold(textures as f32, |light, pixel| {
        (light + heading * pixel as f32).sin()
    })
}

fn wait_for_display(start: Instant) {
    let _zone = span!("wait for display");
    thread::sleep(FRAME_TIME.saturating_sub(start.elapsed()));
}

fn load_textures() {
    thread::sleep(Duration::from_millis(1500));
    let _zone = span!("load textures");
    let mut textures = TEXTURES.lock().expect("the main thread does not panic");
    textures.extend((0..3_000_000u32).map(|pixel| pixel.wrapping_mul(2_654_435_761)));
    textures.sort_unstable();
}

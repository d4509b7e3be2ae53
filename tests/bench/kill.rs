//! How much of its recording a killed tracyd loses.

use std::thread::sleep;
use std::time::Duration;

use nix::sys::signal::Signal;
use tracyd_sys::now;
use tracyd_test_support::{Program, Sandbox, Tracyd, last_sample_in};

use crate::measure::{BINARY, Rounds};

const ROUNDS: u64 = 21;

pub fn at_any_moment() {
    let program = Program::new("shares.c")
        .flags(&["-O2", "-fomit-frame-pointer"])
        .build();
    let sandbox = Sandbox::enter();
    let tracyd = Tracyd::new(BINARY, &sandbox);
    let mut lost = Rounds::default();
    for round in 0..ROUNDS {
        let session = tracyd.run(&[], &program, &[]);
        sleep(Duration::from_millis(1000 + 47 * round));
        let killed = now();
        session.signal(Signal::SIGKILL);
        session.wait();
        let last = last_sample_in(&session.recording, "descend").expect("no sample has its names");
        lost.push(killed.saturating_sub(last) as f64 / 1e6);
    }
    println!("tracyd is killed 1 to 2 s into a session, {ROUNDS} times.\n");
    println!("From the file's last sample with names to the kill: {lost} ms.");
}

//! Properties of recordings, tried on generated sessions.

mod crashes;
mod dictionary;
mod eviction;
mod file;
mod growth;
mod limits;
mod listings;
mod merging;
mod program;
mod reading;
mod round_trip;

use proptest::test_runner::{Config, RngSeed, TestRunner};

/// Makes a runner of so many cases, which are the same in every run.
fn runner(cases: u32) -> TestRunner {
    TestRunner::new(Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 2000,
        ..Config::default()
    })
}

//! Runs property tests the same way every time.

use std::cell::RefCell;

use proptest::strategy::Strategy;
use proptest::test_runner::{Config, RngSeed, TestRunner};

/// Runs `test` on this many values of `strategy`, which are the same in every run.
///
/// If `test` panics, this shrinks the value for up to a minute and reports the smallest that fails.
/// `test` may count what its cases reached, so that the caller can assert that they reached enough.
#[track_caller]
pub fn for_all<S: Strategy>(cases: u32, strategy: S, test: impl FnMut(S::Value)) {
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 100_000,
        max_shrink_time: 60_000,
        ..Config::default()
    };
    let test = RefCell::new(test);
    let outcome = TestRunner::new(config).run(&strategy, |value| {
        test.borrow_mut()(value);
        Ok(())
    });
    if let Err(failure) = outcome {
        panic!("{failure}");
    }
}

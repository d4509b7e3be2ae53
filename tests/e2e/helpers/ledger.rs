//! The ledger is a program that computes a checksum, which shows whether tracyd disturbed it.

use std::path::PathBuf;

use tracyd_test_support::{Process, StockClient};

use super::profile::optimized;

pub fn ledger(client: Option<StockClient>) -> PathBuf {
    let program = optimized("ledger.cpp");
    (client
        .into_iter()
        .fold(program, |it, client| it.client(client)))
    .build()
}

/// Waits for a ledger's result, checks it, and returns the number of rounds.
#[track_caller]
pub fn checked_rounds(process: &Process) -> u64 {
    let result = process.wait_for_stdout("result ");
    let (rounds, sum) = result.split_once(' ').unwrap();
    let step = |(factor, offset): (u64, u64), _| {
        (
            factor.wrapping_mul(5),
            offset.wrapping_mul(5).wrapping_add(1),
        )
    };
    let (factor, offset) = (0..200_000).fold((1, 0), step);
    let rounds = rounds.parse().unwrap();
    let round = |sum: u64, _| sum.wrapping_mul(factor).wrapping_add(offset);
    assert_eq!(sum, (0..rounds).fold(0, round).to_string());
    rounds
}

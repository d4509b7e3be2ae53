//! Blocks: runs of bytes that are compressed with zstd where that makes them shorter.

use std::cell::RefCell;

use zstd::zstd_safe::CParameter;

use crate::codec::{Decoder, Encoder, Field};

/// Bounds the memory that a file can claim for one block. A larger block counts as damaged, and is
/// skipped with a warning.
pub(crate) const MAX_BLOCK_BYTES: usize = 64 << 20;

const COMPRESSION_LEVEL: i32 = 1;

/// The zstd parameters for one kind of block, where 0 keeps the level's own value. Short matches in
/// a column are chance: they cost time, and save less than coding the single bytes does. Times
/// repeat even less than fields.
pub(crate) type Tuning = [CParameter; 2];

const FOR_ANYTHING: Tuning = [CParameter::MinMatch(0), CParameter::HashLog(0)];

pub(crate) const FOR_FIELDS: Tuning = [CParameter::MinMatch(7), CParameter::HashLog(0)];

pub(crate) const FOR_TIMES: Tuning = [CParameter::MinMatch(7), CParameter::HashLog(8)];

/// Writes the length and then the bytes, which are compressed unless that makes them no shorter.
pub(crate) fn put_block(bytes: &[u8], out: &mut Encoder) {
    put_tuned_block(bytes, FOR_ANYTHING, out);
}

pub(crate) fn put_tuned_block(bytes: &[u8], tuning: Tuning, out: &mut Encoder) {
    thread_local! {
        static COMPRESSOR: RefCell<Option<zstd::bulk::Compressor<'static>>> =
            RefCell::new(zstd::bulk::Compressor::new(COMPRESSION_LEVEL).ok());
    }
    let compress = |compressor: &RefCell<Option<zstd::bulk::Compressor>>| {
        let mut compressor = compressor.borrow_mut();
        let compressor = compressor.as_mut()?;
        for parameter in tuning {
            compressor.set_parameter(parameter).ok()?;
        }
        compressor.compress(bytes).ok()
    };
    let compressed = COMPRESSOR.try_with(compress).ok().flatten();
    let shorter = compressed.as_deref().filter(|it| it.len() < bytes.len());
    (bytes.len() as u64).put(out);
    shorter.unwrap_or(bytes).put(out);
}

pub(crate) fn take_block(input: &mut Decoder) -> Option<Vec<u8>> {
    let (len, stored) = (input.take::<u32>()? as usize, input.take::<&[u8]>()?);
    if stored.len() == len {
        return Some(stored.to_vec());
    }
    (len <= MAX_BLOCK_BYTES).then(|| zstd::bulk::decompress(stored, len).ok())?
}

//! Windows code is not unwound on arm64. No PE image is accepted, so only Wine's Unix side comes here.

use std::ops::Range;

use super::super::step::Step;
use super::Transfer;
use crate::arch::common::{MachineCode, UnwindInfo};

pub(crate) fn body_step(_chain: &[UnwindInfo], _address: u64) -> Option<(Step, Option<Transfer>)> {
    None
}

pub(crate) fn epilogue_step(
    _image: &dyn MachineCode,
    _address: u64,
    _is_entry: impl Fn(u64) -> bool,
) -> Option<Step> {
    None
}

pub(crate) fn dispatcher_step(_image: &dyn MachineCode, _address: u64) -> Option<(Step, Transfer)> {
    None
}

pub(crate) fn leaf_end(_image: &dyn MachineCode, room: Range<u64>) -> u64 {
    room.start
}

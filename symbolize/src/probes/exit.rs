//! An instruction that may end a call.

use std::ops::Range;
use std::sync::Arc;

use super::site::Site;
use crate::arch::{Condition, RegisterWords, Registers};

/// A return or a tail call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Exit {
    pub site: Site,
    pub(super) when: When,
}

/// What decides whether a hit of an exit's probe ends the call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum When {
    Always,
    Flags(Condition),
    /// The register with this DWARF number points at none of these offsets of the function.
    PointsOutside(u8, Arc<[Range<u64>]>),
}

impl Exit {
    /// Returns whether the instruction is about to leave the function. `registers` and `flags` are
    /// those at the hit, with the instruction pointer at the site.
    pub fn is_taken(&self, registers: &RegisterWords, flags: u64) -> bool {
        match &self.when {
            When::Always => true,
            When::Flags(condition) => condition.holds(registers, flags),
            When::PointsOutside(register, labels) => {
                let base = Registers::new(*registers)
                    .ip()
                    .wrapping_sub(self.site.offset.0);
                let target = registers[usize::from(*register)].wrapping_sub(base.0);
                !labels.iter().any(|it| it.contains(&target))
            }
        }
    }
}

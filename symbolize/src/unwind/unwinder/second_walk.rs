//! The second walk of a stack that the first did not complete.
//!
//! The first walk trusts unwind tables and the calling convention, which is fast. Assembly may break
//! both, and a fiber's first frame has no caller although its table says so. The second walk
//! therefore checks that each step leads to a return address, and looks for the reason where one
//! does not.

use super::super::cache::CacheKey;
use super::super::rule::Rule;
use super::{Unwinder, Walk};
use crate::arch::{self, Registers};
use crate::cfi;
use crate::elf::Image;
use crate::stack::{Arrival, End, Memory, Place};

/// A stack that leaves its copy after more frames than this is just deep, and is walked only once.
const MAX_SHALLOW_FRAMES: usize = 256;

/// How far the unwinding of one stack has come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pass {
    First,
    Second,
    /// The second walk stands in the code to which a fiber's first function would return.
    AtFiberRoot,
}

/// Whether a second walk may get further than a first one that ended so.
#[inline]
pub(super) fn may_help(end: End, frames: usize) -> bool {
    match end {
        End::Complete | End::DepthLimit | End::BadTable => false,
        End::StackMissing => frames <= MAX_SHALLOW_FRAMES,
        _ => true,
    }
}

impl Unwinder {
    fn second_choice(&mut self, image: &Image, place: Place) -> Rule {
        let key = CacheKey {
            image: image.id() << 2 | 2 | u64::from(place.after_call),
            offset: place.offset,
        };
        *(self.rules).get_or_insert(key, || Rule::second_choice(image, place))
    }
}

impl<M: Copy, S: Memory> Walk<'_, M, S> {
    /// Moves to the caller by `rule`, or in another way if that leads to no return address.
    #[inline(never)]
    pub(super) fn leave_checked(
        &mut self,
        image: &Image,
        place: Place,
        rule: Rule,
    ) -> Result<Arrival, End> {
        if self.pass == Pass::AtFiberRoot {
            return Err(End::Complete);
        }
        let callee = self.registers;
        let stated = self.apply(image, place, rule);
        let has_table = matches!(rule, Rule::Table(_) | Rule::Evaluate);
        match stated {
            Ok(Arrival::Return) if has_table && !self.is_at_return_address() => {}
            Ok(_) | Err(End::Complete) => return stated,
            Err(_) if matches!(rule, Rule::SignalReturn | Rule::Search) => return stated,
            Err(End::StackMissing) if matches!(rule, Rule::Table(_)) => return stated,
            Err(_) => {}
        }
        let caller = self.registers;
        let second = self.unwinder.second_choice(image, place);
        // Without a table, the analysis may have run past a call that never returns. The stack is
        // then one word off the alignment that it has at a call.
        let by_code = (self.caller_by(image, place, second, callee))
            .filter(|it| has_table || it.sp().0 % arch::STACK_ALIGNMENT == 0);
        for other in [self.caller_by(image, place, rule, callee), by_code]
            .iter()
            .flatten()
        {
            if self.unwinder.return_site(self.space, other.ip()).is_some() {
                self.registers = *other;
                return Ok(Arrival::Return);
            }
        }
        // A table that describes a frame shows that something has called the function.
        let has_frame = matches!(rule, Rule::Table(step) if !step.has_no_frame());
        if matches!(second, Rule::Outermost) && !has_frame {
            return Err(End::Complete);
        }
        self.registers = caller;
        stated?;
        self.enter_without_call(by_code.is_none_or(|it| it.sp() == caller.sp()))
    }

    /// Moves as `rule` says. A step from a table is not checked.
    fn apply(&mut self, image: &Image, place: Place, rule: Rule) -> Result<Arrival, End> {
        match rule {
            Rule::Table(step) => {
                (step.take(&mut self.registers, self.memory)).and(Ok(Arrival::Return))
            }
            _ => self.leave_image(image, place, rule),
        }
    }

    /// Returns where `rule` leads from `callee`, if the calls that it made have changed no register.
    fn caller_by(
        &mut self,
        image: &Image,
        place: Place,
        rule: Rule,
        callee: Registers,
    ) -> Option<Registers> {
        self.registers = callee;
        self.registers.assume_scratch_kept();
        let unchecked = match rule {
            Rule::Table(_) | Rule::Evaluate => rule,
            Rule::Code(step) => Rule::Table(step),
            Rule::Realigned(slot, step) => {
                Rule::Table((step.with_saved_base(slot, &self.registers, self.memory)).ok()?)
            }
            _ => return None,
        };
        self.apply(image, place, unchecked).ok()?;
        Some(self.registers)
    }

    fn is_at_return_address(&mut self) -> bool {
        self.unwinder.may_return_to(self.space, self.registers.ip())
    }

    /// Decides what it means that a table has led to an address that follows no call. A fiber library
    /// puts one under a fiber's first function: zero, a pattern, or code that ends the fiber.
    fn enter_without_call(&mut self, code_agrees: bool) -> Result<Arrival, End> {
        let ip = self.registers.ip();
        if code_agrees && !arch::is_address(ip.0) {
            return Err(End::ZeroReturn);
        }
        let Some(region) = self.space.region(ip) else {
            return Ok(Arrival::Return);
        };
        if !code_agrees {
            return Err(End::BadTable);
        }
        let Some(image) = region.image.as_deref() else {
            return Ok(Arrival::Return);
        };
        let place = Place {
            offset: region.offset(ip),
            after_call: true,
        };
        // Runtimes and some assembly push the address at which they want to go on.
        let goes_on = match self.unwinder.rule(image, place) {
            Rule::Missing => false,
            rule @ (Rule::Code(_) | Rule::Realigned(..)) => {
                let root = self.registers;
                let goes_on = self.leave_image(image, place, rule).is_ok();
                self.registers = root;
                goes_on
            }
            _ => cfi::function_range(image, place.lookup().0)
                .is_none_or(|it| it.end != place.offset.0),
        };
        if goes_on {
            return Ok(Arrival::Return);
        }
        self.pass = Pass::AtFiberRoot;
        // No call precedes the address, so it is exact.
        Ok(Arrival::Interrupted)
    }
}

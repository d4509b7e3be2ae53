//! Chooses how to get from a frame to its caller, in a form that is small enough to cache.

use gimli::{Register, RegisterRule, UnwindContext};

use crate::arch::{self, Landmark, MachineCode, RETURN_ADDRESS, Step};
use crate::cfi::{self, BadTable};
use crate::elf::Image;
use crate::runtimes::{RUNTIMES, RuntimeRule};
use crate::stack::Place;
use crate::symbol_table::own_symbol;

/// How the frame at one place is left.
#[derive(Clone, Copy, Default)]
pub(super) enum Rule {
    /// An unwind table or a runtime vouches for this step.
    Table(Step),
    /// The table's row does not fit a `Step`, and is kept apart.
    Evaluate,
    /// This step was derived from machine code, and holds only if it leads to a return address.
    Code(Step),
    /// This is like `Code`, in a function that has realigned its stack. The base of the step is
    /// saved this many bytes above the stack pointer.
    Realigned(u16, Step),
    /// The new thread, whose system call gave 0, has no caller. Its parent takes the step.
    AfterClone(Step),
    /// The caller is on another stack, which a sample may not hold.
    CallerOnOtherStack,
    /// A runtime looks for the frame's end on the stack.
    Search,
    /// The frame is a signal trampoline, and the interrupted registers are on the stack.
    SignalReturn,
    /// The frame is a thread's entry point.
    Outermost,
    BadTable,
    #[default]
    Missing,
}

impl Rule {
    #[cold]
    pub fn find(image: &Image, place: Place, context: &mut UnwindContext<usize>) -> Self {
        if let Some(rule) = RUNTIMES.iter().find_map(|it| it.rule(image, place)) {
            return Self::of_runtime(image, place, rule);
        }
        // With `endbr64`, the table marks `_start` as outermost only from its second instruction.
        if place.lookup().0 == image.entry_point()
            && arch::in_program_entry(image, place.lookup().0)
        {
            return Self::Outermost;
        }
        let entry = match cfi::entry(image, place.lookup().0) {
            Ok(Some(entry)) => entry,
            Ok(None) => return Self::without_table(image, place),
            Err(BadTable) => return Self::BadTable,
        };
        if entry.fde.is_signal_trampoline() {
            return match arch::returns_from_signal(image, place.offset.0) {
                true => Self::SignalReturn,
                false => Self::Evaluate,
            };
        }
        let Some(row) = entry.row(context, place.lookup().0) else {
            return Self::BadTable;
        };
        match row.register(Register(RETURN_ADDRESS.into())) {
            Some(RegisterRule::Undefined) => Self::Outermost,
            _ => Step::from_row(row).map_or(Self::Evaluate, Self::Table),
        }
    }

    fn of_runtime(image: &Image, place: Place, rule: RuntimeRule) -> Self {
        match rule {
            // A runtime that has its own signal trampoline lists it as an ordinary function.
            RuntimeRule::Step(_) if arch::returns_from_signal(image, place.offset.0) => {
                Self::SignalReturn
            }
            RuntimeRule::Step(step) => Self::Table(step),
            RuntimeRule::Outermost => Self::Outermost,
            RuntimeRule::CallerOnOtherStack => Self::CallerOnOtherStack,
            RuntimeRule::Search => Self::Search,
            RuntimeRule::IgnoreTables => Self::without_table(image, place),
        }
    }

    fn without_table(image: &Image, place: Place) -> Self {
        if arch::returns_from_signal(image, place.offset.0) {
            return Self::SignalReturn;
        }
        if RUNTIMES
            .iter()
            .any(|it| it.defeats_code_analysis(image, place))
        {
            return Self::Missing;
        }
        let landmark = arch::landmark(image, place.lookup().0);
        if let Some(Landmark::Entry) = landmark {
            return Self::Outermost;
        }
        let start = || own_symbol(image, place.lookup().0).map(|(range, _)| range.start);
        match arch::rule_from_code(image, place.offset.0, place.after_call, start) {
            None => Self::Missing,
            Some(rule) => match (rule.base_slot, landmark) {
                (Some(slot), _) => Self::Realigned(slot, rule.step),
                (None, Some(_)) => Self::AfterClone(rule.step),
                (None, None) => Self::Code(rule.step),
            },
        }
    }
}

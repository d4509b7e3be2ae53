//! Chooses how to get from a frame to its caller, in a form that is small enough to cache.

use gimli::{Register, RegisterRule, UnwindContext};

use crate::arch::runtimes::Transfer;
use crate::arch::{self, CodeRule, Landmark, MachineCode, RETURN_ADDRESS, Step};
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
    /// saved this many words from where its register points.
    Realigned(i16, Step),
    /// This is like `Code`, unless the function's last jump turns out to be its return. The jump goes
    /// through this register, or else to an address from the stack.
    Jump(Option<u8>, Step),
    /// The new thread, whose system call gave 0, has no caller. Its parent takes the step.
    AfterClone(Step),
    /// The caller is on another stack, which a sample may not hold.
    CallerOnOtherStack,
    /// A runtime looks for the frame's end on the stack.
    Search,
    /// The frame is a signal trampoline, and the interrupted registers are on the stack.
    SignalReturn,
    /// The step leads to a record of where the thread was before it was sent here.
    Transfer(Step, Transfer),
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
        if let Some(RegisterRule::Undefined) = row.register(Register(RETURN_ADDRESS.into())) {
            return Self::Outermost;
        }
        let Some(step) = Step::from_row(row) else {
            return Self::Evaluate;
        };
        let addresses = row.start_address()..row.end_address();
        if !place.after_call
            && arch::is_row_outdated(image, step, addresses.clone(), place.offset.0)
            && let rule @ (Self::Code(_) | Self::AfterClone(_)) = Self::without_table(image, place)
        {
            return rule;
        }
        // Assembly may have an entry that says nothing of its frame. That entry would lead to
        // whatever the frame holds, which may be a stale return address.
        let function = entry.fde.initial_address()..entry.fde.end_address();
        if step.has_no_frame()
            && function == addresses
            && arch::makes_frame(image, &function)
            && let Some(rule) =
                arch::rule_from_code(image, place.offset.0, place.after_call, || {
                    Some(function.start)
                })
        {
            return Self::of_code(rule);
        }
        Self::Table(step)
    }

    /// Returns the rule to try where the one from [`find`](Self::find) leads to no return address.
    #[cold]
    pub fn second_choice(image: &Image, place: Place) -> Self {
        if RUNTIMES
            .iter()
            .any(|it| it.rule(image, place).is_some() || it.defeats_code_analysis(image, place))
        {
            return Self::Missing;
        }
        let (address, inside) = (place.offset.0, place.lookup().0);
        let fde = cfi::entry(image, inside).ok().flatten().map(|it| it.fde);
        let function = match &fde {
            Some(fde) => Some(fde.initial_address()..fde.end_address()),
            None => own_symbol(image, inside).map(|(range, _)| range),
        };
        let start = function.as_ref().map(|it| it.start);
        // Fiber libraries mark their frame as a signal's, so that debuggers follow it to another stack.
        let switches_stack = fde.as_ref().is_some_and(|it| it.is_signal_trampoline());
        if place.after_call && arch::starts_fiber(image, address, function, switches_stack) {
            return Self::Outermost;
        }
        let rule = match fde {
            // An entry may begin in the middle of a function, so no prologue is read.
            Some(_) => arch::rule_from_code(image, address, place.after_call, || None),
            None => arch::other_rule_from_code(image, address, place.after_call, start),
        };
        rule.map_or(Self::Missing, Self::of_code)
    }

    fn of_code(rule: CodeRule<Step>) -> Self {
        match rule {
            CodeRule::Step(step) => Self::Code(step),
            CodeRule::Realigned(slot, step) => Self::Realigned(slot, step),
            CodeRule::Jump(target, step) => Self::Jump(target, step),
        }
    }

    fn of_runtime(image: &Image, place: Place, rule: RuntimeRule) -> Self {
        match rule {
            // A runtime that has its own signal trampoline lists it as an ordinary function.
            RuntimeRule::Step(_) if arch::returns_from_signal(image, place.offset.0) => {
                Self::SignalReturn
            }
            RuntimeRule::Step(step) => Self::Table(step),
            RuntimeRule::Transfer(step, transfer) => Self::Transfer(step, transfer),
            RuntimeRule::BadTable => Self::BadTable,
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
            Some(rule) if landmark.is_some() => Self::AfterClone(rule.step()),
            Some(rule) => Self::of_code(rule),
        }
    }
}

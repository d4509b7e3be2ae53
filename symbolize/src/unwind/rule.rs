//! How to get from a frame to its caller, in a form small enough to cache.

use gimli::{CfaRule, Register, RegisterRule, UnwindContext};

use crate::address::{ModuleOffset, ProcessAddress};
use crate::arch::{self, CALLEE_SAVED, FP, IP, Landmark, REGISTER_COUNT, WORD};
use crate::cfi::{BadTable, Row};
use crate::go::GoFunction;
use crate::{End, Image, Memory, Registers};

/// An offset in an image, and how the thread came to be there.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub offset: ModuleOffset,
    /// It is a return address, not the place of a sample or a signal.
    pub after_call: bool,
}

impl Place {
    /// An offset inside the instruction in progress. A call that never returns may be the last
    /// of its function, and then the return address belongs to the next.
    #[inline]
    pub fn lookup(self) -> ModuleOffset {
        self.offset.wrapping_sub(self.after_call.into())
    }
}

#[derive(Clone, Copy, Default)]
pub(super) enum Rule {
    Table(Step),
    /// The table's row does not fit a `Step`, and is kept apart.
    Evaluate,
    /// Derived from machine code. Holds only if it leads to a return address.
    Code(Step),
    /// The same, in a function that has realigned its stack. The value for the step's register is
    /// this far above the stack pointer.
    Realigned(u16, Step),
    /// The new thread, whose system call gave 0, has no caller. Its parent takes the step.
    AfterClone(Step),
    /// Go's `systemstack`. Its caller is on a goroutine's stack, which a sample does not hold.
    SystemStack,
    SignalReturn,
    Outermost,
    BadTable,
    #[default]
    Missing,
}

impl Rule {
    #[cold]
    pub fn find(image: &Image, place: Place, context: &mut UnwindContext<usize>) -> Self {
        if let Some(function) = image.go_table().and_then(|it| it.find(place.lookup().0)) {
            return Self::of_go(image, &function, place);
        }
        if place.after_call && arch::go_top_frame(image, place.offset.0) {
            return Self::Outermost;
        }
        // With `endbr64`, the table marks `_start` as outermost only from its second instruction.
        if place.lookup().0 == image.entry_point()
            && arch::in_program_entry(image, place.lookup().0)
        {
            return Self::Outermost;
        }
        let entry = match image.unwind_entry(place.lookup().0) {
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
        match row.register(Register(IP.into())) {
            Some(RegisterRule::Undefined) => Self::Outermost,
            _ => Step::from_row(row).map_or(Self::Evaluate, Self::Table),
        }
    }

    fn of_go(image: &Image, function: &GoFunction, place: Place) -> Self {
        if function.is_outermost() || place.after_call && function.enters_scheduler() {
            return Self::Outermost;
        }
        if place.after_call && function.borrows_system_stack() {
            return Self::SystemStack;
        }
        match function.frame_size(place.lookup().0) {
            Some(size) if !function.switches_stack() => {
                match arch::returns_from_signal(image, place.offset.0) {
                    true => Self::SignalReturn,
                    false => Self::Table(Step::of_go_frame(size, place.after_call)),
                }
            }
            _ => Self::without_table(image, place),
        }
    }

    fn without_table(image: &Image, place: Place) -> Self {
        if arch::returns_from_signal(image, place.offset.0) {
            return Self::SignalReturn;
        }
        // Go switches stacks in the middle of functions, and only its frame pointers follow.
        // V8's built-ins pop their arguments, by a count that only a frame pointer gets past.
        if place.after_call && (image.is_go() || image.may_be_v8_builtin(place.lookup().0)) {
            return Self::Missing;
        }
        let landmark = arch::landmark(image, place.lookup().0);
        if let Some(Landmark::Entry) = landmark {
            return Self::Outermost;
        }
        match arch::rule_from_code(image, place.offset.0, place.after_call) {
            None => Self::Missing,
            Some(rule) => match (rule.base_slot, landmark) {
                (Some(slot), _) => Self::Realigned(slot, rule.step),
                (None, Some(_)) => Self::AfterClone(rule.step),
                (None, None) => Self::Code(rule.step),
            },
        }
    }
}

/// The common rule: `sp' = cfa_register + cfa_offset`, `ip' = *(sp' - 8)`.
#[derive(Clone, Copy)]
pub(crate) struct Step {
    pub cfa_register: u8,
    pub cfa_offset: i32,
    /// In the order of `CALLEE_SAVED`.
    pub saved: [Saved; CALLEE_SAVED.len()],
}

/// Where the caller's value of a register is: an offset from `sp'`, or one of two marks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Saved(i16);

impl Saved {
    pub const UNCHANGED: Self = Self(0);
    pub const LOST: Self = Self(i16::MIN);

    pub fn at(offset: i64) -> Option<Self> {
        let saved = Self(offset.try_into().ok()?);
        (saved != Self::UNCHANGED && saved != Self::LOST).then_some(saved)
    }
}

impl Step {
    /// At the first instruction of a function.
    pub const ON_ENTRY: Self = Self {
        cfa_register: arch::SP,
        cfa_offset: WORD as i32,
        saved: [Saved::UNCHANGED; CALLEE_SAVED.len()],
    };

    /// Go keeps only the frame pointer across calls, right below the return address. A leaf may
    /// not have saved it yet, and its caller does not need it.
    fn of_go_frame(size: i32, is_set_up: bool) -> Self {
        let saved = CALLEE_SAVED.map(|register| match register {
            FP if size == 0 => Saved::UNCHANGED,
            FP if is_set_up => Saved(-2 * (WORD as i16)),
            _ => Saved::LOST,
        });
        Self {
            cfa_offset: size.saturating_add(WORD as i32),
            saved,
            ..Self::ON_ENTRY
        }
    }

    pub fn loses(&self, register: u8) -> bool {
        (CALLEE_SAVED.into_iter().zip(self.saved)).any(|it| it == (register, Saved::LOST))
    }

    fn from_row(row: &Row) -> Option<Self> {
        let &CfaRule::RegisterAndOffset { register, offset } = row.cfa() else {
            return None;
        };
        if row.register(Register(IP.into()))? != RegisterRule::Offset(-(WORD as i64)) {
            return None;
        }
        let mut saved = Self::ON_ENTRY.saved;
        for (Register(number), rule) in row.registers() {
            if usize::from(*number) >= REGISTER_COUNT || *number == IP.into() {
                continue;
            }
            let index = CALLEE_SAVED
                .iter()
                .position(|&it| u16::from(it) == *number)?;
            saved[index] = match *rule {
                RegisterRule::SameValue => Saved::UNCHANGED,
                RegisterRule::Undefined => Saved::LOST,
                RegisterRule::Offset(offset) => Saved::at(offset)?,
                _ => return None,
            };
        }
        Some(Self {
            cfa_register: register.0.try_into().ok()?,
            cfa_offset: offset.try_into().ok()?,
            saved,
        })
    }

    #[inline]
    pub fn take(&self, registers: &mut Registers, memory: &impl Memory) -> Result<(), End> {
        let base = ProcessAddress(registers.read(self.cfa_register, memory)?);
        let cfa = base.wrapping_add_signed(self.cfa_offset.into());
        if cfa <= registers.sp() {
            return Err(End::NoProgress);
        }
        let ip = memory
            .read_u64(cfa.wrapping_sub(WORD))
            .ok_or(End::StackMissing)?;
        for (register, saved) in CALLEE_SAVED.into_iter().zip(self.saved) {
            match saved {
                Saved::UNCHANGED => {}
                Saved::LOST => registers.forget(register),
                Saved(offset) => {
                    // An epilogue has popped it, and perf's copy lacks what lies below the stack.
                    let slot = cfa.wrapping_add_signed(offset.into());
                    if slot >= registers.sp() || memory.read_u64(slot).is_some() {
                        registers.set_spilled(register, slot);
                    }
                }
            }
        }
        registers.return_to(ProcessAddress(ip), cfa);
        Ok(())
    }
}

//! From registers and a copy of the stack to frames.

mod cache;
mod evaluate;
mod rule;

use std::fmt;

use gimli::UnwindContext;

use self::cache::{Cache, Key};
use self::rule::{Place, Rule};
pub(crate) use self::rule::{Saved, Step};
use crate::address::{ModuleOffset, ProcessAddress};
use crate::address_space::Region;
use crate::arch::{self, CALLEE_SAVED, FP, RESULT, WORD};
use crate::{AddressSpace, Image, Registers};

/// The most frames that one stack has.
pub const MAX_FRAMES: usize = 8000;
/// How far up the stack the end of a frame without a rule is looked for.
const MAX_SCANNED_WORDS: u64 = 512;

/// The copied memory of a thread. It should begin 128 bytes below the stack pointer, since tables
/// may place saved registers in the red zone.
pub trait Memory {
    fn read_u64(&self, address: ProcessAddress) -> Option<u64>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Frame<M> {
    pub module: M,
    /// The offset to look up: inside the call for a caller, and exact for the leaf, a frame that a
    /// signal interrupted and a signal trampoline.
    pub offset: ModuleOffset,
    /// A frame pointer or a like guess led here. If the code before keeps none, frames are missing in between.
    pub by_frame_pointer: bool,
}

/// Why a stack ends where it does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum End {
    /// The last frame is the thread's entry point.
    Complete,
    /// The last frame returns to address zero. Fibers and coroutines end their stacks so, but the
    /// stack may also have been overwritten.
    ZeroReturn,
    StackMissing,
    NoMapping,
    NoRule,
    BadTable,
    NoProgress,
    DepthLimit,
}

impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Complete => "complete",
            Self::ZeroReturn => "a return address of zero",
            Self::StackMissing => "stack memory missing",
            Self::NoMapping => "address in no mapping",
            Self::NoRule => "no unwind rule",
            Self::BadTable => "bad unwind table",
            Self::NoProgress => "no progress up the stack",
            Self::DepthLimit => "too many frames",
        })
    }
}

/// How the walk came to a frame.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Arrival {
    Interrupted,
    Return,
    FramePointer,
}

/// Holds about 2 MiB of caches, which serve any number of processes. Use one for each thread.
pub struct Unwinder {
    rules: Cache<Rule>,
    return_addresses: Cache<bool>,
    rows: evaluate::Rows,
    context: UnwindContext<usize>,
}

impl Default for Unwinder {
    fn default() -> Self {
        Self::new()
    }
}

impl Unwinder {
    pub fn new() -> Self {
        Self {
            rules: Cache::new(),
            return_addresses: Cache::new(),
            rows: evaluate::Rows::default(),
            context: UnwindContext::new(),
        }
    }

    /// Replaces the contents of `frames` with the stack, innermost first.
    ///
    /// An instruction pointer in no mapping, as after a call through a null pointer, has no module
    /// and so no frame: the stack then begins with its caller.
    pub fn unwind<M: Copy>(
        &mut self,
        space: &AddressSpace<M>,
        registers: Registers,
        memory: &impl Memory,
        frames: &mut Vec<Frame<M>>,
    ) -> End {
        frames.clear();
        let Err(end) = Walk {
            unwinder: self,
            space,
            memory,
            registers,
        }
        .run(frames);
        end
    }

    #[inline]
    fn rule(&mut self, image: &Image, place: Place) -> Rule {
        let key = Key {
            image: image.id() << 1 | u64::from(place.after_call),
            offset: place.offset,
        };
        *(self.rules).get_or_insert(key, || Rule::find(image, place, &mut self.context))
    }
}

struct Walk<'a, M, S> {
    unwinder: &'a mut Unwinder,
    space: &'a AddressSpace<M>,
    memory: &'a S,
    registers: Registers,
}

impl<M: Copy, S: Memory> Walk<'_, M, S> {
    fn run(&mut self, frames: &mut Vec<Frame<M>>) -> Result<std::convert::Infallible, End> {
        let space = self.space;
        let mut arrival = Arrival::Interrupted;
        let mut previous: Option<&Region<M>> = None;
        loop {
            let ip = self.registers.ip();
            let after_call = arrival != Arrival::Interrupted;
            let inside = ip.wrapping_sub(after_call.into());
            previous = previous
                .filter(|it| it.contains(inside))
                .or_else(|| space.region(inside));
            let Some(region) = previous else {
                arrival = self.leave_unmapped(arrival)?;
                continue;
            };
            if frames.len() == MAX_FRAMES {
                return Err(End::DepthLimit);
            }
            let place = Place {
                offset: region.offset(ip),
                after_call,
            };
            let image = region.image.as_deref();
            let rule = image.map_or(Rule::Missing, |image| self.unwinder.rule(image, place));
            frames.push(Frame {
                module: region.module,
                offset: match rule {
                    Rule::SignalReturn => place.offset,
                    _ => place.lookup(),
                },
                by_frame_pointer: arrival == Arrival::FramePointer,
            });
            arrival = match (rule, image) {
                (Rule::Table(step), _) => {
                    step.take(&mut self.registers, self.memory)?;
                    Arrival::Return
                }
                (_, Some(image)) => self.leave_image(image, place, rule)?,
                (_, None) if region.anonymous => self.leave_generated(after_call)?,
                (_, None) => return Err(End::NoRule),
            };
        }
    }

    #[inline(never)]
    fn leave_image(&mut self, image: &Image, place: Place, rule: Rule) -> Result<Arrival, End> {
        match rule {
            Rule::Outermost => Err(End::Complete),
            Rule::BadTable => Err(End::BadTable),
            Rule::SignalReturn => {
                self.registers.return_from_signal(self.memory)?;
                Ok(Arrival::Interrupted)
            }
            Rule::Evaluate => {
                let Unwinder { rows, context, .. } = self.unwinder;
                let row = rows
                    .get(image, place.lookup(), context)
                    .ok_or(End::BadTable)?;
                row.step(&mut self.registers, self.memory)
            }
            Rule::SystemStack => self.leave_without_rule(image).or(Err(End::Complete)),
            Rule::AfterClone(_) if self.registers.read(RESULT, self.memory) == Ok(0) => {
                Err(End::Complete)
            }
            Rule::Table(step) | Rule::Code(step) | Rule::AfterClone(step) => {
                match self.take_checked(step) {
                    Err(End::NoRule | End::NoProgress) => self.leave_without_rule(image),
                    result => result,
                }
            }
            Rule::Realigned(slot, step) => {
                let slot = self.registers.sp().wrapping_add(slot.into());
                self.registers.set_spilled(step.cfa_register, slot);
                self.leave_image(image, place, Rule::Code(step))
            }
            Rule::Missing => self.leave_without_rule(image),
        }
    }

    /// Generated code that keeps no frame pointer is left only if it has no frame, or one word for
    /// alignment as Python's trampolines do.
    fn leave_generated(&mut self, after_call: bool) -> Result<Arrival, End> {
        let Err(end) = self.follow_frame_pointer() else {
            return Ok(Arrival::FramePointer);
        };
        for words in u64::from(after_call)..=1 {
            let slot = self.registers.sp().wrapping_add(words * WORD);
            let word = self.memory.read_u64(slot).map(ProcessAddress).ok_or(end)?;
            if self.return_site(word).is_some() {
                self.registers.return_to(word, slot.wrapping_add(WORD));
                return Ok(Arrival::FramePointer);
            }
        }
        Err(end)
    }

    fn leave_unmapped(&mut self, arrival: Arrival) -> Result<Arrival, End> {
        match arrival {
            // A call to a bad address has pushed its return address and done nothing more.
            Arrival::Interrupted => self
                .take_checked(Step::ON_ENTRY)
                .map_err(|_| End::NoMapping),
            Arrival::Return if self.registers.ip().0 == 0 => Err(End::ZeroReturn),
            _ => Err(End::NoMapping),
        }
    }

    /// Takes a step that no table vouches for, if it leads to a return address.
    fn take_checked(&mut self, step: Step) -> Result<Arrival, End> {
        let mut caller = self.registers;
        step.take(&mut caller, self.memory)?;
        if !self.may_return_to(caller.ip()) {
            return Err(End::NoRule);
        }
        self.registers = caller;
        Ok(Arrival::Return)
    }

    /// Leaves a function that has no table and reaches no `ret`.
    ///
    /// The nearest return address on the stack may be a stale one, so it is accepted in two cases
    /// only, in which no frame can lie between: the frame pointer points at it, or it returns to
    /// the thread's entry point, as it does from musl's start-up code.
    fn leave_without_rule(&mut self, image: &Image) -> Result<Arrival, End> {
        let frame_pointer = self.registers.read(FP, self.memory).map(ProcessAddress);
        if image.is_go() {
            // Go always keeps the chain, which may cross to another stack. It cuts it with zero
            // where the scheduler takes over from a goroutine.
            return match frame_pointer? {
                ProcessAddress(0) => Err(End::NoRule),
                record => self.follow_record(record),
            };
        }
        if image.holds_v8() {
            return self.follow_frame_pointer();
        }
        for index in 0..MAX_SCANNED_WORDS {
            let slot = self.registers.sp().wrapping_add(index * WORD);
            if frame_pointer == Ok(slot.wrapping_sub(WORD)) && index > 0 {
                return self.follow_frame_pointer();
            }
            let word = self
                .memory
                .read_u64(slot)
                .map(ProcessAddress)
                .ok_or(End::NoRule)?;
            let Some((image, offset)) = self.return_site(word) else {
                continue;
            };
            let rule = self.unwinder.rule(
                image,
                Place {
                    offset,
                    after_call: true,
                },
            );
            if !matches!(rule, Rule::Outermost) {
                break;
            }
            self.registers.return_to(word, slot.wrapping_add(WORD));
            return Ok(Arrival::Return);
        }
        Err(End::NoRule)
    }

    fn follow_frame_pointer(&mut self) -> Result<Arrival, End> {
        let record = ProcessAddress(self.registers.read(FP, self.memory)?);
        if record < self.registers.sp() || record.0 % WORD != 0 {
            return Err(End::NoRule);
        }
        self.follow_record(record)
    }

    /// A frame record is the caller's frame pointer, with the return address above it.
    fn follow_record(&mut self, record: ProcessAddress) -> Result<Arrival, End> {
        let ip = self
            .memory
            .read_u64(record.wrapping_add(WORD))
            .map(ProcessAddress)
            .ok_or(End::StackMissing)?;
        if !self.may_return_to(ip) {
            return Err(End::NoRule);
        }
        self.registers.return_to(ip, record.wrapping_add(2 * WORD));
        for register in CALLEE_SAVED {
            self.registers.forget(register);
        }
        self.registers.set_spilled(FP, record);
        Ok(Arrival::FramePointer)
    }

    /// Code without an image cannot be read, so any address in it passes.
    fn may_return_to(&mut self, address: ProcessAddress) -> bool {
        self.return_site(address).is_some()
            || (self.space.region(address.wrapping_sub(1))).is_some_and(|it| it.image.is_none())
    }
}

impl<'a, M: Copy, S> Walk<'a, M, S> {
    /// The image and offset of `address`, if its code shows that functions return there.
    fn return_site(&mut self, address: ProcessAddress) -> Option<(&'a Image, ModuleOffset)> {
        let region = self.space.region(address.wrapping_sub(1))?;
        let (image, offset) = (region.image.as_deref()?, region.offset(address));
        let key = Key {
            image: image.id(),
            offset,
        };
        let is_return_site = self.unwinder.return_addresses.get_or_insert(key, || {
            arch::follows_call(image, offset.0)
                || arch::returns_from_signal(image, offset.0)
                || arch::go_top_frame(image, offset.0)
        });
        is_return_site.then_some((image, offset))
    }
}

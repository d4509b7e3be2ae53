//! The walk from a thread's innermost frame to its outermost.

mod second_walk;

use gimli::UnwindContext;

use self::second_walk::Pass;
use super::cache::{Cache, CacheKey};
use super::evaluate::Rows;
use super::rule::Rule;
use crate::address::{ModuleOffset, ProcessAddress};
use crate::address_space::{AddressSpace, Region};
use crate::arch::{self, Guess, Registers, Step, WORD};
use crate::elf::Image;
use crate::runtimes::{Cursor, RUNTIMES};
use crate::stack::{Arrival, End, Frame, Memory, Place};

/// The most frames that one stack has. It bounds the time of a walk, even one that goes in a
/// circle. A deeper stack keeps its innermost frames and ends with [`End::DepthLimit`].
pub const MAX_FRAMES: usize = 8000;

/// Unwinds stacks. It holds about 2 MiB of caches, which serve any number of processes. Use one for
/// each thread.
pub struct Unwinder {
    rules: Cache<Rule>,
    return_addresses: Cache<bool>,
    rows: Rows,
    context: UnwindContext<usize>,
    kept_registers: Option<Vec<Registers>>,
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
            rows: Rows::default(),
            context: UnwindContext::new(),
            kept_registers: None,
        }
    }

    /// Keeps each frame's registers, until [`take_registers`](Self::take_registers).
    pub fn keep_registers(&mut self) {
        self.kept_registers = Some(Vec::new());
    }

    /// Returns the registers of each frame of the last walk. Those of the last frame's caller
    /// follow, if the walk got that far.
    pub fn take_registers(&mut self) -> Vec<Registers> {
        self.kept_registers.take().unwrap_or_default()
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
        let mut walk = Walk {
            unwinder: self,
            space,
            memory,
            registers,
            pass: Pass::First,
        };
        loop {
            frames.clear();
            let Err(end) = walk.run(frames);
            if walk.pass != Pass::First || !second_walk::may_help(end, frames.len()) {
                return end;
            }
            (walk.registers, walk.pass) = (registers, Pass::Second);
        }
    }

    #[inline(always)]
    fn rule(&mut self, image: &Image, place: Place) -> Rule {
        let key = CacheKey {
            image: image.id() << 2 | u64::from(place.after_call),
            offset: place.offset,
        };
        *(self.rules).get_or_insert(key, || Rule::find(image, place, &mut self.context))
    }

    /// Returns the image and offset of `address`, if its code shows that functions return there.
    fn return_site<'a, M: Copy>(
        &mut self,
        space: &'a AddressSpace<M>,
        address: ProcessAddress,
    ) -> Option<(&'a Image, ModuleOffset)> {
        let region = space.region(address.wrapping_sub(1))?;
        let (image, offset) = (region.image.as_deref()?, region.offset(address));
        let key = CacheKey {
            image: image.id() << 1,
            offset,
        };
        let is_return_site = self.return_addresses.get_or_insert(key, || {
            arch::follows_call(image, offset.0)
                || arch::returns_from_signal(image, offset.0)
                || RUNTIMES.iter().any(|it| it.is_return_site(image, offset))
        });
        is_return_site.then_some((image, offset))
    }

    /// Whether `address` is a return site of a call that may have entered a runtime.
    fn is_entry_site<M: Copy>(&mut self, space: &AddressSpace<M>, address: ProcessAddress) -> bool {
        self.return_site(space, address)
            .is_some_and(|(image, offset)| {
                let key = CacheKey {
                    image: image.id() << 1 | 1,
                    offset,
                };
                let is_entry = || {
                    RUNTIMES
                        .iter()
                        .any(|it| it.may_be_entered_at(image, offset))
                };
                *self.return_addresses.get_or_insert(key, is_entry)
            })
    }

    /// Code without an image cannot be read, so any address in it passes.
    fn may_return_to<M: Copy>(&mut self, space: &AddressSpace<M>, address: ProcessAddress) -> bool {
        self.return_site(space, address).is_some()
            || (space.region(address.wrapping_sub(1))).is_some_and(|it| it.image.is_none())
    }
}

/// The unwinding of one stack. `registers` belong to the frame that it has reached.
struct Walk<'a, M, S> {
    unwinder: &'a mut Unwinder,
    space: &'a AddressSpace<M>,
    memory: &'a S,
    registers: Registers,
    pass: Pass,
}

impl<M: Copy, S: Memory> Walk<'_, M, S> {
    fn run(&mut self, frames: &mut Vec<Frame<M>>) -> Result<std::convert::Infallible, End> {
        let space = self.space;
        let mut arrival = Arrival::Interrupted;
        let mut previous: Option<&Region<M>> = None;
        loop {
            if let Some(kept) = &mut self.unwinder.kept_registers {
                kept.truncate(frames.len());
                kept.push(self.registers);
            }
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
                stack_pointer: self.registers.sp(),
                by_frame_pointer: arrival == Arrival::FramePointer,
            });
            arrival = match (rule, image) {
                (_, Some(image)) if self.pass != Pass::First => {
                    self.leave_checked(image, place, rule)?
                }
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

    /// Applies the less common rules. It is not inlined, to keep the loop in `run` small.
    #[inline(never)]
    fn leave_image(&mut self, image: &Image, place: Place, rule: Rule) -> Result<Arrival, End> {
        match rule {
            Rule::Outermost => Err(End::Complete),
            Rule::BadTable => Err(End::BadTable),
            Rule::SignalReturn => {
                self.registers.return_from_signal(self.memory)?;
                Ok(Arrival::Interrupted)
            }
            Rule::Transfer(step, transfer) => {
                step.take(&mut self.registers, self.memory)?;
                transfer.undo(&mut self.registers, self.memory)
            }
            Rule::Evaluate => {
                let Unwinder { rows, context, .. } = self.unwinder;
                let row = rows
                    .get(image, place.lookup(), context)
                    .ok_or(End::BadTable)?;
                row.step(&mut self.registers, self.memory)
            }
            Rule::CallerOnOtherStack => self.leave_without_rule(image).or(Err(End::Complete)),
            Rule::AfterClone(_) if self.registers.syscall_result(self.memory) == Ok(0) => {
                Err(End::Complete)
            }
            Rule::Code(step) if arch::ENTRY_MAY_JUMP && self.was_entered_by_jump(step) => {
                Err(End::Complete)
            }
            Rule::Table(step) | Rule::Code(step) | Rule::AfterClone(step) => {
                match self.take_checked(step) {
                    Err(End::NoRule | End::NoProgress) => self.leave_without_rule(image),
                    result => result,
                }
            }
            Rule::Realigned(slot, step) => {
                let rule = match step.with_saved_base(slot, &self.registers, self.memory) {
                    Err(End::NoRule) => Rule::Missing,
                    step => Rule::Code(step?),
                };
                self.leave_image(image, place, rule)
            }
            Rule::Jump(target, step) => {
                let caller = step.return_by_jump(target, &self.registers, self.memory);
                match caller.filter(|it| self.unwinder.return_site(self.space, it.ip()).is_some()) {
                    Some(caller) => self.registers = caller,
                    None => return self.leave_image(image, place, Rule::Code(step)),
                }
                Ok(Arrival::Return)
            }
            Rule::Search => (RUNTIMES.iter())
                .find_map(|it| it.search(image, place.after_call, self))
                .unwrap_or(Err(End::NoRule)),
            Rule::Missing => self.leave_without_rule(image),
        }
    }

    /// Whether the step leads to what a program's entry point leaves: zero for both the return address and
    /// the frame pointer.
    fn was_entered_by_jump(&self, step: Step) -> bool {
        let mut caller = self.registers;
        step.take(&mut caller, self.memory).is_ok()
            && caller.ip().0 == 0
            && caller.frame_pointer(self.memory) == Ok(ProcessAddress(0))
    }

    /// Leaves code that no file is behind. Most JITs keep frame pointers.
    fn leave_generated(&mut self, after_call: bool) -> Result<Arrival, End> {
        self.follow_frame_pointer().or_else(|end| {
            let by_runtime = RUNTIMES
                .iter()
                .find_map(|it| it.leave_generated(after_call, self));
            by_runtime.ok_or(end)
        })
    }

    fn leave_unmapped(&mut self, arrival: Arrival) -> Result<Arrival, End> {
        match arrival {
            // A call to a bad address has saved its return address and done nothing more.
            Arrival::Interrupted => self
                .take_checked(Step::ON_ENTRY)
                .map_err(|_| End::NoMapping),
            Arrival::Return if self.registers.ip().0 == 0 => Err(End::ZeroReturn),
            _ => Err(End::NoMapping),
        }
    }

    /// Whether a frame's table leads on from it. That of a stale frame often leads nowhere.
    fn may_go_on(&mut self, frame: &Registers) -> bool {
        let Some((image, offset)) = self.unwinder.return_site(self.space, frame.ip()) else {
            return false;
        };
        let place = Place {
            offset,
            after_call: true,
        };
        let Rule::Table(step) = self.unwinder.rule(image, place) else {
            return true;
        };
        match step.destination(frame, self.memory) {
            // A fiber's stack may end with a return address of zero.
            Ok((ip, _)) => ip.0 == 0 || self.space.region(ip.wrapping_sub(1)).is_some(),
            Err(end) => end != End::NoProgress,
        }
    }

    /// Leaves a function that has no table and reaches no `ret`.
    ///
    /// The nearest return address on the stack may be a stale one, so it is accepted in two cases
    /// only, in which no frame can lie between: the frame pointer points at it, or it returns to
    /// the thread's entry point, as it does from musl's start-up code.
    fn leave_without_rule(&mut self, image: &Image) -> Result<Arrival, End> {
        let by_runtime = RUNTIMES
            .iter()
            .find_map(|it| it.leave_without_rule(image, self));
        if let Some(result) = by_runtime {
            return result;
        }
        for guess in arch::guesses(self.registers.sp(), self.frame_pointer().ok()) {
            let step = match guess {
                Guess::FramePointer => return self.follow_frame_pointer(),
                Guess::Step(step) => step,
            };
            let (ip, _) = step
                .destination(&self.registers, self.memory)
                .or(Err(End::NoRule))?;
            let Some((image, offset)) = self.unwinder.return_site(self.space, ip) else {
                continue;
            };
            let place = Place {
                offset,
                after_call: true,
            };
            if !matches!(self.unwinder.rule(image, place), Rule::Outermost) {
                break;
            }
            step.take(&mut self.registers, self.memory)?;
            return Ok(Arrival::Return);
        }
        Err(End::NoRule)
    }
}

impl<M: Copy, S: Memory> Cursor for Walk<'_, M, S> {
    fn stack_pointer(&self) -> ProcessAddress {
        self.registers.sp()
    }

    fn read(&self, address: ProcessAddress) -> Option<u64> {
        self.memory.read_u64(address)
    }

    fn find_image(&self, is_wanted: fn(&Image) -> bool) -> Option<&Image> {
        self.space.images().find(|it| is_wanted(it))
    }

    fn frame_pointer(&self) -> Result<ProcessAddress, End> {
        self.registers.frame_pointer(self.memory)
    }

    fn follow_frame_pointer(&mut self) -> Result<Arrival, End> {
        let record = self.frame_pointer()?;
        if record < self.registers.sp() || record.0 % WORD != 0 {
            return Err(End::NoRule);
        }
        self.follow_record(record)
    }

    fn follow_record(&mut self, record: ProcessAddress) -> Result<Arrival, End> {
        let is_plausible = |ip| self.unwinder.may_return_to(self.space, ip);
        self.registers
            .return_through_record(record, self.memory, is_plausible)?;
        Ok(Arrival::FramePointer)
    }

    fn take_checked(&mut self, step: Step) -> Result<Arrival, End> {
        let mut caller = self.registers;
        step.take(&mut caller, self.memory)?;
        if !self.unwinder.may_return_to(self.space, caller.ip()) {
            return Err(End::NoRule);
        }
        self.registers = caller;
        Ok(Arrival::Return)
    }

    fn try_step_to_entry(&mut self, step: Step) -> Result<bool, End> {
        let mut caller = self.registers;
        step.take(&mut caller, self.memory)?;
        let is_live =
            self.unwinder.is_entry_site(self.space, caller.ip()) && self.may_go_on(&caller);
        if is_live {
            self.registers = caller;
        }
        Ok(is_live)
    }

    fn try_step(&mut self, step: Step) -> Result<bool, End> {
        let (ip, _) = step.destination(&self.registers, self.memory)?;
        if self.unwinder.return_site(self.space, ip).is_none() {
            return Ok(false);
        }
        step.take(&mut self.registers, self.memory)?;
        Ok(true)
    }
}

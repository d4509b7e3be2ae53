//! Turns a probe's copy of a stack into the frames that a recording holds.

use foldhash::{HashMap, HashSet};
use tracyd_ebpf::{RegisterWords, StackCopy};
use tracyd_recording::{Frame, ModuleId, StackEnd, ThreadId};
use tracyd_symbolize::{
    End, Folding, Memory, Mixed, MixedStack, ProcessAddress, Registers, SavedStack, Unwinder,
};

use super::missing_pages::Filled;
use crate::process::mappings::CodeAt;
use crate::process::program::SessionContext;
use crate::scripts::names::ScriptNames;
use crate::scripts::survey::ReadCount;
use crate::symbols::kallsyms::Kallsyms;
use crate::symbols::variables::FaultStack;

struct Copied<'a>(&'a StackCopy<'a>);

impl Memory for Copied<'_> {
    #[inline(always)]
    fn read_u64(&self, address: ProcessAddress) -> Option<u64> {
        self.0.read_u64(address.0)
    }
}

/// What a return address of zero is taken for.
#[derive(Clone, Copy, PartialEq)]
enum AtZero {
    /// The first frame of a fiber.
    Fiber,
    /// An overwritten stack, which in a crash is more likely.
    Damage,
}

/// Finds a thread of the stack's process by its id in that process's pid namespace.
pub type FindThread<'a> = &'a dyn Fn(u32) -> Option<ThreadId>;

/// Unwinds stacks for one thread, and reuses its buffers from one stack to the next.
pub struct StackWalker {
    pub names: ScriptNames,
    pub read_counts: HashMap<&'static str, ReadCount>,
    folding: Folding,
    unwinder: Unwinder,
    unwound: Vec<tracyd_symbolize::Frame<ModuleId>>,
    frames: Vec<Frame>,
    /// At a fault, these pair indexes of `unwound` with those of `frames`.
    positions: Option<Vec<(usize, usize)>>,
}

impl StackWalker {
    pub fn new(context: &SessionContext) -> Self {
        Self {
            names: ScriptNames::new(&context.recording, &context.script_modules),
            read_counts: HashMap::default(),
            folding: context.folding,
            unwinder: Unwinder::default(),
            unwound: Vec::new(),
            frames: Vec::new(),
            positions: None,
        }
    }

    /// Unwinds a sample, and puts the kernel's frames at `addresses` above the program's if the
    /// user may see them. `code` is `None` in the middle of an exec, when the registers and the
    /// mappings belong to different programs.
    #[inline]
    pub fn walk_sample(
        &mut self,
        code: Option<CodeAt>,
        (copy, filled): (&StackCopy, Option<&Filled>),
        (kernel, addresses): (Option<&Kallsyms>, &[u64]),
        find_thread: FindThread,
    ) -> (&[Frame], StackEnd) {
        copy.prefetch();
        let whole = code
            .zip(filled)
            .and_then(|(code, it)| self.walk_filled(code, copy, it));
        let mut end = whole.unwrap_or_else(|| self.walk_copy(code, copy, AtZero::Fiber));
        if let Some((code, scripts)) = code.zip(copy.scripts()) {
            end = self.add_scripts(code, scripts, end, self.folding, find_thread);
        }
        if let Some(code) = code.filter(|_| end == StackEnd::CompleteByFramePointers) {
            self.mark_frame_pointers(code);
        }
        if let Some(&sampler) = self.frames.first().filter(|_| copy.is_in_heap_sampler()) {
            self.frames.retain(|it| it.module != sampler.module);
        }
        if let Some(kernel) = kernel.filter(|_| !addresses.is_empty()) {
            (self.frames).splice(..0, kernel.frames(addresses.iter().copied()));
        }
        (&self.frames, end)
    }

    /// Unwinds a stack that has holes. Returns its end if it is complete.
    pub fn walk_filled(
        &mut self,
        code: CodeAt,
        copy: &StackCopy,
        filled: &Filled,
    ) -> Option<StackEnd> {
        let registers = copy.registers().filter(|_| !copy.is_32_bit())?;
        Some(self.walk(code, registers, filled, false, AtZero::Damage))
            .filter(|it| it.is_complete())
    }

    /// Unwinds a thread at a signal. The caller interns the frames only if they are going to be
    /// shown, since interned frames get symbolized.
    pub fn list(
        &mut self,
        code: Option<CodeAt>,
        copy: &StackCopy,
        find_thread: FindThread,
    ) -> (Vec<Frame>, StackEnd) {
        let mut end = self.walk_copy(code, copy, AtZero::Damage);
        if let Some(positions) = &mut self.positions {
            positions.extend((0..self.frames.len()).map(|index| (index, index)));
        }
        if let Some((code, scripts)) = code.zip(copy.scripts()) {
            end = self.add_scripts(code, scripts, end, self.folding.at_crash(), find_thread);
        }
        (self.frames.clone(), end)
    }

    /// Works like [`list`](Self::list), and also saves what the frames' variables need.
    pub fn list_at_fault(
        &mut self,
        code: Option<CodeAt>,
        copy: &StackCopy,
        find_thread: FindThread,
    ) -> ((Vec<Frame>, StackEnd), FaultStack) {
        self.unwinder.keep_registers();
        self.positions = Some(Vec::new());
        let listed = self.list(code, copy, find_thread);
        let saved = SavedStack::new(&self.unwound, self.unwinder.take_registers(), &Copied(copy));
        let mut positions = self.positions.take().unwrap_or_default();
        positions.retain(|it| it.0 < saved.frames.len());
        let saved = saved.into();
        (listed, FaultStack { saved, positions })
    }

    /// Returns the highest address that the chain of callers shows to be on the same stack as the
    /// innermost frame, and why the chain ends.
    pub fn stack_extent(&mut self, code: CodeAt, copy: &StackCopy) -> Option<(u64, End)> {
        let registers = Registers::new(copy.registers()?);
        let end = (self.unwinder).unwind(code.space(), registers, &Copied(copy), &mut self.unwound);
        // A signal frame may lead to another stack, which lies outside the copy.
        let pointers = self.unwound.iter().map(|frame| frame.stack_pointer.0);
        let copied = pointers.take_while(|&sp| copy.read_u64(sp).is_some());
        Some((copied.max()?, end))
    }

    /// Unwinds a thread that is off its CPU, from its process's live memory.
    pub fn walk_live(
        &mut self,
        code: CodeAt,
        registers: RegisterWords,
        memory: &impl Memory,
        (scripts, folding): (&[u8], Folding),
        find_thread: FindThread,
    ) -> (Vec<Frame>, StackEnd) {
        let end = self.walk(code, registers, memory, false, AtZero::Fiber);
        let end = self.add_scripts(code, scripts, end, folding, find_thread);
        (self.frames.clone(), end)
    }

    /// Puts a marker where each run of steps by frame pointers ends. That place is the same for all
    /// stacks that enter the code by one call, so they stay together in a tree.
    fn mark_frame_pointers(&mut self, code: CodeAt) {
        let runs = (self.unwound).chunk_by(|a, b| a.by_frame_pointer == b.by_frame_pointer);
        let callers: HashSet<_> = (runs.filter_map(<[_]>::last))
            .filter(|it| it.by_frame_pointer)
            .map(|it| code.frame(it.module, it.offset))
            .collect();
        let (marker, unmarked) = (self.names.by_frame_pointers(), self.frames.len());
        for index in 0..unmarked {
            let frame = self.frames[index];
            if index > 0 && callers.contains(&frame) {
                self.frames.push(marker);
            }
            self.frames.push(frame);
        }
        self.frames.drain(..unmarked);
    }

    /// Puts script frames among those of the last walk, and returns the stack's new end.
    fn add_scripts(
        &mut self,
        code: CodeAt,
        scripts: &[u8],
        end: StackEnd,
        folding: Folding,
        find_thread: FindThread,
    ) -> StackEnd {
        let Some(mixed) = MixedStack::new(
            &self.unwound,
            end.is_complete(),
            |it| code.file(it),
            scripts,
            folding,
        ) else {
            return end;
        };
        for &(language, was_read) in &mixed.languages {
            let count = self.read_counts.entry(language).or_default();
            count.stacks += 1;
            count.unread += u64::from(!was_read);
        }
        let native = self.frames.len();
        if let Some(wait) = &mixed.lock_wait {
            self.frames
                .extend(self.names.gil_wait(wait, wait.holder.and_then(find_thread)));
        }
        if let Some(positions) = &mut self.positions {
            let frames = mixed.frames.iter().zip(self.frames.len() - native..);
            *positions = Vec::from_iter(frames.filter_map(|(frame, position)| match frame {
                Mixed::Native(index) => Some((*index, position)),
                Mixed::Script(_) => None,
            }));
        }
        for frame in &mixed.frames {
            self.frames.push(match frame {
                Mixed::Native(index) => self.frames[*index],
                Mixed::Script(script) => self.names.frame(script),
            });
        }
        self.frames.drain(..native);
        if mixed.is_cut {
            StackEnd::Truncated
        } else {
            end
        }
    }

    #[inline]
    fn walk_copy(&mut self, code: Option<CodeAt>, copy: &StackCopy, at_zero: AtZero) -> StackEnd {
        self.frames.clear();
        self.unwound.clear();
        match code.zip(copy.registers()) {
            None => StackEnd::NoUserContext,
            Some(_) if copy.is_32_bit() => StackEnd::NoUnwindRule,
            Some((code, registers)) => {
                self.walk(code, registers, &Copied(copy), copy.is_truncated(), at_zero)
            }
        }
    }

    #[inline]
    fn walk(
        &mut self,
        code: CodeAt,
        registers: RegisterWords,
        memory: &impl Memory,
        is_truncated: bool,
        at_zero: AtZero,
    ) -> StackEnd {
        let end = (self.unwinder).unwind(
            code.space(),
            Registers::new(registers),
            memory,
            &mut self.unwound,
        );
        let end = match end {
            End::ZeroReturn if at_zero == AtZero::Damage => StackEnd::UnmappedCode,
            End::Complete | End::ZeroReturn
                if self.unwound.iter().any(|it| it.by_frame_pointer) =>
            {
                StackEnd::CompleteByFramePointers
            }
            End::Complete | End::ZeroReturn => StackEnd::Complete,
            End::StackMissing if is_truncated => StackEnd::Truncated,
            End::StackMissing => StackEnd::UnreadableStack,
            End::DepthLimit => StackEnd::Truncated,
            End::NoMapping => StackEnd::UnmappedCode,
            End::NoRule => StackEnd::NoUnwindRule,
            End::BadTable | End::NoProgress => StackEnd::BadUnwindRule,
        };
        self.frames.clear();
        for run in self.unwound.chunk_by(|a, b| a.module == b.module) {
            let frame = code.frames_in(run[0].module);
            self.frames.extend(run.iter().map(|it| frame(it.offset)));
        }
        end
    }
}

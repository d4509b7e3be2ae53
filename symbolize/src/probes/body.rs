//! Gathers all the code of a function: its main part, and the cold parts that it jumps to.

use std::cell::Cell;
use std::ops::Range;

use foldhash::HashSet;

use super::frame::{self, FrameState, described_extent, frame_state};
use super::part::{HOLDS_DATA, MAX_FUNCTION_BYTES, Part, TOO_LARGE};
use super::site::Refusal;
use crate::arch::{self, Flow, IndirectTarget, Instruction, JumpTable, MachineCode};
use crate::elf::{Image, read_relocated};
use crate::symbols::{cold_part_owner, is_in_plt};

/// Compilers make one cold part, and optimizers of linked code a few. A function with more is
/// refused.
const MAX_PARTS: usize = 16;
/// Each indirect jump, each jump to the end of a part and each target outside the function takes a
/// search of the unwind tables. A function with more is refused.
const MAX_LOOKUPS: usize = 4096;
/// This many entries of a function's jump tables are read. Further tables count as unknown.
const MAX_TABLE_ENTRIES: u64 = 1 << 16;
/// Of a table whose length is unknown, this many entries are read to tell whether it has labels.
const MAX_GUESSED_ENTRIES: u64 = 16;
/// Unnamed code up to this size is decoded, to tell if it is a cold part. Larger code counts as
/// another function, unless it is entered with a frame.
const MAX_UNNAMED_PART_BYTES: u64 = 16 << 10;

/// Returns the extent and the mangled name of the symbol at an address.
pub(super) type SymbolAt<'a> = &'a dyn Fn(u64) -> Option<(Range<u64>, &'a [u8])>;

/// The decoded code of one function.
pub(super) struct Body<'a> {
    pub image: &'a Image,
    symbol_at: SymbolAt<'a>,
    /// The main part is first.
    pub parts: Vec<Part>,
    pub indirect_jumps: Vec<IndirectJump>,
    /// The addresses in other functions that its jumps are known to lead to.
    outside: HashSet<u64>,
    table_entries_left: u64,
    /// Whether the code that it jumps to is left out.
    is_alone: bool,
    /// How much unnamed code was decoded to tell whether it is a part.
    inspected_bytes: Cell<u64>,
}

/// A jump through a register or through memory.
pub(super) struct IndirectJump {
    pub instruction: Instruction,
    pub target: IndirectTarget,
    pub frame: FrameState,
    /// The entries of its table, if all of them are known.
    pub cases: Option<Vec<u64>>,
}

impl<'a> Body<'a> {
    /// `cold_parts` are those that symbols name. Others are found by the jumps to them.
    pub fn read(
        image: &'a Image,
        main: Range<u64>,
        cold_parts: &[Range<u64>],
        symbol_at: SymbolAt<'a>,
    ) -> Result<Self, Refusal> {
        let mut body = Self::new(image, main, symbol_at)?;
        for range in cold_parts.iter().take(MAX_PARTS) {
            // LLVM gives the same suffix to code that it has moved into a function of its own.
            let call = Flow::Call(Some(range.start));
            if !body.contains(range.start) && body.instructions().all(|it| it.flow() != call) {
                body.add(range.clone())?;
            }
        }
        let mut next = 0;
        while next < body.parts.len() {
            body.follow_jumps(next)?;
            next += 1;
        }
        let targets = body.instructions().filter_map(Instruction::jump_target);
        body.check_lookups(targets.filter(|&it| body.is_end_of_part(it)).count())?;
        Ok(body)
    }

    /// Reads one piece of code, without any that it jumps to.
    pub fn read_alone(image: &'a Image, extent: Range<u64>) -> Result<Self, Refusal> {
        let mut body = Self::new(image, extent, &|_| None)?;
        body.is_alone = true;
        body.follow_jumps(0)?;
        Ok(body)
    }

    fn new(image: &'a Image, main: Range<u64>, symbol_at: SymbolAt<'a>) -> Result<Self, Refusal> {
        let start = main.start;
        Ok(Self {
            image,
            symbol_at,
            parts: vec![Part::decode(image, main, start)?],
            indirect_jumps: Vec::new(),
            outside: HashSet::default(),
            table_entries_left: MAX_TABLE_ENTRIES,
            is_alone: false,
            inspected_bytes: Cell::new(0),
        })
    }

    pub fn decoded_bytes(&self) -> u64 {
        self.inspected_bytes.get() + self.parts.iter().map(Part::size).sum::<u64>()
    }

    pub fn start(&self) -> u64 {
        self.parts[0].range.start
    }

    pub fn contains(&self, address: u64) -> bool {
        self.parts.iter().any(|it| it.range.contains(&address))
    }

    pub fn instructions(&self) -> impl Iterator<Item = &Instruction> {
        self.parts.iter().flat_map(|part| &part.code)
    }

    pub fn refuse(&self, cause: &'static str, address: u64) -> Refusal {
        Refusal::at(cause, self.start(), address)
    }

    /// Whether a jump leads to a path that the compiler knows never to run. Such a path has no
    /// code, and its label is at the end of a part.
    pub fn is_never_taken(&self, jump: u64, target: u64) -> bool {
        self.is_end_of_part(target)
            && (frame_state(self.image, jump) == FrameState::Present
                || self.extent(target).is_none_or(|it| it.start != target))
    }

    /// Whether an indirect jump goes through a table of the function's own labels.
    pub fn is_switch(&self, jump: &IndirectJump) -> bool {
        matches!(jump.target, IndirectTarget::Switch(_))
            || self.likely_cases(jump).iter().any(|&it| self.is_label(it))
    }

    /// Returns the known entries of a jump's table, or else its first ones if they include a label.
    pub fn likely_cases(&self, jump: &IndirectJump) -> Vec<u64> {
        let (None, Some(table)) = (&jump.cases, jump.target.table()) else {
            return jump.cases.clone().unwrap_or_default();
        };
        // An array of functions may lie right before the table of a `switch`.
        let tables = self
            .indirect_jumps
            .iter()
            .filter_map(|it| it.target.table());
        let distances = tables.filter_map(|it| it.address.checked_sub(table.address));
        let room = distances.filter(|&it| it > 0).min().unwrap_or(u64::MAX);
        let count = (room / table.entry_size()).min(MAX_GUESSED_ENTRIES);
        let mut entries = self.entries(table, count);
        let is_case = |&it: &u64| self.image.is_code(it) || self.is_end_of_part(it);
        entries.truncate(entries.iter().take_while(|it| is_case(it)).count());
        match entries.iter().any(|&it| self.is_label(it)) {
            true => entries,
            false => Vec::new(),
        }
    }

    /// A pointer to the function's start may be one for calls.
    fn is_label(&self, address: u64) -> bool {
        address != self.start() && self.contains(address)
    }

    /// Returns the instructions that direct jumps lead to from the entry and from `other_entries`,
    /// or `None` if control has other ways into the function's code.
    pub fn reached(&self, other_entries: &[u64]) -> Option<HashSet<u64>> {
        let may_stay = |jump: &IndirectJump| {
            jump.frame == FrameState::Present || !matches!(jump.target, IndirectTarget::Pointer(_))
        };
        let has_landing_pads = |part: &Part| frame::has_landing_pads(self.image, part.range.start);
        if self.indirect_jumps.iter().any(may_stay)
            || self.parts.iter().any(has_landing_pads)
            || frame::is_goroutine_code(self.image, self.start())
        {
            return None;
        }
        let (mut reached, mut pending) = (HashSet::default(), vec![self.start()]);
        pending.extend(other_entries);
        while let Some(address) = pending.pop() {
            let code = (self.parts.iter()).find_map(|it| Some(&it.code[it.index_of(address)?..]));
            for instruction in code.unwrap_or_default() {
                if !reached.insert(instruction.address()) {
                    break;
                }
                pending.extend(instruction.jump_target());
                if !matches!(
                    instruction.flow(),
                    Flow::Next | Flow::Call(_) | Flow::Branch(_)
                ) {
                    break;
                }
            }
        }
        Some(reached)
    }

    fn is_end_of_part(&self, address: u64) -> bool {
        self.parts.iter().any(|it| it.range.end == address)
    }

    fn add(&mut self, range: Range<u64>) -> Result<(), Refusal> {
        let overlaps = |it: &Part| it.range.start < range.end && range.start < it.range.end;
        if self.parts.len() >= MAX_PARTS || self.parts.iter().any(overlaps) {
            return Err(Refusal::new(
                "its code is mixed with that of other functions",
            ));
        }
        let part = Part::decode(self.image, range, self.start())?;
        for other in &self.parts {
            part.check_references(other, self.start())?;
            other.check_references(&part, self.start())?;
        }
        self.parts.push(part);
        match self.parts.iter().map(Part::size).sum() {
            ..=MAX_FUNCTION_BYTES => Ok(()),
            _ => Err(TOO_LARGE),
        }
    }

    /// Adds the parts that the jumps of one part lead to.
    fn follow_jumps(&mut self, part: usize) -> Result<(), Refusal> {
        for index in 0..self.parts[part].code.len() {
            let instruction = self.parts[part].code[index];
            if let Some(target) = instruction.jump_target() {
                self.follow(instruction.address(), target)?;
            } else if instruction.flow() == Flow::IndirectJump {
                let target = arch::indirect_target(&self.parts[part].code[..=index]);
                let cases = self.cases(target)?;
                for &case in cases.iter().flatten() {
                    self.follow(instruction.address(), case)?;
                }
                self.indirect_jumps.push(IndirectJump {
                    instruction,
                    target,
                    frame: frame_state(self.image, instruction.address()),
                    cases,
                });
                self.check_lookups(0)?;
            }
        }
        Ok(())
    }

    fn follow(&mut self, jump: u64, target: u64) -> Result<(), Refusal> {
        if self.is_alone || self.contains(target) || !self.outside.insert(target) {
            return Ok(());
        }
        self.check_lookups(0)?;
        (self.part_at(jump, target)?).map_or(Ok(()), |range| self.add(range))
    }

    fn check_lookups(&self, more: usize) -> Result<(), Refusal> {
        match self.outside.len() + self.indirect_jumps.len() + more {
            ..=MAX_LOOKUPS => Ok(()),
            _ => Err(Refusal::new("it has too many jumps that may leave it")),
        }
    }

    /// Returns the extent of the code at `target`, if the jump to it goes on with the same call.
    fn part_at(&self, jump: u64, target: u64) -> Result<Option<Range<u64>>, Refusal> {
        if is_in_plt(self.image, target) || self.is_never_taken(jump, target) {
            return Ok(None);
        }
        let has_frame = |address| frame_state(self.image, address) == FrameState::Present;
        let Some(extent) = self.extent(target) else {
            return match has_frame(jump) {
                true => Err(self.refuse("it jumps to code of unknown size", jump)),
                false => Ok(None),
            };
        };
        let is_cold = match (self.symbol_at)(target) {
            Some(_) if frame::is_goroutine_code(self.image, target) => false,
            Some((_, name)) => cold_part_owner(name).is_some(),
            None => self.is_unnamed_part(&extent),
        };
        // Some compilers describe no epilogues, so a frame at the jump alone does not tell.
        let keeps_frame = has_frame(target) || extent.start != target && has_frame(jump);
        Ok((is_cold || keeps_frame).then_some(extent))
    }

    fn extent(&self, address: u64) -> Option<Range<u64>> {
        described_extent(self.image, address).or_else(|| Some((self.symbol_at)(address)?.0))
    }

    /// Whether the code in `range` jumps into the middle of the function, or has no way out, like a
    /// cold part that throws.
    fn is_unnamed_part(&self, range: &Range<u64>) -> bool {
        let size = range.end.saturating_sub(range.start);
        let decode = || {
            self.inspected_bytes.update(|it| it + size);
            Part::decode(self.image, range.clone(), self.start()).ok()
        };
        let Some(Part { code, .. }) = (size <= MAX_UNNAMED_PART_BYTES).then(decode).flatten()
        else {
            return false;
        };
        let targets = || code.iter().filter_map(Instruction::jump_target);
        let may_leave = |it: &Instruction| matches!(it.flow(), Flow::Return | Flow::IndirectJump);
        targets().any(|target| target != self.start() && self.contains(target))
            || targets().all(|target| range.contains(&target)) && !code.iter().any(may_leave)
    }

    /// Returns the entries of a jump table, if its length is known and they look like labels.
    fn cases(&mut self, target: IndirectTarget) -> Result<Option<Vec<u64>>, Refusal> {
        let Some(table) = target.table() else {
            return Ok(None);
        };
        if self.contains(table.address) {
            return Err(self.refuse(HOLDS_DATA, table.address));
        }
        let Some(length) = table.length.filter(|it| *it <= self.table_entries_left) else {
            return Ok(None);
        };
        self.table_entries_left -= length;
        // The table was found by a guess, and a wrong one would not give only instructions.
        let cases = self.entries(table, length);
        let is_instruction = |&case: &u64| {
            self.image.is_code(case) && !self.parts.iter().any(|it| it.splits_instruction(case))
        };
        let is_plausible = cases.len() as u64 == length
            && cases.iter().all(is_instruction)
            && cases.iter().any(|it| self.contains(*it));
        Ok(is_plausible.then_some(cases))
    }

    fn entries(&self, table: JumpTable, count: u64) -> Vec<u64> {
        let Some(distances) = table.distances else {
            return read_relocated(self.image, table.address, count);
        };
        let bytes = self.image.code(table.address, count * distances.size);
        (bytes
            .chunks_exact(distances.size as usize)
            .map(|it| distances.target(it)))
        .collect()
    }
}

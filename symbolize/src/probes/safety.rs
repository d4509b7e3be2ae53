//! Checks probes that an untrusted party asks for, by nothing but the file that they are to go in.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::ops::Range;

use foldhash::HashSet;
use object::elf;

use super::body::Body;
use super::frame::{FrameState, described_extent, frame_state};
use super::jumps_in::possible_jumps_into;
use super::part::MAX_FUNCTION_BYTES;
use super::site::Site;
use super::usdt::UsdtSites;
use crate::address::FileOffset;
use crate::arch::{self, Instruction};
use crate::elf::{Image, RawSymbols};
use crate::symbol_table::own_symbol;
use crate::symbols::cold_part_owner;

/// One check decodes this much code at most, which takes about a second. More probes are not safe.
const MAX_DECODED_BYTES: u64 = 64 << 20;

impl Image {
    /// Returns whether these probes leave the file's behaviour as it is. Each is the offset of
    /// an instruction, with that of the semaphore that the kernel is to raise for it.
    ///
    /// The instruction has to be one that the kernel runs correctly and that control can reach, in a
    /// function that decodes cleanly. The semaphore has to be the one that the USDT notes state for
    /// that site, or none if they state none.
    ///
    /// The kernel analyses an instruction once, in the mode of the first process that gets its
    /// breakpoint. If that is a 32-bit one, a rip-relative instruction is stepped without its fix-up
    /// in all processes. So such an instruction passes only with `allows_rip_relative`.
    pub fn are_safe_probes(
        &self,
        probes: &[(FileOffset, Option<FileOffset>)],
        allows_rip_relative: bool,
    ) -> bool {
        let usdt = self.derived::<UsdtSites>();
        let mut check = Check {
            image: self,
            allows_rip_relative,
            symbols: OnceCell::new(),
            bytes_left: MAX_DECODED_BYTES,
        };
        (probes.iter()).all(|&(site, semaphore)| usdt.allows(site, semaphore))
            && check.instructions(probes.iter().map(|it| it.0)).is_some()
    }
}

/// One check of a file's probes. Its methods return `None` if a probe is not safe.
struct Check<'a> {
    image: &'a Image,
    allows_rip_relative: bool,
    symbols: OnceCell<OwnFunctions>,
    bytes_left: u64,
}

/// A piece of code with probes that its own start does not lead to.
struct Unreached {
    extent: Range<u64>,
    probes: Vec<u64>,
    /// The places in it that other code is known to jump to.
    entries: Vec<u64>,
}

impl Check<'_> {
    fn instructions(&mut self, offsets: impl Iterator<Item = FileOffset>) -> Option<()> {
        let image = self.image;
        let locate = |offset| {
            let address = image.module_offset(offset)?.0;
            let extent = self.extent(address)?;
            Some(((extent.start, extent.end), address, offset))
        };
        let mut places: Vec<_> = offsets.map(locate).collect::<Option<_>>()?;
        places.sort_unstable();
        let (usdt, mut unreached) = (image.derived::<UsdtSites>(), Vec::new());
        for function in places.chunk_by(|a, b| a.0 == b.0) {
            let extent = function[0].0.0..function[0].0.1;
            let body = Body::read_alone(image, extent.clone()).ok()?;
            self.spend(body.decoded_bytes())?;
            let (part, mut probes) = (&body.parts[0], Vec::new());
            for &(_, address, offset) in function {
                let instruction = &part.code[part.index_of(address)?];
                let site = Site::at(image, instruction)?;
                let is_allowed = self.allows_rip_relative || !instruction.needs_fixup();
                (site.file_offset == offset && is_allowed).then_some(())?;
                probes.extend((!usdt.contains(offset)).then_some(address));
            }
            drop_reached(&mut probes, &body, &[]);
            if probes.is_empty() || is_cold_part(image, extent.start) {
                continue;
            }
            self.drop_reached_through_parts(&mut probes, extent.clone())?;
            if !probes.is_empty() {
                unreached.push(Unreached {
                    extent,
                    probes,
                    entries: Vec::new(),
                });
            }
        }
        self.reach_from_elsewhere(unreached)
    }

    /// Follows the function through its cold parts, as the search for its exits does.
    fn drop_reached_through_parts(
        &mut self,
        probes: &mut Vec<u64>,
        extent: Range<u64>,
    ) -> Option<()> {
        let image = self.image;
        let symbol_at = |address| own_symbol(image, address);
        let Ok(body) = Body::read(image, extent, &[], &symbol_at) else {
            return self.spend(MAX_FUNCTION_BYTES);
        };
        drop_reached(probes, &body, &[]);
        self.spend(body.decoded_bytes())
    }

    /// Looks for the jumps of other functions that lead to the probes of `pieces`, which are sorted.
    fn reach_from_elsewhere(&mut self, mut pieces: Vec<Unreached>) -> Option<()> {
        let (image, mut left) = (self.image, pieces.len());
        if left == 0 {
            return Some(());
        }
        let extents = Vec::from_iter(pieces.iter().map(|it| it.extent.clone()));
        let mut seen = HashSet::default();
        for jump in possible_jumps_into(image, &extents) {
            let Some(source) = self.extent(jump).filter(|it| seen.insert(it.start)) else {
                continue;
            };
            self.spend((source.end.saturating_sub(source.start)).min(MAX_FUNCTION_BYTES))?;
            let Ok(source) = Body::read_alone(image, source) else {
                continue;
            };
            let mut entered = BTreeSet::new();
            for target in targets(&source).filter(|&it| !source.contains(it)) {
                let index = extents
                    .partition_point(|it| it.start <= target)
                    .checked_sub(1);
                if let Some(index) = index.filter(|&it| extents[it].contains(&target))
                    && !pieces[index].probes.is_empty()
                {
                    pieces[index].entries.push(target);
                    entered.insert(index);
                }
            }
            for index in entered {
                let piece = &mut pieces[index];
                let body = Body::read_alone(image, piece.extent.clone()).ok()?;
                self.spend(body.decoded_bytes())?;
                piece
                    .entries
                    .retain(|&it| !body.parts[0].splits_instruction(it));
                drop_reached(&mut piece.probes, &body, &piece.entries);
                left -= usize::from(piece.probes.is_empty());
            }
            if left == 0 {
                return Some(());
            }
        }
        None
    }

    fn extent(&self, address: u64) -> Option<Range<u64>> {
        let symbols = || self.symbols.get_or_init(|| OwnFunctions::read(self.image));
        described_extent(self.image, address).or_else(|| symbols().find(self.image, address))
    }

    fn spend(&mut self, bytes: u64) -> Option<()> {
        self.bytes_left = self.bytes_left.checked_sub(bytes)?;
        Some(())
    }
}

fn drop_reached(probes: &mut Vec<u64>, body: &Body, other_entries: &[u64]) {
    let reached = body.reached(other_entries);
    probes.retain(|probe| reached.as_ref().is_some_and(|it| !it.contains(probe)));
}

/// Returns where the jumps lead that control can reach.
fn targets(body: &Body) -> impl Iterator<Item = u64> {
    let reached = body.reached(&[]);
    let is_reached = move |it: &&Instruction| {
        reached
            .as_ref()
            .is_none_or(|all| all.contains(&it.address()))
    };
    let direct = body
        .instructions()
        .filter(is_reached)
        .filter_map(Instruction::jump_target);
    direct.chain((body.indirect_jumps.iter()).flat_map(|it| body.likely_cases(it)))
}

/// Whether the code at `start` is known to be a cold part. Only compilers make those, and they put
/// no data in them.
fn is_cold_part(image: &Image, start: u64) -> bool {
    frame_state(image, start) == FrameState::Present
        || own_symbol(image, start)
            .is_some_and(|(extent, name)| extent.start == start && cold_part_owner(name).is_some())
}

/// The start and size of each symbol that the file itself declares to be a function, sorted. A
/// symbol without a type may be a label of data.
struct OwnFunctions(Vec<(u64, u64)>);

impl OwnFunctions {
    fn read(image: &Image) -> Self {
        let mut functions = Vec::new();
        for kind in [elf::SHT_SYMTAB, elf::SHT_DYNSYM] {
            let table = RawSymbols::load(image, kind, || u64::MAX).unwrap_or_default();
            let typed = table
                .functions(image)
                .filter(|it| it.kind != elf::STT_NOTYPE);
            functions.extend(typed.map(|it| (it.start, it.size)));
        }
        functions.sort_unstable();
        Self(functions)
    }

    fn find(&self, image: &Image, address: u64) -> Option<Range<u64>> {
        let &(start, size) = self.0[..self.0.partition_point(|it| it.0 <= address)].last()?;
        let end = match size {
            0 => arch::straight_line_end(image, start),
            _ => start.saturating_add(size),
        };
        (address < end).then_some(start..end)
    }
}

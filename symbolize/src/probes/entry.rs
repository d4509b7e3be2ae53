//! Chooses the instruction whose probe marks the start of a call.

use super::body::{Body, IndirectJump};
use super::frame::{FrameState, own_extent};
use super::part::UNKNOWN_EXTENT;
use super::site::{Refusal, Site};
use super::usdt::UsdtSites;
use crate::address::ModuleOffset;
use crate::arch::{Flow, IndirectTarget, Instruction};
use crate::elf::Image;
use crate::runtimes::RUNTIMES;
use crate::symbol_table::own_symbol;

/// The time of the instructions before the probe is not counted, so at most this many are skipped.
const MAX_SKIPPED: usize = 24;

/// Where the calls of a function begin.
pub(super) struct Entry {
    pub site: Site,
    /// Whether a loop leads through the site again.
    pub repeats: bool,
    /// Whether a jump to the function's start is a new call, and not a loop.
    starts_anew: bool,
    /// The jump with which a runtime starts the function again on a larger stack.
    restart: Option<u64>,
}

impl Image {
    /// Returns the site that each call passes first, for a function that may have no symbol.
    pub fn entry_site(&self, ModuleOffset(start): ModuleOffset) -> Result<Site, Refusal> {
        let extent = own_extent(self, start).ok_or(UNKNOWN_EXTENT)?;
        let symbol_at = |address| own_symbol(self, address);
        Ok(Entry::choose(&Body::read(self, extent, &[], &symbol_at)?)?.site)
    }
}

impl Entry {
    /// Takes the cheapest instruction that every call runs once, before it moves the stack pointer.
    pub fn choose(body: &Body) -> Result<Self, Refusal> {
        let (code, start) = (&body.parts[0].code, body.start());
        let check = (RUNTIMES.iter()).find_map(|it| it.stack_check(body.image, code));
        let restart = check.map(|it| it.restart);
        let code = &code[check.map_or(0, |it| it.length)..];
        let first = code.iter().find(|it| !it.is_branch_marker());
        let starts_anew = first.is_some_and(Instruction::moves_stack);

        let jumps = body
            .instructions()
            .filter(|it| Some(it.address()) != restart);
        let cases = (body.indirect_jumps.iter()).flat_map(|it| body.likely_cases(it));
        let mut targets: Vec<_> = (jumps.filter_map(Instruction::jump_target))
            .filter(|&target| target != start || !starts_anew)
            .chain(cases)
            .collect();
        targets.sort_unstable();
        let has_unknown_targets = body.indirect_jumps.iter().any(may_lead_to_prologue);

        let (mut sites, usdt) = (Vec::new(), body.image.derived::<UsdtSites>());
        for (index, instruction) in code.iter().take(MAX_SKIPPED).enumerate() {
            if index > 0 && targets.binary_search(&instruction.address()).is_ok() {
                break;
            }
            let site = Site::at(body.image, instruction);
            let site = site.filter(|it| usdt.allows(it.file_offset, None));
            sites.extend(site.map(|it| (it, instruction)));
            if instruction.flow() != Flow::Next
                || instruction.moves_stack()
                || instruction.may_take_long()
                || has_unknown_targets && !instruction.is_branch_marker()
            {
                break;
            }
        }
        // Not every user may probe an instruction that is relative to the instruction pointer.
        let cheapest = (sites.iter())
            .min_by_key(|(site, it)| (it.needs_fixup(), site.is_stepped, it.is_branch_marker()));
        let &(site, _) =
            cheapest.ok_or(Refusal::new("its first instructions cannot take a probe"))?;
        Ok(Self {
            site,
            repeats: (targets.iter()).any(|it| (start..=site.offset.0).contains(it)),
            starts_anew,
            restart,
        })
    }

    /// Whether the jump at `address` to the function's start ends one call and begins another.
    pub fn is_tail_call(&self, address: u64) -> bool {
        self.starts_anew && Some(address) != self.restart
    }
}

/// No jump leads from inside a frame to the code that runs before the frame is made.
fn may_lead_to_prologue(jump: &IndirectJump) -> bool {
    jump.frame != FrameState::Present
        && jump.cases.is_none()
        && !matches!(jump.target, IndirectTarget::Pointer(_))
}

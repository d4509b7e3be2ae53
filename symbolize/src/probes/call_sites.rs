//! Finds all the instructions at which the calls of a function begin and end.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use super::body::Body;
use super::entry::Entry;
use super::exit::{Exit, When};
use super::find::FoundFunction;
use super::frame::{self, FrameState, described_extent, frame_state, is_goroutine_code};
use super::names;
use super::owner::Owner;
use super::part::UNKNOWN_EXTENT;
use super::site::{Refusal, Site};
use crate::arch::{Flow, IndirectTarget, Instruction};
use crate::symbols::{Symbols, demangle, is_clone, without_suffixes};

/// Each exit takes a probe. A function with more is refused.
const MAX_EXITS: usize = 256;
const TOO_MANY_EXITS: Refusal = Refusal::new("it has over 256 returns and tail calls");
/// Each clone that a function jumps to is decoded. A jump to a further one counts as an exit.
const MAX_CLONES: usize = 16;
/// A hit is compared with each call from a part's owner. Further calls get zones of their own.
const MAX_OWNER_CALLS: usize = 64;

/// The probes that time the calls of one function. At each, the stack pointer is what it was at
/// the function's first instruction.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CallSites {
    pub entry: Site,
    /// Whether a second hit of the entry at the same stack pointer belongs to the same call.
    pub entry_repeats: bool,
    /// These are sorted by offset. One of them may be at the entry's site.
    pub exits: Vec<Exit>,
    /// The qualified names of the functions that it leaves to by a jump, where they are known.
    pub tail_callees: Vec<String>,
    /// Whether Go's function table lists it.
    pub is_goroutine_code: bool,
    pub owner: Owner,
}

/// An instruction that leaves the function, with the mangled name of its callee.
type Leaving<'a> = (&'a Instruction, When, Option<&'a [u8]>);

impl Symbols {
    /// Decodes a function with its cold parts, and returns where to probe it.
    pub fn call_sites(&mut self, function: &FoundFunction) -> Result<CallSites, Refusal> {
        if function.is_resolver {
            let cause =
                "it is an IFUNC, whose symbol is only the code that picks an implementation";
            return Err(Refusal::new(cause));
        }
        let (image, start) = (self.image(), function.start.0);
        let described = || described_extent(image, start).filter(|it| it.start == start);
        let extent = match function.size {
            0 => described().ok_or(UNKNOWN_EXTENT)?,
            size => start..start.saturating_add(size),
        };
        let symbol_at = |address| self.symbol(address);
        let body = Body::read(image, extent, self.cold_parts(start), &symbol_at)?;
        // A clone matches the same patterns, so its own exits end the call, if it has probes.
        let mut clones = self.clones(&body, &function.symbol);
        clones.retain(|&clone| self.if_probed(clone, |_| ()).is_some());
        let mut sites = self.sites_of(&body, &function.symbol, &clones)?;
        sites.owner = self.owner(function, sites.entry);
        Ok(sites)
    }

    /// Returns the starts of the function's own clones that it jumps to.
    fn clones(&self, body: &Body, symbol: &[u8]) -> Vec<u64> {
        let is_own = |it| is_clone(it) && without_suffixes(it) == without_suffixes(symbol);
        let targets = body.instructions().filter_map(Instruction::jump_target);
        (BTreeSet::from_iter(targets.filter(|&it| !body.contains(it))).into_iter())
            .filter(|&target| self.callee(target).is_some_and(is_own))
            .take(MAX_CLONES)
            .collect()
    }

    /// Returns what `inspect` finds in the function at `start`, unless that is refused.
    fn if_probed<T>(&self, start: u64, inspect: impl FnOnce(&Body) -> T) -> Option<T> {
        let (extent, symbol) = self.symbol(start).filter(|it| it.0.start == start)?;
        let symbol_at = |address| self.symbol(address);
        let body = Body::read(self.image(), extent, self.cold_parts(start), &symbol_at).ok()?;
        (self.sites_of(&body, symbol, &self.clones(&body, symbol))).ok()?;
        Some(inspect(&body))
    }

    fn owner(&self, part: &FoundFunction, entry: Site) -> Owner {
        let call = Flow::Call(Some(part.start.0));
        let returns = |body: &Body| {
            let calls = body.instructions().filter(|it| it.flow() == call);
            Vec::from_iter(calls.map(|it| it.end().wrapping_sub(entry.offset.0)))
        };
        let owners = self.possible_owners(part.start.0, &part.symbol).into_iter();
        let returns = owners
            .filter_map(|it| self.if_probed(it, returns))
            .flatten();
        Owner {
            returns: returns.take(MAX_OWNER_CALLS).collect(),
        }
    }

    /// Returns the sites of the function whose mangled name is `symbol`, without an owner. A jump
    /// to one of `clones` is no exit.
    fn sites_of(&self, body: &Body, symbol: &[u8], clones: &[u64]) -> Result<CallSites, Refusal> {
        let (image, start) = (body.image, body.start());
        if frame::may_be_unlisted_goroutine_code(image, start) {
            return Err(Refusal::new(
                "it may be Go code, and Go's function table cannot be read",
            ));
        }
        let entry = Entry::choose(body)?;
        check_end(body)?;
        check_tables(body)?;
        let reached = body.reached(&[]);

        let (mut exits, mut tail_callees) = (Vec::new(), Vec::new());
        let direct = self.direct_exits(body, &entry, symbol, clones);
        for (instruction, when, callee) in direct.chain(self.indirect_exits(body)) {
            let address = instruction.address();
            if exits.len() >= MAX_EXITS {
                return Err(TOO_MANY_EXITS);
            }
            if reached.as_ref().is_some_and(|it| !it.contains(&address)) {
                return Err(body.refuse("it has bytes that may be data", address));
            }
            let site = Site::at(image, instruction)
                .ok_or_else(|| body.refuse("it has an exit that cannot take a probe", address))?;
            exits.push(Exit { site, when });
            tail_callees.extend(callee.map(|it| names::qualified(&demangle(it)).to_owned()));
        }
        exits.sort_by_key(|exit| exit.site.offset);
        tail_callees.sort();
        tail_callees.dedup();
        Ok(CallSites {
            entry: entry.site,
            entry_repeats: entry.repeats || is_clone(symbol),
            exits,
            tail_callees,
            is_goroutine_code: is_goroutine_code(image, start),
            owner: Owner::default(),
        })
    }

    /// Returns the returns and direct tail calls of the function whose mangled name is `symbol`.
    fn direct_exits<'a>(
        &'a self,
        body: &'a Body,
        entry: &'a Entry,
        symbol: &'a [u8],
        clones: &'a [u64],
    ) -> impl Iterator<Item = Leaving<'a>> {
        body.instructions().filter_map(move |instruction| {
            if instruction.flow() == Flow::Return {
                return Some((instruction, When::Always, None));
            }
            let (address, target) = (instruction.address(), instruction.jump_target()?);
            let when = instruction.condition().map_or(When::Always, When::Flags);
            if target == body.start() {
                return (entry.is_tail_call(address)).then_some((instruction, when, Some(symbol)));
            }
            let stays = body.contains(target)
                || clones.contains(&target)
                || body.is_never_taken(address, target);
            (!stays).then(|| (instruction, when, self.callee(target)))
        })
    }

    fn indirect_exits<'a>(&'a self, body: &'a Body) -> impl Iterator<Item = Leaving<'a>> {
        // A jump through a pointer to the function's own start is a new call.
        let mut labels: Vec<_> = body.parts.iter().map(|it| it.range.clone()).collect();
        labels[0].start += 1;
        let labels: Arc<[Range<u64>]> = labels.into();
        (body.indirect_jumps.iter())
            .filter(|jump| jump.frame != FrameState::Present && !body.is_switch(jump))
            .map(move |jump| {
                let (when, callee) = match jump.target {
                    IndirectTarget::Register(it) => (When::PointsOutside(it, labels.clone()), None),
                    IndirectTarget::Pointer(Some(slot)) => (When::Always, self.slot_callee(slot)),
                    _ => (When::Always, None),
                };
                (&jump.instruction, when, callee)
            })
    }
}

/// Refuses assembly that goes on into the next function, where no probe would see its calls end.
/// With a frame on the stack, such an end is a path that never runs.
fn check_end(body: &Body) -> Result<(), Refusal> {
    let last = body.parts[0].code.iter().rfind(|it| !it.is_padding());
    let runs_on = last.is_some_and(|it| {
        matches!(it.flow(), Flow::Next | Flow::Branch(_))
            && frame_state(body.image, it.address()) != FrameState::Present
    });
    match runs_on {
        true => Err(Refusal::new("it runs on into the code after it")),
        false => Ok(()),
    }
}

/// Refuses an indexed jump without a frame whose table is unknown. It may be a `switch` as well as
/// a tail call.
fn check_tables(body: &Body) -> Result<(), Refusal> {
    let unknown = body.indirect_jumps.iter().find(|it| {
        it.frame != FrameState::Present && matches!(it.target, IndirectTarget::Array(None))
    });
    unknown.map_or(Ok(()), |jump| {
        Err(body.refuse(
            "it jumps through a table that cannot be found",
            jump.instruction.address(),
        ))
    })
}

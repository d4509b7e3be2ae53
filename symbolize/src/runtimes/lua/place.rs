//! Matches Lua's frames with the native frames of its dispatch loop.
//!
//! Each call from C starts the loop anew, and leaves no address of the native stack in Lua's frames.
//! So the two are matched in order. The records of protected calls do lie on the native stack, and
//! show which coroutine each run of the loop belongs to.

use std::ops::Range;

use crate::scripts::{NativeFrame, Placement, RawFrame, State, Version};

/// The opcodes with which a Lua function calls another in 5.1.
const CALLS_IN_5_1: [u32; 2] = [28, 29];
const OPCODE_BITS: u32 = 0x3f;

pub(super) fn place(states: &[&State], native: &[NativeFrame]) -> Vec<Placement> {
    let loops = (native.iter().enumerate()).filter(|(_, it)| it.is_dispatch_loop);
    let version = loops.clone().find_map(|(_, it)| it.build?.version);
    let loops = Vec::from_iter(loops.map(|(index, it)| (index, owner(states, it))));
    let mut groups = Vec::from_iter(states.iter().map(|it| groups(it, version)));
    let mut surplus = groups
        .iter()
        .map(Vec::len)
        .sum::<usize>()
        .saturating_sub(loops.len());
    let mut loops_left = vec![0; states.len()];
    loops
        .iter()
        .filter_map(|it| it.1)
        .for_each(|it| loops_left[it] += 1);
    for (groups, &own_loops) in groups.iter_mut().zip(&loops_left) {
        let extra = groups.len().saturating_sub(own_loops).min(surplus);
        if extra == 0 || own_loops == 0 {
            continue;
        }
        surplus -= extra;
        // A coroutine that yields inside a protected call loses its native frames, and one run of the
        // loop goes on with all its outer frames.
        let outer = groups.split_off(groups.len() - extra);
        if let Some(last) = groups.last_mut() {
            last.end = outer[extra - 1].end;
        }
    }
    // A run that is just beginning or ending has no frames yet or any more, so the lists are matched
    // from their outer ends if they have them.
    let mut order = loops;
    match states.iter().any(|it| it.is_cut) {
        true => groups.iter_mut().for_each(|it| it.reverse()),
        false => order.reverse(),
    }
    let placements = order.into_iter().filter_map(|(native, owner)| {
        // A call without protection may run any state that has frames to spare.
        let has_spare = |&state: &usize| groups[state].len() > loops_left[state];
        let state = owner
            .filter(|&it| !groups[it].is_empty())
            .or_else(|| (0..states.len()).find(has_spare));
        owner.into_iter().for_each(|it| loops_left[it] -= 1);
        let (state, frames) = (state?, groups[state?].pop()?);
        Some(Placement {
            native,
            state,
            frames,
        })
    });
    let mut placements = Vec::from_iter(placements);
    placements.sort_by_key(|it| it.native);
    placements
}

/// Returns the state of the nearest protected call around a frame.
fn owner(states: &[&State], frame: &NativeFrame) -> Option<usize> {
    let nearest = states.iter().enumerate().filter_map(|(index, state)| {
        let outer = state
            .anchors
            .partition_point(|&it| it < frame.stack_pointer);
        Some((state.anchors.get(outer)?, index))
    });
    nearest.min().map(|it| it.1)
}

/// Returns the frames of each run of the loop, innermost first.
fn groups(state: &State, version: Option<Version>) -> Vec<Range<usize>> {
    let mut groups = Vec::new();
    for between_c_functions in state.groups() {
        let mut start = between_c_functions.start;
        for end in start + 1..=between_c_functions.end {
            let caller = state
                .frames
                .get(end)
                .filter(|_| end < between_c_functions.end);
            if caller
                .is_none_or(|it| starts_a_run(&state.frames[end - 1], it, state.version, version))
            {
                groups.push(start..end);
                start = end;
            }
        }
    }
    groups
}

/// Whether one Lua function has called another through C, as it does a metamethod or an iterator.
fn starts_a_run(
    callee: &RawFrame,
    caller: &RawFrame,
    layout: u32,
    version: Option<Version>,
) -> bool {
    let has_flag = |bit: u32| callee.status >> bit & 1 == 1;
    match (layout, version) {
        (501, _) => !CALLS_IN_5_1.contains(&(caller.status & OPCODE_BITS)),
        (502, _) => !has_flag(2),
        (503, _) => has_flag(3),
        (_, Some([5, 4, 0 | 1])) => true,
        (_, Some([5, 5, _])) => has_flag(16),
        _ => has_flag(18),
    }
}

//! The JIT code of one program, including what it inherited at its fork.

use std::sync::Arc;

use tracyd_recording::{Frame, JitRuntime, Time};

use super::open_module::OpenModule;
use crate::symbols::perf_map::JitMap;

/// JIT code keeps its name through this many forks, and after more shows its address. Each ancestor
/// keeps its map in memory and may be searched for each frame.
const MAX_ANCESTORS: usize = 8;
/// A perf map's line may be dated this much too early. Code that was replaced so shortly before a
/// fork may have been replaced after it, so the child does not inherit its name.
const DATING_ERROR: Time = 20_000_000;

/// The module of one program's generated code, with the map that names it.
#[derive(Clone)]
pub struct Generated {
    pub module: Arc<OpenModule>,
    pub map: Arc<JitMap>,
    /// The runtime that the recording has for the module.
    pub runtime: JitRuntime,
    /// The ancestors' modules, the parent's first, each with the time when its child was forked.
    /// All use the same offsets.
    ancestors: Vec<(Arc<OpenModule>, Arc<JitMap>, Time)>,
}

impl Generated {
    pub fn new(module: Arc<OpenModule>, map: Arc<JitMap>) -> Self {
        Self {
            module,
            map,
            runtime: JitRuntime::Unknown,
            ancestors: Vec::new(),
        }
    }

    pub fn inherit(&mut self, parent: Self, fork_time: Time) {
        self.ancestors = parent.ancestors;
        (self.ancestors).insert(0, (parent.module, parent.map, fork_time));
        self.ancestors.truncate(MAX_ANCESTORS);
    }

    /// The frame for the code that was at `offset` at `time`. What the program's own map has never
    /// covered is as its parent had it at the fork.
    pub fn frame(&self, offset: u64, time: Time) -> Frame {
        let own = Frame {
            module: self.module.id,
            offset: self.map.offset_at(offset, time),
        };
        if self.ancestors.is_empty() || own.offset != offset || self.map.has_name(offset) {
            return own;
        }
        for (module, map, fork_time) in &self.ancestors {
            let then = map.offset_at(offset, *fork_time);
            if then != map.offset_at(offset, fork_time.saturating_sub(DATING_ERROR)) {
                break;
            }
            if then != offset || map.has_name(offset) {
                return Frame {
                    module: module.id,
                    offset: then,
                };
            }
        }
        own
    }
}

//! Reads the variables of a crashed thread, with the debug information that names its frames.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;
use tracyd_recording::{self as recorded, CrashId, FrameVariables, ModuleId, Recording};
use tracyd_symbolize::{NoValue, SavedStack, Variable};

use super::shared_symbols::SharedSymbols;

/// The native frames of a thread at a fault, with what their variables need.
#[derive(Clone)]
pub struct FaultStack {
    pub saved: Arc<SavedStack<ModuleId>>,
    /// Pairs each saved frame that is recorded with its index there. Script frames come in between,
    /// and an interpreter's own are left out.
    pub positions: Vec<(usize, usize)>,
}

/// A crash that waits for its variables. It stops waiting when this is dropped, even by a panic.
pub struct VariableJob {
    recording: Recording,
    crash: CrashId,
    stack: FaultStack,
    /// The modules on the stack whose symbols the job has yet to get.
    pub wanted: BTreeSet<ModuleId>,
    pub symbols: HashMap<ModuleId, Arc<SharedSymbols>>,
    found: Vec<FrameVariables>,
}

impl VariableJob {
    pub fn new(recording: Recording, crash: CrashId, stack: FaultStack) -> Self {
        Self {
            recording,
            crash,
            wanted: stack.saved.frames.iter().map(|it| it.module).collect(),
            stack,
            symbols: HashMap::default(),
            found: Vec::new(),
        }
    }

    pub fn run(mut self) {
        let FaultStack { saved, positions } = &self.stack;
        let places = || saved.frames.iter().map(|it| (it.module, it.offset));
        let mut by_place = HashMap::default();
        for (module, offset) in places() {
            let read = || self.symbols.get(&module)?.lock().scopes(offset);
            by_place.entry((module, offset)).or_insert_with(read);
        }
        let variables = saved.variables(&Vec::from_iter(places().map(|it| by_place[&it].as_ref())));
        for &(native, position) in positions {
            let functions = variables.get(native).into_iter().flatten();
            let functions =
                Vec::from_iter(functions.map(|it| Vec::from_iter(it.iter().map(to_recorded))));
            if functions.iter().any(|it| !it.is_empty()) {
                let frame = position as u32;
                self.found.push(FrameVariables { frame, functions });
            }
        }
    }
}

impl Drop for VariableJob {
    fn drop(&mut self) {
        (self.recording).set_crash_variables(self.crash, std::mem::take(&mut self.found));
    }
}

fn to_recorded(variable: &Variable) -> recorded::Variable {
    recorded::Variable {
        name: variable.name.clone(),
        is_argument: variable.is_argument,
        value: variable.value.clone().map_err(|reason| match reason {
            NoValue::OptimizedOut => recorded::NoValue::OptimizedOut,
            NoValue::Unavailable => recorded::NoValue::Unavailable,
            NoValue::NotScalar => recorded::NoValue::NotScalar,
        }),
    }
}

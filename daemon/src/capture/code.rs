//! The code that one program has mapped.

use std::fs::File;
use std::sync::Arc;

use foldhash::HashMap;
use tracyd_recording::{ModuleId, Time};
use tracyd_symbolize::{AddressSpace, Mapping};

use super::modules::{MappedCode, Modules, OpenModule};

#[derive(Clone, Default)]
pub struct Code {
    pub space: AddressSpace<ModuleId>,
    /// Keeps open every module that `space` may name.
    modules: HashMap<ModuleId, Arc<OpenModule>>,
    anonymous: Option<Arc<OpenModule>>,
}

impl Code {
    pub fn map(
        &mut self,
        modules: &mut Modules,
        pid: u32,
        root: Option<&File>,
        code: &MappedCode,
        time: Time,
    ) {
        let (module, file_offset) = match modules.open(pid, root, code, time) {
            Some(module) => (module, code.file_offset),
            None => (
                self.anonymous
                    .get_or_insert_with(|| modules.anonymous())
                    .clone(),
                code.start,
            ),
        };
        self.space.map(Mapping {
            start: code.start,
            end: code.end,
            file_offset,
            image: module.image.clone(),
            anonymous: module.anonymous,
            module: module.id,
        });
        self.modules.insert(module.id, module);
    }
}

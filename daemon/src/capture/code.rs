//! The code that one program has mapped.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::Arc;

use tracyd_recording::{ModuleId, Time};
use tracyd_symbolize::{AddressSpace, Mapping};

use super::modules::{MappedCode, Modules, OpenModule};

#[derive(Clone, Default)]
pub struct Code {
    pub space: AddressSpace<ModuleId>,
    /// The first file that was mapped, which is the program's own.
    pub executable: Option<Arc<str>>,
    /// Keeps open every module that `space` may name, with the address of its offset 0.
    modules: BTreeMap<ModuleId, (Arc<OpenModule>, u64)>,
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
        if self.executable.is_none() && code.file.inode != 0 {
            self.executable = Some(code.label().into());
        }
        self.space.map(Mapping {
            start: code.start,
            end: code.end,
            file_offset,
            image: module.image.clone(),
            anonymous: module.anonymous,
            module: module.id,
        });
        let offset = self
            .space
            .locate(code.start)
            .map_or(0, |(_, offset)| offset);
        self.modules
            .insert(module.id, (module, code.start.wrapping_sub(offset)));
    }

    /// In the order that they were loaded.
    pub fn module_addresses(&self) -> Vec<(ModuleId, u64)> {
        let files = self
            .modules
            .values()
            .filter(|(module, _)| !module.anonymous);
        files
            .map(|(module, address)| (module.id, *address))
            .collect()
    }
}

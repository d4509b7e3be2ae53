//! The code that one program has mapped.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use tracyd_recording::{ModuleId, Time};
use tracyd_symbolize::{AddressSpace, Mapping};

use super::modules::{MappedCode, Modules, OpenModule};

/// The offset of a program's first generated code. Other offsets are relative to it, so that none
/// is a real address.
const FIRST_GENERATED_OFFSET: u64 = 1 << 48;

#[derive(Clone, Default)]
pub struct Code {
    pub space: AddressSpace<ModuleId>,
    /// The first file that was mapped, which is the program's own.
    pub executable: Option<Arc<str>>,
    /// Keeps open every module that `space` names, with the address of its offset 0.
    modules: BTreeMap<ModuleId, (Arc<OpenModule>, u64)>,
    generated: Option<Generated>,
}

/// The module for the code that a process makes at run time. A forked child gets its own.
#[derive(Clone)]
struct Generated {
    pid: u32,
    module: Arc<OpenModule>,
    base: u64,
}

impl Code {
    pub fn map(
        &mut self,
        modules: &mut Modules,
        pid: u32,
        root: Option<&Arc<File>>,
        code: &MappedCode,
        time: Time,
    ) {
        let opened = modules.open(pid, root, code, time);
        let (module, file_offset) = match opened.filter(|module| !module.anonymous) {
            Some(module) => (module, code.file_offset),
            None => {
                self.generated.take_if(|it| it.pid != pid);
                let Generated { module, base, .. } = self.generated.get_or_insert_with(|| {
                    let base = code.start.wrapping_sub(FIRST_GENERATED_OFFSET);
                    let module = modules.generated(pid, root, base);
                    Generated { pid, module, base }
                });
                (module.clone(), code.start.wrapping_sub(*base))
            }
        };
        if self.executable.is_none() && code.file.inode != 0 {
            self.executable = Some(code.label().into());
        }
        let gone = self.space.map(Mapping {
            start: code.start,
            end: code.end,
            file_offset,
            image: module.image.clone(),
            anonymous: module.anonymous,
            module: module.id,
        });
        for module in gone {
            self.modules.remove(&module);
        }
        let offset = self
            .space
            .locate(code.start)
            .map_or(0, |(_, offset)| offset);
        self.modules
            .insert(module.id, (module, code.start.wrapping_sub(offset)));
    }

    /// Drops the other mappings, and the modules that only they kept open.
    pub fn retain(&mut self, is_kept: impl Fn(Range<u64>) -> bool) {
        let mut mapped = BTreeSet::new();
        self.space
            .retain(|range, module| is_kept(range).then(|| mapped.insert(module)).is_some());
        self.modules.retain(|id, _| mapped.contains(id));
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

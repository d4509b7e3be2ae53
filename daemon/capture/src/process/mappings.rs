//! The code that one program has mapped.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use tracyd_recording::{Frame, ModuleId, Time};
use tracyd_symbolize::{AddressSpace, FileOffset, Mapping, ModuleOffset, ProcessAddress};

use super::generated::Generated;
use super::modules::{Modules, OpenModule, Reader};
use crate::files::root::Root;
use crate::input::mapped_code::MappedCode;

/// The offset of a program's first generated code. Other offsets are relative to it, so that none
/// is a real address.
const FIRST_GENERATED_OFFSET: u64 = 1 << 48;

/// The executable mappings of one program, and the modules behind them.
#[derive(Clone, Default)]
pub struct Code {
    pub space: AddressSpace<ModuleId>,
    /// The first file that was mapped, which is the program's own.
    pub executable: Option<Arc<str>>,
    /// Keeps open every module that `space` names, with the address of its offset 0.
    modules: BTreeMap<ModuleId, (Arc<OpenModule>, u64)>,
    generated: Option<Generated>,
    /// The time of the program's fork or exec.
    start: Time,
}

/// A program's code at the time of one of its stacks.
#[derive(Clone, Copy)]
pub struct CodeAt<'a> {
    code: &'a Code,
    time: Time,
}

impl<'a> CodeAt<'a> {
    pub fn space(self) -> &'a AddressSpace<ModuleId> {
        &self.code.space
    }

    /// The frame for a place that [`space`](Self::space) has located.
    #[inline]
    pub fn frame(self, module: ModuleId, ModuleOffset(offset): ModuleOffset) -> Frame {
        let is_generated = || (self.code.modules.get(&module)).is_some_and(|it| it.0.anonymous);
        match &self.code.generated {
            Some(generated) if is_generated() => generated.frame(offset, self.time),
            _ => Frame { module, offset },
        }
    }
}

impl Code {
    pub fn new(start: Time) -> Self {
        Self {
            start,
            ..Self::default()
        }
    }

    /// The code of a child that was forked at `start`.
    pub fn fork(&self, modules: &Modules, pid: u32, root: Option<&Arc<Root>>, start: Time) -> Self {
        let mut child = Self {
            start,
            ..self.clone()
        };
        child.generated = child.generated.map(|parent| {
            let mut own = modules.generated(pid, root, start, parent.map.base());
            own.inherit(parent, start);
            own
        });
        child
    }

    /// The program had exited or made way for another by `time`.
    pub fn end(&self, time: Time) {
        if let Some(generated) = &self.generated {
            generated.map.end(time);
        }
    }

    pub fn at(&self, time: Time) -> CodeAt<'_> {
        CodeAt { code: self, time }
    }

    pub fn map(
        &mut self,
        modules: &mut Modules,
        pid: u32,
        root: Option<&Arc<Root>>,
        reader: Reader,
        code: &MappedCode,
        time: Time,
    ) {
        let opened = modules.open(pid, root, reader, code, time);
        let (module, file_offset) = match opened.filter(|module| !module.anonymous) {
            Some(module) => (module, code.file_offset),
            None => {
                let Generated { module, map, .. } = self.generated.get_or_insert_with(|| {
                    let base = code.start.wrapping_sub(FIRST_GENERATED_OFFSET);
                    modules.generated(pid, root, self.start, base)
                });
                (module.clone(), code.start.wrapping_sub(map.base()))
            }
        };
        if self.executable.is_none() && code.file.inode != 0 {
            self.executable = Some(code.label().into());
        }
        let gone = self.space.map(Mapping {
            start: ProcessAddress(code.start),
            end: ProcessAddress(code.end),
            file_offset: FileOffset(file_offset),
            image: module.image.clone(),
            anonymous: module.anonymous,
            module: module.id,
        });
        for module in gone {
            self.modules.remove(&module);
        }
        let offset = self
            .space
            .locate(ProcessAddress(code.start))
            .map_or(0, |(_, offset)| offset.0);
        self.modules
            .insert(module.id, (module, code.start.wrapping_sub(offset)));
    }

    /// Drops the other mappings, and the modules that only they kept open.
    pub fn retain(&mut self, is_kept: impl Fn(Range<u64>) -> bool) {
        let mut mapped = BTreeSet::new();
        self.space.retain(|range, module| {
            is_kept(range.start.0..range.end.0)
                .then(|| mapped.insert(module))
                .is_some()
        });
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

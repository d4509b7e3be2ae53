//! The code that one program has mapped.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use tracyd_recording::{Frame, ModuleId, Time};
use tracyd_symbolize::{AddressSpace, FileOffset, Mapping, ModuleOffset, ProcessAddress};

use super::generated::Generated;
use super::mapped_file::FileVersion;
use super::open_module::OpenModule;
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

    /// The code of a child that was forked at `start`. If the parent has generated code, `generate`
    /// makes the child's module for that, given the address of its offset 0.
    pub fn forked(parent: Self, start: Time, generate: impl FnOnce(u64) -> Generated) -> Self {
        let generated = parent.generated.map(|parent| {
            let mut own = generate(parent.map.base());
            own.inherit(parent, start);
            own
        });
        Self {
            start,
            generated,
            ..parent
        }
    }

    pub fn has_generated(&self) -> bool {
        self.generated.is_some()
    }

    /// Unless the program has a module for generated code, gives what it takes to make one for this
    /// mapping: the program's start, and the address of the module's offset 0.
    pub fn needs_generated(&self, code: &MappedCode) -> Option<(Time, u64)> {
        let base = code.start.wrapping_sub(FIRST_GENERATED_OFFSET);
        (!self.has_generated()).then_some((self.start, base))
    }

    /// Notes that the program had exited or been replaced by `time`.
    pub fn end(&self, time: Time) {
        if let Some(generated) = &self.generated {
            generated.map.end(time);
        }
    }

    pub fn at(&self, time: Time) -> CodeAt<'_> {
        CodeAt { code: self, time }
    }

    /// Returns the file that is mapped at `address`, and the offset in its module.
    pub fn locate_in_file(&self, address: u64) -> Option<(FileVersion, ModuleOffset)> {
        let (module, offset) = self.space.locate(ProcessAddress(address))?;
        Some((self.modules.get(&module)?.0.file?, offset))
    }

    pub fn has_file(&self, file: FileVersion) -> bool {
        self.modules.values().any(|(it, _)| it.file == Some(file))
    }

    /// Adds a mapping of `module`, or without one, of generated code. `generated` is the module
    /// that [`needs_generated`](Self::needs_generated) has asked for.
    pub fn map(
        &mut self,
        code: &MappedCode,
        module: Option<Arc<OpenModule>>,
        generated: Option<Generated>,
    ) {
        self.generated = self.generated.take().or(generated);
        let (module, file_offset) = match (module, &self.generated) {
            (Some(module), _) => (module, code.file_offset),
            (None, Some(it)) => (it.module.clone(), code.start.wrapping_sub(it.map.base())),
            (None, None) => return,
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

    /// Lists the mapped files with their base addresses, in the order in which they were first
    /// opened.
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

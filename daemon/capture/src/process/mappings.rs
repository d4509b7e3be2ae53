//! The code that one program has mapped.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use tracyd_recording::{Frame, JitRuntime, ModuleId, Recording, Time};
use tracyd_symbolize::{
    AddressSpace, FileOffset, Image, Mapping, ModuleFile, ModuleOffset, ProcessAddress,
};

use super::generated::Generated;
use super::jit_runtime::runtime_in;
use super::mapped_file::FileVersion;
use super::open_module::OpenModule;
use crate::input::mapped_code::MappedCode;
use crate::symbols::perf_map::JitMap;

/// The offset of a program's first generated code. Other offsets are relative to it, so that none
/// is a real address.
const FIRST_GENERATED_OFFSET: u64 = 1 << 48;
/// The library of Wine that loads PE images.
const WINE_LOADER: &str = "ntdll.so";

/// The executable mappings of one program, and the modules behind them.
#[derive(Clone, Default)]
pub struct Code {
    pub space: AddressSpace<ModuleId>,
    /// The first file that was mapped, which is the program's own.
    pub executable: Option<Arc<str>>,
    /// Keeps open every module that `space` names, with the address of its offset 0.
    modules: BTreeMap<ModuleId, (Arc<OpenModule>, u64)>,
    generated: Option<Generated>,
    /// Where code that counts as generated is in a file of an unknown format.
    raw_files: AddressSpace<Option<ModuleId>>,
    runtime: JitRuntime,
    has_wine: bool,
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

    pub fn file(self, module: ModuleId) -> Option<ModuleFile<'a>> {
        let (module, _) = self.code.modules.get(&module)?;
        Some(ModuleFile {
            image: module.image.as_deref()?,
            file_name: module.path.rsplit('/').next()?,
        })
    }

    pub fn files(self) -> Vec<Arc<OpenModule>> {
        self.code.files()
    }

    /// The frame for a place that [`space`](Self::space) has located.
    pub fn frame(self, module: ModuleId, offset: ModuleOffset) -> Frame {
        self.frames_in(module)(offset)
    }

    /// Does what [`frame`](Self::frame) does for any number of places in one module.
    #[inline]
    pub fn frames_in(self, module: ModuleId) -> impl Fn(ModuleOffset) -> Frame {
        let is_generated =
            |_: &_| (self.code.modules.get(&module)).is_some_and(|it| it.0.anonymous);
        let generated = self.code.generated.as_ref().filter(is_generated);
        move |ModuleOffset(offset)| match generated {
            Some(generated) => (self.in_raw_file(generated, offset))
                .unwrap_or_else(|| generated.frame(offset, self.time)),
            None => Frame { module, offset },
        }
    }

    /// Code that no perf map names goes by its file. A known runtime may still write a map later.
    fn in_raw_file(self, generated: &Generated, offset: u64) -> Option<Frame> {
        let address = ProcessAddress(generated.map.base().wrapping_add(offset));
        let (module, ModuleOffset(in_file)) = self.code.raw_files.locate(address)?;
        let is_unnamed =
            self.code.runtime == JitRuntime::Unknown && !generated.map.has_name(offset);
        Some(Frame {
            module: module.filter(|_| is_unnamed)?,
            offset: in_file,
        })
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

    /// Leaves the program without mappings.
    pub fn take(&mut self) -> Self {
        std::mem::replace(self, Self::new(self.start))
    }

    pub fn has_generated(&self) -> bool {
        self.generated.is_some()
    }

    /// Whether a new mapping may hold a [copy of a file's code](super::copied_code). Finding out
    /// takes too long for each mapping of a JIT.
    pub fn may_be_copy(&self, code: &MappedCode) -> bool {
        self.has_wine
            || (self.space).has_image_in(ProcessAddress(code.start)..ProcessAddress(code.end))
    }

    /// Whether the code at `address` is that of the program's own file, which is never unloaded.
    pub fn is_in_executable(&self, address: u64) -> bool {
        let module = self.space.locate(ProcessAddress(address));
        let module = module.and_then(|it| self.modules.get(&it.0));
        module.is_some_and(|it| Some(&it.0.path) == self.executable.as_ref())
    }

    pub fn jit_map(&self) -> Option<Arc<JitMap>> {
        Some(self.generated.as_ref()?.map.clone())
    }

    /// Puts in the recording which runtime generates the program's code, if that is news.
    pub fn record_runtime(&mut self, recording: &Recording) {
        if let Some(generated) = (self.generated.as_mut()).filter(|it| it.runtime != self.runtime) {
            generated.runtime = self.runtime;
            recording.set_jit_runtime(generated.module.id, self.runtime);
        }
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

    pub fn files(&self) -> Vec<Arc<OpenModule>> {
        self.modules.values().map(|it| it.0.clone()).collect()
    }

    /// Lists the modules that have an image, each with the address of its offset 0.
    pub fn images(&self) -> Vec<(ModuleId, Arc<Image>, u64)> {
        let modules = self.modules.values();
        (modules.filter_map(|(it, base)| Some((it.id, it.image.clone()?, *base)))).collect()
    }

    pub fn start(&self) -> Time {
        self.start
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
        self.runtime = self.runtime.max(runtime_in(&code.path));
        self.has_wine |= code.path.ends_with(WINE_LOADER);
        if self.raw_files.mapping_count() > 0 {
            self.set_raw_file(code, None);
        }
        let (module, file_offset) = match (module, &self.generated) {
            (Some(module), _) => (module, code.file_offset),
            (None, Some(it)) => (it.module.clone(), code.start.wrapping_sub(it.map.base())),
            (None, None) => return,
        };
        if let Some(generated) = self.generated.as_ref().filter(|_| module.anonymous) {
            generated.map.add_mapping(code.start..code.end);
        }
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

    /// Notes the file behind a mapping that has just been added as generated code.
    pub fn set_raw_file(&mut self, code: &MappedCode, module: Option<ModuleId>) {
        self.raw_files.map(Mapping {
            start: ProcessAddress(code.start),
            end: ProcessAddress(code.end),
            file_offset: FileOffset(code.file_offset),
            image: None,
            anonymous: true,
            module,
        });
    }

    /// Drops the other mappings, and the modules that only they kept open.
    pub fn retain(&mut self, is_kept: impl Fn(Range<u64>) -> bool) {
        let mut mapped = BTreeSet::new();
        self.space.retain(|range, module| {
            is_kept(range.start.0..range.end.0)
                .then(|| mapped.insert(module))
                .is_some()
        });
        (self.raw_files).retain(|range, _| is_kept(range.start.0..range.end.0));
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

//! The interface through which another part of capture learns which files the programs map.

use std::sync::Arc;

use tracyd_recording::Time;

use super::mapped_file::FileVersion;
use super::program::Program;
use crate::files::root::Root;
use crate::input::mapped_code::MappedCode;

/// Is told of each program's files, in the order of the kernel's records. No method may block.
pub trait MappingObserver: Send + Sync {
    /// The program has had this mapping of an ELF file since `time`, or was found with it then.
    fn mapped(
        &self,
        program: &Arc<Program>,
        root: Option<&Arc<Root>>,
        file: FileVersion,
        code: &MappedCode,
        time: Time,
    );

    /// `child` was forked at `time`, with all the mappings of `parent`.
    fn forked(&self, parent: &Arc<Program>, child: &Arc<Program>, time: Time);
}

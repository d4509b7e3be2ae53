//! A module that some process maps.

use std::sync::Arc;

use tracyd_recording::ModuleId;
use tracyd_symbolize::{FileOffset, Image};

use super::mapped_file::FileVersion;
use crate::input::mapped_code::MappedCode;
use crate::symbols::symbolizer::Images;

/// A module of the recording, with its file. The symbolizer lets go of it once this is dropped.
pub struct OpenModule {
    pub id: ModuleId,
    pub path: Arc<str>,
    /// The file that it was read from, if that is an ELF file that can take uprobes.
    pub file: Option<FileVersion>,
    pub image: Option<Arc<Image>>,
    /// No image is behind it. It holds code that the program made at run time.
    pub anonymous: bool,
    pub(super) images: Arc<Images>,
}

impl OpenModule {
    /// Whether a mapping of this module's file may instead be of an image inside that file.
    pub fn may_embed(&self, code: &MappedCode) -> bool {
        let lacks_it =
            |image: &Image| !image.has_code_in(FileOffset(code.file_offset), code.size());
        let is_unexplained = self.anonymous || self.image.as_deref().is_some_and(lacks_it);
        is_unexplained && code.is_executable && code.is_private && code.file_offset > 0
    }
}

impl Drop for OpenModule {
    fn drop(&mut self) {
        self.images.retire(self.id);
    }
}

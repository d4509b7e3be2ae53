//! A module that some process maps.

use std::sync::Arc;

use tracyd_recording::ModuleId;
use tracyd_symbolize::Image;

use super::mapped_file::FileVersion;
use crate::symbols::symbolizer::Images;

/// A module of the recording, with its file. The symbolizer lets go of it once this is dropped.
pub struct OpenModule {
    pub id: ModuleId,
    /// The ELF file that it was read from, if any.
    pub file: Option<FileVersion>,
    pub image: Option<Arc<Image>>,
    /// No ELF file is behind it. It holds code that the program made at run time.
    pub anonymous: bool,
    pub(super) images: Arc<Images>,
}

impl Drop for OpenModule {
    fn drop(&mut self) {
        self.images.retire(self.id);
    }
}

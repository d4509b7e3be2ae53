//! A module that some process maps.

use std::sync::Arc;

use tracyd_recording::ModuleId;
use tracyd_symbolize::Image;

use crate::input::mapped_code::FileId;
use crate::symbols::symbolizer::Images;

/// A module of the recording, with its file. The symbolizer lets go of it once this is dropped.
pub struct OpenModule {
    pub id: ModuleId,
    /// The file as its mappings identify it. It is all zeros where there is none.
    pub file: FileId,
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

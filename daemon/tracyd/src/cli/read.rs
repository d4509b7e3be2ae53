//! Opens a recording for the commands that read one. They need no privilege.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use tracing::debug;
use tracyd_recording::Recording;

use super::terminal::say;

pub(super) fn ensure_distinct(recording: &Path, output: &Path) -> Result<()> {
    let identity = |path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    ensure!(
        identity(output).is_none() || identity(recording) != identity(output),
        "{} is the recording itself; choose another file with -o",
        output.display()
    );
    Ok(())
}

/// Opens a recording for `work`. It prints warnings before and after, since damage may come to
/// light only when a chunk is read.
pub(super) fn with_recording<T>(
    path: &Path,
    work: impl FnOnce(&Recording) -> Result<T>,
) -> Result<T> {
    let opened = OpenRecording::new(path)?;
    work(&opened.recording)
}

/// A recording that prints its further warnings when it is dropped.
pub(super) struct OpenRecording<'a> {
    pub recording: Recording,
    path: &'a Path,
    told: usize,
}

impl<'a> OpenRecording<'a> {
    pub fn new(path: &'a Path) -> Result<Self> {
        let name = path.display();
        let open = || {
            ensure!(
                fs::metadata(path)?.is_file(),
                "it is no regular file; `tracyd run` and `tracyd attach` make recordings"
            );
            Ok(Recording::open(File::open(path)?)?)
        };
        let recording = open().with_context(|| format!("cannot read {name}"))?;
        debug!("opened {name}, with {} events", recording.totals().events);
        let mut opened = Self {
            recording,
            path,
            told: 0,
        };
        opened.warn();
        Ok(opened)
    }

    fn warn(&mut self) {
        for warning in self.recording.warnings().iter().skip(self.told) {
            say(&format!("warning: {}: {warning}", self.path.display()));
            self.told += 1;
        }
    }
}

impl Drop for OpenRecording<'_> {
    fn drop(&mut self) {
        self.warn();
    }
}

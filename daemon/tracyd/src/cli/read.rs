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
        identity(recording) != identity(output),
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
    let name = path.display();
    let opened = (|| {
        ensure!(
            fs::metadata(path)?.is_file(),
            "it is no regular file; `tracyd run` and `tracyd attach` make recordings"
        );
        Ok(Recording::open(File::open(path)?)?)
    })();
    let recording = opened.with_context(|| format!("cannot read {name}"))?;
    debug!("opened {name}, with {} events", recording.totals().events);
    let warn = |skip: usize| {
        let warnings = recording.warnings();
        warnings
            .iter()
            .skip(skip)
            .for_each(|warning| say(&format!("warning: {name}: {warning}")));
        warnings.len()
    };
    let told = warn(0);
    let result = work(&recording);
    warn(told);
    result
}

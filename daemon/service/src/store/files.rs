//! The files of one entry, and who may read them.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Read, Seek};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use tracing::warn;
use tracyd_control::Stored;
use tracyd_sys::user;

use crate::config::StoreLimits;

const FORMAT: u32 = 1;
pub(super) const ENTRY: &str = "entry.json";
pub(super) const REPORT: &str = "report.json";
pub(super) const RECORDING: &str = "recording.tracyd";
pub(super) const UNFINISHED: &str = ".unfinished";

#[derive(Serialize, Deserialize)]
struct EntryFile {
    format: u32,
    #[serde(flatten)]
    stored: Stored,
}

/// Returns `None` for a directory that is unfinished, damaged or of another format.
pub(super) fn read_entry(directory: &Path) -> Option<Stored> {
    let id = directory
        .file_name()?
        .to_str()
        .filter(|name| *name != UNFINISHED)?;
    let file: EntryFile = serde_json::from_slice(&fs::read(directory.join(ENTRY)).ok()?).ok()?;
    (file.format == FORMAT).then(|| Stored {
        id: id.into(),
        recording: directory.join(RECORDING),
        ..file.stored
    })
}

/// Returns `None` for what is not named like an entry, and so is not the service's to remove.
pub(super) fn unreadable_entry(path: PathBuf) -> Option<(PathBuf, SystemTime)> {
    let (seconds, rest) = path.file_name()?.to_str()?.split_once('-')?;
    let is_number = |text: &str| text.parse::<u64>().is_ok();
    (is_number(seconds) && rest.split('-').all(is_number)).then_some(())?;
    let changed = path.symlink_metadata().ok()?.modified().ok()?;
    warn!(
        "cannot read {}; it stays until it is older than `store.max_age`",
        path.display()
    );
    Some((path, changed))
}

/// Creates a directory in which owners reach their files by name, but cannot list those of others.
pub(super) fn create_searchable(directory: &Path) -> io::Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o711)
        .create(directory)?;
    fs::set_permissions(directory, Permissions::from_mode(0o711))
}

fn create_private(path: &Path) -> io::Result<File> {
    File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(path)
}

pub(super) fn replace(
    directory: &Path,
    name: &str,
    write: impl FnOnce(&Path) -> io::Result<()>,
) -> io::Result<()> {
    let unfinished = directory.join(UNFINISHED);
    let _ = fs::remove_file(&unfinished);
    write(&unfinished)
        .and_then(|()| fs::rename(&unfinished, directory.join(name)))
        .inspect_err(|_| _ = fs::remove_file(&unfinished))
}

pub(super) fn write_entry(path: &Path, stored: &Stored) -> io::Result<()> {
    let mut file = create_private(path)?;
    io::Write::write_all(
        &mut file,
        &serde_json::to_vec_pretty(&EntryFile {
            format: FORMAT,
            stored: stored.clone(),
        })?,
    )?;
    file.sync_all()
}

pub(super) fn copy(
    mut from: File,
    to: &Path,
    reader: Option<u32>,
    limits: &StoreLimits,
) -> io::Result<()> {
    let metadata = from.metadata()?;
    if !metadata.is_file() || metadata.len() > limits.max_size / 2 {
        return Err(io::Error::other(
            "it would take over half of the store; raise `store.max_size`",
        ));
    }
    let mut file = create_private(to)?;
    from.rewind()?;
    io::copy(&mut from.take(metadata.len()), &mut file)?;
    if let Some(reader) = reader {
        let group = user::group_id();
        file.set_permissions(Permissions::from_mode(if group.is_some() {
            0o440
        } else {
            0o400
        }))?;
        fchown(&file, Some(reader), group)?;
    }
    file.sync_all()
}

pub(super) fn size_on_disk(directory: &Path) -> u64 {
    const BLOCK: u64 = 4096;
    let sizes = [ENTRY, REPORT, RECORDING].map(|name| {
        fs::metadata(directory.join(name)).map_or(0, |it| it.len().next_multiple_of(BLOCK))
    });
    BLOCK + sizes.iter().sum::<u64>()
}

//! The files that commands write.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::fcntl::OFlag;
use tracing::debug;
use tracyd_common::text::printable_json;
use tracyd_sys::user::Owner;

use super::terminal::say;

/// A program chooses its own name, so a default file name is cut to this many characters.
const MAX_STEM: usize = 48;
/// Only its owner may read a recording, since it holds the program's names and messages.
const PRIVATE: u32 = 0o600;

/// A recording's file, which is open but left as it was until the session has started.
pub struct ReservedFile {
    file: File,
    pub path: PathBuf,
    remove_on_drop: bool,
}

impl ReservedFile {
    /// Without a path, takes the first of `NAME.tracyd`, `NAME-2.tracyd` and so on that is free.
    pub fn open(given: Option<&Path>, name: &str, owner: &Owner) -> Result<Self> {
        let advice = |path: &Path| {
            format!(
                "cannot write {}; choose another file with -o, or use --no-output",
                path.display()
            )
        };
        ensure!(
            given != Some(Path::new("-")),
            "a recording cannot go to standard output; name a file with -o, such as ./- for one of that name"
        );
        for default in free_names(name, "tracyd") {
            let path = given.map_or(default, Path::to_owned);
            match File::options()
                .write(true)
                .create_new(true)
                .mode(PRIVATE)
                .open(&path)
            {
                Ok(file) => {
                    claim(&file).with_context(|| advice(&path))?;
                    if let Err(error) = owner.give(&file) {
                        say(&format!(
                            "warning: {} will belong to root ({error}); making it yours takes \
                             CAP_CHOWN, and a file system that has owners",
                            path.display()
                        ));
                    }
                    return Ok(Self {
                        file,
                        path,
                        remove_on_drop: true,
                    });
                }
                Err(error) if error.kind() != ErrorKind::AlreadyExists => {
                    return Err(error).context(advice(&path));
                }
                Err(_) if given.is_none() => {}
                Err(_) => {
                    let file = open_existing(&path, owner).with_context(|| advice(&path))?;
                    return Ok(Self {
                        file,
                        path,
                        remove_on_drop: false,
                    });
                }
            }
        }
        unreachable!("no directory has that many files")
    }

    pub fn keep(mut self) {
        self.remove_on_drop = false;
    }

    /// Empties the file, and keeps it from now on.
    pub fn commit(mut self) -> Result<(File, PathBuf)> {
        self.remove_on_drop = false;
        if self.file.metadata()?.is_file() {
            self.file
                .set_len(0)
                .with_context(|| format!("cannot empty {}", self.path.display()))?;
        }
        Ok((self.file.try_clone()?, self.path.clone()))
    }
}

impl AsFd for ReservedFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Drop for ReservedFile {
    fn drop(&mut self) {
        if self.remove_on_drop
            && let Err(error) = fs::remove_file(&self.path)
        {
            debug!("cannot remove {}: {error}", self.path.display());
        }
    }
}

/// Follows a symbolic link only with the owner's rights. Under sudo, a program that ran as the user
/// may have put it there.
fn open_for(owner: &Owner, path: &Path, flags: OFlag, mode: u32) -> io::Result<File> {
    let open = |flags: OFlag| {
        // Only an open that may create is checked against `fs.protected_regular`.
        let flags = flags | OFlag::O_CREAT;
        let mut options = File::options();
        options.write(true).mode(mode).custom_flags(flags.bits());
        options.open(path)
    };
    (owner.with_own_rights(|| open(flags)))
        .or_else(|error| open(flags | OFlag::O_NOFOLLOW).or(Err(error)))
}

fn open_existing(path: &Path, owner: &Owner) -> Result<File> {
    let mut file = open_for(owner, path, OFlag::O_NONBLOCK, PRIVATE)?;
    ensure!(
        io::Seek::rewind(&mut file).is_ok(),
        "a recording cannot go to a pipe or a terminal"
    );
    claim(&file)?;
    Ok(file)
}

/// Keeps other commands from writing the file while any process holds this descriptor, as the
/// worker of a session in the background does.
fn claim(file: &File) -> Result<()> {
    // A file system without locks must still take recordings, and many may go to /dev/null.
    let is_taken =
        file.metadata()?.is_file() && matches!(file.try_lock(), Err(TryLockError::WouldBlock));
    ensure!(!is_taken, "another session is writing it");
    Ok(())
}

/// Yields `NAME.EXTENSION`, `NAME-2.EXTENSION` and so on, for the caller to take the first that is free.
pub fn free_names(name: &str, extension: &str) -> impl Iterator<Item = PathBuf> {
    let stem = file_stem(name);
    (1u32..).map(move |number| match number {
        1 => format!("{stem}.{extension}").into(),
        _ => format!("{stem}-{number}.{extension}").into(),
    })
}

/// A program chooses its own name, so that must not become a path, an option or a hidden file.
fn file_stem(name: &str) -> String {
    let keep = |c: char| {
        if c.is_alphanumeric() || "._+-".contains(c) {
            c
        } else {
            '_'
        }
    };
    let stem: String = name
        .trim_start_matches(['.', '-'])
        .chars()
        .map(keep)
        .take(MAX_STEM)
        .collect();
    if stem.is_empty() {
        "recording".to_owned()
    } else {
        stem
    }
}

/// Returns a path as one word of a command that the user may paste into a shell.
pub fn quoted(path: &Path) -> String {
    let path = path.to_string_lossy();
    let path = if path.starts_with('-') {
        format!("./{path}")
    } else {
        path.into()
    };
    shlex::try_quote(&path).map_or_else(|_| path.clone(), Into::into)
}

/// The error for an output whose reader has closed it early, as `head` does.
#[derive(Debug, thiserror::Error)]
#[error("the output was closed")]
pub struct ReaderLeft;

/// Writes a command's result to a file, or to standard output for `-`.
pub fn write_result(
    path: &Path,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<()> {
    let is_stdout = path == Path::new("-");
    let written = (|| {
        let target: Box<dyn Write> = if is_stdout {
            Box::new(io::stdout().lock())
        } else {
            let owner = Owner::of_command().map_err(io::Error::other)?;
            debug!("writing {}", path.display());
            let file = open_for(&owner, path, OFlag::empty(), 0o666)?;
            claim(&file).map_err(io::Error::other)?;
            if file.metadata()?.is_file() {
                file.set_len(0)?;
            }
            Box::new(file)
        };
        let mut target = BufWriter::new(target);
        write(&mut target)?;
        target.flush()
    })();
    match written {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Err(ReaderLeft.into()),
        other if is_stdout => other.context("cannot write to standard output"),
        other => other.with_context(|| {
            format!(
                "cannot write {}; choose another file with -o",
                path.display()
            )
        }),
    }
}

pub fn write_json(out: &mut dyn Write, value: &impl serde::Serialize) -> io::Result<()> {
    serde_json::to_writer_pretty(PrintableJson(out), value)?;
    writeln!(out)
}

struct PrintableJson<'a>(&'a mut dyn Write);

impl Write for PrintableJson<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // serde_json writes whole characters.
        let json = str::from_utf8(bytes).map_err(io::Error::other)?;
        self.0.write_all(printable_json(json).as_bytes())?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_keeps_names_but_gives_a_terminal_nothing_to_act_on() {
        let (name, mut json) = ("é\x1b\x7f\u{9b}2J\u{202e}", Vec::new());
        write_json(&mut json, &name).unwrap();
        assert_eq!(
            str::from_utf8(&json).unwrap().trim_end(),
            r#""é\u001b\u007f\u009b2J\u202e""#
        );
        assert_eq!(serde_json::from_slice::<String>(&json).unwrap(), name);
    }

    #[test]
    fn a_program_cannot_choose_the_path_by_its_name() {
        let stems = ["game", "../../etc/x", "-rf", "a b\n\x1b[2J", ".."].map(file_stem);
        assert_eq!(stems, ["game", "_.._etc_x", "rf", "a_b___2J", "recording"]);
    }

    #[test]
    fn a_stem_past_its_limits_is_cut() {
        assert_eq!(file_stem(&"é".repeat(300)), "é".repeat(48));
    }
}

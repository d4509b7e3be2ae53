//! Finds a command's program, and the files that it will start with, which `run` probes before it starts.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, PipeWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use nix::unistd::{AccessFlags, access};
use tracyd_common::launchers::is_wrapper;
use tracyd_symbolize::Image;
use tracyd_sys::held_child::HeldChild;
use tracyd_sys::user::{Environment, Owner};

/// The paths go into a call to the service, which has a limit. Further files are probed once they
/// are mapped.
const MAX_LIST_BYTES: u64 = 24 << 10;

/// A launcher such as `env` or `taskset` has its program among its first few arguments.
const MAX_LAUNCHER_ARGUMENTS: usize = 16;

/// Lists a command's program and libraries, as its owner would get them, and the programs among its
/// arguments. Call it before starting any thread.
pub fn list(words: &[OsString], owner: &Owner) -> Vec<PathBuf> {
    let listing = || {
        let (reader, writer) = io::pipe()?;
        let write = move || write_list(words, owner, writer).unwrap_or_else(|error| error);
        // It fails where there is no loader to run, and the list then ends after the programs.
        let child = HeldChild::fork(write)?.release().ok();
        let mut text = Vec::new();
        reader.take(MAX_LIST_BYTES).read_to_end(&mut text)?;
        child.map(|child| child.wait()).transpose()?;
        Ok::<_, io::Error>(text)
    };
    let text = listing().unwrap_or_default();
    let paths = text.split(|&byte| byte == b'\n').filter_map(path_in_line);
    let paths = paths.filter_map(|path| fs::canonicalize(path).ok());
    // A call to the service is JSON, which has only UTF-8.
    paths.filter(|path| path.to_str().is_some()).collect()
}

/// Returns the name of the program that a command runs, past any wrappers such as `env` or `taskset`.
pub fn program_name(words: &[OsString], owner: &Owner) -> String {
    let name = |word: &OsString| {
        Path::new(word)
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned()
    };
    let first = name(&words[0]);
    if !is_wrapper(&first) {
        return first;
    }
    let environment = owner.environment();
    let programs = words[1..]
        .iter()
        .filter(|it| find_program(it, &environment).is_some());
    programs
        .map(name)
        .find(|it| !is_wrapper(it))
        .unwrap_or(first)
}

/// Looks for a program as a shell with this environment would.
pub fn find_program(word: &OsStr, environment: &Environment) -> Option<PathBuf> {
    let is_program = |path: &PathBuf| path.is_file() && access(path, AccessFlags::X_OK).is_ok();
    if word.as_bytes().contains(&b'/') {
        return Some(word.into()).filter(is_program);
    }
    let directories = env::split_paths(environment.get(OsStr::new("PATH"))?);
    directories.map(|it| it.join(word)).find(is_program)
}

/// Writes the programs' paths, and then becomes the first one's dynamic loader, which lists its
/// libraries without running the program. It returns only an error.
fn write_list(words: &[OsString], owner: &Owner, mut output: PipeWriter) -> io::Result<io::Error> {
    let environment = owner.assume()?;
    let find =
        |word: &OsString| find_program(word, &environment).and_then(|it| fs::canonicalize(it).ok());
    let program = find(&words[0]).ok_or(io::ErrorKind::NotFound)?;
    let image = Image::open(File::open(&program)?);
    let starts_programs = image
        .as_ref()
        .map_or(true, |it| it.imports_any(&["execv", "execve", "execvp"]));
    let arguments = words[1..]
        .iter()
        .take(MAX_LAUNCHER_ARGUMENTS)
        .filter(|_| starts_programs);
    for path in [program.clone()]
        .into_iter()
        .chain(arguments.filter_map(find))
    {
        output.write_all(&[path.as_os_str().as_bytes(), b" (0x0)\n"].concat())?;
    }
    let loader = image.ok().and_then(|it| it.interpreter());
    let mut command = Command::new(loader.ok_or(io::ErrorKind::NotFound)?);
    command
        .arg("--list")
        .arg(program)
        .env_clear()
        .envs(&environment);
    Ok(command
        .stdin(Stdio::null())
        .stdout(output)
        .stderr(Stdio::null())
        .exec())
}

/// Reads a line such as `libm.so.6 => /lib/libm.so.6 (0x7f00)` or `/lib/ld.so (0x7f00)`.
fn path_in_line(line: &[u8]) -> Option<&Path> {
    let find = |line: &[u8], text: &[u8]| line.windows(text.len()).rposition(|it| it == text);
    let line = line[..find(line, b" (0x")?].trim_ascii_start();
    let path = find(line, b" => ").map_or(line, |arrow| &line[arrow + 4..]);
    path.contains(&b'/')
        .then(|| Path::new(OsStr::from_bytes(path)))
}

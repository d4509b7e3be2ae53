//! Finds out whether connecting would replace a signal disposition that the program has set.

use std::io::{self, Read, Seek, SeekFrom};

use memchr::memmem;
use nix::sys::signal::Signal;
use procfs::process::{MMPermissions, MMapPath, MemoryMap};
use tracyd_program::Target;

use crate::process;

/// A stock client takes these over when a server connects. With the last it freezes threads.
const TAKEN: [Signal; 7] = [
    Signal::SIGILL,
    Signal::SIGABRT,
    Signal::SIGBUS,
    Signal::SIGFPE,
    Signal::SIGSEGV,
    Signal::SIGPIPE,
    Signal::SIGPWR,
];

/// Strings survive stripping. Every stock client has the first, and its crash handler the second.
const CLIENT_MARK: &[u8] = b"Tracy Profiler\0";
const HANDLER_MARK: &[u8] = b"/proc/self/task\0";

/// Past this, a client is taken to have the handler.
const MAX_SEARCHED_BYTES: u64 = 2 << 30;

/// Lists the signals that the program ignores or handles, among those that the client has yet to
/// take. Returns `None` if it has taken them all.
pub fn at_stake(target: &dyn Target) -> io::Result<Option<Vec<Signal>>> {
    let status = process::read(target, "status")?;
    let mask = |key| {
        let digits = status.lines().find_map(|line| line.strip_prefix(key));
        let mask = digits.and_then(|digits| u64::from_str_radix(digits.trim(), 16).ok());
        mask.ok_or(io::ErrorKind::InvalidData)
    };
    let (ignored, caught) = (mask("SigIgn:")?, mask("SigCgt:")?);
    let bit = |signal| 1u64 << (signal as u32 - 1);
    let among = |mask: u64| -> Vec<_> {
        let is_set = |&signal: &Signal| mask & bit(signal) != 0;
        TAKEN.into_iter().filter(is_set).collect()
    };
    // No client handles SIGXCPU. The other usual owners of SIGPWR do: Go's runtime, which handles
    // every signal, and the Boehm collector of Mono and Unity.
    let clients_own = if caught & bit(Signal::SIGXCPU) != 0 {
        0
    } else if among(caught).len() == TAKEN.len() {
        return Ok(None);
    } else {
        // A client leaves this handler behind when it disconnects.
        bit(Signal::SIGPWR)
    };
    Ok(Some(among(ignored | caught & !clients_own)))
}

/// Returns false only if the client's code was found, and was built with `TRACY_NO_CRASH_HANDLER`.
pub fn may_have_handler(target: &dyn Target) -> bool {
    let mut mappings = process::mappings(target).unwrap_or_default();
    mappings.retain(|map| map.inode != 0);
    let mut budget = MAX_SEARCHED_BYTES;
    let mut found_client = false;
    for file in mappings.chunk_by(|a, b| (a.dev, a.inode) == (b.dev, b.inode)) {
        match marks(target, file, &mut budget) {
            Ok([true, true]) => return true,
            Ok([client, _]) => found_client |= client,
            Err(_) => {}
        }
    }
    !found_client || budget == 0
}

/// Looks for both marks in the constant parts of one mapped file, if it holds code.
fn marks(target: &dyn Target, mappings: &[MemoryMap], budget: &mut u64) -> io::Result<[bool; 2]> {
    const BLOCK_SIZE: u64 = 1 << 20;
    let mut found = [false; 2];
    let is_code = |map: &MemoryMap| map.perms.contains(MMPermissions::EXECUTE);
    let (MMapPath::Path(path), true) = (&mappings[0].pathname, mappings.iter().any(is_code)) else {
        return Ok(found);
    };
    // A program that was rebuilt while it runs has no path any more.
    let mut file = target
        .open_file(path)
        .or_else(|_| target.open_executable())?;
    for map in mappings {
        if map.perms.contains(MMPermissions::WRITE) {
            continue;
        }
        file.seek(SeekFrom::Start(map.offset))?;
        let size = (map.address.1 - map.address.0).min(*budget);
        *budget -= size;
        let mut range = (&file).take(size);
        let mut block = Vec::new();
        while (&mut range).take(BLOCK_SIZE).read_to_end(&mut block)? > 0 {
            for (found, mark) in found.iter_mut().zip([CLIENT_MARK, HANDLER_MARK]) {
                *found |= memmem::find(&block, mark).is_some();
            }
            block.drain(..block.len().saturating_sub(HANDLER_MARK.len()));
        }
    }
    Ok(found)
}

//! Names for the code that a program makes at run time, from its `/tmp/perf-PID.map`.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::mem;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use procfs::FromRead;
use procfs::process::Status;
use tracyd_recording::{FrameId, Recording, Symbol};
use tracyd_symbolize::PerfMap;

use super::names::{Batch, to_symbol};
use crate::door::{Door, Part, open_in_root};
use crate::owner::Owner;

/// The most frames that are tried again when the map grows.
const MAX_UNNAMED: usize = 1 << 18;

/// The process that may write a map.
pub struct Jit {
    root: Option<Arc<File>>,
    path: PathBuf,
    /// `None` if the process was gone too soon.
    uid: Option<u32>,
    /// An address minus its offset in the module.
    base: u64,
}

impl Jit {
    pub fn new(door: &dyn Door, pid: u32, root: Option<&Arc<File>>, base: u64) -> Self {
        let status = door.open(pid, &Part::Proc("status".into()));
        let status = status.ok().and_then(|file| Status::from_read(file).ok());
        let own_pid = status
            .as_ref()
            .and_then(|it| it.nstgid.as_ref()?.last().copied());
        Self {
            root: root.cloned(),
            path: format!("/tmp/perf-{}.map", own_pid.map_or(pid, i32::cast_unsigned)).into(),
            uid: status.map(|it| it.fuid),
            base,
        }
    }

    fn open_map(&self, owner: &Owner) -> io::Result<File> {
        let root = self.root.as_ref().ok_or(ErrorKind::NotFound)?;
        let file = owner.with_own_rights(|| open_in_root(root, &self.path))?;
        // Anyone can write to /tmp.
        let writer = file.metadata()?.uid();
        if writer != 0 && writer != self.uid.unwrap_or(owner.uid()) {
            return Err(io::Error::other("it belongs to another user"));
        }
        Ok(file)
    }
}

pub struct JitNames {
    jit: Jit,
    map: Option<PerfMap>,
    unnamed: Batch,
    /// Those that have missed once. They stay open for one more look, as a JIT may run a function
    /// just before it writes the line.
    awaited: Vec<FrameId>,
    has_failed: bool,
    has_overflowed: bool,
}

impl JitNames {
    pub fn new(jit: Jit) -> Self {
        Self {
            jit,
            map: None,
            unnamed: Batch::new(),
            awaited: Vec::new(),
            has_failed: false,
            has_overflowed: false,
        }
    }

    pub fn wants_another_look(&self) -> bool {
        !self.unnamed.is_empty() || !self.awaited.is_empty()
    }

    /// Names new frames, and those that the map now has. Returns each kind of problem once.
    pub fn name(
        &mut self,
        mut frames: Batch,
        recording: &Recording,
        owner: &Owner,
    ) -> Option<String> {
        let refreshed = self.refresh(owner);
        let awaited = mem::take(&mut self.awaited);
        let (new_frames, had_overflowed) = (frames.len(), self.has_overflowed);
        if !matches!(refreshed, Ok(false)) {
            frames.append(&mut self.unnamed);
        }
        for (index, (id, offset)) in frames.into_iter().enumerate() {
            let address = offset.wrapping_add(self.jit.base);
            if let Some(mut found) = self.map.as_ref().and_then(|map| map.resolve(address)) {
                found.function_start = found.function_start.wrapping_sub(self.jit.base);
                recording.set_symbol(id, to_symbol(found));
                continue;
            }
            if self.unnamed.len() < MAX_UNNAMED {
                self.unnamed.push((id, offset));
            } else {
                self.has_overflowed = true;
            }
            match self.map {
                _ if index >= new_frames => {}
                Some(_) => self.awaited.push(id),
                None => recording.set_symbol(id, Symbol::default()),
            }
        }
        give_up_on(awaited, recording);
        let path = self.jit.path.display();
        if self.has_overflowed && !had_overflowed {
            return Some(format!(
                "{MAX_UNNAMED} frames of JIT code wait for {path}, and further ones keep their addresses; have the runtime write it sooner"
            ));
        }
        let error = refreshed.err()?;
        (!mem::replace(&mut self.has_failed, true)).then(|| format!("cannot use {path}: {error}"))
    }

    pub fn stop_waiting(&mut self, recording: &Recording) {
        give_up_on(mem::take(&mut self.awaited), recording);
    }

    fn refresh(&mut self, owner: &Owner) -> anyhow::Result<bool> {
        let map = match &mut self.map {
            Some(map) => map,
            None => match self.jit.open_map(owner) {
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
                file => self.map.insert(PerfMap::new(file?)),
            },
        };
        Ok(map.refresh()?)
    }
}

fn give_up_on(frames: Vec<FrameId>, recording: &Recording) {
    for id in frames
        .into_iter()
        .filter(|&id| recording.symbol(id).is_none())
    {
        recording.set_symbol(id, Symbol::default());
    }
}

#[cfg(test)]
mod limits {
    use super::*;

    #[test]
    fn too_many_frames_without_a_map_are_told_of_once() {
        let recording = Recording::new(Default::default(), 1 << 20);
        let (root, path, uid, base) = (None, "/tmp/perf-1.map".into(), None, 0);
        let mut names = JitNames::new(Jit {
            root,
            path,
            uid,
            base,
        });
        let mut name =
            |count| names.name(vec![(FrameId(1), 0); count], &recording, &Owner::Current);
        assert_eq!(name(MAX_UNNAMED), None);
        assert!(name(1).unwrap().contains("keep their addresses"));
        assert_eq!((name(1), names.unnamed.len()), (None, MAX_UNNAMED));
    }
}

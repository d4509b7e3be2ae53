//! Tasks outside the session, of which the probes report only ids and names.

use std::borrow::Cow;

use zerocopy::{FromBytes, Immutable, KnownLayout};

/// A task outside the session. Its ids are 0 when it is outside tracyd's pid namespace too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, FromBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Foreign {
    pub pid: u32,
    pub tid: u32,
    name: [u8; 16],
    process_name: [u8; 16],
}

impl Foreign {
    pub fn name(&self) -> Cow<'_, str> {
        task_name(&self.name)
    }

    pub fn process_name(&self) -> Cow<'_, str> {
        task_name(&self.process_name)
    }
}

pub(crate) fn task_name(name: &[u8]) -> Cow<'_, str> {
    String::from_utf8_lossy(name.split(|&byte| byte == 0).next().unwrap_or_default())
}

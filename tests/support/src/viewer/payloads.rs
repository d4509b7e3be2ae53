//! Strings, stacks and other payloads, which arrive before the event that they belong to.

use super::model::{LocationIndex, Stack};
use super::rejection::{Checked, Rejection};

/// The viewer keeps C strings, so it shows nothing past a NUL.
pub fn text(bytes: &[u8]) -> String {
    let shown = bytes.split(|&byte| byte == 0).next().unwrap_or_default();
    String::from_utf8_lossy(shown).into_owned()
}

/// Holds at most one waiting payload of each kind.
pub struct Slots {
    pub single: Slot<String>,
    pub second: Slot<String>,
    pub location: Slot<LocationIndex>,
    pub stack: Slot<Stack>,
    pub serial_stack: Slot<Stack>,
    pub pool: Slot<u64>,
    pub image: Slot<Vec<u8>>,
}

impl Slots {
    pub fn new() -> Self {
        Self {
            single: Slot::new("string"),
            second: Slot::new("second string"),
            location: Slot::new("source location"),
            stack: Slot::new("stack"),
            serial_stack: Slot::new("serial stack"),
            pool: Slot::new("pool name"),
            image: Slot::new("image"),
        }
    }

    pub fn waiting_for(&self) -> Option<String> {
        let full = [
            self.single.held(),
            self.second.held(),
            self.location.held(),
            self.stack.held(),
            self.image.held(),
        ];
        let name = full.into_iter().flatten().next()?;
        Some(format!("the event that takes a {name}"))
    }
}

/// Holds one payload until its event takes it.
pub struct Slot<T> {
    name: &'static str,
    pub value: Option<T>,
}

impl<T> Slot<T> {
    fn new(name: &'static str) -> Self {
        Self { name, value: None }
    }

    pub fn held(&self) -> Option<&'static str> {
        self.value.as_ref().map(|_| self.name)
    }

    pub fn take(&mut self) -> Checked<T> {
        let missing = || Rejection(format!("no {} precedes the event", self.name));
        self.value.take().ok_or_else(missing)
    }

    pub fn fill(&mut self, value: T) -> Checked {
        let unused = self.value.replace(value);
        require!(unused.is_none(), "a {} was never used", self.name);
        Ok(())
    }
}

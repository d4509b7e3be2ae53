//! What a stack may be weighed by.

use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};

/// The measure by which a report, a comparison or an export weighs stacks.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Weight {
    #[default]
    Cpu,
    /// The time spent blocked.
    OffCpu,
    /// The anonymous and shared memory that the code touched first.
    Growth(MemoryView),
    /// The memory that the code allocated.
    Heap(MemoryView),
    /// The occurrences of the perf event of this name.
    Event(String),
}

/// Which of a call path's memory counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum MemoryView {
    /// What it holds at the end of its process, or of the time range.
    End,
    /// What it holds when its process holds most.
    Peak,
    /// The greater of those two, unless it has given back all its memory again and again. A program's
    /// cleanup before its exit so hides nothing, and a path that only churns is not blamed.
    Kept,
    /// All that it has taken, whether or not it has given that back.
    Total,
}

/// The unit of a [`Weight`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Unit {
    Nanoseconds,
    Bytes,
    Events,
}

impl Weight {
    pub fn unit(&self) -> Unit {
        match self {
            Self::Cpu | Self::OffCpu => Unit::Nanoseconds,
            Self::Growth(_) | Self::Heap(_) => Unit::Bytes,
            Self::Event(_) => Unit::Events,
        }
    }

    pub fn is_time(&self) -> bool {
        self.unit() == Unit::Nanoseconds
    }

    pub(crate) fn view(&self) -> Option<MemoryView> {
        match *self {
            Self::Growth(view) | Self::Heap(view) => Some(view),
            _ => None,
        }
    }

    /// Whether it is an amount at one moment, which does not grow with the work that was done.
    pub(crate) fn is_held(&self) -> bool {
        self.view().is_some_and(|it| it != MemoryView::Total)
    }

    /// A word for it that other tools take as an identifier.
    pub(crate) fn key(&self) -> &str {
        match self {
            Self::Cpu => "cpu",
            Self::OffCpu => "blocked",
            Self::Growth(_) => "growth",
            Self::Heap(_) => "heap",
            Self::Event(name) => name,
        }
    }

    /// Says what is measured, as a heading.
    pub(crate) fn title(&self) -> String {
        let (what, view) = match self {
            Self::Cpu => return "CPU time".into(),
            Self::OffCpu => return "Blocked time".into(),
            Self::Event(name) => return name.clone(),
            Self::Growth(view) => ("Growth", view),
            Self::Heap(view) => ("Heap", view),
        };
        match view {
            MemoryView::End => format!("{what} held at the end"),
            MemoryView::Peak => format!("{what} held at the peak"),
            MemoryView::Kept => what.into(),
            MemoryView::Total => format!("{what} allocated in all"),
        }
    }
}

/// Its keys stand among those of the filter or the table that it belongs to.
impl Serialize for Weight {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("off_cpu", &(*self == Self::OffCpu))?;
        map.serialize_entry("weight", self.key())?;
        map.serialize_entry("unit", &self.unit())?;
        map.serialize_entry("view", &self.view())?;
        map.end()
    }
}

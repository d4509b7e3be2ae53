//! What is probed in each file, and what a hit there means.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use tracyd_broker::UprobeSite;
use tracyd_recording::Location;
use tracyd_symbolize::{Exit, FileOffset, LandingKind, ModuleOffset, Owner, Site};

use crate::process::mapped_file::FileVersion;

/// The probes of one file.
pub struct Plan {
    pub file: Arc<File>,
    /// The file as it was when the plan was made. The probes fit no other content.
    version: FileVersion,
    pub path: String,
    /// Whether the file may stay open while no program maps it.
    pub is_on_lasting_mount: bool,
    /// They are sorted by offset, and at one offset by their roles' turns.
    probes: Vec<Probe>,
}

/// A probed instruction, and one meaning of it.
#[derive(Clone)]
pub struct Probe {
    pub site: Site,
    pub semaphore: Option<FileOffset>,
    pub role: Role,
    pub subject: Arc<Subject>,
}

/// What a hit of a probe means.
#[derive(Clone)]
pub enum Role {
    /// A frame ends. Of several sources in one program only one counts.
    Frame {
        source: Arc<str>,
        is_default: bool,
    },
    /// A function begins. If it `repeats`, a second hit at the same depth is the same call.
    Entry {
        location: Arc<Location>,
        repeats: bool,
        /// The function that this one was split from, whose own calls of it are no new calls.
        owner: Arc<Owner>,
    },
    /// A function may end.
    Exit(Arc<Exit>),
    /// The first of a pair of USDT probes.
    Start,
    Done,
    /// An exception, a panic or a `longjmp` has left some calls.
    Landing(LandingKind),
    /// The program has a new Vulkan device, and so perhaps a new present function.
    VulkanDevice,
}

/// A function or a pair of USDT probes. Its probes are let go together.
pub struct Subject {
    pub id: u64,
    pub location: Location,
    /// Whether its calls run on goroutines.
    pub is_go: bool,
    is_let_go: AtomicBool,
}

impl Subject {
    pub fn new(location: Location, is_go: bool) -> Arc<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Arc::new(Self {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            location,
            is_go,
            is_let_go: AtomicBool::new(false),
        })
    }

    /// A subject that has no place in the source.
    pub fn named(name: &str, is_go: bool) -> Arc<Self> {
        let location = Location {
            name: "".into(),
            function: name.into(),
            file: "".into(),
            line: 0,
            color: 0,
        };
        Self::new(location, is_go)
    }

    pub fn name(&self) -> &str {
        self.location.zone_name()
    }

    pub fn is_let_go(&self) -> bool {
        self.is_let_go.load(Ordering::Relaxed)
    }

    pub fn set_let_go(&self, is_let_go: bool) {
        self.is_let_go.store(is_let_go, Ordering::Relaxed);
    }
}

impl Role {
    /// Whether it begins or ends a zone.
    pub fn is_of_zone(&self) -> bool {
        matches!(
            self,
            Self::Entry { .. } | Self::Exit(_) | Self::Start | Self::Done
        )
    }

    /// Whether it serves the frames that nobody asked for.
    pub fn is_of_default_frames(&self) -> bool {
        matches!(
            self,
            Self::Frame {
                is_default: true,
                ..
            } | Self::VulkanDevice
        )
    }

    /// Whether the user has named its subject.
    pub fn is_named(&self) -> bool {
        !self.is_of_default_frames() && !matches!(self, Self::Landing(_))
    }

    pub fn begins_zone(&self) -> bool {
        matches!(self, Self::Entry { .. } | Self::Start)
    }

    /// One instruction may be a whole function, which must begin before it ends.
    fn turn(&self) -> u8 {
        match self {
            Self::Landing(_) | Self::Frame { .. } | Self::VulkanDevice | Self::Done => 0,
            Self::Entry { .. } | Self::Start => 1,
            Self::Exit(_) => 2,
        }
    }
}

impl Probe {
    pub fn new(site: Site, role: Role, subject: &Arc<Subject>) -> Self {
        Self {
            site,
            semaphore: None,
            role,
            subject: subject.clone(),
        }
    }

    pub fn uprobe_site(&self) -> UprobeSite {
        UprobeSite(self.site.file_offset.0, self.semaphore.map_or(0, |it| it.0))
    }
}

impl Plan {
    pub fn new(
        file: Arc<File>,
        version: FileVersion,
        path: String,
        is_on_lasting_mount: bool,
        mut probes: Vec<Probe>,
    ) -> Self {
        probes.sort_by_key(|probe| (probe.site.offset, probe.role.turn()));
        Self {
            file,
            version,
            path,
            is_on_lasting_mount,
            probes,
        }
    }

    pub fn probes(&self) -> &[Probe] {
        &self.probes
    }

    pub fn probes_at(&self, offset: ModuleOffset) -> &[Probe] {
        let from = &self.probes[self.probes.partition_point(|it| it.site.offset < offset)..];
        &from[..from.partition_point(|it| it.site.offset == offset)]
    }

    /// The subjects that give zones, each once.
    pub fn zone_subjects(&self) -> Vec<&Arc<Subject>> {
        let begins = self.probes.iter().filter(|it| it.role.begins_zone());
        let mut subjects = Vec::from_iter(begins.map(|it| &it.subject));
        subjects.sort_by_key(|it| it.id);
        subjects.dedup_by_key(|it| it.id);
        subjects
    }

    /// Whether the file still has the content for which the plan was made.
    pub fn is_current(&self) -> bool {
        FileVersion::of(&self.file).is_ok_and(|now| now == self.version)
    }
}

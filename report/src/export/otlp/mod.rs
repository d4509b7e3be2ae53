//! OpenTelemetry's `ExportProfilesServiceRequest`, as of version 1.11 of its protocol, where profiles are
//! `v1development`. The field numbers are those of its `profiles.proto`.

mod dictionary;
mod request;
mod windows;

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::ops::Range;

use tracyd_recording::{Hold, ProcessId, Recording, StackId, ThreadId, Time};

use self::request::Request;
pub use self::windows::OtlpWindows;
use crate::processes::process_of;
use crate::{ClientPool, Scope, Weight, add};

/// What a profile measures, and in which unit.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct SampleType(String, &'static str);

impl SampleType {
    fn of(weight: &Weight) -> Self {
        let (name, unit) = match weight {
            Weight::Cpu => ("cpu", "nanoseconds"),
            Weight::OffCpu => ("off_cpu", "nanoseconds"),
            Weight::Event(name) => (&**name, "count"),
            // pprof's heap profiles have these names, and so backends know them.
            _ if weight.is_held() => ("inuse_space", "bytes"),
            _ => ("alloc_space", "bytes"),
        };
        Self(name.into(), unit)
    }
}

type CallPath = (ThreadId, Option<StackId>, Option<ClientPool>);

/// The profiles of one span of time.
pub struct OtlpWindow {
    pub span: Range<Time>,
    /// So many events had left the session's buffer before they were read.
    pub missed_events: u64,
    profiles: BTreeMap<(Option<ProcessId>, SampleType), BTreeMap<CallPath, u64>>,
    hold: Hold,
}

impl OtlpWindow {
    /// Makes one window of the whole scope, by its weight.
    pub(super) fn of(scope: &Scope) -> Self {
        let span = scope.where_all_is_held().covered();
        let kind = SampleType::of(&scope.filter.weight);
        let mut window = Self::new(scope.recording, span.start..span.end);
        for it in scope.stacks_of_first_pool() {
            window.add(
                scope.recording,
                &kind,
                (it.thread, it.stack, it.pool),
                it.weight,
            );
        }
        window
    }

    fn new(recording: &Recording, span: Range<Time>) -> Self {
        Self {
            span,
            missed_events: 0,
            profiles: BTreeMap::new(),
            hold: recording.empty_hold(),
        }
    }

    fn add(
        &mut self,
        recording: &Recording,
        kind: &SampleType,
        path @ (thread, stack, _): CallPath,
        value: u64,
    ) {
        let profile = self
            .profiles
            .entry((process_of(recording, thread), kind.clone()))
            .or_default();
        let total = profile.entry(path).or_insert_with(|| {
            self.hold.add(thread);
            stack.inspect(|&it| self.hold.add(it));
            0
        });
        add(total, value);
    }

    /// Whether every frame has its final name.
    pub fn has_names(&self, recording: &Recording) -> bool {
        let mut stacks = self
            .profiles
            .values()
            .flat_map(BTreeMap::keys)
            .filter_map(|path| recording.stack(path.1?));
        stacks.all(|stack| {
            stack
                .frames
                .iter()
                .all(|&it| recording.has_final_symbol(it))
        })
    }

    /// Passes on each request with the number of its profiles. A request ends once it has nearly `max_bytes`, and
    /// `attributes` are those of every resource.
    pub fn encode(
        &self,
        recording: &Recording,
        start_unix_ns: u64,
        attributes: &[(String, String)],
        max_bytes: usize,
        mut emit: impl FnMut(Vec<u8>, u32),
    ) {
        let new_request = || {
            Request::new(
                recording,
                start_unix_ns,
                self.span.end.saturating_sub(self.span.start),
                attributes,
            )
        };
        let mut request = new_request();
        for ((process, kind), samples) in &self.profiles {
            for (&path, &value) in samples {
                if !request.try_add(*process, kind, path, value, max_bytes) {
                    let (bytes, profiles) = std::mem::replace(&mut request, new_request()).finish();
                    emit(bytes, profiles);
                    request.try_add(*process, kind, path, value, usize::MAX);
                }
            }
        }
        if let (bytes, profiles @ 1..) = request.finish() {
            emit(bytes, profiles);
        }
    }

    pub(super) fn write(&self, recording: &Recording, out: &mut dyn Write) -> io::Result<()> {
        let (info, mut message) = (recording.info(), Vec::new());
        let start_unix_ns = info
            .start_unix_ns
            .saturating_add(self.span.start.saturating_sub(info.start));
        self.encode(recording, start_unix_ns, &[], usize::MAX, |bytes, _| {
            message = bytes
        });
        out.write_all(&message)
    }
}

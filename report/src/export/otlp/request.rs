//! One request, with a resource for each process and in it a profile for each type of sample.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};

use tracyd_recording::{ProcessId, Recording};

use super::dictionary::{Dictionary, number_value, text_value};
use super::{CallPath, SampleType};
use crate::export::protobuf::{Message, message};
use crate::names::{UNKNOWN, thread_name};
use crate::{Label, Weight};

/// The lengths and the fixed fields around a resource and around a profile take no more than this.
const FRAMING_BYTES: usize = 96;

/// A request that is being filled.
pub(super) struct Request<'a> {
    recording: &'a Recording,
    start_unix_ns: u64,
    duration_ns: u64,
    attributes: &'a [(String, String)],
    dictionary: Dictionary<'a>,
    /// The size of the part of the dictionary that the samples use, and of all else.
    dictionary_bytes: usize,
    bytes: usize,
    /// Each `Resource`, with its profiles.
    resources: BTreeMap<Option<ProcessId>, (Message, BTreeMap<SampleType, Message>)>,
}

impl<'a> Request<'a> {
    pub fn new(
        recording: &'a Recording,
        start_unix_ns: u64,
        duration_ns: u64,
        attributes: &'a [(String, String)],
    ) -> Self {
        Self {
            recording,
            start_unix_ns,
            duration_ns,
            attributes,
            dictionary: Dictionary::new(recording),
            dictionary_bytes: 0,
            bytes: FRAMING_BYTES,
            resources: BTreeMap::new(),
        }
    }

    /// Adds a sample, unless the request has others and would get too large. It must then be finished.
    pub fn try_add(
        &mut self,
        process: Option<ProcessId>,
        kind: &SampleType,
        (thread, stack, pool): CallPath,
        value: u64,
        max_bytes: usize,
    ) -> bool {
        let tid = self.recording.thread(thread).map_or(0, |it| it.tid);
        let attributes = [
            self.dictionary.attribute("thread.id", number_value(tid)),
            self.dictionary.attribute(
                "thread.name",
                text_value(&thread_name(self.recording, thread)),
            ),
        ];
        let sample = message()
            .number(1, self.dictionary.stack(stack, pool))
            .packed(2, &attributes)
            .packed(4, &[value.min(i64::MAX as u64)]);
        let sample = message().message(2, sample);
        let known = self.resources.get(&process);
        let (has_resource, has_profile) = (
            known.is_some(),
            known.is_some_and(|it| it.1.contains_key(kind)),
        );
        let resource = (!has_resource).then(|| self.resource(process));
        let profile = (!has_profile).then(|| self.profile(kind));
        let bytes = self.bytes
            + sample.0.len()
            + resource
                .iter()
                .chain(&profile)
                .map(|it| it.0.len() + FRAMING_BYTES)
                .sum::<usize>();
        if bytes + self.dictionary.encoded.0.len() > max_bytes && !self.resources.is_empty() {
            return false;
        }
        (self.bytes, self.dictionary_bytes) = (bytes, self.dictionary.encoded.0.len());
        let (_, profiles) = self
            .resources
            .entry(process)
            .or_insert_with(|| (resource.unwrap_or_default(), BTreeMap::new()));
        profiles
            .entry(kind.clone())
            .or_insert_with(|| profile.unwrap_or_default())
            .0
            .extend(sample.0);
        true
    }

    /// Also returns the number of its profiles.
    pub fn finish(mut self) -> (Vec<u8>, u32) {
        let (mut request, mut count) = (message(), 0);
        for (resource, profiles) in self.resources.into_values() {
            count += profiles.len() as u32;
            let scope = message().message(
                1,
                message()
                    .text(1, "tracyd")
                    .text(2, env!("CARGO_PKG_VERSION")),
            );
            let scope = profiles
                .into_values()
                .fold(scope, |scope, profile| scope.message(2, profile));
            request = request.message(1, message().message(1, resource).message(2, scope));
        }
        self.dictionary.encoded.0.truncate(self.dictionary_bytes);
        (request.message(2, self.dictionary.encoded).0, count)
    }

    fn resource(&self, id: Option<ProcessId>) -> Message {
        let process = id
            .and_then(|id| self.recording.process(id))
            .unwrap_or_default();
        let label = |label: Label| label.of(self.recording, &process);
        let program = label(Label::Program)
            .filter(|it| !it.is_empty())
            .unwrap_or(UNKNOWN.into());
        let service =
            label(Label::Unit).and_then(|it| Some(it.strip_suffix(".service")?.to_owned()));
        let own = [
            ("service.name", service.or(Some(program.clone()))),
            ("host.name", label(Label::Host)),
            ("process.executable.name", Some(program)),
            ("process.linux.cgroup", label(Label::Cgroup)),
            ("container.id", label(Label::Container)),
            ("k8s.pod.uid", label(Label::Pod)),
        ];
        let mut values = BTreeMap::from_iter(
            own.into_iter()
                .filter_map(|(key, value)| Some((key, text_value(&value?)))),
        );
        values.extend((process.pid != 0).then(|| ("process.pid", number_value(process.pid))));
        values.extend(
            self.attributes
                .iter()
                .map(|(key, value)| (&**key, text_value(value))),
        );
        values
            .into_iter()
            .fold(message(), |resource, (key, value)| {
                resource.message(1, message().text(1, key).message(2, value))
            })
    }

    fn profile(&mut self, kind @ SampleType(name, unit): &SampleType) -> Message {
        let (name, unit) = (self.dictionary.string(name), self.dictionary.string(unit));
        let value_type = || message().number(1, name).number(2, unit);
        // A backend can tell by the id that it has got a profile twice.
        let id = [0, 1].map(|half| RandomState::new().hash_one(half).to_le_bytes());
        let period = if *kind == SampleType::of(&Weight::Cpu) {
            self.recording.info().sampling_period_ns
        } else {
            1
        };
        message()
            .message(1, value_type())
            .fixed(3, self.start_unix_ns)
            .number(4, self.duration_ns)
            .message(5, value_type())
            .number(6, period)
            .bytes(7, id.as_flattened())
    }
}

//! Joins several recordings into one file, on one timeline. Only their dictionaries are held in memory.

mod copier;
mod kernel;
mod lanes;

use std::fs::File;

use self::copier::{Copier, SharedModules};
use self::kernel::{KernelLane, KernelReader};
use self::lanes::LaneCopier;
use crate::file::UNLIMITED_SIZE;
use crate::{Arch, Cpu, Error, Recording, Sampled, SessionInfo, Time};

const BUFFER_BYTES: u64 = 4 << 20;
/// Readers expect the chunks of all lanes to take turns within about this time.
const CHUNK_TIME: Time = 1_000_000_000;
/// A title names so many of the recordings or their hosts.
const MAX_NAMED: usize = 3;

/// One recording, and its place on the timeline.
pub struct JoinInput<'a> {
    pub recording: &'a Recording,
    /// When it starts, in nanoseconds since 1970.
    pub start_unix_ns: u64,
    /// Tells the reader how it was placed.
    pub note: String,
}

/// Replaces the content of `file` with all the events of the inputs, of which there is at least one.
pub fn join(inputs: &[JoinInput], file: File) -> Result<(), Error> {
    let (info, first_cpus) = describe(inputs);
    let target = Recording::new(info, BUFFER_BYTES);
    target.stream_to(file, UNLIMITED_SIZE)?;
    let modules = SharedModules::default();
    let mut sources = Vec::from_iter(inputs.iter().zip(first_cpus).map(|(input, first_cpu)| {
        let copier = Copier::new(input, &target, first_cpu, &modules);
        target.note(copier.start(), &input.note);
        (
            KernelReader::new(input.recording),
            LaneCopier::new(input.recording),
            copier,
        )
    }));
    let mut kernel = KernelLane::new(&target);
    // Each round copies the next second in which any input has events.
    while let Some(start) = sources
        .iter_mut()
        .flat_map(|(reader, lanes, copier)| [reader.next_time(copier), lanes.next_time(copier)])
        .flatten()
        .min()
    {
        let end = start.saturating_add(CHUNK_TIME);
        loop {
            let due = sources.iter_mut().filter_map(|(reader, _, copier)| {
                Some((
                    reader.next_time(copier).filter(|&it| it <= end)?,
                    reader,
                    copier,
                ))
            });
            let Some((_, reader, copier)) = due.min_by_key(|it| it.0) else {
                break;
            };
            reader.copy_next(copier, &mut kernel);
        }
        kernel.lane.end_chunk(0);
        for (_, lanes, copier) in &mut sources {
            lanes.copy_until(end, copier);
        }
        target.wait_for_writer();
    }
    for (_, _, copier) in &mut sources {
        copier.copy_other_crashes(&mut kernel.lane);
        target.advance_to(copier.end());
    }
    drop(kernel);
    target.finish()
}

/// Also returns the number that each input's CPU 0 gets.
fn describe(inputs: &[JoinInput]) -> (SessionInfo, Vec<u16>) {
    let infos = || inputs.iter().map(|it| it.recording.info());
    let first = inputs[0].recording.info();
    let start_unix_ns = inputs.iter().map(|it| it.start_unix_ns).min().unwrap_or(0);
    // A client's events may lie before the start.
    let lead = |it: &JoinInput| {
        let info = it.recording.info();
        info.start
            .saturating_sub(info.origin)
            .saturating_sub(it.start_unix_ns - start_unix_ns)
    };
    let (mut cpus, mut first_cpus) = (Vec::<Cpu>::new(), Vec::new());
    for info in infos() {
        let next = |number: fn(&Cpu) -> u32| {
            cpus.iter()
                .map(|it| number(it).saturating_add(1))
                .max()
                .unwrap_or(0)
        };
        let (id, package) = (next(|it| it.id), next(|it| it.package));
        first_cpus.push(id.try_into().unwrap_or(u16::MAX));
        cpus.extend(info.cpus.iter().map(|it| Cpu {
            id: id.saturating_add(it.id),
            package: package.saturating_add(it.package),
            ..*it
        }));
    }
    let info = SessionInfo {
        name: list(infos().map(|it| &*it.name)),
        pid: 0,
        origin: CHUNK_TIME,
        start: CHUNK_TIME.saturating_add(inputs.iter().map(lead).max().unwrap_or(0)),
        start_unix_ns,
        clock_error_ns: infos().try_fold(0, |most, it| Some(it.clock_error_ns?.max(most))),
        sampling_period_ns: infos()
            .map(|it| it.sampling_period_ns)
            .filter(|&it| it > 0)
            .min()
            .unwrap_or(0),
        host: match infos().all(|it| it.host_name() == first.host_name()) {
            true => first.host.clone(),
            false => format!(
                "Hosts: {}\n",
                list(infos().filter_map(SessionInfo::host_name))
            ),
        },
        arch: if infos().all(|it| it.arch == first.arch) {
            first.arch
        } else {
            Arch::Other
        },
        cpus,
        sampled: Sampled {
            growth: infos().any(|it| it.sampled.growth),
            heap: infos().any(|it| it.sampled.heap),
            events: distinct(infos().flat_map(|it| &it.sampled.events).cloned()),
            without_switches: infos().all(|it| it.sampled.without_switches),
        },
    };
    (info, first_cpus)
}

fn distinct<T: PartialEq>(items: impl Iterator<Item = T>) -> Vec<T> {
    items.fold(Vec::new(), |mut kept, item| {
        if !kept.contains(&item) {
            kept.push(item);
        }
        kept
    })
}

fn list<'a>(names: impl Iterator<Item = &'a str>) -> String {
    let names = distinct(names);
    match names.len().saturating_sub(MAX_NAMED) {
        0 => names.join(", "),
        more => format!("{} and {more} more", names[..MAX_NAMED].join(", ")),
    }
}

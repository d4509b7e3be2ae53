//! The records of [`tracyd_sys::perf::Inherited`] events, as perf_event_open(2) lays them out.

use perf_event_open_sys::bindings::{
    PERF_CONTEXT_MAX, PERF_RECORD_EXIT, PERF_RECORD_FORK, PERF_RECORD_LOST,
    PERF_RECORD_MISC_CPUMODE_MASK, PERF_RECORD_MISC_KERNEL, PERF_RECORD_MISC_SWITCH_OUT,
    PERF_RECORD_MISC_SWITCH_OUT_PREEMPT, PERF_RECORD_SAMPLE, PERF_RECORD_SWITCH,
    PERF_SAMPLE_REGS_ABI_32, PERF_SAMPLE_REGS_ABI_NONE,
};
use tracyd_ebpf::{PERF_REGISTERS, RegisterWords, StackCopy, TaskKey};
use tracyd_recording::Time;
use tracyd_sys::perf::{self, Header};
use zerocopy::FromBytes;

use crate::input::sideband::{self, Sideband};

/// A record of the perf-only mode.
pub struct PerfRecord {
    pub(super) cpu: u16,
    /// The id of the thread that was running.
    pub(super) tid: u32,
    pub(super) event_id: u64,
    pub(super) event: PerfEvent,
}

impl PerfRecord {
    /// The thread whose stack this record has, if it is a sample.
    pub(super) fn sampled_task(&self) -> Option<TaskKey> {
        TaskKey::new(self.tid.into()).filter(|_| matches!(self.event, PerfEvent::Sample(_)))
    }
}

/// The kind of a [`PerfRecord`], with the data of that kind.
pub(super) enum PerfEvent {
    Sample(Box<Sample>),
    SwitchIn,
    SwitchOut { is_preempted: bool },
    Start(ForkRecord),
    Exit(ForkRecord),
    Sideband(Sideband),
}

/// The body of a `PERF_RECORD_FORK` or a `PERF_RECORD_EXIT`.
#[derive(FromBytes)]
#[repr(C)]
pub(super) struct ForkRecord {
    pub pid: u32,
    pub parent_pid: u32,
    pub tid: u32,
    pub parent_tid: u32,
}

/// A timer's sample, with the registers and the stack that perf copied.
#[derive(Default)]
pub(super) struct Sample {
    /// The period of the timer that took the sample.
    pub period_ns: u64,
    pub in_kernel: bool,
    /// The addresses of the kernel's frames.
    pub kernel: Vec<u64>,
    registers: Option<RegisterWords>,
    is_32_bit: bool,
    stack: Vec<u8>,
    is_cut: bool,
}

impl Sample {
    pub fn copy(&self) -> StackCopy<'_> {
        self.registers
            .as_ref()
            .map_or(StackCopy::NONE, |registers| {
                StackCopy::new(registers, &self.stack, self.is_cut, self.is_32_bit)
            })
    }
}

/// A sample begins with this, and every other record ends with it.
#[derive(FromBytes)]
#[repr(C)]
struct SampleId {
    pid: u32,
    tid: u32,
    time: Time,
    event_id: u64,
}

pub(super) fn parse(bytes: &[u8], cpu: u16) -> impl Iterator<Item = (Time, PerfRecord)> {
    perf::split(bytes).filter_map(move |(header, body)| {
        let (identity, event) = if header.kind == PERF_RECORD_SAMPLE {
            let (identity, body) = SampleId::read_from_prefix(body).ok()?;
            (
                identity,
                PerfEvent::Sample(parse_sample(&header, body)?.into()),
            )
        } else {
            let (body, identity) = SampleId::read_from_suffix(body).ok()?;
            (identity, parse_other(&header, body)?)
        };
        let record = PerfRecord {
            cpu,
            tid: identity.tid,
            event_id: identity.event_id,
            event,
        };
        Some((identity.time, record))
    })
}

/// Sums the losses that the kernel has reported among these records.
pub(super) fn reported_losses(bytes: &[u8]) -> u64 {
    let reports = perf::split(bytes).filter(|(header, _)| header.kind == PERF_RECORD_LOST);
    let counts = reports.filter_map(|(_, body)| <[u64; 2]>::read_from_prefix(body).ok());
    counts.map(|([_event, count], _)| count).sum()
}

fn parse_other(header: &Header, body: &[u8]) -> Option<PerfEvent> {
    let has = |flag: u32| u32::from(header.misc) & flag != 0;
    let fork = || Some(ForkRecord::read_from_prefix(body).ok()?.0);
    match header.kind {
        PERF_RECORD_SWITCH if has(PERF_RECORD_MISC_SWITCH_OUT) => Some(PerfEvent::SwitchOut {
            is_preempted: has(PERF_RECORD_MISC_SWITCH_OUT_PREEMPT),
        }),
        PERF_RECORD_SWITCH => Some(PerfEvent::SwitchIn),
        PERF_RECORD_FORK => fork().map(PerfEvent::Start),
        PERF_RECORD_EXIT => fork().map(PerfEvent::Exit),
        // These are counted apart.
        PERF_RECORD_LOST => None,
        _ => sideband::parse_one(header, body).map(PerfEvent::Sideband),
    }
}

fn parse_sample(header: &Header, mut body: &[u8]) -> Option<Sample> {
    let mode = u32::from(header.misc) & PERF_RECORD_MISC_CPUMODE_MASK;
    let mut sample = Sample {
        period_ns: take(&mut body)?,
        in_kernel: mode == PERF_RECORD_MISC_KERNEL,
        ..Sample::default()
    };
    for _ in 0..take(&mut body)? {
        let address: u64 = take(&mut body)?;
        (sample.kernel).extend((address < PERF_CONTEXT_MAX).then_some(address));
    }
    let abi: u64 = take(&mut body)?;
    if abi == u64::from(PERF_SAMPLE_REGS_ABI_NONE) {
        return Some(sample);
    }
    // The registers come in the order of perf's numbers for them.
    let (values, rest) = RegisterWords::read_from_prefix(body).ok()?;
    let place = |number| PERF_REGISTERS.iter().filter(|&&it| it < number).count();
    sample.registers = Some(PERF_REGISTERS.map(|number| values[place(number)]));
    sample.is_32_bit = abi == u64::from(PERF_SAMPLE_REGS_ABI_32);
    body = rest;
    if let room @ 1.. = take(&mut body)? {
        let (stack, mut rest) = body.split_at_checked(room as usize)?;
        let copied = take(&mut rest)?;
        (sample.stack, sample.is_cut) = (stack.get(..copied as usize)?.to_vec(), copied == room);
    }
    Some(sample)
}

fn take(bytes: &mut &[u8]) -> Option<u64> {
    let word;
    (word, *bytes) = u64::read_from_prefix(bytes).ok()?;
    Some(word)
}

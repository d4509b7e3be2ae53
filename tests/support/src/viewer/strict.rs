//! The strict viewer itself, which takes bytes and passes each item to the rules for its kind.

use tracyd_protocol::{
    Decoder, FrameReader, HandshakeStatus, Hello, Item, OnDemand, Query, Version, Welcome,
    WelcomeFlags,
};

use super::context::Context;
use super::model::Model;
use super::rejection::{Checked, Rejection};
use super::{gpu, locks, memory, scheduler, series, zones};

/// The credits of a viewer whose socket has the usual send buffer.
const DEFAULT_CREDITS: usize = 8192 - 4;
/// The welcome ends with the program's name and the host's description.
const WELCOME_STRING_SIZES: [usize; 2] = [64, 1024];

/// A viewer that checks every item of a stream, and builds a [`Model`] from it.
///
/// Send what [`take_output`](Self::take_output) gives and [`feed`](Self::feed) what arrives, in
/// turns, until [`is_done`](Self::is_done) or the end of the stream. Then call
/// [`finish`](Self::finish).
pub struct StrictViewer {
    pub(super) version: Version,
    credits: usize,
    keep_events: bool,
    handshake: Vec<u8>,
    frames: FrameReader,
    decoder: Decoder,
    output: Vec<u8>,
    /// `None` until the handshake has ended.
    checks: Option<Checks>,
    done: bool,
}

impl StrictViewer {
    pub fn new(protocol: u32) -> Self {
        let version = Version::from_number(protocol).expect("a supported protocol");
        Self {
            version,
            credits: DEFAULT_CREDITS,
            keep_events: true,
            handshake: Vec::new(),
            frames: FrameReader::new(),
            decoder: Decoder::new(version),
            output: Hello { protocol }.encode().into(),
            checks: None,
            done: false,
        }
    }

    /// For floods: checks and counts everything, but keeps no zone, sample, switch, plot point,
    /// allocation or lock event. Messages and frames are kept.
    pub fn counting(mut self) -> Self {
        self.keep_events = false;
        self
    }

    /// Limits the queries in flight, as a small send buffer does.
    pub fn credits(mut self, credits: usize) -> Self {
        self.credits = credits;
        self
    }

    pub fn take_output(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.output)
    }

    pub fn feed(&mut self, bytes: &[u8]) -> Checked {
        match self.checks {
            Some(_) => self.frames.feed(bytes),
            None => self.feed_handshake(bytes)?,
        }
        let Some(checks) = &mut self.checks else {
            return Ok(());
        };
        while !self.done {
            let frame = self.frames.next_frame();
            let Some(frame) = frame.map_err(|error| Rejection(error.to_string()))? else {
                break;
            };
            for item in self.decoder.items(frame) {
                let item = item.map_err(|error| Rejection(error.to_string()))?;
                checks
                    .check(item)
                    .map_err(|reason| Rejection(format!("{reason}, at {item:?}")))?;
            }
            // Like Tracy's viewer, this one sends queries and ends only after a frame.
            checks.cx.names.queries.flush(&mut self.output);
            if checks.waiting_for().is_none() {
                checks.series.require_names()?;
                self.output.extend(Query::Terminate.encode(self.version));
                self.done = true;
            }
        }
        Ok(())
    }

    /// Whether it has everything, and has asked to terminate.
    pub fn is_done(&self) -> bool {
        self.done
    }

    /// What has arrived so far, once the handshake is over.
    pub fn model(&self) -> Option<&Model> {
        self.checks.as_ref().map(|checks| &checks.cx.model)
    }

    /// Ends the stream, which is a rejection unless the viewer is done.
    pub fn finish(self) -> Checked<Model> {
        let checks = self.checks.ok_or("the stream ended in the handshake")?;
        match checks.waiting_for() {
            None => Ok(checks.cx.model),
            Some(what) => Err(Rejection(format!("the viewer still waits for {what}"))),
        }
    }

    fn feed_handshake(&mut self, bytes: &[u8]) -> Checked {
        self.handshake.extend(bytes);
        let Some((&status, rest)) = self.handshake.split_first() else {
            return Ok(());
        };
        let status = HandshakeStatus::decode(status).ok_or("the handshake's status is unknown")?;
        require!(status == HandshakeStatus::Welcome, "refused: {status:?}");

        let Some((raw, mut rest)) = rest.split_at_checked(Welcome::size(self.version)) else {
            return Ok(());
        };
        let welcome = Welcome::decode(self.version, raw).expect("the size was checked");
        let mut on_demand = None;
        if welcome.flags.contains(WelcomeFlags::ON_DEMAND) {
            on_demand = OnDemand::decode(rest);
            match rest.get(OnDemand::SIZE..) {
                Some(frames) => rest = frames,
                None => return Ok(()),
            }
        }

        let [name_size, host_size] = WELCOME_STRING_SIZES;
        let (name, host) = raw[raw.len() - name_size - host_size..].split_at(name_size);
        require!(
            name.contains(&0) && host.contains(&0),
            "a string in the welcome has no NUL"
        );
        let scale = welcome.timer_mul;
        require!(scale.is_normal() && scale > 0.0, "a tick lasts {scale} ns");

        let model = Model {
            protocol: self.version.number(),
            welcome,
            on_demand,
            ..Model::default()
        };
        let cx = Context::new(model, self.version, self.credits, self.keep_events);
        self.checks = Some(Checks::new(cx)?);
        self.frames.feed(rest);
        Ok(())
    }
}

/// The rules, each family with its own state.
struct Checks {
    cx: Context,
    zones: zones::Zones,
    series: series::Series,
    locks: locks::Locks,
    memory: memory::Memory,
    gpu: gpu::Gpu,
    scheduler: scheduler::Scheduler,
    terminated: bool,
    crashed: bool,
}

impl Checks {
    fn new(mut cx: Context) -> Checked<Self> {
        Ok(Self {
            series: series::Series::new(&mut cx)?,
            cx,
            zones: Default::default(),
            locks: Default::default(),
            memory: Default::default(),
            gpu: Default::default(),
            scheduler: Default::default(),
            terminated: false,
            crashed: false,
        })
    }

    #[rustfmt::skip]
    fn check(&mut self, item: Item) -> Checked {
        use Item::*;
        let cx = &mut self.cx;
        match item {
            KeepAlive => Ok(()),
            Terminate => { self.terminated = true; Ok(()) }
            Crash => { self.crashed = true; Ok(()) }

            ThreadContext { .. } | SingleString(_) | SecondString(_) | SourceLocationPayload { .. }
            | CallstackPayload(_) | CallstackAllocPayload(_) | MemNamePayload { .. }
            | FrameImageData(_) | Callstack | CallstackAlloc | CallstackSerial => cx.payload(item),

            ZoneBegin { .. } | ZoneBeginAlloc { .. } | ZoneEnd { .. } | ZoneValidation { .. }
            | ZoneText | ZoneName | ZoneColor { .. } | ZoneValue { .. } | Message { .. }
            | AppInfo { .. } | CrashReport { .. } | FiberEnter { .. } | FiberLeave { .. }
            | ThreadGroupHint { .. } => self.zones.check(cx, item),

            FrameMark { .. } | FrameVsync { .. } | FrameImage { .. } | Plot { .. }
            | PlotConfig { .. } | SysTime { .. } | SysPower { .. } | SectionEnter { .. }
            | SectionLeave { .. } | SectionSetup { .. } | ParamSetup { .. } => self.series.check(cx, item),

            LockAnnounce { .. } | LockTerminate { .. } | LockWait { .. } | LockObtain { .. }
            | LockRelease { .. } | LockSharedRelease { .. } | LockMark { .. }
            | LockName { .. } => self.locks.check(cx, item),

            MemAlloc { .. } | MemFree { .. } | MemDiscard { .. } => self.memory.check(cx, item),

            GpuNewContext { .. } | GpuZoneBegin { .. } | GpuZoneEnd { .. } | GpuTime { .. }
            | GpuCalibration { .. } | GpuTimeSync { .. } | GpuContextName { .. }
            | GpuAnnotationName { .. } | GpuZoneAnnotation { .. } => self.gpu.check(cx, item),

            CallstackSample { .. } | ContextSwitch { .. } | ThreadWakeup { .. } | TidToPid { .. }
            | HwSample { .. } | CpuTopology { .. } => self.scheduler.check(cx, item),

            String { .. } | SourceLocation { .. } | CallstackFrameSize { .. } | CallstackFrame { .. }
            | SymbolInformation { .. } | SymbolCode { .. } | SourceCode { .. } | AckNoop
            | AckSourceCodeNotAvailable { .. } | AckSymbolCodeNotAvailable => {
                cx.names.answer(item, &mut cx.slots, &mut cx.model)?;
                self.series.merge_namesakes(&mut cx.model, item);
                Ok(())
            }
        }
    }

    fn waiting_for(&self) -> Option<String> {
        if !self.terminated {
            return Some("Terminate".into());
        }
        let open_zone = || self.zones.open_zone(&self.cx.model);
        (self.cx.names.waiting_for())
            .or_else(|| self.cx.slots.waiting_for())
            .or_else(|| open_zone().filter(|_| !self.crashed))
    }
}

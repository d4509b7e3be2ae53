//! A client that sends anything.

use fastrand::Rng;
use tracyd_protocol::{FrameMarkKind, Item, MessageMetadata, PlotValue, ScriptFrame, ScriptFrames};

/// Makes items with few distinct ids, so that they often fit together and often clash.
pub struct Chaos {
    pub random: Rng,
    ticks: i64,
    script: ScriptFrames<'static>,
}

impl Chaos {
    pub fn new(seed: u64) -> Self {
        let frame = ScriptFrame {
            line: 1,
            function: b"tick",
            file: b"npc.lua",
        };
        Self {
            random: Rng::with_seed(seed),
            ticks: 0,
            script: ScriptFrames::build([frame], Box::leak(Box::default())),
        }
    }

    fn time(&mut self) -> i64 {
        self.ticks += self.random.i64(0..1000);
        match self.random.u32(..200) {
            0 => self.random.i64(..),
            1..10 => self.ticks - self.random.i64(0..1_000_000),
            _ => self.ticks,
        }
    }

    /// An event, most often after the payloads that it needs.
    #[rustfmt::skip]
    fn event(&mut self, items: &mut Vec<Item<'static>>) {
        let time = self.time();
        let r = &mut self.random;
        let (thread, id, name) = (r.u32(0..4), r.u32(0..3), r.u64(0..4));
        let (context, query, address) = (r.u8(0..3), r.u16(0..12), r.u64(0..6));
        let (flag, callstack, shared) = (r.bool(), r.u8(..5) == 0, r.u8(..3) == 0);
        let number = [0.0, 1.0, -2.5, f64::NAN, f64::INFINITY, 1e300][r.usize(..6)];
        let gpu_time = if r.u8(..50) == 0 { r.i64(..) } else { self.ticks };
        let text = [&b""[..], b"text", b"\xff\0\n", &[b'x'; 300]][r.usize(..4)];
        let string = Item::SingleString(text);
        let place = Item::SourceLocationPayload { color: r.u32(..2), line: id, function: b"f", file: b"", name: text };
        let stack = Item::CallstackPayload(&[[1; 8], [0xff; 8], [0; 8]][r.usize(..=3)..]);
        let own_stack = match (callstack, flag) {
            (false, _) => vec![],
            (true, true) => vec![stack, Item::Callstack],
            (true, false) => vec![Item::CallstackAllocPayload(self.script), Item::CallstackAlloc],
        };
        let serial_stack = if callstack { vec![stack, Item::CallstackSerial] } else { vec![] };
        let pool = [serial_stack.clone(), Vec::from_iter(flag.then_some(Item::MemNamePayload { name }))].concat();

        let (payloads, event) = match r.u32(..62) {
            0..3 => (vec![], Item::ThreadContext { thread }),
            3..7 => (own_stack, Item::ZoneBegin { time, location: name, callstack }),
            7 => ([own_stack, vec![place]].concat(), Item::ZoneBeginAlloc { time, callstack }),
            8..13 => (vec![], Item::ZoneEnd { time }),
            13..15 => (vec![], Item::ZoneValidation { id }),
            15 => (vec![string], if flag { Item::ZoneText } else { Item::ZoneName }),
            16 => (vec![], if flag { Item::ZoneColor { color: id } } else { Item::ZoneValue { value: name } }),
            17 => {
                let (literal, metadata) = (shared.then_some(name), MessageMetadata(r.u8(..)));
                let payloads = [own_stack, Vec::from_iter((!shared).then_some(string))].concat();
                (payloads, Item::Message { time, literal, color: flag.then_some(id), metadata, callstack })
            }
            18 => (vec![string], Item::AppInfo { time }),
            19..22 => {
                let kind = [FrameMarkKind::Continuous, FrameMarkKind::Start, FrameMarkKind::End][r.usize(..3)];
                (vec![], Item::FrameMark { time, name, kind })
            }
            22 => (vec![], Item::FrameVsync { time, id }),
            23 => (vec![Item::FrameImageData(&[0; 8])], Item::FrameImage { frame: r.u32(..30), width: 4 + id as u16 / 2, height: 4, flip: flag }),
            24 => (vec![], Item::Plot { name, time, value: PlotValue::Double(number) }),
            25 => (vec![], Item::PlotConfig { name, format: r.u8(..6), step: flag, fill: shared, color: id }),
            26..28 => (vec![], Item::LockAnnounce { id, time, location: name, shared: flag }),
            28 if shared => (vec![], Item::LockTerminate { id, time }),
            28 => (vec![string], Item::LockName { id }),
            29..31 => (vec![], Item::LockWait { thread, id, time, shared }),
            31..34 => (vec![], Item::LockObtain { thread, id, time, shared }),
            34..36 => (vec![], Item::LockRelease { id, time }),
            36 => (vec![], Item::LockSharedRelease { thread, id, time }),
            37 => (vec![], Item::LockMark { thread, id, location: name }),
            38..40 => (pool, Item::MemAlloc { time, thread, address, size: r.u64(..1 << 48), named: flag, callstack }),
            40..42 => (pool, Item::MemFree { time, thread, address, named: flag, callstack }),
            42 => (serial_stack, Item::MemDiscard { time, thread, name, callstack }),
            43 => (vec![], Item::GpuNewContext { cpu_time: time, gpu_time, thread, period: number as f32, context, calibrated: flag, api: r.u8(..16) }),
            44..46 => (serial_stack, Item::GpuZoneBegin { time, thread, query, context, location: Some(name), callstack, serial: true }),
            46 => ([own_stack, vec![place]].concat(), Item::GpuZoneBegin { time, thread, query, context, location: None, callstack, serial: false }),
            47..50 => (vec![], Item::GpuZoneEnd { time, thread, query, context, serial: flag }),
            50..53 => (Vec::from_iter((0..query).map(|query| Item::GpuTime { gpu_time, query, context })), Item::GpuTime { gpu_time, query, context }),
            53 if flag => (vec![], Item::GpuCalibration { gpu_time, cpu_time: time, cpu_delta: gpu_time, context }),
            53 => (vec![], Item::GpuTimeSync { gpu_time, cpu_time: time, context }),
            54 => (vec![string], if flag { Item::GpuContextName { context } } else { Item::GpuAnnotationName { note: 1, context } }),
            55 => (vec![], Item::GpuZoneAnnotation { note: id.into(), value: number, thread, query, context }),
            56 => (vec![], Item::FiberEnter { time, fiber: name, thread, group: 1 }),
            57 => (vec![], Item::FiberLeave { time, thread }),
            58 => (vec![string], if flag { Item::SectionEnter { time, id, category: query } } else { Item::SectionSetup { category: query } }),
            59 => (vec![], Item::SectionLeave { time, id }),
            60 if flag => (vec![], Item::ThreadGroupHint { thread, group: id as i32 }),
            60 => (vec![], Item::ParamSetup { index: id, name, kind: r.u8(..5), value: -1 }),
            _ if flag => (vec![stack], Item::CallstackSample { time, thread, at_switch: shared }),
            _ => (own_stack, Item::CrashReport { time, text: name }),
        };
        items.extend(payloads.into_iter().filter(|_| r.u8(..30) != 0));
        items.extend((r.u8(..50) != 0).then_some(event));
    }

    pub fn events(&mut self, count: usize) -> Vec<Item<'static>> {
        let mut items = Vec::new();
        (0..count).for_each(|_| self.event(&mut items));
        items
    }
}

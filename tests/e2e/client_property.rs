//! Whatever a client sends, every viewer accepts what tracyd makes of it.

use std::time::Duration;

use fastrand::Rng;
use tracyd::client::ingest::Ids;
use tracyd_protocol::{
    Encoder, FrameMarkKind, Item, MessageMetadata, OnDemand, PlotValue, ScriptFrame, ScriptFrames,
    Version,
};
use tracyd_recording::{Event, Loss, Next, Recording};

use crate::client_rig::{Client, START, recording, view};

/// Makes items with few distinct ids, so that they often fit together and often clash.
struct Chaos {
    random: Rng,
    ticks: i64,
    script: ScriptFrames<'static>,
}

impl Chaos {
    fn new(seed: u64) -> Self {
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

    fn events(&mut self, count: usize) -> Vec<Item<'static>> {
        let mut items = Vec::new();
        (0..count).for_each(|_| self.event(&mut items));
        items
    }

    fn version(&mut self) -> Version {
        Version::ALL[self.random.usize(..Version::ALL.len())]
    }
}

/// Two clients, in a buffer that most often loses its first chunks.
fn record(seed: u64) -> Recording {
    let mut chaos = Chaos::new(seed);
    let recording = recording(chaos.random.u64(24 << 10..160 << 10));
    let mut clients = [(); 2].map(|()| {
        let on_demand = (chaos.random.u8(..4) == 0).then_some(OnDemand {
            frames: 2,
            current_time: 0,
        });
        Client::with(&recording, chaos.version(), on_demand, Box::new(Ids))
    });
    for _ in 0..chaos.random.usize(1..150) {
        let client = &mut clients[chaos.random.usize(..2)];
        client.send(&chaos.events(60));
        if chaos.random.bool() {
            client.answer();
        }
        client.wait(chaos.random.u64(..1_000_000_000));
    }
    clients.into_iter().for_each(Client::finish);
    recording.finish().unwrap();
    recording
}

fn check_seeds(seeds: std::ops::Range<u64>) {
    let (mut whole, mut cut, mut gpu_zones) = (0, 0, 0);
    for seed in seeds {
        let recording = record(seed);
        let refused = recording.totals().lost(Loss::ClientEvents);
        assert_eq!(refused, 0, "seed {seed}: the lane refused checked events");
        for version in Version::ALL {
            let model = view(&recording, version)
                .unwrap_or_else(|error| panic!("seed {seed}, viewer {version:?}: {error}"));
            gpu_zones += model.counts.gpu_zones;
            match model.counts.zones < recording.totals().zones {
                true => cut += 1,
                false => whole += 1,
            }
        }
    }
    assert!(whole > 0 && cut > 0 && gpu_zones > 0, "{whole} {cut}");
}

#[test]
fn every_viewer_accepts_arbitrary_events_from_an_arbitrary_chunk() {
    check_seeds(0..60);
}

#[test]
#[ignore = "long: a thousand seeds"]
fn every_viewer_accepts_arbitrary_events_of_many_seeds() {
    check_seeds(60..1000);
}

#[test]
fn damaged_bytes_end_the_connection_and_leave_a_valid_stream() {
    let mut broken = 0;
    for seed in 0..200 {
        let mut chaos = Chaos::new(seed);
        let (recording, version) = (recording(1 << 20), chaos.version());
        let (mut encoder, mut bytes) = (Encoder::new(version), Vec::new());
        for item in chaos.events(200) {
            let _ = encoder.encode(&item, &mut bytes);
        }
        for _ in 0..5 {
            let index = chaos.random.usize(..bytes.len());
            bytes[index] = chaos.random.u8(..);
        }
        let mut client = Client::with(&recording, version, None, Box::new(Ids));
        let outcome = client.ingest.receive(&literal_frame(&bytes), START);
        client.ingest.finish(START);
        recording.finish().unwrap();

        let faults = recording.faults();
        let is_reported = faults
            .iter()
            .any(|it| it.rule.contains("cannot be decoded"));
        assert_eq!(outcome.is_err(), is_reported, "seed {seed}");
        broken += u32::from(is_reported);
        view(&recording, chaos.version()).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
    }
    assert!((1..200).contains(&broken));
}

/// An LZ4 block of one run of literals, which must be at least 15, behind its length.
fn literal_frame(bytes: &[u8]) -> Vec<u8> {
    let beyond_token = bytes.len() - 15;
    let length = [
        vec![0xff; beyond_token / 255],
        vec![(beyond_token % 255) as u8],
    ]
    .concat();
    let block = [&[0xf0], &length[..], bytes].concat();
    [&(block.len() as u32).to_le_bytes(), &block[..]].concat()
}

/// Mostly zones, of two threads that number them and one that does not, with a few mistakes.
fn mostly_zones(seed: u64) -> Vec<Item<'static>> {
    let (mut r, mut items) = (Rng::with_seed(seed), Vec::new());
    let (mut thread, mut open, mut ticks) = (0, [const { Vec::new() }; 3], 0);
    for number in 1..5000 {
        let is_mistake = r.u8(..) == 0;
        let longest_step = 1 << r.u32(..20);
        ticks += r.i64(0..longest_step);
        let time = if r.u8(..) == 0 { ticks / 2 } else { ticks };
        let (location, callstack) = (r.u64(1..300), false);
        let (id, edge) = match r.u8(..100) {
            0 => {
                thread = r.usize(..open.len());
                let thread = thread as u32;
                items.push(Item::ThreadContext { thread });
                continue;
            }
            1 => {
                items.extend([Item::SingleString(b"name"), Item::ZoneName]);
                continue;
            }
            2..50 => {
                open[thread].push(number);
                let begin = Item::ZoneBegin {
                    time,
                    location,
                    callstack,
                };
                (number, begin)
            }
            _ => (open[thread].pop().unwrap_or(0), Item::ZoneEnd { time }),
        };
        if (thread > 0) != is_mistake {
            items.push(Item::ZoneValidation { id });
        }
        items.push(edge);
    }
    items
}

/// Returns the recorded events, having checked that a viewer gets the zones' times.
fn ingest(frames: impl Iterator<Item = Vec<Item<'static>>>, version: Version) -> Vec<String> {
    let recording = recording(1 << 24);
    let mut client = Client::with(&recording, version, None, Box::new(Ids));
    for frame in frames {
        client.send(&frame);
        (0..2).for_each(|_| client.answer());
        client.wait(1);
    }
    client.finish();
    recording.finish().unwrap();

    let (mut cursor, mut events, mut times) = (recording.cursor(), Vec::new(), Vec::new());
    while let Next::Batch(batch) = cursor.next(Duration::ZERO) {
        for event in batch.events {
            events.push(format!("{event:?}"));
            if let Event::ZoneBegin { time, .. } | Event::ZoneEnd { time, .. } = event {
                times.push(Some((time - START) as i64));
            }
        }
    }
    // The repeats of faults are summed up in no order.
    let runs = events.chunk_by_mut(|a, b| a.starts_with("Fault") && b.starts_with("Fault"));
    runs.for_each(<[_]>::sort);
    let model = view(&recording, version).unwrap();
    let shown = model
        .zones()
        .flat_map(|it| [Some(it.time.start), it.time.end]);
    let mut shown = Vec::from_iter(shown);
    shown.sort();
    times.sort();
    assert!(shown == times && times.len() as u64 == 2 * recording.totals().zones);
    events
}

#[test]
fn zones_in_runs_are_recorded_and_shown_as_single_ones_are() {
    for (seed, version) in (0..21).zip(Version::ALL.into_iter().cycle()) {
        let (items, mut context) = (mostly_zones(seed), Item::ThreadContext { thread: 0 });
        // Naming the thread again ends a run.
        let singly = items.chunks(1000).map(|frame| {
            let pairs = frame.iter().flat_map(|&item| {
                if let Item::ThreadContext { .. } = item {
                    context = item;
                }
                [context, item]
            });
            pairs.collect()
        });
        let in_runs = ingest(items.chunks(1000).map(<[_]>::to_vec), version);
        assert!(in_runs.len() > 4000, "seed {seed}");
        let singly = ingest(singly, version);
        let difference = in_runs.iter().zip(&singly).find(|(a, b)| a != b);
        assert_eq!(
            (difference, in_runs.len()),
            (None, singly.len()),
            "seed {seed}"
        );
    }
}

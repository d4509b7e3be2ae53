//! What tracyd makes of single streams: how it gets names, and how it mends each fault.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::ops::Range;

use tracyd_protocol::{FrameMarkKind, Hello, Item, OnDemand, PlotValue, Query, Version, Welcome};
use tracyd_recording::Recording;
use tracyd_sys::ticks::{Anchor, Clock};
use tracyd_test_simulation::client::{Client, START, begin, end, recording, view};
use tracyd_test_support::model::{LockAction, Model};
use tracyd_test_support::{DEADLINE, Everything, Process, Sandbox, wait_for};
use tracyd_tracy_ingest::decode::{AddressSpace, Ids, IngestConfig};
use tracyd_tracy_ingest::environment;

const SECOND: u64 = 1_000_000_000;

struct Outcome {
    model: Model,
    /// The rule, the line of the location or 0, and the count.
    faults: Vec<(String, u32, u64)>,
}

impl Outcome {
    fn of(recording: &Recording, client: Client) -> Self {
        client.finish();
        recording.finish().unwrap();
        let faults = recording.faults().into_iter().map(|fault| {
            let line = fault.location.map_or(0, |location| location.line);
            (fault.rule.to_string(), line, fault.count)
        });
        Self {
            faults: faults.collect(),
            model: view(recording, Version::LATEST).unwrap(),
        }
    }

    fn after(items: &[Item]) -> Self {
        let recording = recording(1 << 24);
        let mut client = Client::new(&recording);
        client.send(items);
        Self::of(&recording, client)
    }

    #[track_caller]
    fn has_faults(&self, expected: &[(&str, u32, u64)]) {
        let matches = self.faults.iter().zip(expected);
        let matches = matches.filter(|(a, b)| a.0.contains(b.0) && (a.1, a.2) == (b.1, b.2));
        let counts = (matches.count(), self.faults.len());
        assert_eq!(
            counts,
            (expected.len(), expected.len()),
            "{:?}",
            self.faults
        );
    }

    fn zones(&self) -> Vec<(&str, i64)> {
        let zones = self.model.zones();
        zones.map(|it| (it.name(), it.time.duration())).collect()
    }
}

#[test]
fn events_wait_for_their_names_and_all_are_asked_for_at_once() {
    let recording = recording(1 << 24);
    let mut client = Client::new(&recording);
    client.send(&[begin(10, 1), end(20), begin(30, 2)]);
    client.send(&[end(50), begin(60, 1), end(90)]);
    assert_eq!(client.asked, [1, 2].map(Query::SourceLocation));
    client.wait(SECOND);
    assert_eq!(recording.totals().zones, 0);

    let outcome = Outcome::of(&recording, client);
    assert_eq!(outcome.zones(), [("s1", 10), ("s2", 20), ("s1", 30)]);
    outcome.has_faults(&[]);
}

#[test]
fn a_late_answer_leaves_a_stand_in_and_serves_later_events() {
    let recording = recording(1 << 24);
    let mut client = Client::new(&recording);
    client.send(&[begin(10, 1), end(20)]);
    client.wait(6 * SECOND);
    client.answer();
    client.send(&[begin(30, 1), end(50)]);

    let outcome = Outcome::of(&recording, client);
    assert_eq!(outcome.zones(), [("[unknown name 1]", 10), ("s1", 20)]);
    outcome.has_faults(&[("unanswered", 0, 1)]);
}

#[test]
fn a_mute_client_cannot_park_events_without_bound() {
    let recording = recording(1 << 24);
    let mut client = Client::new(&recording);
    client.send(&[begin(10, 1)]);
    for _ in 0..1100 {
        client.send(&[Item::SingleString(&[b'x'; 65_000]), Item::ZoneName]);
    }
    client.wait(0);
    assert_eq!(recording.totals().zones, 1);
}

#[test]
fn only_mapped_addresses_are_asked_for() {
    struct Mapped;
    impl AddressSpace for Mapped {
        fn safe_to_ask(&self) -> Option<Vec<Range<u64>>> {
            Some(vec![10..20, 30..40])
        }
    }
    let recording = recording(1 << 24);
    let mut client = Client::with(&recording, Version::LATEST, None, Box::new(Mapped));
    client.send(&[begin(1, 10), end(2), begin(3, 20), end(5)]);
    assert_eq!(client.asked, [Query::SourceLocation(10)]);

    let outcome = Outcome::of(&recording, client);
    assert_eq!(outcome.zones(), [("s10", 1), ("[unknown name 1]", 2)]);
    outcome.has_faults(&[("not mapped", 0, 1)]);
}

#[test]
fn a_location_in_blank_memory_gets_a_stand_in() {
    struct Blank;
    impl AddressSpace for Blank {
        fn read(&self, _: u64, buffer: &mut [u8]) -> Option<usize> {
            buffer.fill(0);
            Some(buffer.len())
        }
    }
    let recording = recording(1 << 24);
    let mut client = Client::with(&recording, Version::LATEST, None, Box::new(Blank));
    client.send(&[begin(1, 10), end(2)]);

    let outcome = Outcome::of(&recording, client);
    assert_eq!(outcome.zones(), [("[unknown name 1]", 1)]);
    outcome.has_faults(&[("not mapped", 0, 1)]);
}

/// The way that names come where tracyd may not read the process's memory.
#[test]
fn stock_clients_answer_for_every_kind_of_name() {
    for (version, fibers) in [(Version::V64, false), (Version::LATEST, true)] {
        let protocol = version.number();
        let everything = Everything { protocol, fibers };
        let sandbox = Sandbox::enter();
        let mut command = sandbox.command(everything.program().build());
        let program = Process::spawn(command.envs(environment(None)).env("TRACY_NO_EXIT", "1"));
        let mut socket = wait_for("the client", || TcpStream::connect("127.0.0.1:8086").ok());
        socket.set_read_timeout(Some(DEADLINE)).unwrap();
        socket.write_all(&Hello { protocol }.encode()).unwrap();
        let mut bytes = vec![0; 1 + Welcome::size(version)];
        socket.read_exact(&mut bytes).unwrap();
        let welcome = Welcome::decode(version, &bytes[1..]).unwrap();

        let (ticks, time) = (welcome.init_begin, START);
        let setup = IngestConfig {
            version,
            on_demand: None,
            clock: Clock::new(Anchor { ticks, time }, welcome.timer_mul),
            space: Box::new(Ids),
        };
        let recording = recording(1 << 24);
        let mut client = Client::set_up(&recording, setup);
        while !client.ingest.is_done() {
            let size = socket.read(&mut bytes).unwrap();
            assert!(size > 0, "{program}");
            client.ingest.receive(&bytes[..size], START).unwrap();
            for query in client.ingest.take_queries() {
                socket.write_all(&query.encode(version)).unwrap();
            }
        }
        drop(socket);
        program.success();

        let outcome = Outcome::of(&recording, client);
        outcome.has_faults(&[]);
        let model = outcome.model;
        assert_eq!(model.counts.zones, everything.captured().zones);
        assert_eq!(model.thread("worker").zones[0].name(), "contend");
        assert_eq!(model.frame_set("physics").frames.len(), 10);
        assert_eq!(model.plot("integer").points.len(), 3);
        assert_eq!(model.pool("arena").allocations.len(), 3);
        assert!(model.message("literal").stack.is_none());
        assert!(!fibers || model.thread("job").fiber_runs.len() == 2);
    }
}

#[test]
fn an_exiting_client_is_let_go_once_it_has_answered_or_stays_mute() {
    for answers in [true, false] {
        let mut client = Client::new(&recording(1 << 24));
        client.send(&[begin(1, 1), end(2), Item::Terminate]);
        assert!(!client.ingest.is_done());
        match answers {
            true => (0..3).for_each(|_| client.answer()),
            false => client.wait(SECOND),
        }
        assert!(client.ingest.is_done());
    }
}

#[test]
fn zones_that_end_out_of_order_are_one_fault_at_their_place() {
    let of = |id| Item::ZoneValidation { id };
    let crossed = |at| {
        let opened = [of(1), begin(at, 5), of(2), begin(at + 1, 6)];
        [opened, [of(1), end(at + 4), of(2), end(at + 9)]].concat()
    };
    let outcome = Outcome::after(&[crossed(10), crossed(20), vec![end(40)]].concat());
    assert_eq!(outcome.zones(), [("s5", 4), ("s6", 3)].repeat(2));
    outcome.has_faults(&[("open when \"s5\" ended", 6, 2), ("zone end without", 0, 1)]);
}

#[test]
fn a_lock_keeps_its_holders_when_a_release_is_logged_late() {
    let (id, shared) = (1, false);
    let obtain = |thread, time| Item::LockObtain {
        thread,
        id,
        time,
        shared,
    };
    let release = |time| Item::LockRelease { id, time };
    let announce = Item::LockAnnounce {
        id,
        time: 0,
        location: 9,
        shared,
    };
    let items = [
        announce,
        obtain(1, 10),
        obtain(2, 20),
        release(21),
        release(30),
        release(31),
    ];
    let outcome = Outcome::after(&items);

    let events = &outcome.model.lock("s9").events;
    let releases = events.iter().filter(|it| it.action == LockAction::Release);
    let releases = releases.map(|it| (it.thread == events[0].thread, it.time - events[0].time));
    assert_eq!(Vec::from_iter(releases), [(true, 10), (false, 20)]);
    outcome.has_faults(&[("release of a lock", 9, 1)]);
}

#[test]
fn a_gpu_zone_without_a_time_holds_later_ones_back_only_for_a_while() {
    let (thread, context, serial) = (1, 0, true);
    let zone = |query| {
        let (time, location, callstack) = (1, Some(3), false);
        let begin = Item::GpuZoneBegin {
            time,
            thread,
            query,
            context,
            location,
            callstack,
            serial,
        };
        [
            begin,
            Item::GpuZoneEnd {
                time,
                thread,
                query: query + 1,
                context,
                serial,
            },
        ]
    };
    let time = |query: u16| Item::GpuTime {
        gpu_time: 100 * i64::from(query),
        query,
        context,
    };
    let created = Item::GpuNewContext {
        cpu_time: 0,
        gpu_time: 0,
        thread: 0,
        period: 1.0,
        context,
        calibrated: false,
        api: 2,
    };
    let recording = recording(1 << 24);
    let mut client = Client::new(&recording);
    client.send(&[&[created][..], &zone(0), &zone(2), &[0, 3, 2].map(time)].concat());
    (0..2).for_each(|_| client.answer());
    (0..2).for_each(|_| client.wait(5 * SECOND));
    assert_eq!(recording.totals().faults, 1);

    let outcome = Outcome::of(&recording, client);
    let zones = outcome.model.gpu_zones();
    let durations = zones.map(|zone| zone.gpu_time.unwrap().duration());
    assert_eq!(Vec::from_iter(durations), [100]);
    outcome.has_faults(&[("GPU time never arrived", 3, 1)]);
}

/// Each lacks its beginning.
#[rustfmt::skip]
const ORPHANS: [(Item, &str); 5] = [
    (Item::ZoneValue { value: 1 }, "zone value without an open zone"),
    (Item::FrameMark { time: 1, name: 1, kind: FrameMarkKind::End }, "frame end without a start"),
    (Item::MemFree { time: 1, thread: 1, address: 8, named: false, callstack: false }, "free without"),
    (Item::FiberLeave { time: 1, thread: 1 }, "fiber leave without"),
    (Item::SectionLeave { time: 1, id: 1 }, "section enter and leave"),
];

#[test]
#[rustfmt::skip]
fn each_fault_is_named_once_with_its_count() {
    let others = [
        (Item::AppInfo { time: 1 }, "app info without the string"),
        (Item::FrameMark { time: 1, name: 0, kind: FrameMarkKind::Start }, "frame set mixes"),
        (Item::FrameImage { frame: 0, width: 4, height: 4, flip: false }, "frame image without"),
        (Item::Plot { name: 1, time: 1, value: PlotValue::Float(f32::NAN) }, "not a finite"),
        (Item::Plot { name: 1, time: i64::MAX, value: PlotValue::Int(1) }, "time outside"),
        (Item::LockRelease { id: 1, time: 1 }, "not announced"),
        (Item::GpuTime { gpu_time: 1, query: 1, context: 1 }, "not created"),
        (Item::AckNoop, "did not send"),
    ];
    for (item, rule) in ORPHANS.into_iter().chain(others) {
        Outcome::after(&[item; 3]).has_faults(&[(rule, 0, 3)]);
    }
    let repeated = [
        (Item::SingleString(b""), "string without the event", 0),
        (Item::FrameMark { time: 1, name: 1, kind: FrameMarkKind::Start }, "frame start before", 0),
        (Item::MemAlloc { time: 1, thread: 1, address: 8, size: 1, named: false, callstack: false }, "in use", 0),
        (Item::LockAnnounce { id: 1, time: 1, location: 4, shared: false }, "announced twice", 4),
    ];
    for (item, rule, line) in repeated {
        Outcome::after(&[item; 3]).has_faults(&[(rule, line, 2)]);
    }
    Outcome::after(&[begin(1_000_000, 1), end(1)]).has_faults(&[("backwards", 0, 1)]);
}

#[test]
fn an_on_demand_client_may_end_what_began_before_the_connection() {
    let recording = recording(1 << 24);
    let on_demand = Some(OnDemand::default());
    let mut client = Client::with(&recording, Version::LATEST, on_demand, Box::new(Ids));
    client.send(&ORPHANS.map(|(item, _)| item));
    let outcome = Outcome::of(&recording, client);
    outcome.has_faults(&[]);
    assert!(outcome.model.messages[0].text.ends_with("connection: 5"));
}

#[test]
fn an_on_demand_client_is_not_forgiven_a_frame_that_it_ends_twice() {
    let recording = recording(1 << 24);
    let on_demand = Some(OnDemand::default());
    let mut client = Client::with(&recording, Version::LATEST, on_demand, Box::new(Ids));
    let (time, name) = (1, 1);
    let kinds = [FrameMarkKind::Start, FrameMarkKind::End, FrameMarkKind::End];
    client.send(&kinds.map(|kind| Item::FrameMark { time, name, kind }));
    Outcome::of(&recording, client).has_faults(&[("frame end without a start", 0, 1)]);
}

#[test]
#[rustfmt::skip]
fn sections_and_locks_leave_room_for_zones() {
    let text = Item::SingleString(&[b'x'; 65_000]);
    let sections = (0..600).flat_map(|id| [text, Item::SectionEnter { time: 1, id, category: 0 }]);
    let locks = (0..3000).map(|id| Item::LockAnnounce { id, time: 1, location: 1, shared: false });
    let recording = recording(1 << 28);
    let mut client = Client::new(&recording);
    client.send(&Vec::from_iter(sections.chain(locks).chain([begin(2, 1), end(3)])));
    client.finish();
    assert_eq!(recording.totals().zones, 1);
    let faults = recording.faults();
    assert!(faults.len() == 2 && faults[0].rule.contains("sections"), "{faults:?}");
    assert!(faults[1].rule.contains("locks"), "{faults:?}");
}

//! Crashes outlive the history around them.

use tracyd_recording::*;

use crate::limits::notes;

struct Session {
    recording: Recording,
    lane: Lane,
    module: ModuleId,
}

impl Session {
    fn new() -> Self {
        let recording = Recording::new(SessionInfo::default(), 1 << 20);
        let module = recording.add_module(Module {
            path: "/bin/game".into(),
            build_id: vec![0xab],
            kind: ModuleKind::Elf,
        });
        Self {
            lane: recording.lane(Source::Kernel),
            recording,
            module,
        }
    }

    /// Only the crash holds its process and thread. Its frame is named after the pid.
    fn crash(&mut self, pid: u32) -> Crash {
        let (recording, module) = (&self.recording, self.module);
        let process = recording.add_process(Process::new(pid, "game".into()));
        let thread = recording.add_thread(Thread {
            process,
            tid: pid,
            name: "main".into(),
            kind: ThreadKind::Profiled,
        });
        let stack = self.lane.intern_stack(
            &[Frame {
                module,
                offset: pid.into(),
            }],
            StackEnd::Complete,
        );
        let crashed = ThreadStack {
            thread,
            crashed: true,
            state: None,
            stack: Ok(stack),
            waits_for: None,
        };
        let other = ThreadStack {
            crashed: false,
            state: Some(TaskState::Sleeping),
            stack: Err(NoStack::Stuck),
            waits_for: Some(MutexWait {
                mutex: u64::MAX,
                owner: Some(thread),
            }),
            ..crashed
        };
        let crash = Crash {
            time: pid.into(),
            process,
            signal: 11,
            code: -6,
            address: Some(8),
            diagnosis: Some(Diagnosis::NullPointer),
            killer: Some(Killer::Process {
                pid: 1,
                uid: 2,
                name: "sh".into(),
            }),
            ending: [Ending::Hung, Ending::Exit(-1), Ending::Signal(6)][pid as usize % 3],
            registers: vec![("rip".into(), u64::MAX)],
            threads: vec![crashed, other],
            modules: vec![(module, 0x1000)],
            details: tracyd_recording::CrashDetails {
                message: pid
                    .is_multiple_of(2)
                    .then(|| tracyd_recording::CrashMessage {
                        kind: tracyd_recording::MessageKind::Panic,
                        text: "no way on".into(),
                    }),
                ..Default::default()
            },
        };
        self.lane.push_crash(crash.clone());
        recording.release(thread);
        recording.release(process);
        for (id, frame) in recording.take_unresolved_frames() {
            recording.set_symbol(
                id,
                Symbol {
                    function_start: frame.offset,
                    ..Symbol::default()
                },
            );
        }
        crash
    }

    /// With text that does not compress.
    fn flood(&mut self, kibibytes: usize) {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..kibibytes {
            let text = &String::from_iter((0..1400).map(|_| random.alphanumeric()));
            self.lane.push(&Event::Note { time: 5000, text });
            self.lane.flush();
        }
    }

    fn saved(&self) -> Recording {
        let file = tempfile::tempfile().unwrap();
        self.recording.save_to(file.try_clone().unwrap()).unwrap();
        Recording::open(file).unwrap()
    }
}

#[track_caller]
fn assert_has(recording: &Recording, expected: &[Crash]) {
    assert!(recording.crashes().iter().map(|it| &**it).eq(expected));
    for crash in expected {
        let pid = recording.process(crash.process).unwrap().pid;
        assert_eq!(recording.thread(crash.threads[0].thread).unwrap().tid, pid);
        let frame = recording
            .stack(crash.threads[0].stack.unwrap())
            .unwrap()
            .frames[0];
        assert_eq!(
            recording.symbol(frame).unwrap().function_start,
            u64::from(pid)
        );
        assert_eq!(
            recording.module(crash.modules[0].0).unwrap().build_id,
            [0xab]
        );
    }
}

#[test]
fn crashes_survive_a_full_buffer_and_a_full_file() {
    let mut session = Session::new();
    let file = tempfile::tempfile().unwrap();
    session
        .recording
        .stream_to(file.try_clone().unwrap(), MIN_FILE_SIZE)
        .unwrap();
    let mut crashes = Vec::new();
    for pid in 1..=12 {
        crashes.push(session.crash(pid));
        session.flood(300);
    }
    assert!(session.recording.has_dropped_history());
    assert_has(&session.recording, &crashes);
    assert_has(&session.saved(), &crashes);

    session.recording.finish().unwrap();
    let streamed = Recording::open(file).unwrap();
    assert!(streamed.has_dropped_history() && streamed.warnings().is_empty());
    assert_has(&streamed, &crashes);
}

#[test]
fn past_the_limit_the_oldest_are_only_counted() {
    let mut session = Session::new();
    let crashes = Vec::from_iter((0..MAX_CRASHES as u32 + 5).map(|pid| session.crash(pid)));
    for recording in [&session.recording, &session.saved()] {
        assert_has(recording, &crashes[5..]);
        assert_eq!(recording.totals().crashes, crashes.len() as u64);
    }
}

#[test]
fn zones_are_those_open_at_the_time_of_the_crash() {
    let mut session = Session::new();
    let crash = session.crash(1_000_000);
    let (process, thread) = (crash.process, crash.threads[0].thread);
    let mut client = session.recording.lane(Source::Client {
        process,
        protocol: 83,
    });
    let empty = || "".into();
    let location = client.intern_location(&Location {
        name: empty(),
        function: empty(),
        file: empty(),
        line: 0,
        color: 0,
    });
    let begin = |time| Event::ZoneBegin {
        time,
        thread,
        location,
        stack: None,
    };
    let end = |time| Event::ZoneEnd { time, thread };
    let short_zones =
        |times: std::ops::Range<Time>| times.flat_map(|time| [begin(time), end(time)]);
    let before = [begin(1)].into_iter().chain(short_zones(2..30_000));
    let after = [begin(crash.time), end(crash.time + 1)]
        .into_iter()
        .chain(short_zones(2_000_000..2_030_000));
    before
        .chain(after)
        .for_each(|event| assert!(client.push(&event)));
    client.flush();
    for recording in [&session.recording, &session.saved()] {
        let zones = &recording.zones_at_crash(&crash)[&thread];
        assert_eq!(
            Vec::from_iter(zones.iter().map(|zone| zone.time)),
            [1, crash.time]
        );
    }
}

#[test]
fn crashes_past_the_limits_of_size_make_room_and_are_counted() {
    let mut session = Session::new();
    let crash = session.crash(1);
    for _ in 0..70 {
        let registers = vec![("x".repeat(1 << 20), 0)];
        session.lane.push_crash(Crash {
            registers,
            ..crash.clone()
        });
    }
    assert_eq!(
        session.recording.crashes().len() as u64,
        (MAX_CRASH_BYTES >> 20) - 1
    );
    assert_eq!(session.recording.totals().crashes, 71);
}

#[test]
fn threads_and_modules_past_the_limits_of_a_crash_are_counted_in_notes() {
    let mut session = Session::new();
    let mut crash = session.crash(1);
    crash.threads = crash.threads.iter().cycle().take(65_540).cloned().collect();
    crash.modules = crash.modules.repeat(65_541);
    let id = session.lane.push_crash(crash);
    assert_eq!(session.recording.crash(id).unwrap().threads.len(), 65_536);
    let notes = notes(&session.recording).join("; ");
    assert!(
        notes.contains("threads, and leaves out 4") && notes.contains("modules, and leaves out 5")
    );
}

#[test]
fn a_forgotten_crash_lasts_only_while_it_is_held() {
    let mut session = Session::new();
    let crashes = [1, 2].map(|pid| session.crash(pid));
    let first = session.recording.crash_ids()[0];
    session.recording.forget_crash(first);
    assert_has(&session.recording, &crashes[1..]);
    assert!(session.recording.crash(first).is_some());
    session.flood(2000);
    assert!(session.recording.crash(first).is_none());
}

#[test]
fn routine_deaths_do_not_push_out_a_crash() {
    const SIGPIPE: i32 = 13;
    let mut session = Session::new();
    for pid in 1..MAX_CRASHES as u32 + 10 {
        let mut crash = session.crash(pid);
        if pid > 1 {
            (crash.signal, crash.ending) = (SIGPIPE, Ending::Signal(SIGPIPE));
        }
        session.lane.push_crash(crash);
    }
    let crashes = session.recording.crashes();
    assert_eq!((crashes.len(), crashes[0].signal), (MAX_CRASHES, 11));
}

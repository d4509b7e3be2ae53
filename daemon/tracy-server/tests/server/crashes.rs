//! How crashes that are made by hand read, in a viewer and as text.

use nix::libc::{SIGABRT, SIGINT, SIGKILL, SIGPIPE, SIGSEGV};
use tracyd_recording::*;
use tracyd_report::{CrashReport, Report, ThreadsReport};
use tracyd_test_simulation::scene::*;
use tracyd_test_support::PROTOCOLS;

fn killed(mut crash: Crash, signal: i32, killer: Option<Killer>) -> Crash {
    crash.threads[0].crashed = false;
    let ending = Ending::Signal(signal);
    Crash {
        signal,
        code: 0,
        address: None,
        diagnosis: None,
        killer,
        ending,
        ..crash
    }
}

/// The client's last zones come after the crash, and its lane stops with two of them open.
fn game_crash() -> Scene {
    let scene = Scene::new();
    let (mut kernel, mut client) = (scene.kernel(), scene.client());
    let mut crash = fault(&scene, &mut kernel, scene.main, &[0x101, 0x200]);
    let waiting = scene.stack(&mut kernel, &[0x300], StackEnd::Truncated);
    let others = [
        (101, "pool", Ok(waiting)),
        (102, "io", Err(NoStack::Stuck)),
        (103, "\x1b[2J", Ok(waiting)),
    ];
    for (tid, name, stack) in others {
        let thread = scene.thread(tid, name, ThreadKind::Profiled);
        crash.threads.insert(0, at_stack(thread, stack));
    }
    kernel.push_crash(Crash {
        ending: Ending::Exit(1),
        ..crash
    });
    drop(kernel);
    begin(&mut client, START + 100, scene.main, "frame");
    zone(&mut client, START + 200, scene.main, "input");
    begin(&mut client, START + 300, scene.main, "physics");
    scene.finish([client]);
    scene
}

#[test]
fn every_viewer_shows_the_crash_its_zones_and_the_other_threads() {
    let scene = game_crash();
    for protocol in PROTOCOLS {
        let model = scene.view(protocol);
        let crash = model.crash.as_ref().unwrap();
        let reason = "game (pid 100) crashed: null pointer dereference (SIGSEGV); address 0x8; its handler then exited with 1";
        assert_eq!((crash.time, crash.thread, &*crash.text), (500, 100, reason));
        assert_eq!(
            crash.stack.as_ref().unwrap().functions(),
            ["helper", "f1", "f2"]
        );
        let spans = model
            .zones()
            .map(|zone| (zone.time.start, zone.time.end.unwrap()));
        assert_eq!(Vec::from_iter(spans), [(100, 500), (200, 210), (300, 500)]);

        let message = |tid| model.messages.iter().find(|it| it.thread == tid).unwrap();
        assert_eq!((model.messages.len(), &*message(100).text), (4, reason));
        assert_eq!(
            message(101).stack.as_ref().unwrap().functions(),
            ["f3", "[truncated]"]
        );
        assert!(
            message(102)
                .text
                .contains("no stack: the thread stayed in the kernel")
        );
    }
}

#[test]
fn the_first_of_the_gravest_is_the_viewers_crash_and_the_rest_go_on() {
    let scene = Scene::new();
    let (mut kernel, mut client) = (scene.kernel(), scene.client());
    let mut watchers = PROTOCOLS.map(|protocol| scene.watch(protocol));
    begin(&mut client, START + 1, scene.main, "supervise");
    let deaths = [
        (201, SIGINT, None),
        (202, SIGPIPE, Some(202)),
        (203, SIGABRT, Some(203)),
        (204, SIGSEGV, Some(203)),
    ];
    for (pid, signal, shown) in deaths {
        let crash = fault(&scene, &mut kernel, scene.child(pid, "child").1, &[0x100]);
        kernel.push_crash(killed(crash, signal, Some(Killer::Kernel)));
        zone(
            &mut client,
            AT + u64::from(pid) * 100,
            scene.main,
            "restart",
        );
        client.flush();
        for watcher in &mut watchers {
            assert_eq!(watcher.settle().crash.as_ref().map(|it| it.thread), shown);
            assert!(!watcher.stream.is_done());
        }
    }
    scene.finish([kernel, client]);
    for model in watchers.map(Watcher::finish) {
        assert_eq!(
            (model.messages.len(), model.zones_named("restart").len()),
            (4, 4)
        );
    }
}

#[test]
fn a_fibers_late_zones_keep_their_times() {
    let scene = Scene::new();
    let (mut kernel, mut client) = (scene.kernel(), scene.client());
    let mut watcher = scene.watch(83);
    let (thread, fiber) = (scene.main, scene.thread(0, "job", ThreadKind::Fiber));
    push(
        &mut client,
        &[Event::FiberEnter {
            time: START + 5,
            thread,
            fiber,
            group: 0,
        }],
    );
    client.flush();
    watcher.settle();
    let crash = fault(&scene, &mut kernel, thread, &[0x100]);
    kernel.push_crash(crash);
    assert_eq!(watcher.settle().crash.as_ref().unwrap().thread, 100);
    begin(&mut client, START + 20, fiber, "decode");
    scene.finish([kernel, client]);
    let time = watcher.finish().zones_named("decode")[0].time;
    assert_eq!((time.start, time.end), (20, Some(500)));
    assert_eq!(
        Report::of(&scene.recording).crashes[0].threads[0].zones,
        ["decode".into()]
    );
}

#[test]
fn a_file_may_name_a_fiber_as_the_crashed_thread() {
    let scene = Scene::new();
    let (mut kernel, fiber) = (scene.kernel(), scene.thread(0, "job", ThreadKind::Fiber));
    let crash = fault(&scene, &mut kernel, fiber, &[0x101]);
    kernel.push_crash(crash);
    scene.finish([kernel]);
    assert!(scene.view(PROTOCOLS[0]).crash.is_some());
}

#[test]
fn a_late_viewer_gets_a_crash_whose_history_is_gone() {
    let scene = Scene::with(START, 64 << 10);
    let mut kernel = scene.kernel();
    let crash = fault(&scene, &mut kernel, scene.main, &[0x100]);
    kernel.push_crash(crash);
    for step in 0..100_000 {
        let time = AT + step * step % 9973 + step * 10_000;
        push(
            &mut kernel,
            &[Event::Wakeup {
                time,
                cpu: 0,
                thread: scene.main,
                waker: None,
            }],
        );
    }
    scene.finish([kernel]);
    let model = scene.view(83);
    assert!(told(&model, "left the history").is_some());
    assert_eq!(model.crash.unwrap().stack.unwrap().functions(), ["f1"]);
}

#[test]
fn the_text_has_the_cause_first_and_the_json_stands_alone() {
    let report = Report::of(&game_crash().recording).crashes.remove(0);
    let expected = r#"game (pid 100) crashed: null pointer dereference (SIGSEGV), in helper
  SIGSEGV, SEGV_MAPERR, address 0x8, at 2023-11-14T22:13:20Z
  its handler then exited with 1

thread 100 "main" (crashed):
  last known zones: frame > physics
  #0   helper at /src/game.cpp:257 (inlined)
  #1   f1 at /src/game.cpp:257
  #2   f2 at /src/game.cpp:512

registers:
     rip 0xffffffffffffffff     rsp 0x0000000000000010

2 threads:
  103 "\u{1b}[2J", 101 "pool"
  #0   f3 at /src/game.cpp:768
  [stack cut here: it is deeper than what tracyd copies]

thread 102 "io":
  [no stack: the thread stayed in the kernel and never took the signal]

modules, with their addresses and build ids:
  0x550000000000 /bin/game
"#;
    assert_eq!(report.text(), expected);
    let json = serde_json::to_string(&report).unwrap();
    assert_eq!(serde_json::from_str::<CrashReport>(&json).unwrap(), report);
}

#[test]
fn each_killer_is_named() {
    let scene = Scene::new();
    let crash = fault(&scene, &mut scene.kernel(), scene.main, &[]);
    let process = |pid, name: &str| {
        Some(Killer::Process {
            pid,
            uid: 7,
            name: name.into(),
        })
    };
    for (signal, killer, words) in [
        (
            SIGKILL,
            Some(Killer::OutOfMemory),
            "killed by the OOM killer",
        ),
        (
            SIGKILL,
            process(5, "a\nb"),
            r"killed by a\nb, pid 5, uid 7 (SIGKILL)",
        ),
        (SIGKILL, process(5, ""), "killed by pid 5, uid 7"),
        (SIGSEGV, process(0, ""), "from outside this pid namespace"),
        (SIGINT, Some(Killer::Kernel), "Ctrl-C"),
        (SIGPIPE, None, "closed pipe"),
        (SIGABRT, None, "aborted"),
        (40, None, "killed itself (SIG40)"),
    ] {
        let headline =
            CrashReport::of(&scene.recording, &killed(crash.clone(), signal, killer)).headline();
        assert!(headline.contains(words), "{headline}");
    }
}

#[test]
fn recursion_is_collapsed_in_the_text_only() {
    let scene = Scene::new();
    let mut kernel = scene.kernel();
    let mut report = |offsets: &[u64]| {
        let crash = fault(&scene, &mut kernel, scene.main, offsets);
        scene.resolve();
        let report = CrashReport::of(&scene.recording, &crash);
        assert_eq!(report.threads[0].frames.len(), offsets.len());
        report.text()
    };
    let text = report(
        &[
            vec![0x100; 9],
            [0x200, 0x300, 0x300].repeat(20_000),
            vec![0x400],
        ]
        .concat(),
    );
    let expected = "  #0   f1 at /src/game.cpp:256
  ...  this frame 9 times in all, up to #8
  #9   f2 at /src/game.cpp:512
  #10  f3 at /src/game.cpp:768
  #11  f3 at /src/game.cpp:768
  ...  these 3 frames 20000 times in all, up to #60008
  #60009 f4 at /src/game.cpp:1024\n";
    assert!(text.contains(expected), "{text}");

    let mut random = fastrand::Rng::with_seed(1);
    let text = report(&Vec::from_iter((0..60_000).map(|_| random.u64(1..9) << 8)));
    assert!(
        text.contains("frames left out") && text.contains("#59999 ") && text.lines().count() < 200
    );
}

#[test]
fn only_cycles_are_deadlocks() {
    let scene = Scene::new();
    let threads = Vec::from_iter((0..6).map(|tid| scene.thread(tid, "t", ThreadKind::Profiled)));
    let owners = [Some(1), Some(2), Some(1), Some(3), Some(0), None];
    let stacks = threads
        .iter()
        .zip(owners)
        .map(|(&thread, owner)| ThreadStack {
            state: Some(TaskState::Sleeping),
            waits_for: Some(MutexWait {
                mutex: 0x40,
                owner: owner.map(|index: usize| threads[index]),
            }),
            ..at_stack(thread, Err(NoStack::Moving))
        });
    let report = ThreadsReport::of(&scene.recording, &Vec::from_iter(stacks));
    assert_eq!(report.deadlocks, [vec![1, 2], vec![3]]);
    let text = report.text();
    assert!(text.starts_with(
        "deadlock of 2 threads:\n  thread 1 \"t\" waits for mutex 0x40, held by thread 2 \"t\"\n"
    ));
    assert!(text.contains("held by itself") && text.contains("held by a thread that is gone"));
}

//! A small recording with something of every kind in it.

use tracyd_recording::*;
use tracyd_test_simulation::scene::{SOURCE_FILE, START, Scene, every_kind, push};

/// Its lanes have ended, its frames have no names, and it is not finished.
pub fn unnamed(rounds: u64, buffer_bytes: u64) -> Scene {
    let scene = Scene::with_cpus(START, buffer_bytes, 2);
    let (mut kernel, mut client) = (scene.kernel(), scene.client());
    let (thread, process) = (scene.main, scene.process);
    let fiber = scene.thread(0, "fiber", ThreadKind::Fiber);
    let other = scene.thread(101, "worker", ThreadKind::Profiled);
    let mut time = START;
    for round in 0..rounds {
        every_kind(&scene, &mut kernel, &mut client, fiber, time, round == 0);
        time += 2000;
    }
    let (state, cause, count) = (TaskState::Sleeping, Loss::Samples, 2);
    let (rule, location) = (client.intern_name("rule"), None);
    #[rustfmt::skip]
    push(&mut client, &[Event::Fault { time, rule, location, count }]);
    #[rustfmt::skip]
    push(&mut kernel, &[
        Event::SamplingPeriod { time, period_ns: 2_000_000 },
        Event::ThreadStart { time, thread: other, state },
        Event::Wakeup { time, cpu: 1, thread, waker: Some(other) },
        Event::Loss { time, cause, count },
        Event::Note { time, text: "note" },
    ]);
    let crashed = ThreadStack {
        thread,
        crashed: true,
        state: None,
        stack: Ok(scene.stack(&mut kernel, &[0x101, 0x210, 0x210], StackEnd::Truncated)),
        waits_for: None,
    };
    let waiting = ThreadStack {
        thread: other,
        crashed: false,
        state: Some(state),
        stack: Err(NoStack::Stuck),
        waits_for: Some(MutexWait {
            mutex: 0x1000,
            owner: Some(thread),
        }),
    };
    kernel.push_crash(Crash {
        time,
        process,
        signal: 11,
        code: 1,
        address: Some(8),
        diagnosis: Some(Diagnosis::NullPointer),
        killer: None,
        ending: Ending::Signal(6),
        registers: vec![("rip".into(), 0x101)],
        threads: vec![crashed, waiting],
        modules: vec![(scene.module, 0x1000)],
        details: Default::default(),
    });
    #[rustfmt::skip]
    push(&mut kernel, &[Event::ProcessExit { time, process, status: 6 }]);
    scene
}

/// With names, and a listing of the sampled function.
pub fn finished(rounds: u64, buffer_bytes: u64) -> Recording {
    let scene = unnamed(rounds, buffer_bytes);
    scene.resolve();
    let recording = &scene.recording;
    let mut frames = recording.frames().into_iter();
    let (frame, _) = frames.find(|(_, it)| it.offset == 0x101).unwrap();
    recording.embed_source();
    let mut listing = ListingBuilder::new(scene.module, 0x100, vec![0x90; 8]);
    for offset in [0x100, 0x104, 0x400] {
        listing.add(offset, &recording.symbol(frame).unwrap());
    }
    let hold = recording.empty_hold();
    let file = recording.add_source_file(&SOURCE_FILE.into(), Some(b"int x;\n".into()), &hold);
    recording.add_listing(frame, listing, Vec::from_iter(file));
    scene.finish([]);
    scene.recording
}

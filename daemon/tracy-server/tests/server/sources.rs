//! What a viewer shows of other sources, other kinds of sample and other architectures.

use tracyd_protocol::CpuArch;
use tracyd_recording::*;
use tracyd_test_simulation::scene::*;
use tracyd_test_support::PROTOCOLS;

#[test]
fn zones_and_frames_need_no_client_and_last_until_a_crash() {
    let sources: [fn(ProcessId) -> Source; 2] =
        [|process| Source::Probes { process }, |_| Source::Daemon];
    for source in sources {
        let scene = Scene::new();
        let (mut kernel, mut lane) = (scene.kernel(), scene.recording.lane(source(scene.process)));
        let (set, mark) = (None, FrameMark::Boundary);
        push(
            &mut lane,
            &[100, 300].map(|ns| Event::Frame {
                time: START + ns,
                set,
                mark,
            }),
        );
        zone(&mut lane, START + 200, scene.main, "input");
        begin(&mut lane, START + 300, scene.main, "physics");
        let crash = fault(&scene, &mut kernel, scene.main, &[0x100]);
        kernel.push_crash(crash);
        scene.finish([kernel, lane]);
        for protocol in PROTOCOLS {
            let model = scene.view(protocol);
            let spans = model
                .zones()
                .map(|it| (it.time.start, it.time.end.unwrap()));
            assert_eq!(Vec::from_iter(spans), [(200, 210), (300, 500)]);
            assert_eq!(
                Vec::from_iter(model.frame_marks().iter().map(|it| it.start)),
                [100, 300]
            );
        }
    }
}

#[test]
fn only_samples_of_cpu_time_are_shown_and_by_their_weight() {
    let scene = Scene::new();
    let mut kernel = scene.kernel();
    let (thread, cpu) = (scene.main, Some(0));
    let stack = scene.stack(&mut kernel, &[0x100], StackEnd::Complete);
    for (kind, weight) in [
        (SampleKind::CpuTime, 3),
        (
            SampleKind::PageFault {
                block: 1,
                size: 4096,
            },
            4096,
        ),
    ] {
        let time = START + SECOND;
        push(
            &mut kernel,
            &[Event::Sample {
                time,
                thread,
                stack,
                kind,
                weight,
                cpu,
            }],
        );
    }
    scene.finish([kernel]);
    assert_eq!(scene.view(83).thread("main").samples.len(), 3);
}

#[test]
fn hardware_counters_are_sent_in_units_that_keep_their_ratio() {
    let scene = Scene::new();
    let mut kernel = scene.kernel();
    let stack = scene.stack(&mut kernel, &[0x100], StackEnd::Complete);
    for (name, weight) in [
        ("cycles", 3_000_000),
        ("instructions:u", 6_000_000),
        ("page-faults", 5_000_000),
    ] {
        let kind = SampleKind::PerfEvent {
            name: kernel.intern_name(name),
        };
        push(
            &mut kernel,
            &[Event::Sample {
                time: START + SECOND,
                thread: scene.main,
                stack,
                kind,
                weight,
                cpu: None,
            }],
        );
    }
    scene.finish([kernel]);
    let counts = scene.view(83).counts;
    assert_eq!((counts.hardware_samples, counts.samples), (9, 0));
}

#[test]
fn the_welcome_names_the_sessions_architecture() {
    for (arch, expected) in [
        (Arch::X86_64, CpuArch::X86_64),
        (Arch::Aarch64, CpuArch::ARM64),
        (Arch::Other, CpuArch::UNKNOWN),
    ] {
        let mut scene = Scene::new();
        let info = scene.recording.info().clone();
        scene.recording = Recording::new(SessionInfo { arch, ..info }, 1 << 20);
        scene.finish([]);
        assert_eq!(scene.view(83).welcome.cpu_arch, expected);
    }
}

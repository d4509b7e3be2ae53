//! Where threads blocked, and what the kernel did for them.

use std::fs::File;
use std::time::Duration;

use serde_json::Value;
use tracyd_recording::{Event, Next, Recording};
use tracyd_test_support::{Sandbox, Service, is_in_guest, wait_for};

use crate::helpers::crashes::functions;
use crate::helpers::profile::{BINARY, Profile, optimized, passes_through, start, tracyd};
use crate::helpers::stacks::Stacks;
use crate::helpers::users::FIRST_USER;

/// How many wait stacks pass through the function, and how many waits they stand for.
fn stacks_through(recording: &Recording, function: &str) -> (u64, u64) {
    let (mut cursor, mut stacks, mut waits) = (recording.cursor(), 0, 0);
    while let Next::Batch(batch) = cursor.next(Duration::ZERO) {
        for event in &batch.events {
            let &Event::WaitStack { stack, weight, .. } = event else {
                continue;
            };
            let stack = recording.stack(stack).unwrap();
            let mut symbols = stack
                .frames
                .iter()
                .map(|&frame| recording.symbol(frame).unwrap());
            if symbols.any(|symbol| symbol.frames.iter().any(|it| &*it.function == function)) {
                (stacks, waits) = (stacks + 1, waits + u64::from(weight));
            }
        }
    }
    (stacks, waits)
}

#[test]
fn a_wait_has_its_stack_and_waker_and_a_storm_is_thinned_without_bias() {
    let program = optimized("waits.c").flags(&["-w", "-fno-ipa-icf"]).build();
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let session = tracyd.run(&[], program, &[]);
    let report = tracyd.report(&session.finish());

    let passes = |wait: &&Value| {
        wait["frames"]
            .as_array()
            .unwrap()
            .iter()
            .any(|frame| frame["function"] == "wait_for_mutex")
    };
    let wait = report["waits"]
        .as_array()
        .unwrap()
        .iter()
        .find(passes)
        .unwrap();
    assert_eq!(
        (&wait["thread"], &wait["waker"]),
        (&"waiter".into(), &"holder".into())
    );
    assert!(wait["total_ns"].as_u64() > Some(90_000_000), "{wait}");

    let switches: u64 = session.wait_for_stdout("switches ").parse().unwrap();
    let pong = report["threads"]
        .as_array()
        .unwrap()
        .iter()
        .find(|thread| thread["name"] == "pong")
        .unwrap();
    assert!(
        pong["switches"].as_u64() >= Some(switches),
        "{pong} of {switches}"
    );
    let recording = Recording::open(File::open(&session.recording).unwrap()).unwrap();
    let [(often_stacks, often), (seldom_stacks, seldom)] =
        ["often", "seldom"].map(|it| stacks_through(&recording, it));
    // A guest switches too slowly for most of its waits to be thinned.
    let most = if is_in_guest() {
        switches
    } else {
        switches / 2
    };
    assert!(often_stacks + seldom_stacks < most);
    for (estimate, share) in [(often, 0.75), (seldom, 0.25)] {
        let ratio = estimate as f64 / (switches as f64 * share);
        assert!(
            (0.4..1.7).contains(&ratio),
            "{often} and {seldom} of {switches}"
        );
    }
}

#[test]
fn kernel_frames_lie_above_user_frames_for_those_who_may_see_them() {
    let sandbox = Sandbox::enter();
    let service = Service::start(BINARY, &sandbox, "");
    for (user, file, is_shown) in [(0, "root", true), (FIRST_USER, "user", false)] {
        let dd = [
            "dd",
            "if=/dev/urandom",
            "of=/dev/null",
            "bs=1M",
            "count=100",
        ];
        let profile = Profile::read(
            &tracyd(&sandbox),
            service.record(user, "run", file, &dd).finish(),
        );
        profile.assert_complete(20, 0.9);
        let share = profile.share(|stack| {
            ["do_syscall_64", "do_el0_svc"]
                .iter()
                .any(|it| passes_through(stack, &["__libc_start_main", it]))
        });
        assert!(
            if is_shown { share > 0.5 } else { share == 0.0 },
            "{:#?}",
            profile.stacks
        );
        assert!(
            profile
                .stacks
                .iter()
                .flat_map(|stack| &stack.frames)
                .all(|frame| !frame.contains("0xffff"))
        );
    }
}

#[test]
fn a_wait_has_its_kernel_frames_from_the_scheduler_on() {
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let report = tracyd.report(&tracyd.run(&[], "sleep", &["0.5"]).finish());
    let mut waits = report["waits"].as_array().unwrap().iter();
    let wait = waits
        .find(|it| functions(it).iter().any(|it| it.contains("nanosleep")))
        .unwrap();
    let kernel = &functions(wait)[..wait["kernel_frames"].as_u64().unwrap() as usize];
    assert!(
        kernel[0] == "__schedule" && kernel.contains(&"do_nanosleep"),
        "{wait}"
    );
}

#[test]
fn threads_that_were_parked_before_an_attach_have_their_stacks() {
    let (program, sandbox) = (optimized("standstill.cpp").build(), Sandbox::enter());
    let process = start(&sandbox, &program, &["deadlock"]);
    wait_for("the deadlock", || {
        (Stacks::of(&sandbox, process.pid()).0["deadlocks"][0].is_array()).then_some(())
    });
    let tracyd = tracyd(&sandbox);
    let report = tracyd.report(&tracyd.attach(&["-d", "1s"], &[process.pid()]).finish());
    for (thread, function) in [("teller", "deposit"), ("auditor", "audit")] {
        let mut waits = report["waits"].as_array().unwrap().iter();
        let wait = waits.find(|it| it["thread"] == thread).unwrap();
        assert!(functions(wait).contains(&function), "{wait}");
        assert!(wait["total_ns"].as_u64() > Some(900_000_000), "{wait}");
    }
}

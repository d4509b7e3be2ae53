//! Stacks of programs that were built without frame pointers.

use std::fs;

use tracyd_test_support::{FoldedStack, Process, Sandbox, few_samples, past_the_start, wait_for};

use crate::helpers::profile::{Profile, optimized, passes_through, start, text, tracyd};

/// Attaches until the process has had this much CPU time, however busy the machine is.
fn attach_for_cpu_time(sandbox: &Sandbox, process: &Process, seconds: f64) -> Profile {
    let cpu_time = || {
        let threads = fs::read_dir(format!("/proc/{}/task", process.pid()))
            .unwrap()
            .flatten();
        let stats =
            threads.filter_map(|thread| fs::read_to_string(thread.path().join("schedstat")).ok());
        stats
            .map(|stat| stat.split(' ').next().unwrap().parse::<f64>().unwrap() / 1e9)
            .sum::<f64>()
    };
    let tracyd = tracyd(sandbox);
    let session = tracyd.attach(&[], &[process.pid()]);
    let end = cpu_time() + seconds;
    wait_for("the program to run", || (cpu_time() > end).then_some(()));
    session.interrupt();
    let recording = session.finish();
    assert!(process.is_running());
    Profile::read(&tracyd, recording)
}

fn run(sandbox: &Sandbox, program: &str, args: &[&str]) -> Profile {
    let tracyd = tracyd(sandbox);
    let recording = tracyd.run(&[], program, args).finish();
    Profile::read(&tracyd, recording)
}

#[test]
fn attach_finds_each_share_forty_frames_deep() {
    let program = optimized("shares.c").build();
    let sandbox = Sandbox::enter();
    let profile = attach_for_cpu_time(&sandbox, &start(&sandbox, &program, &[]), 3.0);
    profile.assert_complete(1500, 0.99);
    for (function, expected) in [("sixty", 0.6), ("thirty", 0.3), ("ten", 0.1)] {
        let depth = |stack: &FoldedStack| {
            stack
                .frames
                .iter()
                .filter(|frame| *frame == "descend")
                .count()
        };
        let share = profile.share(|stack| stack.has(function) && depth(stack) == 40);
        assert!((share - expected).abs() < 0.05, "{function} has {share}");
    }
}

#[test]
fn ten_kilohertz_loses_nothing() {
    let program = optimized("exec_to.c").build();
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let profile = Profile::read(&tracyd, tracyd.run(&["-F", "10000"], program, &[]).finish());
    profile.assert_complete(1000, 0.99);
    assert_eq!(profile.samples("lost"), 0);
}

#[test]
fn a_chain_through_libc_is_exact() {
    let program = optimized("qsort_chain.c").build();
    let sandbox = Sandbox::enter();
    let profile = attach_for_cpu_time(&sandbox, &start(&sandbox, &program, &[]), 1.0);
    let in_libc = |frame: &String| ["libc", "sort"].iter().any(|part| frame.contains(part));
    let exact = profile.share(|stack| {
        let own: Vec<_> = stack
            .frames
            .iter()
            .filter(|frame| !in_libc(frame))
            .collect();
        let sorts = stack.frames.iter().any(|frame| frame.contains("qsort"));
        // An interrupt may add kernel frames.
        sorts
            && own
                .into_iter()
                .take(6)
                .eq(["_start", "main", "a", "b", "compare", "spin"])
    });
    assert!(exact >= 0.995, "{:#?}", profile.stacks);
}

#[test]
fn stacks_cross_signal_frames() {
    let program = optimized("signal_spin.c").build();
    let sandbox = Sandbox::enter();
    for args in [&[][..], &["own-stack"]] {
        let profile = run(&sandbox, text(&program), args);
        let in_handler = profile.count(|stack| stack.has("handler"));
        let whole = profile
            .count(|stack| passes_through(stack, &["_start", "main", "interrupted", "handler"]));
        assert!(
            in_handler > few_samples(100) && whole == in_handler,
            "{args:?}: {:#?}",
            profile.stacks
        );
    }
}

#[test]
fn the_vdso_is_named_and_keeps_its_callers() {
    let program = optimized("clock_loop.c").build();
    let sandbox = Sandbox::enter();
    let profile = run(&sandbox, text(&program), &[]);
    profile.assert_complete(200, 0.99);
    let in_vdso = |stack: &FoldedStack| {
        stack.frames.last().is_some_and(|leaf| {
            ["__vdso_clock_gettime", "__kernel_clock_gettime"].contains(&&**leaf)
        })
    };
    let whole = profile
        .count(|stack| in_vdso(stack) && passes_through(stack, &["_start", "main", "read_clock"]));
    let half = profile.samples("total") / 2;
    assert!(whole > few_samples(half), "{:#?}", profile.stacks);
}

#[test]
fn name_and_mappings_change_at_exec() {
    let [first, second] =
        ["exec_from.c", "exec_to.c"].map(|source| optimized(source).flags(&["-no-pie"]).build());
    let sandbox = Sandbox::enter();
    for from in ["main", "thread"] {
        let profile = run(&sandbox, text(&first), &[from, text(&second)]);
        profile.assert_complete(200, 0.99);
        for (thread, function) in [("exec_from", "before_exec"), ("exec_to", "after_exec")] {
            let named = profile.count(|stack| stack.has(function) && stack.thread == thread);
            assert!(named > few_samples(100), "{from}: {:#?}", profile.stacks);
            assert_eq!(named, profile.count(|stack| stack.has(function)));
        }
    }
}

#[test]
fn threads_and_children_that_start_during_the_attach_are_covered() {
    let program = optimized("spawner.c").build();
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let spawner = start(&sandbox, &program, &[]);
    let session = tracyd.attach(&[], &[spawner.pid()]);
    spawner.send_line("go");
    let started: usize = spawner.wait_for_stdout("started ").parse().unwrap();
    let profile = Profile::read(&tracyd, session.finish());
    let threads = profile.report["threads"].as_array().unwrap();
    assert_eq!(threads.len(), started + 1);
    assert!(
        threads
            .iter()
            .all(|thread| thread["switches"].as_u64() > Some(0))
    );
    profile.assert_complete(started as u64, 0.99);
}

const PERL: [&str; 2] = [
    "-e",
    r#"$| = 1; print "ready\n"; my %seen;
    while ((times)[0] < $ARGV[0]) { $seen{$_ % 999} = join ",", sort { $b <=> $a } map { s/1/2/gr } $_ .. $_ + 20 for 1 .. 2000 }"#,
];

#[test]
fn debians_perl_has_whole_stacks() {
    let sandbox = Sandbox::enter();
    let running = start(
        &sandbox,
        "/usr/bin/perl".as_ref(),
        &[PERL[0], PERL[1], "1000"],
    );
    let attached = attach_for_cpu_time(&sandbox, &running, 1.0);
    drop(running);
    for profile in [
        attached,
        run(
            &sandbox,
            "/usr/bin/perl",
            &[PERL[0], PERL[1], &past_the_start(1).to_string()],
        ),
    ] {
        profile.assert_complete(500, 0.99);
        assert!(profile.share(|stack| stack.has("perl_run")) > 0.9);
    }
}

#[test]
fn debians_xz_has_whole_stacks() {
    let sandbox = Sandbox::enter();
    let mut random = fastrand::Rng::with_seed(1);
    let input = sandbox.path("input");
    fs::write(
        &input,
        (0..3 << 20).map(|_| random.lowercase()).collect::<String>(),
    )
    .unwrap();
    let running = sandbox.spawn("sh", &["-c", "exec xz -T2 -1 </dev/urandom >/dev/null"]);
    let attached = attach_for_cpu_time(&sandbox, &running, 1.0);
    drop(running);
    for profile in [
        attached,
        run(
            &sandbox,
            "/usr/bin/xz",
            &["-T2", "--block-size=1MiB", text(&input)],
        ),
    ] {
        profile.assert_complete(200, 0.99);
    }
}

#[test]
fn works_from_inside_a_pid_namespace() {
    let program = optimized("exec_to.c").build();
    let sandbox = Sandbox::enter();
    let recording = sandbox.path("inner.tracyd");
    let inner = [
        crate::helpers::profile::BINARY,
        "run",
        "-o",
        text(&recording),
        "--",
        text(&program),
    ];
    sandbox
        .spawn(
            "unshare",
            &[&["--pid", "--fork", "--mount-proc"], &inner[..]].concat(),
        )
        .success();
    let profile = Profile::read(&tracyd(&sandbox), recording);
    assert!(
        profile.count(|stack| passes_through(stack, &["_start", "after_exec"])) > few_samples(100)
    );
    assert!(profile.report["threads"][0]["pid"].as_u64() < Some(10));
}

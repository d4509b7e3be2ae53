//! What gives way when tracyd falls behind, lacks memory, or meets the kernel's limit on its rate.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::Value;
use tracyd_test_support::{
    Guest, Kernel, Machine, Process, Program, Sandbox, Session, StrictViewer, wait_for,
};

use crate::helpers::clients::replay;
use crate::helpers::crashes::assert_whole;
use crate::helpers::processes::{signal, stop};
use crate::helpers::profile::{BINARY, Profile, optimized, start, text, tracyd};

/// Has the program obey these lines while tracyd is stopped.
fn unwatched(session: &Session, program: &Process, lines: &[&str]) {
    stop(session.pid());
    lines.iter().for_each(|line| program.send_line(line));
    let last = lines.last().unwrap();
    match *last {
        "crash" => drop(program.wait()),
        _ => drop(program.wait_for_stdout(&format!("did {last}"))),
    }
    signal(session.pid(), Signal::SIGCONT);
}

fn attach(sandbox: &Sandbox) -> (Process, Session) {
    let program = start(sandbox, &optimized("overload.c").build(), &[]);
    let session = tracyd(sandbox).attach(&[], &[program.pid()]);
    (program, session)
}

#[test]
fn wait_stacks_give_way_before_any_sample() {
    let sandbox = Sandbox::enter();
    let (mut program, session) = attach(&sandbox);
    unwatched(&session, &program, &["wait", "work"]);
    program.close_stdin();
    let losses = &tracyd(&sandbox).report(&session.finish())["losses"];
    assert!(
        losses["wait_stacks"].as_u64() > Some(0) && losses["samples"].is_null(),
        "{losses}"
    );
    assert!(session.stderr().contains(" wait stacks\n"));
}

#[test]
fn a_backlog_thins_samples_while_it_lasts_and_a_crash_still_has_every_stack() {
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let (program, session) = attach(&sandbox);
    let mut viewer = StrictViewer::new(83).connect(session.address);
    let mut rounds = 0;
    wait_for("the notice", || {
        rounds += 1;
        unwatched(&session, &program, &[&format!("flood {rounds}")]);
        std::thread::sleep(std::time::Duration::from_millis(50));
        session.stderr().contains("falling behind").then_some(())
    });
    viewer.read_until(|model| (model.messages.iter()).any(|it| it.text.contains("falling behind")));
    drop(viewer);
    program.send_line("calm");
    program.wait_for_stdout("did calm");
    unwatched(&session, &program, &["deep", "deep", "crash"]);

    let report = tracyd.report(&session.finish());
    assert_whole(&report["crashes"][0], 20);
    assert!(report["notes"].to_string().contains("falling behind"));
    let [count, lost, ns] =
        ["total", "lost", "total_ns"].map(|it| report["samples"][it].as_u64().unwrap());
    assert!(lost > 0 && ns > count * 1_000_000, "{}", report["samples"]);
    // Once the ring is empty, nearly each of the 250 ticks has its stack again.
    let mut functions = report["functions"].as_array().unwrap().iter();
    let calm = functions.find(|it| it["function"] == "calm").unwrap();
    assert!(calm["total_samples"].as_u64() > Some(150), "{calm}");
    let messages = replay(&tracyd, &session.recording).messages;
    assert!(messages.iter().any(|it| it.text.contains("falling behind")));
}

#[test]
#[ignore = "long: links 2 GB of debug information"]
fn huge_debug_information_under_a_small_limit_on_a_busy_host_costs_only_lines() {
    const LIMIT: u64 = 500_000_000;
    let sandbox = Sandbox::enter();
    let sources = ["named.c", "large_debug_info.s"].map(Program::new);
    let [code, filler] = sources.each_ref().map(|it| text(it.source()));
    let flags = [
        "-O2",
        "-g",
        "-DNAME=large",
        "-Wa,--defsym,ENTRIES=2000000000",
    ];
    let link = sandbox.spawn(
        "gcc",
        &[&flags[..], &["-o", "named", code, filler]].concat(),
    );
    assert!(
        link.wait_within(5 * tracyd_test_support::DEADLINE)
            .status
            .success()
    );
    assert!(fs::metadata(sandbox.path("named")).unwrap().len() > 2_000_000_000);

    let copies = 2 * tracyd_sys::host::online_cpus().unwrap().len();
    let script = format!(
        "time -o peak -f %M prlimit --data={LIMIT} {BINARY} run -o out \
            sh -c 'for _ in $(seq {copies}); do for _ in 1 2 3 4 5; do echo | ./named; done & done; wait'"
    );
    let said = sandbox.spawn("sh", &["-c", &script]).success().stderr;
    let peak_kib: u64 = fs::read_to_string(sandbox.path("peak"))
        .unwrap()
        .trim()
        .parse()
        .unwrap();
    println!("peak: {peak_kib} KiB\n{said}");
    assert!(peak_kib << 10 < LIMIT);

    let tracyd = tracyd(&sandbox);
    let profile = Profile::read(&tracyd, sandbox.path("out"));
    profile.assert_complete(500, 0.95);
    assert!(profile.share(|stack| stack.has("large")) > 0.8);
    let loss = "do not fit the memory limit";
    assert!(said.contains(loss) && profile.report["notes"].to_string().contains(loss));
    let messages = replay(&tracyd, &sandbox.path("out")).messages;
    assert!(messages.iter().any(|it| it.text.contains(loss)));
}

const SETTING: &str = "/proc/sys/kernel/perf_event_max_sample_rate";

/// Profiles a busy program, with the limit lowered before the start or after it.
fn assert_rate_is_limited(guest: &mut Guest, is_midway: bool) {
    let (lower, nothing) = (format!("echo 100 >{SETTING}"), String::new());
    let [before, after] = if is_midway {
        [nothing, lower]
    } else {
        [lower, nothing]
    };
    let printed = guest.success(&format!(
        "echo 100000 >{SETTING}; rm -f said; {before}
        ./shares >/dev/null & program=$!
        ./tracyd attach -o out $program 2>said & tracyd=$!
        until grep -qs 'viewers can connect' said; do sleep 0.1; done
        sleep 0.5; {after}
        sleep 8; kill $program; wait $tracyd
        ./tracyd report --json out"
    ));
    let report: Value = serde_json::from_str(&printed).unwrap();
    let (said, notes) = (guest.success("cat said"), report["notes"].to_string());
    let words = "kernel.perf_event_max_sample_rate is 100, so tracyd samples at ";
    assert!(said.contains(words) && notes.contains(words), "{said}");
    let [sampled, running] = [
        &report["samples"]["total_ns"],
        &report["threads"][0]["running_ns"],
    ];
    let ratio = sampled.as_f64().unwrap() / running.as_f64().unwrap();
    println!("sampled over running time: {ratio:.3}");
    // At the period that was asked for, it would be a quarter or less.
    assert!((0.5..1.5).contains(&ratio), "{ratio}");
}

#[test]
#[ignore = "long: boots two guests"]
fn a_low_limit_on_the_rate_is_named_and_times_stay_right() {
    for kernel in [Kernel::Oldest, Kernel::Newest] {
        let machine = Machine::quick().kernel(kernel).file(BINARY);
        let mut guest = machine.file(optimized("shares.c").build()).boot();
        assert_rate_is_limited(&mut guest, false);
        assert_rate_is_limited(&mut guest, true);
        assert!(!guest.success("cat said").contains("Without probes"));
        // Without probes the timers cannot be slowed midway, so the kernel holds them back.
        guest.success("mount -t tmpfs none /sys/kernel/btf");
        assert_rate_is_limited(&mut guest, true);
    }
}

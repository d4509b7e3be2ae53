//! Whole stacks from large frames, other linkers, other libcs and other languages.

use tracyd_test_support::{
    FoldedStack, Process, Program, Sandbox, StrictViewer, is_in_guest, past_the_start,
};

use crate::helpers::profile::{Profile, optimized, passes_through, text, tracyd};
use crate::helpers::unwinding::{assert_all_in, run};

#[test]
fn every_linker_and_kind_of_table_gives_the_same_chain_and_lines() {
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let source = std::fs::read_to_string(Program::new("deep.c").source()).unwrap();
    // The calls in `last_call` and `realign` are their last instructions.
    let calls = [
        ("bottom", "KEEP void bottom(void) { burn(seconds); }"),
        ("leave", "bottom();"),
        ("last_call", "KEEP void last_call(void) { leave(); }"),
        ("realign", "last_call();"),
        (
            "main",
            r#"else if (!strcmp(arguments[1], "odd")) realign(count);"#,
        ),
    ];
    let builds = [
        ("gcc", "-fuse-ld=bfd -no-pie"),
        ("gcc", "-fuse-ld=lld -pie"),
        ("gcc", "-fuse-ld=lld -static-pie"),
        ("gcc", "-fuse-ld=mold -pie"),
        ("gcc", "-fuse-ld=mold -static"),
        ("gcc", "-fno-asynchronous-unwind-tables"),
        ("musl-gcc", "-pie"),
    ];
    for (compiler, flags) in builds {
        let flags: Vec<_> = flags.split(' ').collect();
        let program = optimized("deep.c").compiler(compiler).flags(&flags).build();
        let recording = tracyd
            .run(&["-F", "499"], program, &["odd", "0.1"])
            .finish();
        let profile = Profile::read(&tracyd, recording.clone());
        assert_all_in(&profile, "bottom", |stack| {
            is_whole(stack, compiler) && passes_through(stack, &["main", "bottom"])
        });
        let replay = tracyd.replay(&recording);
        let model = StrictViewer::new(83).connect(replay.address).finish();
        let mut checked = 0;
        for sample in model.samples().filter(|it| it.stack.mentions("bottom")) {
            let own = (sample.stack.frames()).filter(|it| it.file.ends_with("/deep.c"));
            let line = |number: u32| source.lines().nth(number as usize - 1).unwrap().trim();
            let found: Vec<_> = own.map(|it| (&*it.function, line(it.line))).collect();
            assert_eq!(found, calls, "{compiler} {flags:?}");
            checked += 1;
        }
        assert!(checked > 10);
    }
}

#[test]
fn musls_signal_frames_are_crossed() {
    let program = optimized("signal_spin.c").compiler("musl-gcc").build();
    let sandbox = Sandbox::enter();
    for args in [&[][..], &["own-stack"]] {
        assert_all_in(&run(&sandbox, text(&program), args), "handler", |stack| {
            is_whole(stack, "musl-gcc")
                && passes_through(stack, &["main", "interrupted", "handler"])
        });
    }
}

#[test]
fn openssl_and_openblas_have_their_callers() {
    let sandbox = Sandbox::enter();
    let program = (optimized("assembly_libraries.c").flags(&["-lcrypto", "-lopenblas"])).build();
    for work in ["seal", "multiply"] {
        let seconds = (0.3 * past_the_start(1) as f64).to_string();
        let mut args = vec!["OPENBLAS_NUM_THREADS=1", text(&program), work, &seconds];
        // OpenBLAS takes the emulated CPU for an Opteron, and uses instructions that it lacks.
        if is_in_guest() && cfg!(target_arch = "x86_64") {
            args.insert(0, "OPENBLAS_CORETYPE=Prescott");
        }
        let profile = run(&sandbox, "env", &args);
        profile.assert_complete(50, 0.99);
        assert_all_in(&profile, work, |it| {
            passes_through(it, &["_start", "main", work])
        });
    }
}

#[test]
fn a_fibers_stack_is_whole_and_has_one_root() {
    let sandbox = Sandbox::enter();
    let program = optimized("fibers.cpp").flags(&["-lboost_context"]).build();
    for library in ["boost", "ucontext"] {
        let profile = run(&sandbox, text(&program), &[library, "0.2"]);
        let mut in_fiber = profile.stacks.iter().filter(|it| it.has("work"));
        let root = in_fiber.next().unwrap().frames[0].clone();
        assert!(!root.starts_with('['), "{:?}", profile.stacks);
        assert_all_in(&profile, "work", |it| it.frames[0] == root);
    }
}

#[test]
fn a_stripped_go_program_has_whole_stacks_and_names() {
    let sandbox = Sandbox::enter();
    let mut go = sandbox.command("go");
    go.args(["build", "-ldflags=-s -w", "-o", "trees"])
        .env("GOCACHE", sandbox.path("cache"));
    Process::spawn(go.arg(Program::new("trees.go").source())).success();
    let profile = run(&sandbox, "./trees", &["150"]);
    profile.assert_complete(100, 0.95);
    assert!(profile.count(|it| passes_through(it, &["runtime.goexit", "main.grow"])) > 20);
}

#[test]
fn luajit_keeps_its_native_callers_in_the_interpreter_and_in_traces() {
    let sandbox = Sandbox::enter();
    // Forty values that live across a call make a trace spill, and the branch makes it exit.
    let values = Vec::from_iter((0..40).map(|it| format!("v{it}")));
    let (names, sum) = (values.join(","), values.join("+"));
    let updates = String::from_iter(values.iter().map(|it| format!("{it}={it}*0.5+i ")));
    let spills = format!(
        "local {names}={}0 for i=1,9999 do {updates} s=math.sin({sum}) if s>0.9 then s=#tostring(s) end end",
        "0,".repeat(39)
    );
    let works = [
        "for i=1,99999 do s=(s+i)%1021+math.floor(i/3) end",
        &spills,
        "pcall(tostring, {}) for i=1,99999 do s=(s+i)%1021 end",
        "coroutine.wrap(function() for i=1,99999 do s=(s+i)%1021 end end)()",
        "for i=1,9999 do s=back(function() return i end) end",
    ];
    for library in ["-lluajit-5.1", "-l:libluajit-5.1.a"] {
        let flags = ["-I/usr/include/luajit-2.1", library, "-lm"];
        let program = optimized("lua_host.c").flags(&flags).build();
        for (mode, work) in ["on", "off"]
            .into_iter()
            .flat_map(|it| works.map(|work| (it, work)))
        {
            let script = format!(
                "jit.{mode}() back(function() local s=0 while os.clock()<0.25 do {work} end end)"
            );
            let profile = run(&sandbox, text(&program), &[&script]);
            profile.assert_complete(100, 0.99);
            // String functions run no traces, so one above a trace comes from a stale return address.
            let is_stale = |it: &FoldedStack| {
                let mut callees = it.frames.iter().skip_while(|it| !it.starts_with("lj_str"));
                callees.any(|it| it.starts_with("[anonymous]"))
            };
            assert_eq!(profile.count(is_stale), 0, "{library} {script}");
            let whole =
                profile.count(|it| passes_through(it, &["_start", "main", "run_script", "back"]));
            assert!(
                whole * 10 >= profile.count(|_| true) * 9,
                "{library} {script}: {whole}"
            );
        }
    }
}

#[test]
fn node_has_whole_stacks_and_its_own_functions() {
    let sandbox = Sandbox::enter();
    let script =
        "function hot() { return [...Array(999).keys()].map(String).sort((a, b) => b - a) }
        while (process.cpuUsage().user < process.argv[1] * 1e6) JSON.stringify(hot())";
    let in_own_tmp =
        "mount -t tmpfs none /tmp; cd /tmp; node --perf-basic-prof -e \"$0\" $1; sleep 1";
    let profile = run(
        &sandbox,
        "unshare",
        &[
            "--mount",
            "sh",
            "-c",
            in_own_tmp,
            script,
            &past_the_start(1).to_string(),
        ],
    );
    profile.assert_complete(200, 0.95);
    assert!(profile.samples("by_frame_pointers") > 100);
    let marked = profile.count(|it| passes_through(it, &["_start", "[by frame pointers]"]));
    assert!(marked > 100, "{:?}", profile.stacks);
    assert_eq!(profile.count(|it| it.frames[0] == "[by frame pointers]"), 0);
    let in_script = profile.count(|stack| stack.frames.iter().any(|it| it.contains(" [eval]:")));
    assert!(in_script > 50, "{:?}", profile.stacks);
}

/// On arm64, musl's `_start` jumps on and leaves no frame.
fn is_whole(stack: &FoldedStack, compiler: &str) -> bool {
    stack.frames[0] == "_start"
        || cfg!(target_arch = "aarch64")
            && compiler == "musl-gcc"
            && !stack.frames[0].starts_with('[')
}

//! node, the JVM, .NET and Wasmtime name their code, or the user learns how to make them.

use std::fs;
use std::path::{Path, PathBuf};

use nix::sys::signal::Signal;
use tracyd_test_support::runtimes::{conda_package, wasmtime_for_python};
use tracyd_test_support::{Process, Program, Sandbox, Service, Session, wait_for};

use crate::helpers::profile::{BINARY, Profile, start, text, tracyd};
use crate::helpers::sources::frames_of;
use crate::helpers::users::FIRST_USER;

const HINT: &str = "in JIT code without names";

/// Copies a test program to where every user can read it.
fn source(sandbox: &Sandbox, name: &str) -> PathBuf {
    sandbox.copy(Program::new(name).source())
}

/// The programs spend 750 ms in `heavy` and 250 ms in `light`, and a sample stands for 1 ms.
#[track_caller]
fn assert_split(profile: &Profile) {
    let [heavy, light] = ["heavy", "light"]
        .map(|name| profile.count(|stack| stack.frames.iter().any(|frame| frame.contains(name))));
    assert!(
        (600..=825).contains(&heavy) && (175..=300).contains(&light),
        "{heavy} and {light}: {:#}",
        profile.report["functions"]
    );
}

#[track_caller]
fn assert_named(sandbox: &Sandbox, session: &Session) {
    let profile = Profile::read(&tracyd(sandbox), session.finish());
    assert_split(&profile);
    profile.assert_complete(800, 0.9);
    assert!(!session.stderr().contains(HINT), "{}", session.stderr());
}

#[track_caller]
fn assert_hint(sandbox: &Sandbox, session: &Session, flag: &str) {
    let page = tracyd(sandbox).output(&["report", text(&session.finish())]);
    for said in [session.stderr(), page.stdout] {
        assert!(said.contains(HINT) && said.contains(flag), "{said}");
    }
}

/// Runs a shell script with a `/tmp` of its own, which stays at `tmp` in the sandbox. `$0` is tracyd,
/// and the working directory is `work`. Both directories start empty.
fn in_own_tmp(sandbox: &Sandbox, script: &str, words: &[&str]) -> Process {
    // The checkout and the sandbox may lie in `/tmp`, and have to stay visible.
    let script = format!(
        r#"rm -rf tmp work; mkdir tmp work
        for it in /tmp/*/; do case "$PWD/ $0 $*" in *"$it"*) mkdir ".$it"; mount --bind "$it" ".$it";; esac; done
        mount --rbind tmp /tmp; cd work; set +e; {script}"#
    );
    let start = ["--mount", "sh", "-ec", &script, BINARY];
    sandbox.spawn("unshare", &[&start, words].concat())
}

/// Lists what a script of [`in_own_tmp`] has left, apart from the places that were mounted.
fn files_left(sandbox: &Sandbox) -> Vec<String> {
    let entries = ["tmp", "work"].map(|it| fs::read_dir(sandbox.path(it)).unwrap());
    let entries = entries.into_iter().flatten().flatten();
    let names = entries.map(|it| (it.file_name().into_string().unwrap(), it.path().is_dir()));
    let left = names.filter(|(name, is_dir)| !is_dir || name.starts_with("tracyd-jit"));
    left.map(|it| it.0).collect()
}

/// The command prints the same under `run` as alone, and leaves no file.
#[track_caller]
fn assert_unchanged(sandbox: &Sandbox, command: &[&str]) {
    let [alone, profiled] = ["", "$0 run --no-output --"].map(|run| {
        let script = format!(r#"{run} sh -c '"$@" 2>&1; echo status $?' sh "$@""#);
        in_own_tmp(sandbox, &script, command).success().stdout
    });
    assert_eq!(profiled, alone);
    assert!(alone.contains("status 0"), "{alone}");
    assert_eq!(files_left(sandbox), [""; 0]);
}

/// Prints the variables and the descriptors that a process has inherited.
const SHOW_INHERITED: &str = "env | grep -v '^TRACY\\|^_=' | sort; ls /proc/self/fd";

fn check_node(node: &str) {
    let sandbox = Sandbox::enter();
    let (tracyd, script) = (tracyd(&sandbox), source(&sandbox, "split.js"));
    let through_shell = ["-c", r#""$0" "$1"; true"#, node, text(&script)];
    assert_named(&sandbox, &tracyd.run(&[], "sh", &through_shell));

    let show = "console.log(process.execArgv.length, process.env.NODE_OPTIONS);
        new worker_threads.Worker('1', { eval: true });
        child_process.execSync(process.argv[1], { stdio: 'inherit' });
        child_process.execFileSync(process.execPath, ['-e', '1'])";
    assert_unchanged(&sandbox, &[node, "-e", show, SHOW_INHERITED]);
    assert_unchanged(&sandbox, &[node, "--jitless", "-e", "1"]);

    let session = tracyd.run(&[], node, &["--perf-prof", text(&script)]);
    assert_named(&sandbox, &session);
    let frames = frames_of(&session.recording, "heavy");
    let mut with_lines = frames.iter().filter(|it| !it.file.is_empty());
    assert!(
        with_lines.all(|it| *it.file == *text(&script) && (2..=5).contains(&it.line)),
        "{frames:?}"
    );
    assert!(frames.iter().any(|it| it.line == 3), "{frames:?}");
}

#[test]
fn node_names_its_functions_under_run_and_shows_no_sign_of_it() {
    check_node("node");
}

#[test]
#[ignore = "long: installs four versions of node"]
fn each_version_of_node_names_its_functions() {
    for version in [18, 22, 24, 26] {
        println!("node {version}");
        let prefix = conda_package(&format!("nodejs={version}"));
        check_node(text(&prefix.join("bin/node")));
    }
}

#[test]
fn an_ordinary_user_gets_nodes_names_from_a_map_and_from_a_jitdump() {
    let sandbox = Sandbox::enter();
    let (script, service) = (
        source(&sandbox, "split.js"),
        Service::start(BINARY, &sandbox, ""),
    );
    for command in [&["node"][..], &["node", "--perf-prof"]] {
        let command = [command, &[text(&script)]].concat();
        assert_named(
            &sandbox,
            &service.record(FIRST_USER, "run", "own", &command),
        );
    }
}

#[test]
fn the_users_own_choices_for_node_hold() {
    let sandbox = Sandbox::enter();
    let run = "$0 run --no-output";
    for (script, kept) in [
        (format!("{run} node --perf-basic-prof -e 1"), "perf-"),
        (
            format!("NODE_OPTIONS=--perf-basic-prof {run} node -e 1"),
            "perf-",
        ),
        (format!("{run} node -r fs --prof -e 1"), "isolate-"),
        (
            format!("{run} sh -c 'echo >/tmp/perf-$$.map; exec node -e 1'"),
            "perf-",
        ),
    ] {
        in_own_tmp(&sandbox, &script, &[]).success();
        let left = files_left(&sandbox);
        assert!(
            left.iter().any(|it| it.starts_with(kept)),
            "{script}: {left:?}"
        );
    }
    // V8 would abort if it were asked for a map that it cannot write.
    let read_only = format!("mount -o remount,bind,ro /tmp && {run} node -e 1");
    in_own_tmp(&sandbox, &read_only, &[]).success();

    let script = source(&sandbox, "split.js");
    let session = tracyd(&sandbox).run(&["--no-jit-names"], "node", &[text(&script)]);
    assert_hint(&sandbox, &session, "--perf-basic-prof");
}

#[test]
fn nodes_map_is_removed_even_if_tracyd_is_killed() {
    let sandbox = Sandbox::enter();
    let wait = "console.log('ready'); process.stdin.resume()";
    let mut run = in_own_tmp(&sandbox, r#"exec $0 run --no-output node -e "$1""#, &[wait]);
    run.wait_for_stdout("ready");
    assert_eq!(files_left(&sandbox).len(), 2);
    run.signal(Signal::SIGKILL);
    run.close_stdin();
    wait_for("the removal", || {
        files_left(&sandbox).is_empty().then_some(())
    });
}

fn check_jvm(bin: &Path) {
    let sandbox = Sandbox::enter();
    let (tracyd, java) = (tracyd(&sandbox), bin.join("java"));
    let source = source(&sandbox, "Split.java");
    sandbox.spawn(bin.join("javac"), &[text(&source)]).success();
    let map_of = |pid: u64| format!("/tmp/perf-{pid}.map");
    // Inlining would leave the two functions without frames of their own.
    let main = ["-XX:-Inline", "-cp", ".", "Split"];

    let process = start(&sandbox, &java, &[&main[..], &["pause"]].concat());
    let session = tracyd.attach(&[], &[process.pid()]);
    process.send_line("");
    process.wait_for_stdout("done");
    session.signal(Signal::SIGINT);
    assert_hint(&sandbox, &session, "-XX:+PreserveFramePointer");
    let (pid, map) = (process.pid().to_string(), map_of(process.pid().into()));
    (sandbox.spawn(bin.join("jcmd"), &[&pid, "Compiler.perfmap"])).success();
    process.send_line("");
    let symbolize = [
        "symbolize",
        text(&session.recording),
        "-o",
        "named",
        "--perf-map",
        &map,
    ];
    Process::spawn(&mut tracyd.command(&symbolize)).success();
    fs::remove_file(map).unwrap();
    let named = Profile::read(&tracyd, sandbox.path("named"));
    assert_split(&named);
    assert!(!named.report["notes"].to_string().contains(HINT));

    // The flags of the hint do what it promises.
    let said = session.stderr();
    let flags = said.split([' ', '.']).filter(|it| it.starts_with("-XX:"));
    let session = tracyd.run(&[], &java, &Vec::from_iter(flags.chain(main)));
    assert_named(&sandbox, &session);
    let pid = tracyd.report(&session.recording)["session"]["pid"].as_u64();
    fs::remove_file(map_of(pid.unwrap())).unwrap();
}

#[test]
fn the_jvm_gets_a_hint_whose_flags_and_whose_later_map_give_names() {
    check_jvm("/usr/bin".as_ref());
}

#[test]
#[ignore = "long: installs a JDK"]
fn a_recent_jvm_gets_names_in_the_same_ways() {
    check_jvm(&conda_package("openjdk=25").join("bin"));
}

#[test]
#[ignore = "long: installs two versions of .NET"]
fn dotnet_names_its_methods_under_run_and_from_its_own_files() {
    for version in [8, 10] {
        println!(".NET {version}");
        let prefix = conda_package(&format!("dotnet-sdk={version}"));
        let sandbox = Sandbox::enter();
        let (tracyd, root) = (tracyd(&sandbox), prefix.join("lib/dotnet"));
        let (dotnet, launcher) = (root.join("dotnet"), sandbox.path("out/split"));
        let root = format!("DOTNET_ROOT={}", root.display());
        let variables = [&root, "DOTNET_SYSTEM_GLOBALIZATION_INVARIANT=1"];
        let run = |options: &[&str], words: &[&str]| {
            tracyd.run(options, "env", &[&variables, words].concat())
        };
        source(&sandbox, "split.cs");
        let project = format!(
            r#"<Project Sdk="Microsoft.NET.Sdk"><PropertyGroup><OutputType>Exe</OutputType>
            <TargetFramework>net{version}.0</TargetFramework></PropertyGroup></Project>"#
        );
        fs::write(sandbox.path("split.csproj"), project).unwrap();
        let build = [
            "build",
            "--source=.",
            "--disable-build-servers",
            "-c=Release",
            "-o=out",
        ];
        let mut command = sandbox.command("env");
        command
            .args(variables)
            .args(["DOTNET_CLI_TELEMETRY_OPTOUT=1", text(&dotnet)])
            .args(build);
        Process::spawn(command.env("DOTNET_CLI_HOME", sandbox.dir())).success();

        // The compiler maps far more generated code than the program does.
        let sdk = fs::read_dir(prefix.join("lib/dotnet/sdk")).unwrap().next();
        let compiler = sdk.unwrap().unwrap().path().join("Roslyn/bincore/csc.dll");
        let compile = r#""$0" "$1" split.cs; true"#;
        let session = run(&[], &["sh", "-c", compile, text(&dotnet), text(&compiler)]);
        Profile::read(&tracyd, session.finish()).assert_complete(200, 0.97);

        let launcher = text(&launcher);
        assert_named(&sandbox, &run(&[], &[launcher]));
        assert_named(&sandbox, &run(&[], &[text(&dotnet), "out/split.dll"]));
        let show = [launcher, "sh", "-c", SHOW_INHERITED];
        assert_unchanged(&sandbox, &[&["env"][..], &variables, &show].concat());
        let session = run(&["--no-jit-names"], &[launcher]);
        assert_hint(&sandbox, &session, "DOTNET_PerfMapEnabled=3");

        // 1 asks for both files. The jitdump of .NET 10 breaks off at its start, so 2 fails there.
        for setting in 1..=if version < 10 { 2 } else { 1 } {
            let session = run(
                &[],
                &[&format!("DOTNET_PerfMapEnabled={setting}"), launcher],
            );
            assert_named(&sandbox, &session);
            let pid = &tracyd.report(&session.recording)["session"]["pid"];
            fs::remove_file(format!("/tmp/jit-{pid}.dump")).unwrap();
            let has_map = fs::remove_file(format!("/tmp/perf-{pid}.map")).is_ok();
            assert_eq!(has_map, setting == 1);
            let _ = fs::remove_file(format!("/tmp/perfinfo-{pid}.map"));
        }
    }
}

#[test]
#[ignore = "long: installs Wasmtime"]
fn wasmtime_gets_a_hint_and_names_from_its_jitdump() {
    let path = format!("PYTHONPATH={}", wasmtime_for_python().display());
    let sandbox = Sandbox::enter();
    let (tracyd, script) = (tracyd(&sandbox), source(&sandbox, "split_wasm.py"));
    let command = [&path, "python3", "-B", text(&script), "jitdump"];
    assert_named(&sandbox, &tracyd.run(&[], "env", &command));
    let session = tracyd.run(&[], "env", &command[..4]);
    assert_hint(&sandbox, &session, "--profile=jitdump");
}

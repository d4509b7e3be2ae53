//! What the viewer's symbol view gets (code, lines and source text), and its view of wait stacks.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use tracyd_recording::{Recording, SourceFrame};
use tracyd_test_support::model::{Model, Stack, Symbol};
use tracyd_test_support::{
    PROTOCOLS, Program, Sandbox, Service, Session, StrictViewer, Tracyd, wait_for,
};

use crate::helpers::profile::{BINARY, text, tracyd};
use crate::helpers::users::FIRST_USER;

const EMBED: &[&str] = &["--embed-source"];

/// A program with sources of its own, which a test may change or delete.
struct Built {
    binary: PathBuf,
    source: PathBuf,
    header: PathBuf,
}

impl Built {
    fn new(sandbox: &Sandbox) -> Self {
        let [source, header] = ["listed.c", "burn.h"].map(|name| {
            fs::copy(Program::new(name).source(), sandbox.path(name)).unwrap();
            sandbox.path(name)
        });
        let binary = sandbox.path("listed");
        let args = [
            "-g",
            "-O2",
            "-Wl,--build-id",
            text(&source),
            "-o",
            text(&binary),
        ];
        sandbox.spawn("gcc", &args).success();
        Self {
            binary,
            source,
            header,
        }
    }

    /// Runs it until it has been sampled in `hot`, and has waited.
    fn record(&self, tracyd: &Tracyd, options: &[&str]) -> (PathBuf, Model) {
        let session = tracyd.run(options, &self.binary, &[]);
        let mut viewer = StrictViewer::new(83).connect(session.address);
        viewer.read_until(|model| {
            let mut waits = model.threads.values().flat_map(|it| &it.wait_stacks);
            symbol(model, "hot").is_some() && waits.any(|it| it.stack.mentions("only_calls"))
        });
        session.send_line("");
        let model = viewer.finish();
        (session.finish(), model)
    }

    fn delete(&self) {
        for path in [&self.binary, &self.source, &self.header] {
            fs::remove_file(path).unwrap();
        }
    }
}

fn symbol<'a>(model: &'a Model, function: &str) -> Option<&'a Symbol> {
    let stacks = model.samples().map(|sample| &sample.stack);
    let crash = model.crash.iter().flat_map(|crash| &crash.stack);
    let mut frames = stacks.chain(crash).flat_map(|stack| stack.frames());
    model
        .symbols
        .get(&frames.find(|it| it.function == function)?.symbol)
}

fn replay(tracyd: &Tracyd, recording: &Path, protocol: u32) -> Model {
    let replay = tracyd.replay(recording);
    StrictViewer::new(protocol).connect(replay.address).finish()
}

/// Whether the file has code or text. It must not have just one of them.
fn embeds(recording: &Path, built: &Built) -> bool {
    let recording = Recording::open(File::open(recording).unwrap()).unwrap();
    let has_text = recording.source_file(text(&built.source)).is_some();
    assert_eq!(has_text, recording.has_listings());
    has_text
}

/// Whether a viewer gets the code of `hot`, and the text of its file.
fn shown(replay: &Session, built: &Built) -> (bool, bool) {
    let model = StrictViewer::new(83).connect(replay.address).finish();
    let has_code = symbol(&model, "hot").unwrap().code.is_some();
    (has_code, model.sources[text(&built.source)].is_some())
}

fn line_of(source: &str, text: &str) -> u32 {
    source.lines().position(|line| line.contains(text)).unwrap() as u32 + 1
}

#[test]
fn code_lines_and_text_come_from_the_files_or_are_embedded() {
    let sandbox = Sandbox::enter();
    let (built, tracyd) = (Built::new(&sandbox), tracyd(&sandbox));
    let binary = fs::read(&built.binary).unwrap();
    let [source, header] = [&built.source, &built.header].map(|it| fs::read_to_string(it).unwrap());
    let (recording, live) = built.record(&tracyd, EMBED);
    let (plain, plain_live) = built.record(&tracyd, &[]);
    assert!(!embeds(&plain, &built));
    let restored = PROTOCOLS.map(|protocol| replay(&tracyd, &plain, protocol));
    built.delete();
    let replays = PROTOCOLS.map(|protocol| replay(&tracyd, &recording, protocol));
    for model in replays.iter().chain(&restored).chain([&live, &plain_live]) {
        assert_eq!(model.sources[text(&built.source)].as_ref(), Some(&source));
        assert_eq!(model.sources[text(&built.header)].as_ref(), Some(&header));
        let hot = symbol(model, "hot").unwrap();
        assert_eq!(hot.file, text(&built.source));
        assert!(
            hot.line.abs_diff(line_of(&source, "void hot(")) <= 1,
            "{hot:?}"
        );

        // Code lies in this file at its own address, which is the low half of the viewer's.
        let code = hot.code.as_ref().unwrap();
        let start = hot.places[0].frames().last().unwrap().address as u32 as usize;
        assert_eq!(*code, binary[start..][..code.len()]);

        let places = Vec::from_iter(
            hot.places
                .iter()
                .map(|place| Vec::from_iter(place.frames().map(|it| (&*it.function, it.line)))),
        );
        for expected in [
            vec![
                ("spin", line_of(&header, "step < steps")),
                ("hot", line_of(&source, "spin(steps)")),
            ],
            vec![("hot", line_of(&source, "steps < 0"))],
            vec![("seldom", line_of(&source, "void seldom("))],
        ] {
            assert!(places.contains(&expected), "{expected:?} in {places:?}");
        }
        assert!(places.iter().flatten().all(|it| it.1 > 0), "{places:?}");
        assert_eq!(symbol(model, "main").unwrap().code, None);
    }
}

#[test]
fn a_replay_has_the_text_as_it_was_built_or_none() {
    let sandbox = Sandbox::enter();
    let (built, tracyd) = (Built::new(&sandbox), tracyd(&sandbox));
    let source = fs::read_to_string(&built.source).unwrap();
    let rewrite = |path: &Path, time| {
        fs::write(path, "// other text\n").unwrap();
        File::open(path).unwrap().set_modified(time).unwrap();
    };
    let built_at = fs::metadata(&built.binary).unwrap().modified().unwrap();
    rewrite(&built.header, built_at + Duration::from_millis(1));
    let (recording, _) = built.record(&tracyd, EMBED);
    rewrite(&built.source, SystemTime::UNIX_EPOCH);
    let model = replay(&tracyd, &recording, 83);
    assert_eq!(model.sources[text(&built.source)], Some(source));
    assert_eq!(model.sources[text(&built.header)], None);
}

#[test]
fn a_replay_takes_only_the_same_build_and_sources_from_before_the_session() {
    let sandbox = Sandbox::enter();
    let (built, tracyd) = (Built::new(&sandbox), tracyd(&sandbox));
    let (recording, _) = built.record(&tracyd, &[]);
    let shell = |script| sandbox.spawn("sh", &["-ec", script]).success();

    shell("mkdir kept; mv listed kept; gcc -g -O1 -Wl,--build-id listed.c -o listed");
    let other_build = tracyd.replay(&recording);
    assert_eq!(shown(&other_build, &built), (false, false));
    other_build.wait_for_stderr(&format!("lacks the code of {}", text(&built.binary)));

    shell("objcopy --only-keep-debug kept/listed listed");
    assert_eq!(shown(&tracyd.replay(&recording), &built), (false, false));

    shell("rm listed; mkfifo listed");
    let mut command = tracyd.command(&["replay", "--debug-dir", "kept", text(&recording)]);
    let moved = Session::start(&mut command, recording.clone());
    assert_eq!(shown(&moved, &built), (true, true));

    shell("mv kept/listed listed; touch listed.c; touch listed");
    assert_eq!(shown(&tracyd.replay(&recording), &built), (true, false));

    shell("rm listed.c; mkfifo listed.c; touch -d @0 listed.c");
    assert_eq!(shown(&tracyd.replay(&recording), &built), (true, false));
}

#[test]
fn a_replay_serves_no_file_that_only_the_recording_names() {
    let sandbox = Sandbox::enter();
    let secret = sandbox.path("secret");
    fs::write(&secret, "secret text").unwrap();
    let (built, tracyd) = (Built::new(&sandbox), tracyd(&sandbox));
    let (path, _) = built.record(&tracyd, &[]);
    let recording = Recording::open(File::open(path).unwrap()).unwrap();
    for (id, _) in recording.frames() {
        let mut symbol = (*recording.symbol(id).unwrap()).clone();
        let rename = |frame: &mut SourceFrame| frame.file = text(&secret).into();
        symbol.frames.iter_mut().for_each(rename);
        recording.set_symbol(id, symbol);
    }
    let altered = sandbox.path("altered");
    recording.save_to(File::create(&altered).unwrap()).unwrap();
    assert_eq!(replay(&tracyd, &altered, 83).sources[text(&secret)], None);
}

#[test]
fn a_replay_under_sudo_reads_with_the_rights_of_its_user() {
    let sandbox = Sandbox::enter();
    let (built, tracyd) = (Built::new(&sandbox), tracyd(&sandbox));
    let (recording, _) = built.record(&tracyd, &[]);
    for (private, expected) in [
        (&built.source, (true, false)),
        (&built.binary, (false, false)),
    ] {
        fs::set_permissions(private, Permissions::from_mode(0o700)).unwrap();
        let mut command = tracyd.command(&["replay", text(&recording)]);
        command.envs([("SUDO_UID", "65534"), ("SUDO_GID", "65534")]);
        let replay = Session::start(&mut command, recording.clone());
        assert_eq!(shown(&replay, &built), expected);
    }
}

#[test]
fn symbolize_copies_code_and_text_only_if_asked() {
    let sandbox = Sandbox::enter();
    let (built, tracyd) = (Built::new(&sandbox), tracyd(&sandbox));
    let (recording, _) = built.record(&tracyd, EMBED);
    for options in [&[], EMBED] {
        let args = [&["symbolize", text(&recording), "-o", "copy"], options].concat();
        let said = tracyd.output(&args).stderr;
        assert_eq!(said.contains("leaves out"), options.is_empty(), "{said}");
        assert_eq!(embeds(&sandbox.path("copy"), &built), options == EMBED);
    }
}

#[test]
fn the_services_files_have_code_and_text_only_if_asked() {
    for is_asked in [false, true] {
        let sandbox = Sandbox::enter();
        let built = Built::new(&sandbox);
        let key = if is_asked { "embed_source = true" } else { "" };
        let rule = format!("[[rule]]\nname = 'listed'\nprofile = true\n{key}");
        let service = Service::start(BINARY, &sandbox, &rule);
        let args = [&EMBED[..usize::from(is_asked)], &["./listed"]].concat();
        let session = service.record(FIRST_USER, "run", "own", &args);
        let both = || Some(service.sessions(0)).filter(|all| all.len() == 2);
        for listed in wait_for("the rule's session", both) {
            let address = listed["address"].as_str().unwrap().parse().unwrap();
            let mut viewer = StrictViewer::new(83).connect(address);
            viewer.read_until(|model| symbol(model, "hot").is_some_and(|it| it.code.is_some()));
            service.tracyd(0, &["save", &listed["id"].to_string(), "-o", "saved"]);
            assert_eq!(embeds(&sandbox.path("saved"), &built), is_asked);
        }
        session.send_line("");
        assert_eq!(embeds(&session.finish(), &built), is_asked);
    }
}

#[test]
fn a_users_program_draws_no_private_file_of_another_into_a_recording() {
    let sandbox = Sandbox::enter();
    let (built, tracyd) = (Built::new(&sandbox), tracyd(&sandbox));
    chown(&built.binary, Some(65534), None).unwrap();
    fs::set_permissions(&built.source, Permissions::from_mode(0o644)).unwrap();
    fs::set_permissions(&built.header, Permissions::from_mode(0o600)).unwrap();
    let (recording, _) = built.record(&tracyd, EMBED);
    built.delete();
    let model = replay(&tracyd, &recording, 83);
    assert!(model.sources[text(&built.source)].is_some());
    assert_eq!(model.sources[text(&built.header)], None);
}

#[test]
fn the_function_that_crashed_is_kept_without_a_sample() {
    let sandbox = Sandbox::enter();
    let (built, tracyd) = (Built::new(&sandbox), tracyd(&sandbox));
    let session = tracyd.run(EMBED, &built.binary, &["crash"]);
    assert_eq!(session.wait().status.code(), Some(139));
    built.delete();
    let model = replay(&tracyd, &session.recording, 83);
    assert!(symbol(&model, "doomed").unwrap().code.is_some());
    assert!(model.sources[text(&built.source)].is_some());
}

#[test]
fn each_wait_stack_lies_where_its_thread_left_the_cpu() {
    let sandbox = Sandbox::enter();
    let (built, tracyd) = (Built::new(&sandbox), tracyd(&sandbox));
    let (recording, live) = built.record(&tracyd, &[]);
    let replays = PROTOCOLS.map(|protocol| replay(&tracyd, &recording, protocol));
    let with_stacks = replays.iter().filter(|it| !it.draws_waits_as_samples());
    for model in with_stacks.chain([&live]) {
        let thread = model.thread("listed");
        let runs = &model.schedules[&thread.id].runs;
        let is_in_poll = |stack: &Stack| stack.mentions("poll") && stack.mentions("only_calls");
        let waits = Vec::from_iter(thread.wait_stacks.iter().filter(|it| is_in_poll(&it.stack)));
        assert!(!waits.is_empty(), "{:?}", thread.wait_stacks);
        for wait in waits {
            assert!(
                runs.iter().any(|run| run.time.end == Some(wait.time)),
                "{wait:?}"
            );
        }
    }
}

#[test]
fn kernel_code_is_never_kept() {
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let args = ["if=/dev/urandom", "of=/dev/null", "bs=1M", "count=32"];
    let model = replay(&tracyd, &tracyd.run(&[], "dd", &args).finish(), 83);
    let leaves = model.samples().filter_map(|it| it.stack.frames().next());
    let kernel = Vec::from_iter(leaves.filter(|frame| frame.address >> 63 == 1));
    assert!(!kernel.is_empty() && kernel.iter().all(|it| it.symbol >> 63 == 1));
    assert_eq!(model.symbols[&kernel[0].symbol].file, "<no source>");
    assert!(
        kernel
            .iter()
            .all(|it| model.symbols[&it.symbol].code.is_none())
    );
    assert!(model.symbols.values().any(|it| it.code.is_some()));
}

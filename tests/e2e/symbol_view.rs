//! What the viewer's symbol view gets (code, lines and source text), and its view of wait stacks.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use tracyd_test_support::model::{Model, Stack, Symbol};
use tracyd_test_support::{PROTOCOLS, Program, Sandbox, StrictViewer, Tracyd};

use crate::profile::{text, tracyd};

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
        let args = ["-g", "-O2", text(&source), "-o", text(&binary)];
        sandbox.spawn("gcc", &args).success();
        Self {
            binary,
            source,
            header,
        }
    }

    /// Runs it until it has been sampled in `hot`, and has waited.
    fn record(&self, tracyd: &Tracyd) -> (PathBuf, Model) {
        let session = tracyd.run(&[], &self.binary, &[]);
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

fn line_of(source: &str, text: &str) -> u32 {
    source.lines().position(|line| line.contains(text)).unwrap() as u32 + 1
}

#[test]
fn code_lines_and_text_outlast_the_binary_and_the_sources() {
    let sandbox = Sandbox::enter();
    let (built, tracyd) = (Built::new(&sandbox), tracyd(&sandbox));
    let binary = fs::read(&built.binary).unwrap();
    let [source, header] = [&built.source, &built.header].map(|it| fs::read_to_string(it).unwrap());
    let (recording, live) = built.record(&tracyd);
    built.delete();
    let replays = PROTOCOLS.map(|protocol| replay(&tracyd, &recording, protocol));
    for model in replays.iter().chain([&live]) {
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
    let (recording, _) = built.record(&tracyd);
    rewrite(&built.source, SystemTime::UNIX_EPOCH);
    let model = replay(&tracyd, &recording, 83);
    assert_eq!(model.sources[text(&built.source)], Some(source));
    assert_eq!(model.sources[text(&built.header)], None);
}

#[test]
fn a_users_program_draws_no_private_file_of_another_into_a_recording() {
    let sandbox = Sandbox::enter();
    let (built, tracyd) = (Built::new(&sandbox), tracyd(&sandbox));
    chown(&built.binary, Some(65534), None).unwrap();
    fs::set_permissions(&built.source, Permissions::from_mode(0o644)).unwrap();
    fs::set_permissions(&built.header, Permissions::from_mode(0o600)).unwrap();
    let (recording, _) = built.record(&tracyd);
    built.delete();
    let model = replay(&tracyd, &recording, 83);
    assert!(model.sources[text(&built.source)].is_some());
    assert_eq!(model.sources[text(&built.header)], None);
}

#[test]
fn the_function_that_crashed_is_kept_without_a_sample() {
    let sandbox = Sandbox::enter();
    let (built, tracyd) = (Built::new(&sandbox), tracyd(&sandbox));
    let session = tracyd.run(&[], &built.binary, &["crash"]);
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
    let (recording, live) = built.record(&tracyd);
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

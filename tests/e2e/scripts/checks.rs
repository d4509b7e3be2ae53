//! Compares tracyd's stacks with what the scenes in `tests/programs/scripts` say of themselves.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tracyd_test_support::{Program, Sandbox, wait_for};

use crate::helpers::crashes::{functions, threads};
use crate::helpers::profile::{Profile, start, text, tracyd};
use crate::helpers::stacks::Stacks;

pub fn script(name: &str) -> PathBuf {
    Program::new(Path::new("scripts").join(name))
        .source()
        .into()
}

/// An interpreter with the scenes in its language.
pub struct Scenes {
    pub interpreter: PathBuf,
    pub script: PathBuf,
    /// The library of native functions, which Python's scenes load.
    pub library: Option<PathBuf>,
}

impl Scenes {
    pub fn arguments<'a>(&'a self, scene: &'a str) -> Vec<&'a str> {
        [text(&self.script), scene]
            .into_iter()
            .chain(self.library.as_deref().map(text))
            .collect()
    }

    /// Returns the profile of a scene, and what it has printed.
    pub fn run(&self, sandbox: &Sandbox, options: &[&str], scene: &str) -> (Profile, String) {
        let tracyd = tracyd(sandbox);
        let session = tracyd.run(options, &self.interpreter, &self.arguments(scene));
        let printed = session.wait().stdout;
        (Profile::read(&tracyd, session.recording.clone()), printed)
    }

    /// Checks `stacks` of a parked process, and returns them.
    pub fn assert_parked_stacks(&self, sandbox: &Sandbox) -> Stacks {
        let process = start(sandbox, &self.interpreter, &self.arguments("points"));
        // The last thread has printed its traceback, and may not have got to its wait yet.
        let is_parked = |it: &Stacks| it.threads().iter().all(|it| it["state"] == "sleeping");
        let stacks = wait_for("parked threads", || {
            Some(Stacks::of(sandbox, process.pid())).filter(is_parked)
        });
        self.assert_tracebacks(&process.stdout(), stacks.threads());
        stacks
    }

    /// Checks the stacks that the probe takes as the threads go to sleep.
    pub fn assert_wait_stacks(&self, sandbox: &Sandbox) {
        let tracyd = tracyd(sandbox);
        // At the usual rate, an emulated machine falls behind and drops wait stacks.
        let session = tracyd.run(&["-F", "50"], &self.interpreter, &self.arguments("points"));
        session.wait_for_stdout("ready");
        let states = ["-L", "-o", "state=", "--ppid", &session.pid().to_string()];
        wait_for("parked threads", || {
            let states = sandbox.spawn("ps", &states).success().stdout;
            states.lines().all(|it| it == "S").then_some(())
        });
        session.send_line("");
        let report = tracyd.report(&session.finish());
        self.assert_tracebacks(&session.stdout(), report["waits"].as_array().unwrap());
    }

    pub fn assert_crash(&self, sandbox: &Sandbox) {
        let (profile, printed) = self.run(sandbox, &[], "crash");
        let threads = threads(&profile.report["crashes"][0]);
        assert_eq!(functions(&threads[0])[0], "write_to_null");
        self.assert_tracebacks(&printed, threads);
    }

    /// Each traceback that was printed has to be the script frames of one of the `stacks`.
    #[track_caller]
    pub fn assert_tracebacks(&self, printed: &str, stacks: &[Value]) {
        let script_frames = |stack: &Value| {
            let frames = stack["frames"].as_array().unwrap().iter();
            let is_script = |it: &&Value| {
                [".py", ".lua"]
                    .iter()
                    .any(|end| it["file"].as_str().is_some_and(|it| it.ends_with(end)))
            };
            Value::from_iter(
                frames
                    .filter(is_script)
                    .map(|it| json!([it["function"], it["file"], it["line"]])),
            )
        };
        let tracebacks = Vec::from_iter(printed.lines().filter_map(|it| it.strip_prefix("stack ")));
        assert!(!tracebacks.is_empty(), "{printed}");
        for traceback in tracebacks {
            let expected: Value = serde_json::from_str(traceback).unwrap();
            let own = stacks
                .iter()
                .filter(|it| expected.get("tid").is_none_or(|tid| it["tid"] == *tid));
            let found = Vec::from_iter(own.map(script_frames));
            assert!(
                found.contains(&expected["frames"]),
                "{:?}: {expected} is none of {}",
                self.interpreter,
                json!(found)
            );
        }
    }

    /// Checks each part's share of the samples against its share of the time that the scene measured.
    pub fn assert_split(&self, sandbox: &Sandbox, scene: &str) -> Profile {
        let (profile, printed) = self.run(sandbox, &["-F", "2000"], scene);
        let times: Value =
            serde_json::from_str(printed.trim().strip_prefix("times ").unwrap()).unwrap();
        let times = times.as_object().unwrap();
        let samples = |part: &str| profile.count(|it| it.has(part)) as f64;
        let all_samples: f64 = times.keys().map(|it| samples(it)).sum();
        let all_time: f64 = times.values().map(|it| it.as_f64().unwrap()).sum();
        assert!(
            all_samples > 0.85 * 2000.0 * all_time,
            "{:?}: {all_samples} in {all_time} s",
            self.interpreter
        );
        for (part, time) in times {
            let (share, expected) = (
                samples(part) / all_samples,
                time.as_f64().unwrap() / all_time,
            );
            assert!(
                (share - expected).abs() < 0.05,
                "{:?}: {part} has {share}, not {expected}",
                self.interpreter
            );
        }
        profile.assert_complete(1000, 0.995);
        assert_eq!(profile.report["notes"], json!([]));
        profile
    }
}

/// Whether these functions are among a thread's in this order, innermost first.
pub fn has_in_order(thread: &Value, wanted: &[&str]) -> bool {
    let mut functions = functions(thread).into_iter();
    wanted
        .iter()
        .all(|wanted| functions.any(|it| it.ends_with(wanted)))
}

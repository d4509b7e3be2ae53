//! tracyd is killed, or stopped and continued, and the program never notices.

use std::fs;
use std::path::PathBuf;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use tracyd_sys::now;
use tracyd_test_support::{Output, Process, Sandbox, StockClient, last_sample_in, wait_for};

use crate::helpers::clients::count;
use crate::helpers::ledger::{checked_rounds, ledger};
use crate::helpers::processes::{probes_of, signal, stop, wait_until_detached};
use crate::helpers::profile::{text, tracyd};

/// A shell prints the program's status, since tracyd may no longer be there to collect it.
const WRAPPER: &str = r#""$0"; echo "status $?""#;

/// The manual promises a loss of one second at most. The benchmark measures that more exactly.
const MAX_LOST: Duration = Duration::from_secs(4);

#[track_caller]
fn assert_unloaded(probes: &std::collections::BTreeSet<u32>) {
    wait_for("the probes to go", || {
        let mut loaded = aya::programs::loaded_programs().flatten();
        loaded.all(|it| !probes.contains(&it.id())).then_some(())
    });
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Victim {
    Run,
    Attach,
    /// A command whose session is in the service.
    Caller,
    Service,
    Worker,
}

#[derive(Debug)]
struct Trial {
    victim: Victim,
    program: PathBuf,
    /// The delay counts from the command's start. `None` waits until the file has symbols.
    delay: Option<Duration>,
    /// How long the victim is stopped. With `None` it is killed.
    pause: Option<Duration>,
}

impl Trial {
    /// Returns how much a kill cost the recording, if that had begun.
    fn run(&self) -> Option<Duration> {
        let sandbox = Sandbox::enter();
        let tracyd = tracyd(&sandbox);
        let recording = sandbox.path("out");
        let service = (!matches!(self.victim, Victim::Run | Victim::Attach)).then(|| {
            fs::write(sandbox.path("empty"), "").unwrap();
            let serve = ["serve", "--config", "empty", "--state-dir", "state"];
            let service = Process::spawn(&mut tracyd.command(&serve));
            service.wait_for_stderr("tracyd: ready");
            service
        });
        let wrapped = ["-c", WRAPPER, text(&self.program)];
        let mut running = (self.victim == Victim::Attach).then(|| sandbox.spawn("sh", &wrapped));
        let mut command = Process::spawn(&mut match &running {
            Some(running) => tracyd.command(&["attach", "-o", "out", &running.pid().to_string()]),
            None => tracyd.command(&[&["run", "-o", "out", "sh"], &wrapped[..]].concat()),
        });
        let (start, mut running_since) = (Instant::now(), None);
        wait_for("the moment", || {
            let is_running = running
                .as_ref()
                .unwrap_or(&command)
                .stdout()
                .contains("ready");
            if is_running && command.stderr().contains("viewers can connect") {
                running_since.get_or_insert_with(now);
            }
            match self.delay {
                Some(delay) => (start.elapsed() > delay).then_some(0),
                None => last_sample_in(&recording, "add_up"),
            }
        });
        let worker = || {
            let status = tracyd.output(&["status", "--json"]).stdout;
            let status: serde_json::Value = serde_json::from_str(&status).unwrap();
            Some(status["sessions"][0]["worker_pid"].as_u64()? as u32)
        };
        let victim = match (self.victim, &service) {
            (Victim::Worker, _) => wait_for("a worker", worker),
            (Victim::Service, Some(service)) => service.pid(),
            _ => command.pid(),
        };
        let had_begun = command.stderr().contains("viewers can connect")
            && fs::metadata(&recording).is_ok_and(|it| it.len() > 0);
        let running_since = running_since.filter(|_| had_begun);
        let moment = now();
        stop(victim);
        let probes = probes_of(service.as_ref().map_or(victim, Process::pid));
        assert!(!had_begun || !probes.is_empty());
        match self.pause {
            Some(pause) => {
                sleep(pause);
                signal(victim, Signal::SIGCONT);
                command.wait_for_stderr("viewers can connect");
            }
            None => {
                signal(victim, Signal::SIGKILL);
                match service.as_ref().filter(|it| it.pid() != victim) {
                    Some(service) => wait_until_detached(service.pid()),
                    None => assert_unloaded(&probes),
                }
            }
        }
        // The program goes on for a while.
        sleep(Duration::from_millis(300));
        let has_started = had_begun || running.is_some() || command.stdout().contains("ready");
        let program = running.as_mut().unwrap_or(&mut command);
        if has_started && self.pause.is_none() {
            program.send_line("!");
        }
        program.close_stdin();
        if has_started || self.pause.is_some() {
            let status = wait_for("the program's end", || {
                let output = program.stdout();
                Some(
                    output
                        .split_once("status ")?
                        .1
                        .strip_suffix('\n')?
                        .to_owned(),
                )
            });
            assert_eq!(status, "0");
            checked_rounds(program);
        }
        let ended = command.wait();
        if self.pause.is_some() {
            self.check_whole(&sandbox, &ended, running.as_ref().unwrap_or(&command));
            return None;
        }
        had_begun.then(|| tracyd.report(&recording))?;
        assert!(self.delay.is_some() || last_sample_in(&recording, "add_up").is_some());
        // A file without names counts as having lost all since the program was first seen running.
        let last = last_sample_in(&recording, "add_up").or(running_since)?;
        Some(Duration::from_nanos(moment.saturating_sub(last)))
    }

    fn check_whole(&self, sandbox: &Sandbox, ended: &Output, program: &Process) {
        assert!(ended.status.success(), "{ended:?}");
        let report = tracyd(sandbox).report(&sandbox.path("out"));
        assert_eq!(report["warnings"].as_array().unwrap().len(), 0);
        if self.program == ledger(Some(StockClient::latest())) && self.victim != Victim::Attach {
            assert_eq!(count(&report, "zones", "round"), checked_rounds(program));
        }
    }
}

#[test]
fn a_kill_or_a_stop_harms_neither_the_program_nor_what_was_recorded() {
    let program = ledger(Some(StockClient::latest()));
    for (victim, pause) in [
        (Victim::Run, None),
        (Victim::Service, None),
        (Victim::Run, Some(Duration::from_millis(300))),
    ] {
        let trial = Trial {
            victim,
            program: program.clone(),
            delay: None,
            pause,
        };
        trial.run();
    }
}

#[test]
#[ignore = "long: 200 sessions"]
fn two_hundred_kills_and_stops_at_random_moments() {
    use Victim::*;
    let on_demand = StockClient::latest().define("TRACY_ON_DEMAND");
    let clients = [StockClient::latest(), StockClient::new(64), on_demand];
    let programs = [ledger(None)].into_iter();
    let programs = Vec::from_iter(programs.chain(clients.map(Some).map(ledger)));
    let run_one = |seed: u64| {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut up_to = |ms| Duration::from_millis(random.u64(0..ms));
        // One trial in four strikes while tracyd is still starting.
        let delay = up_to(if seed % 8 < 2 { 800 } else { 6000 });
        let pause = (seed % 2 == 1).then(|| up_to(3000));
        let trial = Trial {
            victim: [Run, Attach, Caller, Service, Worker][seed as usize / 2 % 5],
            program: random.choice(&programs).unwrap().clone(),
            delay: Some(delay),
            pause,
        };
        let named = thread::Builder::new().name(format!("{trial:?}"));
        named.spawn(move || trial.run()).unwrap().join()
    };
    let outcomes: Vec<_> = thread::scope(|scope| {
        let share =
            |first: u64| scope.spawn(move || Vec::from_iter((first..200).step_by(4).map(run_one)));
        let shares = [0, 1, 2, 3].map(share);
        shares
            .into_iter()
            .flat_map(|it| it.join().unwrap())
            .collect()
    });
    assert_eq!(outcomes.iter().filter(|it| it.is_ok()).count(), 200);
    let lost = Vec::from_iter(outcomes.into_iter().flatten().flatten());
    let most = lost.iter().max().unwrap();
    println!("{} killed recordings lost {most:?} at most", lost.len());
    assert!(lost.len() > 40 && *most < MAX_LOST);
}

//! A flood of zones from a stock client: taking it in, and serving it to Tracy's capture tool.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use tracyd_test_support::{CaptureTool, Process, Program, Sandbox, Service, StockClient, Tracyd};

use crate::measure::{BINARY, Rounds};
use crate::meter::{Meter, Usage};

const ROUNDS: usize = 3;
const MILLIONS: u64 = 30;
const CLIENT_PORT: u16 = 8086;

pub fn program() -> PathBuf {
    let program = Program::new("zone_load.cpp").flags(&["-O2"]);
    program.client(StockClient::latest().optimized()).build()
}

/// Runs it without tracyd. As under tracyd, its client does no sampling, and waits at its exit.
pub fn spawn_alone(sandbox: &Sandbox, program: &Path, args: &[&str]) -> Process {
    let switches = [("TRACY_NO_EXIT", "1"), ("TRACY_NO_SYS_TRACE", "1")];
    Process::spawn(sandbox.command(program).args(args).envs(switches))
}

struct Scene<'a> {
    sandbox: &'a Sandbox,
    tracyd: Tracyd<'a>,
    program: PathBuf,
    tool: PathBuf,
}

impl<'a> Scene<'a> {
    fn new(sandbox: &'a Sandbox) -> Self {
        Self {
            sandbox,
            tracyd: Tracyd::new(BINARY, sandbox),
            program: program(),
            tool: CaptureTool::new(83).iree_program("iree-tracy-capture"),
        }
    }

    fn flood_alone(&self) -> Process {
        let args = ["flood", &MILLIONS.to_string()];
        spawn_alone(self.sandbox, &self.program, &args)
    }

    /// Returns when the tool has all zones, and begins to save them.
    fn capture(&self, port: u16) -> Process {
        let args = ["-f", "-o", "peer.tracy", "-p", &port.to_string()];
        let tool = self.sandbox.spawn(&self.tool, &args);
        let zones = tool.wait_for_stdout("Zones: ").replace(',', "");
        assert_eq!(zones.parse(), Ok(MILLIONS * 1_000_000));
        tool
    }

    fn record(&self, options: &[&str], millions: u64) -> (Usage, PathBuf) {
        let meter = Meter::start(BINARY.as_ref());
        let args = ["flood", &millions.to_string()];
        let session = self.tracyd.run(options, &self.program, &args);
        let recording = session.finish();
        (meter.stop(), recording)
    }

    fn record_in_service(&self) -> (Usage, PathBuf) {
        let service = Service::start(BINARY, self.sandbox, "");
        // The first session loads the probes for all later ones.
        service
            .record(0, "run", "service.tracyd", &["true"])
            .finish();
        let meter = Meter::start(&service.binary);
        let args = [
            self.program.to_str().unwrap(),
            "flood",
            &MILLIONS.to_string(),
        ];
        let session = service.record(0, "run", "service.tracyd", &args);
        let recording = session.finish();
        let usage = meter.stop();
        drop(session);
        service.signal("TERM");
        service.process.wait_for_stdout("status ");
        (usage, recording)
    }

    fn assert_whole(&self, recording: &Path, millions: u64) {
        let report = self.tracyd.report(recording);
        let zones = report["zones"].as_array().unwrap().iter();
        let count: u64 = zones.map(|zone| zone["count"].as_u64().unwrap()).sum();
        assert_eq!(count, millions * 1_000_000, "{}", report["losses"]);
    }
}

#[derive(Default)]
struct Costs {
    seconds: Rounds,
    mebibytes: Rounds,
    file_megabytes: Rounds,
}

impl Costs {
    const HEADING: &str = "CPU, s | Peak memory, MiB | File, MB |\n|---|---|---|---|";

    fn push(&mut self, usage: Usage, file: &Path) {
        self.seconds.push(usage.seconds);
        self.mebibytes.push(usage.mebibytes);
        (self.file_megabytes).push(fs::metadata(file).unwrap().len() as f64 / 1e6);
        fs::remove_file(file).unwrap();
    }

    fn print(&self, name: &str) {
        let megabytes = self.file_megabytes.median();
        println!(
            "| {name} | {:.2} | {:.0} | {megabytes:.0} |",
            self.seconds, self.mebibytes
        );
    }
}

pub fn taken_in() {
    let sandbox = Sandbox::enter();
    let scene = Scene::new(&sandbox);
    let [mut peer, mut alone, mut served] = [(); 3].map(|()| Costs::default());
    let mut unsaved = Rounds::default();
    for _ in 0..ROUNDS {
        let (flood, meter) = (scene.flood_alone(), Meter::start(&scene.tool));
        let until_saving = Meter::start(&scene.tool);
        let tool = scene.capture(CLIENT_PORT);
        unsaved.push(until_saving.stop().seconds);
        tool.success();
        peer.push(meter.stop(), &sandbox.path("peer.tracy"));
        flood.success();

        let (usage, recording) = scene.record(&[], MILLIONS);
        scene.assert_whole(&recording, MILLIONS);
        alone.push(usage, &recording);

        let (usage, recording) = scene.record_in_service();
        scene.assert_whole(&recording, MILLIONS);
        served.push(usage, &recording);
    }
    println!(
        "{MILLIONS} million zones, to a saved file. Medians of {ROUNDS} alternating rounds.\n"
    );
    println!("| Taken in by | {}", Costs::HEADING);
    peer.print("Tracy's capture tool");
    alone.print("`tracyd run`");
    served.print("`tracyd run` through the service");
    println!("\nBefore it saves, the tool has taken {unsaved:.2} s.");
    for (part, seconds) in [("all", &peer.seconds), ("that", &unsaved)] {
        let [alone, served] = [&alone, &served].map(|it| it.seconds.median() / seconds.median());
        println!("Of {part}, tracyd takes {alone:.2}, and {served:.2} through the service.");
    }
}

pub fn at_ten_times_the_size() {
    const BUFFER: &str = "4MiB";
    let sandbox = Sandbox::enter();
    let scene = Scene::new(&sandbox);
    let mut sizes = [MILLIONS / 10, MILLIONS].map(|millions| (millions, Costs::default()));
    for _ in 0..ROUNDS {
        for (millions, costs) in &mut sizes {
            let (usage, recording) = scene.record(&["--buffer", BUFFER], *millions);
            scene.assert_whole(&recording, *millions);
            costs.push(usage, &recording);
        }
    }
    println!("`tracyd run --buffer {BUFFER}`. Medians of {ROUNDS} alternating rounds.\n");
    println!("| Zones | {}", Costs::HEADING);
    for (millions, costs) in &sizes {
        costs.print(&format!("{millions} million"));
    }
}

pub fn served_to_a_viewer() {
    let sandbox = Sandbox::enter();
    let scene = Scene::new(&sandbox);
    let (_, recording) = scene.record(&[], MILLIONS);
    let (mut peer, mut ours) = <([Rounds; 2], [Rounds; 2])>::default();
    let serve = |source: &Path, port, [seconds, cpu]: &mut [Rounds; 2]| {
        let (meter, start) = (Meter::start(source), Instant::now());
        let _tool = scene.capture(port);
        seconds.push(start.elapsed().as_secs_f64());
        cpu.push(meter.stop().seconds);
    };
    for _ in 0..ROUNDS {
        let flood = scene.flood_alone();
        flood.wait_for_stdout("queued");
        serve(&scene.program, CLIENT_PORT, &mut peer);
        flood.success();

        let replay = scene.tracyd.replay(&recording);
        serve(BINARY.as_ref(), replay.address.port(), &mut ours);
    }
    println!(
        "{MILLIONS} million zones, until the capture tool has all. Medians of {ROUNDS} alternating rounds.\n"
    );
    println!("| Source | Seconds | The source's CPU, s |\n|---|---|---|");
    for (name, [seconds, cpu]) in [
        ("The stock client, with all zones queued", &peer),
        ("`tracyd replay`, with the samples and switches too", &ours),
    ] {
        println!("| {name} | {seconds:.2} | {cpu:.2} |");
    }
    println!(
        "\ntracyd takes {:.2} of the client's time.",
        ours[0].median() / peer[0].median()
    );
}

//! Instrumentation that was written without tracyd in mind: IREE's, and Tracy's for Vulkan.

use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;

use tracyd_test_support::{
    CaptureTool, Process, Program, Sandbox, Session, StockClient, StrictViewer,
};

use crate::helpers::profile::tracyd;

#[test]
fn iree_gives_the_same_zones_as_without_tracyd() {
    let args = [
        "--quiet",
        "--data=weights=4096xf32",
        "--data=bias=16xi8=2",
        "--output=model.irpa",
    ];
    for protocol in CaptureTool::PROTOCOLS {
        let tool = CaptureTool::new(protocol);
        let program = tool.iree_program("iree-create-parameters");
        let directly = || {
            let sandbox = Sandbox::enter();
            let mut command = sandbox.command(&program);
            let switches = [("TRACY_NO_EXIT", "1"), ("TRACY_NO_SYS_TRACE", "1")];
            (Process::spawn(command.args(args).envs(switches)), sandbox)
        };
        let client = SocketAddr::from(([127, 0, 0, 1], 8086));
        let captured = {
            let (_program, sandbox) = directly();
            tool.start(&sandbox, client).finish()
        };
        let direct = {
            let _running = directly();
            StrictViewer::new(protocol).connect(client).finish()
        };
        assert!(captured.zones > 20, "{captured:?}");

        let sandbox = Sandbox::enter();
        let tracyd = tracyd(&sandbox);
        let replay = tracyd.replay(&tracyd.run(&[], &program, &args).finish());
        assert_eq!(tool.start(&sandbox, replay.address).finish(), captured);
        let relayed = StrictViewer::new(protocol).connect(replay.address).finish();
        assert_eq!(relayed.zone_counts(), direct.zone_counts());
        assert_eq!(relayed.counts.allocations, direct.counts.allocations);
    }
}

/// A viewer that is connected to this command directly never ends, and so neither does the command.
#[test]
fn iree_may_exit_inside_a_zone() {
    let tool = CaptureTool::new(83);
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let program = tool.iree_program("iree-run-module");
    let session = tracyd.run(&[], program, &["--dump_devices=local-task"]);
    let replay = tracyd.replay(&session.finish());
    let model = StrictViewer::new(83).connect(replay.address).finish();
    assert!(model.counts.zones > 0);
    let captured = tool.start(&sandbox, replay.address).finish();
    assert_eq!(captured.zones, model.counts.zones);
}

#[test]
fn vulkan_zones_arrive_with_their_times() {
    let program = Program::new("vulkan.cpp").client(StockClient::latest());
    let program = program.flags(&["-lvulkan"]).build();
    let sandbox = Sandbox::enter();
    let tracyd = tracyd(&sandbox);
    let recording = sandbox.path("vulkan.tracyd");
    let mut command = tracyd.command(&["run", "-o", "vulkan.tracyd", "--"]);
    command.arg(program).env("VK_ICD_FILENAMES", lavapipe());
    let recording = Session::start(&mut command, recording).finish();

    let replay = tracyd.replay(&recording);
    let model = StrictViewer::new(83).connect(replay.address).finish();
    let zones = &model.gpu_context("software").zones;
    let submits = model.zones_named("submit");
    assert_eq!((zones.len(), submits.len()), (40, 20));

    let mut filling = 0;
    let mut skews = Vec::new();
    for (pair, submit) in zones.chunks(2).zip(submits) {
        let names = [0, 1].map(|index| pair[index].location.name());
        assert_eq!((names, pair[1].depth), (["pass", "fill"], 1));
        let [pass, fill] = [0, 1].map(|index| pair[index].gpu_time.unwrap());
        assert!(pass.contains(fill.start) && pass.contains(fill.end.unwrap()));
        assert!(fill.duration() > 10_000, "8 MiB in {fill:?}");
        assert!(pass.duration() < submit.time.duration());
        filling += fill.duration();
        skews.push((
            pass.start - submit.time.start,
            pass.end.unwrap() - submit.time.end.unwrap(),
        ));
    }
    // The header sets the GPU's clock once, and late by however long the thread took to wake.
    // So one shift, the same for all frames, must put each pass inside its submission.
    let most = skews.iter().map(|skew| skew.0).min().unwrap();
    let least = skews.iter().map(|skew| skew.1).max().unwrap();
    assert!(
        least <= most + 100_000 && (0..1_000_000_000).contains(&most),
        "{skews:?}"
    );

    let report = tracyd.report(&recording);
    let mut reported = report["gpu_zones"].as_array().unwrap().iter();
    let fill = reported.find(|zone| zone["name"] == "fill").unwrap();
    assert_eq!(fill["count"], 20);
    assert!(fill["total_ns"].as_i64().unwrap().abs_diff(filling) < 1000);
}

/// The manifest of Mesa's software driver, whose name varies with the distribution.
fn lavapipe() -> PathBuf {
    let manifests = fs::read_dir("/usr/share/vulkan/icd.d").unwrap();
    let mut paths = manifests.map(|entry| entry.unwrap().path());
    let found = paths.find(|path| path.to_string_lossy().contains("lvp_icd"));
    found.expect("mesa-vulkan-drivers is installed")
}

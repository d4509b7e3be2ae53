//! Proves the tests' viewers against stock Tracy clients, with no tracyd between them.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};

use nix::sys::signal::Signal;
use tracyd_test_support::{
    CaptureTool, Everything, PROTOCOLS, Process, Program, Sandbox, StockClient, StrictViewer,
};

const CLIENT: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 8086));

fn start(sandbox: &Sandbox, program: &Program, args: &[&str]) -> Process {
    let mut command = sandbox.command(program.build());
    // A client sends its samples one CPU at a time, an order that draws the viewer's warning.
    command.env("TRACY_NO_SAMPLING", "1");
    Process::spawn(command.args(args).env("TRACY_NO_EXIT", "1"))
}

fn zones() -> Program {
    Program::new("zones.cpp").client(StockClient::latest())
}

#[test]
fn strict_viewer_shows_every_event_of_every_client() {
    let with_fibers = PROTOCOLS.map(|protocol| (protocol, true));
    for (protocol, fibers) in with_fibers.into_iter().chain([(83, false)]) {
        eprintln!("protocol {protocol}, fibers: {fibers}");
        let everything = Everything { protocol, fibers };
        let sandbox = Sandbox::enter();
        let program = start(&sandbox, &everything.program(), &[]);
        let model = StrictViewer::new(protocol).connect(CLIENT).finish();
        program.success();

        everything.check(&model, protocol);
        assert_eq!(model.welcome.pid, u64::from(program.pid()));
        let source = everything.program().source().to_str().unwrap().to_owned();
        assert!(model.sources.contains_key(&source));
    }
}

#[test]
fn capture_tools_count_zones_and_frames() {
    for protocol in CaptureTool::PROTOCOLS {
        let everything = Everything {
            protocol,
            fibers: true,
        };
        let sandbox = Sandbox::enter();
        let program = start(&sandbox, &everything.program(), &[]);
        let capture = CaptureTool::new(protocol).start(&sandbox, CLIENT);
        assert_eq!(capture.finish(), everything.captured());
        program.success();
    }
}

#[test]
fn strict_viewer_counts_with_one_credit() {
    let sandbox = Sandbox::enter();
    let _program = start(&sandbox, &zones(), &["20"]);
    let viewer = StrictViewer::new(83).counting().credits(1);
    let model = viewer.connect(CLIENT).finish();
    assert_eq!(
        model.zone_counts(),
        [("frame", 20), ("work", 20), ("nap", 20)].into()
    );
    assert_eq!(model.zones().count(), 0);
}

#[test]
fn strict_viewer_shows_a_crash() {
    let sandbox = Sandbox::enter();
    let program = start(&sandbox, &zones(), &["1", "wait"]);
    let mut viewer = StrictViewer::new(83).connect(CLIENT);
    viewer.read_until(|model| model.frame_marks().len() == 1);
    program.signal(Signal::SIGSEGV);
    let crash = viewer.finish().crash.unwrap();
    assert!(crash.text.contains("Invalid memory reference"), "{crash:?}");
    assert!(crash.stack.unwrap().mentions("main"));
}

#[test]
fn strict_viewer_is_refused_by_another_version() {
    let sandbox = Sandbox::enter();
    let _program = start(&sandbox, &zones(), &["1"]);
    let refusal = StrictViewer::new(82).try_connect(CLIENT).err().unwrap();
    assert_eq!(refusal.0, "refused: ProtocolMismatch");
}

#[test]
fn a_cut_capture_is_not_a_clean_one() {
    let sandbox = Sandbox::enter();
    let program = start(&sandbox, &zones(), &["100", "wait"]);
    let capture = CaptureTool::new(83).start(&sandbox, CLIENT);
    program.wait_for_stdout("done");
    program.signal(Signal::SIGKILL);
    let problem = capture.try_finish().unwrap_err();
    assert!(problem.contains("never sent Terminate"), "{problem}");
}

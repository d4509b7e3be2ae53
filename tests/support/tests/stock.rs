//! Proves the tests' viewers against stock Tracy clients, with no tracyd between them.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};

use nix::sys::signal::Signal;
use tracyd_test_support::{CaptureTool, Captured, Process, Program, Sandbox, StockClient};

const CLIENT: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 8086));

fn start(sandbox: &Sandbox, program: &Program, args: &[&str]) -> Process {
    let mut command = sandbox.command(program.build());
    Process::spawn(command.args(args).env("TRACY_NO_EXIT", "1"))
}

fn zones() -> Program {
    Program::new("zones.cpp").client(StockClient::latest())
}

#[test]
fn capture_tool_counts_zones_and_frames() {
    let sandbox = Sandbox::enter();
    let program = start(&sandbox, &zones(), &["20"]);
    let captured = CaptureTool::new(83).start(&sandbox, CLIENT).finish();
    let expected = Captured {
        zones: 60,
        frame_marks: 20,
    };
    assert_eq!(captured, expected);
    program.success();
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

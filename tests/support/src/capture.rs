//! Tracy's own capture tool, as the `iree-base-runtime` Python package ships it.

use std::env::consts::ARCH;
use std::io::{self, BufReader, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::thread::{self, JoinHandle};

use tempfile::TempDir;

use crate::cache::compiled;
use crate::timing::{DEADLINE, keep_waiting, wait_for};
use crate::{Process, Sandbox};

const HANDSHAKE_SIZE: usize = 12;
const QUERY_SIZE: usize = 13;
const TERMINATE_QUERY: u8 = 0;

/// The capture tool of one protocol, with the instrumented IREE programs that come beside it.
pub struct CaptureTool {
    programs: PathBuf,
}

impl CaptureTool {
    /// The released protocols for which there is a tool.
    pub const PROTOCOLS: [u32; 2] = [66, 83];

    /// Downloads the tool if needed.
    pub fn new(protocol: u32) -> Self {
        let package = match protocol {
            66 => "iree-base-runtime==3.1.0",
            83 => "iree-base-runtime==3.14.0",
            _ => panic!("no capture tool speaks protocol {protocol}"),
        };
        // Only native programs are used, so any interpreter's wheel will do.
        let words = format!(
            "python3 -m pip install --no-deps --no-compile --only-binary=:all: --python-version=3.11 \
             --platform=manylinux_2_28_{ARCH} --platform=manylinux_2_17_{ARCH} --target . {package}"
        );
        let dir = compiled(
            "iree",
            package,
            words.split_whitespace().map(String::from).collect(),
        );
        Self {
            programs: dir.join("iree/_runtime_libs_tracy"),
        }
    }

    /// A program of the IREE runtime, such as `iree-run-module`, with a client of this protocol.
    pub fn iree_program(&self, name: &str) -> PathBuf {
        self.programs.join(name)
    }

    /// Waits until `address` listens and answers the handshake, then captures in the background.
    pub fn start(&self, sandbox: &Sandbox, address: SocketAddr) -> Capture {
        let dir = TempDir::new_in(sandbox.dir()).unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port().to_string();
        let process = Process::spawn(
            sandbox
                .command(self.iree_program("iree-tracy-capture"))
                .args(["-a", "127.0.0.1", "-p", &port, "-o"])
                .arg(dir.path().join("capture.tracy")),
        );
        listener.set_nonblocking(true).unwrap();
        let (mut viewer, _) = wait_for("the capture tool to connect", || listener.accept().ok());
        let mut client = wait_for("a listener", || TcpStream::connect(address).ok());

        let mut handshake = [0; HANDSHAKE_SIZE];
        viewer.read_exact(&mut handshake).unwrap();
        client.write_all(&handshake).unwrap();
        client
            .set_read_timeout(Some(keep_waiting(DEADLINE)))
            .unwrap();
        // The tool itself reports a connection that is dropped here.
        let _ = client.peek(&mut [0]);
        Capture {
            process,
            relay: thread::spawn(move || relay(&viewer, &client)),
            _output: dir,
        }
    }
}

/// A running capture tool.
pub struct Capture {
    pub process: Process,
    relay: JoinHandle<bool>,
    _output: TempDir,
}

impl Capture {
    /// Waits for the end of the stream, which must be a clean one.
    #[track_caller]
    pub fn finish(self) -> Captured {
        self.try_finish().unwrap_or_else(|why| panic!("{why}"))
    }

    /// The tool exits with 0 after a cut stream or a failure too. A clean end is one where it
    /// printed no failure and sent Terminate, which it does once every query has its answer.
    pub fn try_finish(self) -> Result<Captured, String> {
        let output = self.process.wait();
        let terminated = self.relay.join().unwrap();
        let count = |label: &str| {
            let mut lines = output.stdout.lines();
            let digits = lines.find_map(|line| line.strip_prefix(label))?;
            digits.replace(',', "").parse::<u64>().ok()
        };
        let problem = match (count("Zones: "), count("Frames: ")) {
            _ if !output.status.success() => format!("ended with {}", output.status),
            _ if output.stdout.contains("Instrumentation failure") => "saw a failure".into(),
            _ if !terminated => "never sent Terminate".into(),
            (Some(zones), Some(frames)) => {
                // The viewer makes up two frames for the program's start.
                let frame_marks = frames - 2;
                return Ok(Captured { zones, frame_marks });
            }
            _ => "printed no totals".into(),
        };
        Err(format!("the capture tool {problem}: {}", self.process))
    }
}

/// What Tracy's capture tool counted in a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Captured {
    pub zones: u64,
    /// Marks of the unnamed frame set. An on-demand stream shows one more.
    pub frame_marks: u64,
}

/// Passes bytes both ways, and returns whether the viewer sent the Terminate query.
fn relay(viewer: &TcpStream, mut client: &TcpStream) -> bool {
    viewer.set_nodelay(true).unwrap();
    client.set_nodelay(true).unwrap();
    thread::scope(|scope| {
        scope.spawn(move || {
            // However the stream ends, the viewer must see its end.
            let _ = io::copy(&mut { client }, &mut { viewer });
            let _ = viewer.shutdown(Shutdown::Write);
        });
        let mut queries = BufReader::new(viewer);
        let mut message = [0; QUERY_SIZE];
        let mut terminated = false;
        while queries.read_exact(&mut message).is_ok() {
            terminated |= message[0] == TERMINATE_QUERY;
            if client.write_all(&message).is_err() {
                break;
            }
        }
        let _ = client.shutdown(Shutdown::Both);
        terminated
    })
}

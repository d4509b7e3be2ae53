//! The broker of a worker, which asks the service for everything.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::thread;

use serde::{Deserialize, Serialize};
use tracyd_sys::fs::{memory_file, open_in_root};
use tracyd_sys::ipc::{self, Handover, Receiver, Sender};
use tracyd_sys::process::is_out_of_descriptors;
use tracyd_sys::procfs::ProcResource;

use crate::{Broker, UprobeSite};

const MAX_REQUEST_BYTES: usize = 1 << 20;
/// So many sites fit in a request. A file with more is refused.
const MAX_REQUEST_SITES: usize = 1 << 15;
/// A worker that has sent this many files which do not close loses its broker.
const MAX_UNCLOSED_FILES: usize = 16;

#[derive(Serialize, Deserialize)]
#[serde(tag = "method", content = "parameters")]
enum BrokerRequest {
    Follow {
        pids: Vec<u32>,
    },
    Inspect {
        pid: u32,
    },
    SkippedProbes {},
    Open {
        pid: u32,
        part: ProcResource,
    },
    KernelSymbols {},
    NameInKernel {
        addresses: Vec<u64>,
    },
    SetPeriod {
        period_ns: u64,
    },
    ReopenCpu {
        cpu: u32,
    },
    /// Carries the root directory.
    OpenProgram {
        path: PathBuf,
    },
    UprobeFacts {},
    /// Carries the file.
    SetUprobes {
        pid: u32,
        sites: Vec<UprobeSite>,
    },
    /// Carries the connection, if there is a greeting.
    ShareClient {
        pid: u32,
        port: u16,
        greeting: Option<Vec<u8>>,
    },
}

/// The answer to a request. It carries a descriptor if the request has succeeded.
#[derive(Serialize, Deserialize)]
struct BrokerResponse {
    errno: Option<i32>,
    message: String,
}

/// A broker that sends each request to the service, and waits for the answer.
pub struct BrokerClient(Mutex<(Sender, Receiver)>);

impl BrokerClient {
    pub fn new(socket: OwnedFd) -> Self {
        Self(Mutex::new(ipc::channel(socket)))
    }

    fn ask(&self, request: &BrokerRequest, descriptors: &[BorrowedFd]) -> io::Result<File> {
        let (sender, receiver) = &mut *self.0.lock().unwrap();
        sender.send_with(request, descriptors)?;
        let received = receiver.receive::<BrokerResponse>();
        if received.as_ref().is_err_and(is_out_of_descriptors) {
            // The text that follows the descriptor would be taken for the next answer.
            let _ = receiver.receive::<BrokerResponse>();
        }
        let (response, mut opened) =
            received?.ok_or_else(|| io::Error::other("the service has gone"))?;
        let failure = || {
            response.errno.map_or_else(
                || io::Error::other(response.message),
                io::Error::from_raw_os_error,
            )
        };
        opened.pop().map(File::from).ok_or_else(failure)
    }
}

impl Broker for BrokerClient {
    fn follow(&self, pids: &[u32]) -> io::Result<File> {
        self.ask(
            &BrokerRequest::Follow {
                pids: pids.to_vec(),
            },
            &[],
        )
    }

    fn inspect(&self, pid: u32) -> io::Result<File> {
        self.ask(&BrokerRequest::Inspect { pid }, &[])
    }

    fn skipped_probes(&self) -> io::Result<File> {
        self.ask(&BrokerRequest::SkippedProbes {}, &[])
    }

    fn kernel_symbols(&self) -> io::Result<File> {
        self.ask(&BrokerRequest::KernelSymbols {}, &[])
    }

    fn name_in_kernel(&self, addresses: &[u64]) -> io::Result<File> {
        let addresses = addresses.to_vec();
        self.ask(&BrokerRequest::NameInKernel { addresses }, &[])
    }

    fn set_period(&self, period_ns: u64) -> io::Result<()> {
        self.ask(&BrokerRequest::SetPeriod { period_ns }, &[])
            .map(drop)
    }

    fn reopen_cpu(&self, cpu: u32) -> io::Result<OwnedFd> {
        Ok(self.ask(&BrokerRequest::ReopenCpu { cpu }, &[])?.into())
    }

    fn open(&self, pid: u32, part: &ProcResource) -> io::Result<File> {
        self.ask(
            &BrokerRequest::Open {
                pid,
                part: part.clone(),
            },
            &[],
        )
    }

    fn uprobe_facts(&self) -> io::Result<File> {
        self.ask(&BrokerRequest::UprobeFacts {}, &[])
    }

    fn set_uprobes(&self, pid: u32, file: &File, sites: &[UprobeSite]) -> io::Result<File> {
        if sites.len() > MAX_REQUEST_SITES {
            let limit = format!(
                "the service takes {MAX_REQUEST_SITES} probes in one file; name fewer functions"
            );
            return Err(io::Error::other(limit));
        }
        let sites = sites.to_vec();
        self.ask(&BrokerRequest::SetUprobes { pid, sites }, &[file.as_fd()])
    }

    fn share_client(&self, pid: u32, port: u16, handover: Option<Handover>) -> io::Result<OwnedFd> {
        let (connection, greeting) = handover.map(|it| (it.connection, it.greeting)).unzip();
        let request = BrokerRequest::ShareClient {
            pid,
            port,
            greeting,
        };
        Ok(self.ask(&request, connection.as_slice())?.into())
    }

    fn open_program(&self, root: &File, path: &Path) -> io::Result<File> {
        open_in_root(root, path).or_else(|error| match error.kind() {
            ErrorKind::PermissionDenied if path.to_str().is_some() => self.ask(
                &BrokerRequest::OpenProgram { path: path.into() },
                &[root.as_fd()],
            ),
            _ => Err(error),
        })
    }
}

/// Answers a [`BrokerClient`] until its socket closes.
pub fn serve(socket: OwnedFd, broker: &dyn Broker) -> io::Result<()> {
    let (sender, receiver) = ipc::channel(socket);
    // The service holds a second descriptor of the socket, so the worker would not notice a mere
    // drop.
    let served = answer(&sender, receiver, broker);
    sender.close();
    served
}

fn answer(sender: &Sender, receiver: Receiver, broker: &dyn Broker) -> io::Result<()> {
    let mut receiver = receiver.limit(MAX_REQUEST_BYTES, 1, None);
    let unclosed = Arc::new(());
    while let Some((request, mut descriptors)) = receiver.receive()? {
        let opened = match request {
            BrokerRequest::Follow { pids } => broker.follow(&pids),
            BrokerRequest::KernelSymbols {} => broker.kernel_symbols(),
            BrokerRequest::NameInKernel { addresses } => broker.name_in_kernel(&addresses),
            BrokerRequest::SetPeriod { period_ns } => {
                broker.set_period(period_ns).and_then(|()| memory_file(&[]))
            }
            BrokerRequest::ReopenCpu { cpu } => broker.reopen_cpu(cpu).map(File::from),
            BrokerRequest::Inspect { pid } => broker.inspect(pid),
            BrokerRequest::SkippedProbes {} => broker.skipped_probes(),
            BrokerRequest::Open { pid, part } => broker.open(pid, &part),
            BrokerRequest::ShareClient {
                pid,
                port,
                greeting,
            } => {
                let connection = descriptors.first().map(AsFd::as_fd);
                let handover = (connection.zip(greeting)).map(|(connection, greeting)| Handover {
                    connection,
                    greeting,
                });
                broker.share_client(pid, port, handover).map(File::from)
            }
            BrokerRequest::UprobeFacts {} => broker.uprobe_facts(),
            BrokerRequest::SetUprobes { pid, sites } => match descriptors.pop() {
                Some(file) => {
                    let file = File::from(file);
                    let outcome = broker.set_uprobes(pid, &file, &sites);
                    if outcome.is_err() {
                        close_aside(file, &unclosed)?;
                    }
                    outcome
                }
                None => Err(ErrorKind::InvalidInput.into()),
            },
            BrokerRequest::OpenProgram { path } => match descriptors.pop() {
                Some(root) => broker.open_program(&root.into(), &path),
                None => Err(ErrorKind::InvalidInput.into()),
            },
        };
        match opened {
            Ok(file) => sender.send_with(
                &BrokerResponse {
                    errno: None,
                    message: String::new(),
                },
                &[file.as_fd()],
            )?,
            Err(error) => sender.send(&BrokerResponse {
                errno: error.raw_os_error(),
                message: error.to_string(),
            })?,
        }
    }
    Ok(())
}

/// Closes a refused file on another thread, since that never returns on a hung FUSE mount. The thread
/// holds a clone of `unclosed`.
fn close_aside(file: File, unclosed: &Arc<()>) -> io::Result<()> {
    let held = (file, unclosed.clone());
    thread::Builder::new().spawn(move || drop(held))?;
    match Arc::strong_count(unclosed) > MAX_UNCLOSED_FILES {
        true => Err(io::Error::other("too many of its files do not close")),
        false => Ok(()),
    }
}

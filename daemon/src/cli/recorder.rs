//! The command's side of a session: it opens the file and the port, gives orders and prints replies.

use std::net::TcpListener;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};

use super::args::RecordOptions;
use super::link::Link;
use super::listen::{Address, Port};
use super::output::Reserved;
use super::signals::{Stop, StopSignals};
use super::status_line::StatusLine;
use super::terminal::{self, say};
use crate::capture::DebugOptions;
use crate::control::{Call, Job, Order, Reply, Sender};
use crate::door::KernelDoor;
use crate::linux::process::{Child, raise_descriptor_limit};
use crate::owner::Owner;
use crate::select::Selection;
use crate::session::caller::Caller;
use crate::session::host::{Host, Input};
use crate::session::{self, Setup};

const CHECK_INTERVAL: Duration = Duration::from_millis(10);
/// A signal to the whole job reaches the program too, and its last moments belong in the recording.
const EXIT_GRACE: Duration = Duration::from_secs(1);

pub struct Recorder {
    orders: Sender,
    replies: mpsc::Receiver<Result<Option<Reply>>>,
    signals: StopSignals,
    address: Address,
    reserved: Option<Reserved>,
    path: Option<PathBuf>,
    /// In the service.
    pub session: Option<u64>,
}

/// How a recording ended.
pub struct Ended {
    pub stop: Option<Stop>,
    /// The child is stuck in its handler for this signal.
    pub hung_in: Option<i32>,
    pub saved: Result<()>,
}

impl Recorder {
    pub fn start(
        options: &RecordOptions,
        selection: Selection,
        owner: Owner,
        guardian: Option<OwnedFd>,
    ) -> Result<Self> {
        raise_descriptor_limit();
        let service = if options.background {
            Some(Link::to_required_service()?)
        } else {
            Link::to_service()?
        };
        let signals = StopSignals::catch()?;
        let has_file = options.output.is_some() || !(options.no_output || options.background);
        let reserved = has_file
            .then(|| Reserved::open(options.output.as_deref(), &selection.name, &owner))
            .transpose()?;
        let Port {
            listener,
            mut address,
        } = Port::open(options.listen.address, service.is_some())?;
        let job = Job {
            name: selection.name.clone(),
            selection: selection.how.clone(),
            rate: options.rate,
            duration_ns: options
                .duration
                .map(|it| it.as_nanos().try_into().unwrap_or(u64::MAX)),
            buffer_bytes: options.buffer,
            max_file_bytes: options.max_size,
            client: options.client,
            background: options.background,
            has_guardian: guardian.is_some(),
            debug: DebugOptions::of_command(&options.debug.directories, &owner)?,
            owner: owner.other().cloned(),
        };
        let mut link = match service {
            Some(mut link) => {
                let handles = selection.processes.iter().map(|(_, handle)| handle.as_fd());
                let descriptors: Vec<_> = [listener.as_fd()]
                    .into_iter()
                    .chain(guardian.as_ref().map(AsFd::as_fd))
                    .chain(handles)
                    .collect();
                link.call(&Call::Record(job.into()), &descriptors)?;
                link
            }
            None => host_here(job, selection.pids(), listener, owner, guardian)?,
        };
        let (orders, (inbox, replies)) = (link.sender.clone(), mpsc::channel());
        thread::spawn(move || {
            loop {
                let reply = link.next().map(|reply| reply.map(|(reply, _)| reply));
                let is_last = !matches!(reply, Ok(Some(_)));
                if inbox.send(reply).is_err() || is_last {
                    return;
                }
            }
        });
        let session = loop {
            if signals.wait(Duration::ZERO).is_some() {
                bail!("interrupted before the session had started");
            }
            match replies.recv_timeout(CHECK_INTERVAL).ok().transpose()? {
                Some(Some(Reply::Started {
                    session,
                    shared_address,
                })) => {
                    address.shared = shared_address;
                    break session;
                }
                Some(Some(reply)) => show(reply, &orders),
                Some(None) => bail!("the session ended before it had started"),
                None => {}
            }
        };
        Ok(Self {
            orders,
            replies,
            signals,
            address,
            reserved,
            path: None,
            session,
        })
    }

    /// The start has succeeded, so an earlier file may now be replaced.
    pub fn begin(&mut self) -> Result<()> {
        let (file, path) = self
            .reserved
            .take()
            .map(Reserved::commit)
            .transpose()?
            .unzip();
        self.path = path;
        // If the session has gone, its last reply says why.
        let _ = self
            .orders
            .send_with(&Order::Begin {}, file.as_ref().map(AsFd::as_fd).as_slice());
        self.address.announce();
        Ok(())
    }

    /// Returns when the session has ended, which it does at a signal and when `child` exits.
    pub fn record(self, child: Option<&Child>) -> Ended {
        let mut ended = Ended {
            stop: None,
            hung_in: None,
            saved: Ok(()),
        };
        ended.saved = self.follow(child, &mut ended);
        ended
    }

    fn follow(self, child: Option<&Child>, ended: &mut Ended) -> Result<()> {
        let mut stop_at = None;
        let mut is_stopping = false;
        let mut status_line = StatusLine::new();
        let (summary, file_error) = loop {
            if !is_stopping && status_line.wants_figures() {
                let _ = self.orders.send(&Order::Progress {});
            }
            if let Some(stop) = self.signals.wait(Duration::ZERO) {
                ended.stop = Some(stop);
                let grace = if child.is_some() && stop_at.is_none() {
                    EXIT_GRACE
                } else {
                    Duration::ZERO
                };
                stop_at = Some(Instant::now() + grace);
            }
            let is_over =
                child.is_some_and(|child| child.handle.has_exited()) || ended.hung_in.is_some();
            if !is_stopping && (is_over || stop_at.is_some_and(|at| Instant::now() >= at)) {
                is_stopping = true;
                let _ = self.orders.send(&Order::Stop {});
            }
            match self.replies.recv_timeout(CHECK_INTERVAL).ok().transpose()? {
                Some(Some(Reply::Recorded {
                    summary,
                    file_error,
                })) => break (summary, file_error),
                Some(Some(Reply::Progress(progress))) => status_line.show(progress),
                Some(Some(reply)) => {
                    if let Reply::Crashed { pid, hung_in, .. } = reply
                        && child.is_some_and(|child| child.pid == pid)
                    {
                        ended.hung_in = hung_in;
                    }
                    show(reply, &self.orders);
                }
                Some(None) => bail!("the session ended without closing its recording"),
                None => {}
            }
        };
        drop(status_line);
        self.signals.release();
        terminal::print(&summary);
        if let (Some(path), None) = (&self.path, &file_error) {
            say(&format!(
                "saved {0}; to view it, run: tracyd replay {0}",
                path.display()
            ));
        }
        // Viewers are taking the rest.
        while let Ok(Ok(Some(reply))) = self.replies.recv() {
            show(reply, &self.orders);
        }
        let incomplete = || format!("{} is incomplete", self.path.unwrap_or_default().display());
        file_error
            .map_or(Ok(()), |error| Err(anyhow!(error)))
            .with_context(incomplete)
    }
}

fn show(reply: Reply, orders: &Sender) {
    match reply {
        Reply::Notice { text }
        | Reply::Crashed {
            text: None,
            headline: text,
            ..
        } => say(&text),
        Reply::Crashed {
            text: Some(text), ..
        } => terminal::print(&format!("\n{text}\n")),
        Reply::Question { text } => {
            let orders = orders.clone();
            thread::spawn(move || {
                orders.send(&Order::Answer {
                    yes: terminal::ask(&text),
                })
            });
        }
        _ => {}
    }
}

fn host_here(
    job: Job,
    pids: Vec<u32>,
    listener: TcpListener,
    owner: Owner,
    guardian: Option<OwnedFd>,
) -> Result<Link> {
    let (door, feeds) = KernelDoor::open(
        Some(job.period_ns()),
        &tracyd_ebpf::Config::new(std::process::id()),
    )?;
    let (ours, theirs) = UnixStream::pair()?;
    let (inbox, inputs) = mpsc::channel();
    let caller = Caller::new(theirs.into(), move |order| {
        _ = inbox.send(Input::Caller(order))
    });
    let setup = Setup {
        door: Arc::new(door),
        feeds,
        job,
        pids,
        listener,
        audience: session::root_and(&owner),
        owner,
        notices: caller.clone(),
    };
    thread::Builder::new()
        .name("session".into())
        .spawn(move || {
            let host = Host {
                inputs,
                caller: Some(caller.clone()),
                supervisor: None,
                guardian,
                id: None,
                shared_address: None,
            };
            let outcome =
                std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| host.run(setup)));
            caller.conclude(
                outcome
                    .unwrap_or_else(|_| Err(anyhow!("the session failed, by a fault in tracyd"))),
            );
        })?;
    Ok(Link::new(ours))
}

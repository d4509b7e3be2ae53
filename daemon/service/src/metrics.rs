//! Serves the service's own figures to Prometheus. They hold no name of any user or process.

use std::fmt::{Display, Write as _};
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::socket::{Shutdown, shutdown};
use procfs::process::Process;
use tracing::{debug, info, warn};

use crate::access::Rights;
use crate::state::Service;

/// A peer has this long for its request, and as long for the answer.
const TIMEOUT: Duration = Duration::from_secs(2);
const MAX_REQUEST_BYTES: usize = 8 << 10;
const MAX_HEADERS: usize = 64;
/// Each connection takes a thread, so further ones are closed.
const MAX_CONNECTIONS: usize = 16;

/// The port for metrics, which is open only while the configuration names one.
#[derive(Default)]
pub struct MetricsPort {
    open: Option<(SocketAddr, Arc<TcpListener>)>,
    /// The address whose failure has been logged.
    refused: Option<SocketAddr>,
}

impl MetricsPort {
    /// Brings the port in line with the configuration, and tries again one that was taken.
    pub fn review(&mut self, service: &Arc<Service>) {
        let wanted = service.config().metrics.listen;
        if let Some((_, listener)) = self.open.take_if(|(address, _)| Some(*address) != wanted) {
            // This ends the thread that waits for connections.
            let _ = shutdown(listener.as_raw_fd(), Shutdown::Both);
        }
        let Some(address) = wanted.filter(|_| self.open.is_none()) else {
            return;
        };
        let open = || {
            let listener = Arc::new(TcpListener::bind(address)?);
            let (own, service) = (listener.clone(), service.clone());
            thread::Builder::new()
                .name("metrics".into())
                .spawn(move || accept(&own, &service))?;
            io::Result::Ok(listener)
        };
        match open() {
            Ok(listener) => {
                info!("serving metrics at http://{address}/metrics");
                (self.open, self.refused) = (Some((address, listener)), None);
            }
            Err(error) if self.refused.replace(address) != wanted => {
                warn!("cannot serve metrics at {address}: {error}; choose another `metrics.listen`")
            }
            Err(_) => {}
        }
    }
}

fn accept(listener: &TcpListener, service: &Arc<Service>) {
    let tickets = Arc::new(());
    loop {
        match listener.accept() {
            Ok((socket, _)) if Arc::strong_count(&tickets) <= MAX_CONNECTIONS => {
                let (service, ticket) = (service.clone(), tickets.clone());
                let serve = move || {
                    if let Err(error) = answer(socket, &service) {
                        debug!("a request for metrics has failed: {error}");
                    }
                    drop(ticket);
                };
                // Without a thread, the connection is closed.
                let _ = thread::Builder::new().name("metrics".into()).spawn(serve);
            }
            Ok(_) => {}
            Err(error) if error.raw_os_error() == Some(Errno::EINVAL as i32) => return,
            // The service is out of descriptors, and can only wait for some to be closed.
            Err(_) => thread::sleep(Duration::from_millis(100)),
        }
    }
}

fn answer(mut socket: TcpStream, service: &Service) -> io::Result<()> {
    let (deadline, mut bytes, mut size) = (Instant::now() + TIMEOUT, [0; MAX_REQUEST_BYTES], 0);
    let (status, is_head) = loop {
        socket.set_read_timeout(Some(deadline.saturating_duration_since(Instant::now())))?;
        let more = socket.read(&mut bytes[size..])?;
        size += more;
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        let parsed = request.parse(&bytes[..size]);
        let status = match (
            parsed,
            request.method,
            request.path.and_then(|it| it.split('?').next()),
        ) {
            (Ok(httparse::Status::Partial), ..) if more > 0 => continue,
            (Ok(httparse::Status::Partial) | Err(_), ..) => "400 Bad Request",
            (_, Some("GET" | "HEAD"), Some("/metrics")) => "200 OK",
            (_, _, Some("/metrics")) => "405 Method Not Allowed",
            _ => "404 Not Found",
        };
        break (status, request.method == Some("HEAD"));
    };
    let body = if status.starts_with("200") {
        text(service)
    } else {
        "GET /metrics has the metrics.\n".into()
    };
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\nAllow: GET, HEAD\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
        body.len()
    );
    socket.set_write_timeout(Some(TIMEOUT))?;
    socket.write_all((head + if is_head { "" } else { &body }).as_bytes())
}

/// Prometheus's text format.
#[derive(Default)]
struct Exposition(String);

impl Exposition {
    /// Each value comes with its labels. A name that ends in `_total` is a counter's.
    fn add<const N: usize>(&mut self, name: &str, help: &str, values: [(&str, impl Display); N]) {
        let kind = if name.ends_with("_total") {
            "counter"
        } else {
            "gauge"
        };
        let _ = writeln!(
            self.0,
            "# HELP tracyd_{name} {help}\n# TYPE tracyd_{name} {kind}"
        );
        for (labels, value) in values {
            let _ = writeln!(self.0, "tracyd_{name}{labels} {value}");
        }
    }
}

fn text(service: &Service) -> String {
    let (mut out, totals) = (Exposition::default(), service.workers.totals());
    out.add(
        "build_info",
        "The version of the service.",
        [(concat!("{version=\"", env!("CARGO_PKG_VERSION"), "\"}"), 1)],
    );
    let sessions = service.sessions.visible(Rights::Everything);
    let of_rules = sessions.iter().filter(|it| it.starter.is_none()).count();
    out.add(
        "sessions",
        "The sessions that run now.",
        [
            ("{started_by=\"rule\"}", of_rules),
            ("{started_by=\"user\"}", sessions.len() - of_rules),
        ],
    );
    out.add(
        "crash_monitor_up",
        "It is 1 while the crash monitor runs.",
        [("", u8::from(service.rules.is_watching()))],
    );
    out.add(
        "samples_total",
        "The samples of CPU time that all sessions have taken.",
        [("", totals.samples)],
    );
    out.add(
        "lost_events_total",
        "The events that all sessions have lost.",
        [("", totals.lost)],
    );
    out.add(
        "worker_failures_total",
        "The workers that have failed or were killed.",
        [("", totals.failures)],
    );
    let resident = |pid: u32| {
        Process::new(pid.cast_signed())
            .and_then(|it| it.statm())
            .map_or(0, |it| it.resident * procfs::page_size())
    };
    let of_workers = service.workers.pids().into_iter().map(resident).sum();
    out.add(
        "resident_bytes",
        "The resident memory.",
        [
            ("{part=\"service\"}", resident(std::process::id())),
            ("{part=\"workers\"}", of_workers),
        ],
    );
    if let Some(otlp) = &service.config().otlp {
        let counts = service.exporter.counts();
        let outcomes = [
            ("{outcome=\"delivered\"}", counts.delivered),
            ("{outcome=\"rejected\"}", counts.rejected),
            ("{outcome=\"dropped\"}", counts.dropped),
        ];
        out.add(
            "otlp_profiles_total",
            "The profiles that have left the queue.",
            outcomes,
        );
        out.add(
            "otlp_retries_total",
            "The requests that had to be sent again.",
            [("", counts.retries)],
        );
        out.add(
            "otlp_queued_profiles",
            "The profiles that wait to be sent.",
            [("", counts.queued)],
        );
        out.add(
            "otlp_queued_bytes",
            "The size of the requests that wait to be sent.",
            [("", counts.queued_bytes)],
        );
        out.add(
            "otlp_queue_limit_bytes",
            "The size past which the oldest requests are dropped.",
            [("", otlp.backend.queue_bytes)],
        );
    }
    out.0
}

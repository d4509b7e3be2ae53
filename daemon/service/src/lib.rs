//! `tracyd serve`, the privileged part. It checks access, loads probes, opens descriptors and keeps
//! files. It leaves the parsing of all that a user controls to workers.

mod access;
mod archive;
mod checked_broker;
mod config;
mod exporter;
mod metrics;
mod otlp_config;
mod probe_check;
mod reference;
mod relays;
mod requests;
mod rule_engine;
mod rule_handle;
mod rule_sessions;
mod rules;
mod sessions;
mod shared_port;
mod spare_probes;
mod spawner;
mod state;
mod store;
mod viewer_router;
mod workers;

use std::ffi::OsString;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, RwLock};
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::stat::{Mode, umask};
use sd_notify::NotifyState;
use tracing::{debug, error, info};
use tracyd_sys::allocator::keep_little_free_memory;
use tracyd_sys::descriptors::activation_socket;
use tracyd_sys::process::raise_descriptor_limit;

use self::archive::Archive;
use self::config::Config;
use self::metrics::MetricsPort;
use self::relays::Relays;
use self::rule_engine::RuleEngine;
use self::rule_handle::RuleHandle;
use self::sessions::Sessions;
use self::shared_port::SharedPort;
use self::state::Service;
use self::workers::Workers;

const UPKEEP_INTERVAL: Duration = Duration::from_secs(5);
/// A stuck worker must not keep the service from stopping. Past this, it is killed and logged.
const STOP_TIMEOUT: Duration = Duration::from_secs(30);

/// The settings that the service gets from its command line.
pub struct Options {
    pub config: Option<PathBuf>,
    pub socket: PathBuf,
    pub state_directory: PathBuf,
    pub address: Option<SocketAddr>,
    /// The only variables that a worker gets.
    pub worker_environment: Vec<(&'static str, OsString)>,
}

/// Validates the configuration, and returns the number of its rules.
pub fn check(config: Option<&Path>) -> Result<usize> {
    Ok(Config::load(config)?.rules().count())
}

/// Runs the service until it gets SIGTERM or SIGINT.
pub fn serve(options: &Options) -> Result<()> {
    let activated = activation_socket()?.map(UnixListener::from);
    let caught = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]);
    (caught | Signal::SIGXFSZ).thread_block()?;
    let signals = SignalFd::with_flags(&caught, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
    raise_descriptor_limit();
    keep_little_free_memory();
    let config = Config::load(options.config.as_deref())?;
    let owns_socket = activated.is_none();
    let listener = activated.map_or_else(|| bind(&options.socket), Ok)?;
    listener.set_nonblocking(false)?;
    match owns_socket {
        true => debug!("listening at {}", options.socket.display()),
        false => debug!("listening on the socket that systemd passed"),
    }
    let (rules, inputs) = RuleHandle::new();
    let service = Arc::new(Service {
        config: RwLock::new(config.into()),
        workers: Workers::new(options.worker_environment.clone())?,
        relays: Relays::default(),
        sessions: Sessions::default(),
        archive: Archive::open(&options.state_directory)?,
        port: SharedPort::new(options.address)?,
        rules,
        exporter: Default::default(),
    });
    viewer_router::serve(&service)?;
    let (for_rules, for_calls) = (service.clone(), service.clone());
    let rule_engine = thread::Builder::new()
        .name("rules".into())
        .spawn(move || RuleEngine::run(for_rules, &inputs))?;
    service.rules.reload();
    let calls = thread::Builder::new()
        .name("calls".into())
        .spawn(move || requests::accept(&for_calls, &listener))?;
    let mut metrics = MetricsPort::default();
    metrics.review(&service);
    info!("ready, with {} rules", service.config().rules().count());
    notify(&[NotifyState::Ready]);

    loop {
        let _ = poll(
            &mut [PollFd::new(signals.as_fd(), PollFlags::POLLIN)],
            PollTimeout::try_from(UPKEEP_INTERVAL)?,
        );
        match signals.read_signal()? {
            Some(signal) if signal.ssi_signo == Signal::SIGHUP as u32 => reload(&service, options),
            Some(_) => break,
            None => {}
        }
        ensure!(
            !calls.is_finished() && !rule_engine.is_finished() && service.workers.can_launch(),
            "a part of the service has failed"
        );
        metrics.review(&service);
        service.workers.kill_silent();
        service.archive.upkeep(&service.config().store);
        notify(&[NotifyState::Watchdog]);
    }
    debug!("stopping");
    notify(&[NotifyState::Stopping]);
    if owns_socket && let Err(error) = fs::remove_file(&options.socket) {
        debug!("cannot remove {}: {error}", options.socket.display());
    }
    service.rules.stop();
    let _ = rule_engine.join();
    service.workers.stop_all(STOP_TIMEOUT);
    // It comes last, since each session exports its last seconds as it ends.
    service.exporter.stop();
    service.archive.upkeep(&service.config().store);
    Ok(())
}

fn reload(service: &Service, options: &Options) {
    match Config::load(options.config.as_deref()) {
        Ok(config) => {
            let rules = config.rules().count();
            *service.config.write().unwrap() = config.into();
            service.rules.reload();
            info!("reloaded, with {rules} rules");
        }
        Err(error) => error!("{error:#}; the old configuration stays in force"),
    }
}

/// Reports to systemd. Outside systemd, it does nothing.
fn notify(states: &[NotifyState]) {
    if let Err(error) = sd_notify::notify(states) {
        debug!("cannot notify systemd: {error}");
    }
}

/// Creates the control socket. Everyone may connect, since each call is checked.
fn bind(path: &Path) -> Result<UnixListener> {
    ensure!(
        UnixStream::connect(path).is_err(),
        "another service listens at {}; stop it, or choose another --socket",
        path.display()
    );
    if fs::symlink_metadata(path).is_ok_and(|it| it.file_type().is_socket()) {
        let _ = fs::remove_file(path);
    }
    let directory = path.parent().map_or(Ok(()), fs::create_dir_all);
    let mask = umask(Mode::from_bits_truncate(0o111));
    let listener = directory.and_then(|()| UnixListener::bind(path));
    umask(mask);
    listener.with_context(|| {
        format!(
            "cannot listen at {}; run the service as root, or choose another --socket",
            path.display()
        )
    })
}

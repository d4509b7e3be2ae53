//! `doctor`: tries what a session needs, and gives the fix for each failure.

mod check;
mod events;
mod privileges;

use std::io::{self, ErrorKind};
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Result, anyhow, bail, ensure};
use nix::sys::utsname::uname;
use nix::unistd::Uid;
use tracyd_control::{Call, DEFAULT_ADDRESS, DEFAULT_RATE, Reply, Status};
use tracyd_sys::host::RateLimit;
use tracyd_sys::process::{PidFd, raise_descriptor_limit};

use self::check::{Check, Need, idle_child};
use super::connection::{ServiceConnection, socket_path};
use super::output::write_result;
use super::terminal::has_color;

pub fn examine() -> Result<ExitCode> {
    raise_descriptor_limit();
    let mut checks = vec![
        Check::new("kernel", Need::Essential, kernel()),
        Check::new("sampling rate", Need::Optional, sampling_rate()),
    ];
    let service = service_status();
    let is_running = !matches!(service, Ok(None));
    checks.push(Check::new("viewer port", Need::Optional, port(&service)));
    checks.push(match service {
        Ok(Some(status)) => Check::new("service", Need::Optional, same_version(&status)),
        Ok(None) => Check::new("service", Need::Optional, Err(no_service())),
        Err(error) => Check::new("service", Need::Essential, Err(error)),
    });
    if is_running {
        let feature = "profiling through the service";
        checks.push(Check::new(feature, Need::Essential, look_through_service()));
    }
    // With a service, a user's own privileges do not matter.
    if !is_running || Uid::effective().is_root() {
        checks.extend(privileges::checks().into_iter().map(|check| Check {
            need: if is_running {
                Need::Optional
            } else {
                check.need
            },
            ..check
        }));
    }

    let is_fatal = |check: &Check| check.need == Need::Essential && check.outcome.is_err();
    let can_profile = !checks.iter().any(is_fatal);
    write_result(Path::new("-"), |out| {
        let color = has_color(&io::stdout());
        checks.iter().try_for_each(|it| it.write(out, color))?;
        match can_profile {
            true => writeln!(out, "\ntracyd can profile here."),
            false => writeln!(
                out,
                "\ntracyd cannot profile here until each FAIL is mended."
            ),
        }
    })?;
    Ok(ExitCode::from(u8::from(!can_profile)))
}

/// The version decides nothing, since distributions bring newer features to old kernels.
fn kernel() -> Result<String> {
    let system = uname()?;
    let [release, machine] = [system.release(), system.machine()].map(|it| it.to_string_lossy());
    Ok(format!("Linux {release} on {machine}"))
}

fn sampling_rate() -> Result<String> {
    let highest = RateLimit::current()?.safe_rate();
    ensure!(
        highest >= DEFAULT_RATE.into(),
        "the kernel allows only {highest} Hz; raise {} with sysctl",
        RateLimit::SETTING
    );
    Ok(format!("up to {highest} Hz"))
}

fn port(service: &Result<Option<Status>>) -> Result<String> {
    if let Ok(Some(status)) = service
        && let Some(address) = status.address
    {
        return Ok(format!("the service has {address}"));
    }
    match TcpListener::bind(DEFAULT_ADDRESS) {
        Ok(_) => Ok(format!("{DEFAULT_ADDRESS} is free")),
        Err(error) if error.kind() == ErrorKind::AddrInUse => bail!(
            "{DEFAULT_ADDRESS} is taken, so sessions will use another port and say which; \
             `ss -ltnp` shows who has it"
        ),
        Err(error) => bail!(
            "cannot listen on {DEFAULT_ADDRESS} ({error}); run `ip link set lo up`, or use --listen"
        ),
    }
}

fn service_status() -> Result<Option<Status>> {
    let Some(mut connection) = ServiceConnection::to_service()? else {
        return Ok(None);
    };
    connection.call(&Call::Status {}, &[])?;
    match connection.next()? {
        Some((Reply::Status(status), _)) => Ok(Some(status)),
        _ => bail!("it gave no status; run `sudo systemctl restart tracyd`"),
    }
}

fn no_service() -> anyhow::Error {
    anyhow!(
        "none listens at {}, so full profiles need sudo and crashes are kept only during a session; \
         start it with `sudo systemctl enable --now tracyd`",
        socket_path().display()
    )
}

fn same_version(status: &Status) -> Result<String> {
    let (theirs, ours) = (&status.version, env!("CARGO_PKG_VERSION"));
    ensure!(
        theirs == ours,
        "it is version {theirs} and this command is {ours}; run `sudo systemctl restart tracyd`"
    );
    Ok(format!(
        "version {theirs}, with {} sessions",
        status.sessions.len()
    ))
}

/// Taking a process's stacks needs all that a session does: access, probes, timers and a worker.
fn look_through_service() -> Result<String> {
    let child = idle_child()?;
    let mut connection = ServiceConnection::to_required_service()?;
    connection.call(
        &Call::Stacks {
            interpreter_frames: false,
            debug: Default::default(),
        },
        &[PidFd::open(child.pid())?.as_fd()],
    )?;
    while connection.next()?.is_some() {}
    Ok(String::new())
}

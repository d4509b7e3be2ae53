//! Tries each privilege on this process's own files and children.

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, fchown};

use anyhow::{Context, Result, anyhow, ensure};
use nix::sched::{CloneFlags, setns};
use nix::sys::prctl;
use nix::unistd::Uid;
use procfs::process::{MMapPath, Process};
use tracyd_broker::{Broker, LocalBroker, UprobeFacts, explain_perf_error};
use tracyd_capture::PerfOnly;
use tracyd_control::DEFAULT_RATE;
use tracyd_ebpf::{Audience, Config, Probes, kernel_features};
use tracyd_sys::credentials::{Account, Capability};
use tracyd_sys::fs::{memory_file, open_regular};
use tracyd_sys::user::Owner;
use tracyd_sys::{host, perf};

use super::check::{Check, Need, idle_child};

/// Runs the checks. It forks, so it must run before any thread has started.
pub fn checks() -> Vec<Check> {
    let optional = |feature, capabilities: &str, outcome: Result<()>| {
        let outcome = outcome
            .map(|()| String::new())
            .map_err(|error| anyhow!("{error:#}; run tracyd with sudo, or give it {capabilities}"));
        Check::new(feature, Need::Optional, outcome)
    };
    // These fork, so they run before the probes' loader starts any thread.
    let mut of_capabilities = Vec::from([
        optional(
            "other users' processes",
            "CAP_SYS_PTRACE",
            foreign_process(),
        ),
        optional("other users' files", "CAP_DAC_READ_SEARCH", foreign_file()),
        optional(
            "deleted and replaced binaries",
            "CAP_CHECKPOINT_RESTORE",
            mapped_file(),
        ),
        optional(
            "Tracy clients in containers",
            "CAP_SYS_ADMIN",
            network_namespace(),
        ),
    ]);
    if Uid::current().is_root() {
        of_capabilities.extend([
            optional(
                "running programs as their user",
                "CAP_SETUID and CAP_SETGID",
                other_user(),
            ),
            optional("giving recordings to their user", "CAP_CHOWN", give_file()),
            optional("ending a stuck worker", "CAP_KILL", signal_others()),
        ]);
    }
    let [probes, perf_events] = [probes(), perf_events().map(|()| String::new())];
    let has_probes = probes.is_ok() && perf_events.is_ok();
    let perf_only = (!has_probes).then(|| {
        let outcome = PerfOnly::open(1_000_000_000 / u64::from(DEFAULT_RATE));
        let outcome = outcome.map(|it| format!("it lacks {}", it.gaps()));
        Check::new("profiling without probes", Need::Essential, outcome)
    });
    let mut checks = vec![
        Check::new("eBPF probes", Need::Optional, probes),
        Check::new("perf events", Need::Optional, perf_events),
    ];
    checks.extend(perf_only);
    checks.extend(has_probes.then(super::events::checks).into_iter().flatten());
    checks.extend(of_capabilities);
    let feature = "timed functions and frames";
    checks.extend(has_probes.then(|| Check::new(feature, Need::Optional, uprobes())));
    checks
}

fn uprobes() -> Result<String> {
    let (broker, _rings) = LocalBroker::open(None, &Config::default())?;
    let facts = broker.uprobe_facts().and_then(UprobeFacts::read);
    let facts = facts.context("they need a kernel with CONFIG_UPROBE_EVENTS, and sudo")?;
    let [least, most] = [facts.emulated_ns, facts.stepped_ns].map(|ns| ns as f64 / 1e3);
    let method = match facts.has_multi_links {
        0 => "each with a perf event",
        _ => "with multi-links",
    };
    Ok(format!(
        "a uprobe takes {least:.1} to {most:.1} us, {method}"
    ))
}

fn probes() -> Result<String> {
    let mut probes = Probes::load(&Config::default())?;
    probes.attach(Audience::this_process())?;
    probes.follow(&[])?;
    let tried = Vec::from_iter(kernel_features().into_iter().map(|it| it.0));
    Ok(format!("they load, with {}", tried.join(", ")))
}

fn perf_events() -> Result<()> {
    let ring = |cpu| {
        let event = perf::open_sideband(cpu).map_err(explain_perf_error)?;
        perf::Ring::map(event).context(perf::RING_REFUSED)
    };
    let rings: Result<Vec<_>> = host::online_cpus()?.into_iter().map(ring).collect();
    rings.map(drop)
}

/// The kernel guards a process that is not dumpable as it does another user's.
fn foreign_process() -> Result<()> {
    prctl::set_dumpable(false)?;
    let child = idle_child();
    prctl::set_dumpable(true)?;
    let child = child?;
    File::open(format!("/proc/{}/exe", child.pid()))?;
    Ok(())
}

fn foreign_file() -> Result<()> {
    let file = memory_file(&[])?;
    file.set_permissions(Permissions::from_mode(0o000))?;
    open_regular(&file)?;
    Ok(())
}

fn mapped_file() -> Result<()> {
    let maps = Process::myself()?.maps()?;
    let mapping = maps
        .iter()
        .find(|it| matches!(it.pathname, MMapPath::Path(_)));
    let (start, end) = mapping.context("no file is mapped")?.address;
    File::open(format!("/proc/self/map_files/{start:x}-{end:x}"))?;
    Ok(())
}

/// Entering the namespace that it is already in takes the same privilege as any other.
fn network_namespace() -> Result<()> {
    let namespace = File::open("/proc/self/ns/net")?;
    Ok(setns(namespace, CloneFlags::CLONE_NEWNET).map_err(io::Error::from)?)
}

fn other_user() -> Result<()> {
    let nobody = Owner::Other(Account::NOBODY);
    Ok(nobody.with_own_rights(|| Ok(()))?)
}

fn give_file() -> Result<()> {
    let Account { uid, gid, .. } = Account::NOBODY;
    Ok(fchown(memory_file(&[])?, Some(uid), Some(gid))?)
}

/// Only reads the capability, since trying it would need a process of another user.
fn signal_others() -> Result<()> {
    ensure!(
        Capability::Kill.is_held()?,
        "other users' processes cannot be signalled"
    );
    Ok(())
}

//! Boots a root with systemd-nspawn, on a host that need not run systemd.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::packages::Tools;
use crate::timing::{DEADLINE, poll};

/// How `/proc/self/cgroup` names each hierarchy that systemd manages, and where it may be.
const HIERARCHIES: [(&str, &str); 3] = [
    ("0::/", "/sys/fs/cgroup"),
    ("0::/", "/sys/fs/cgroup/unified"),
    (":name=systemd:/", "/sys/fs/cgroup/systemd"),
];

/// Keeps nspawn's locks off the host's `/run`, and its cgroups below the given ones.
const ENTER: &str = r#"mount -t tmpfs run /run
until [ "$1" = -- ]; do echo $$ >"$1/cgroup.procs"; shift; done
shift; exec "$@""#;

/// New cgroups below this process's own. Dropping them kills what is left there, since a
/// container outlives an nspawn that was killed.
pub struct Cgroups(Vec<PathBuf>);

impl Cgroups {
    pub fn create(name: &str) -> Self {
        let own = fs::read_to_string("/proc/self/cgroup").unwrap();
        let parents = HIERARCHIES.iter().filter_map(|(label, mount)| {
            let (_, path) = own.lines().find_map(|line| line.split_once(label))?;
            Some(Path::new(mount).join(path)).filter(|it| it.join("cgroup.procs").exists())
        });
        let cgroups = Self(parents.map(|parent| parent.join(name)).collect());
        for cgroup in &cgroups.0 {
            fs::create_dir(cgroup).unwrap();
        }
        cgroups
    }

    pub fn add_boot_words(&self, command: &mut Command, tools: &Tools, root: &Path) {
        command
            .args(["unshare", "--mount", "sh", "-ec", ENTER, "sh"])
            .args(&self.0)
            .arg("--")
            .args(tools.words("usr/bin/systemd-nspawn"))
            .args([
                "--boot",
                "--register=no",
                "--keep-unit",
                "--private-network",
            ])
            .args([
                "--console=pipe",
                "--link-journal=no",
                "--capability=CAP_BPF,CAP_PERFMON",
            ])
            .args(["--system-call-filter=bpf perf_event_open", "--directory"])
            .arg(root);
    }
}

impl Drop for Cgroups {
    fn drop(&mut self) {
        for cgroup in &self.0 {
            poll(DEADLINE, || remove(cgroup));
        }
    }
}

fn remove(cgroup: &Path) -> Option<()> {
    let Ok(entries) = fs::read_dir(cgroup) else {
        return Some(());
    };
    let members = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap_or_default();
    for pid in members
        .lines()
        .filter_map(|pid| pid.parse().ok())
        .filter(|&pid| pid > 0)
    {
        let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
    }
    for entry in entries.flatten().filter(|entry| entry.path().is_dir()) {
        remove(&entry.path());
    }
    fs::remove_dir(cgroup).ok()
}

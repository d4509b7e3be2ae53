//! How much more memory this process may take.

use std::fs;
use std::path::Path;

use nix::sys::resource::{Resource, getrlimit};
use procfs::process::Process;
use procfs::{Current, Meminfo};

const CGROUPS: &str = "/sys/fs/cgroup";

/// The bytes left under the tightest of `RLIMIT_DATA`, the cgroups' limits and the machine's
/// memory.
pub fn left() -> u64 {
    let on_machine = Meminfo::current().ok().and_then(|it| it.mem_available);
    let limits = [under_own_limit(), in_cgroups(), on_machine];
    limits.into_iter().flatten().min().unwrap_or(u64::MAX)
}

fn under_own_limit() -> Option<u64> {
    let (limit, _) = getrlimit(Resource::RLIMIT_DATA).ok()?;
    let kibibytes = Process::myself().ok()?.status().ok()?.vmdata?;
    Some(limit.saturating_sub(kibibytes << 10))
}

fn in_cgroups() -> Option<u64> {
    let groups = Process::myself().ok()?.cgroups().ok()?;
    let own = groups.into_iter().find(|group| group.hierarchy == 0)?;
    let groups = Path::new(own.pathname.trim_start_matches('/')).ancestors();
    groups
        .filter_map(|it| in_cgroup(&Path::new(CGROUPS).join(it)))
        .min()
}

/// The page cache does not count as used, since the kernel can reclaim it.
fn in_cgroup(directory: &Path) -> Option<u64> {
    let read = |name| fs::read_to_string(directory.join(name)).ok();
    let limit: u64 = read("memory.max")?.trim().parse().ok()?;
    let statistics = read("memory.stat")?;
    let used = statistics
        .lines()
        .find_map(|line| line.strip_prefix("anon "))?;
    Some(limit.saturating_sub(used.parse().ok()?))
}

//! What must be known of the machine before probes are loaded, or once they have been refused.

use std::{fs, io};

use aya::util::KernelVersion;

/// Whether the kernel takes a lock of its own for `bpf_probe_read_user`. A probe that interrupts
/// that lock's holder would wait for ever. aya knows the real versions of Debian's and Ubuntu's.
pub(crate) fn can_lock_up() -> bool {
    KernelVersion::current().is_ok_and(locks_to_copy)
}

/// Commit d319f344561d, "mm: Fix copy_from_user_nofault()", is in 6.1.36 and 6.4.
fn locks_to_copy(version: KernelVersion) -> bool {
    let linux = KernelVersion::new;
    (linux(5, 19, 0)..linux(6, 1, 36)).contains(&version)
        || (linux(6, 2, 0)..linux(6, 4, 0)).contains(&version)
}

/// Before Linux 5.11, maps count as locked memory, so a denial need not mean a lack of privilege.
pub(crate) fn limits_maps_for_root() -> bool {
    KernelVersion::current().is_ok_and(|it| it < KernelVersion::new(5, 11, 0))
}

/// Whether lockdown keeps probes from reading the kernel's memory.
pub(crate) fn is_locked_down() -> bool {
    fs::read_to_string("/sys/kernel/security/lockdown")
        .is_ok_and(|modes| modes.contains("[confidentiality]"))
}

/// Whether the machine has more than one NUMA node, so that the kernel may hide pages to balance them.
pub(crate) fn has_several_nodes() -> bool {
    fs::read_to_string("/sys/devices/system/node/online")
        .is_ok_and(|list| list.contains([',', '-']))
}

/// The size of the kernel's pages, in bytes.
pub(crate) fn page_size() -> u64 {
    rustix::param::page_size() as u64
}

/// One more than the highest number of a CPU that is plugged in. A virtual machine may have
/// hundreds of further, empty slots.
pub fn present_cpus() -> io::Result<usize> {
    let list = fs::read_to_string("/sys/devices/system/cpu/present")?;
    end_of_list(&list).ok_or_else(|| io::Error::other(format!("{list:?} is no list of CPUs")))
}

fn end_of_list(list: &str) -> Option<usize> {
    let highest: usize = list.trim().rsplit([',', '-']).next()?.parse().ok()?;
    Some(highest + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_kernels_without_the_fix_lock_up() {
        let locks = |(major, minor, patch)| locks_to_copy(KernelVersion::new(major, minor, patch));
        let broken = [(6, 0, 19), (6, 1, 0), (6, 1, 35), (6, 2, 16), (6, 3, 0)];
        let mended = [(6, 1, 36), (6, 1, 300), (6, 4, 0), (6, 12, 1), (7, 2, 0)];
        assert_eq!(
            (broken.map(locks), mended.map(locks)),
            ([true; 5], [false; 5])
        );
    }

    #[test]
    fn a_list_of_cpus_ends_past_its_highest() {
        let ends = ["0\n", "0-3\n", "0-3,8\n", "0,2-11\n", "\n"].map(end_of_list);
        assert_eq!(ends, [Some(1), Some(4), Some(9), Some(12), None]);
    }
}

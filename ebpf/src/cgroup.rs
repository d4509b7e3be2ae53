//! The path of a cgroup, from the names that `probes/cgroups.h` copies.

use crate::foreign::task_name;

/// The probes copy so many names. One in the last place shows that the path was cut.
const LEVELS: usize = 17;

/// How a path begins when its outer levels are missing.
pub const CUT_CGROUP: &str = "/…";

/// Joins the names of a cgroup and its ancestors, which come innermost first.
pub(crate) fn path<'a>(names: impl Iterator<Item = &'a [u8]>) -> String {
    let names = names.take(LEVELS).map(task_name);
    let mut names = Vec::from_iter(names.take_while(|name| !name.is_empty()));
    let root = if names.len() == LEVELS {
        CUT_CGROUP
    } else {
        ""
    };
    names.truncate(LEVELS - 1);
    names.reverse();
    format!("{root}/{}", names.join("/"))
}

//! Tells a process's unit, container and pod from the path of its cgroup.

const CONTAINER_ID_DIGITS: usize = 64;
/// A pod's id is a UUID, or a plain hash for a static pod.
const POD_ID_LENGTHS: [usize; 2] = [36, 32];

/// systemd puts `_` before a cgroup's name that could be taken for one of the kernel's files.
pub fn unit_name(cgroup: &str) -> &str {
    cgroup.strip_prefix('_').unwrap_or(cgroup)
}

/// Returns the innermost service or scope.
pub fn unit(path: &str) -> Option<&str> {
    let mut names = path.rsplit('/').map(unit_name);
    names.find(|name| name.ends_with(".service") || name.ends_with(".scope"))
}

/// Returns the id of the innermost container, or its name where it has no id.
pub fn container(path: &str) -> Option<&str> {
    path.rsplit('/').find_map(|name| {
        let stem = name.strip_suffix(".scope").unwrap_or(name);
        let last = stem.rsplit(['-', ':']).next()?;
        // conmon only watches the container whose id it bears.
        let is_id = last.len() == CONTAINER_ID_DIGITS && is_hex(last) && !stem.contains("conmon");
        (is_id.then_some(last))
            .or_else(|| name.strip_prefix("lxc.payload."))
            .or_else(|| {
                name.strip_prefix("systemd-nspawn@")?
                    .strip_suffix(".service")
            })
    })
}

/// Returns the UID of the Kubernetes pod.
pub fn pod(path: &str) -> Option<String> {
    path.rsplit('/').find_map(|name| {
        let stem = name.split('.').next()?;
        let id = stem
            .strip_prefix("pod")
            .or_else(|| Some(stem.rsplit_once("-pod")?.1))?;
        // systemd's names have underscores in the place of dashes.
        let id = id.replace('_', "-");
        (POD_ID_LENGTHS.contains(&id.len()) && id.split('-').all(is_hex)).then_some(id)
    })
}

fn is_hex(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_runtimes_paths_give_their_labels() {
        let (id, uid) = ("0a".repeat(32), "6f1c2d3e-0000-4abc-8def-0123456789ab");
        let slice = format!("kubepods-burstable-pod{}.slice", uid.replace('-', "_"));
        for (path, is_container, is_pod) in [
            (format!("/system.slice/docker-{id}.scope"), true, false),
            (format!("/docker/{id}"), true, false),
            (
                format!("/machine.slice/libpod-{id}.scope/container"),
                true,
                false,
            ),
            (
                format!("/machine.slice/libpod-conmon-{id}.scope"),
                false,
                false,
            ),
            (format!("/kubepods/burstable/pod{uid}/{id}"), true, true),
            (
                format!("/kubepods.slice/{slice}/cri-containerd-{id}.scope"),
                true,
                true,
            ),
            (
                format!("/system.slice/containerd.service/{slice}:cri-containerd:{id}"),
                true,
                true,
            ),
            (
                format!("/kubepods.slice/{slice}/crio-conmon-{id}.scope"),
                false,
                true,
            ),
            ("/system.slice/podman.service".into(), false, false),
        ] {
            assert_eq!(container(&path), is_container.then_some(&*id), "{path}");
            assert_eq!(pod(&path).as_deref(), is_pod.then_some(uid), "{path}");
        }
        assert_eq!(container("/lxc.payload.web/init.scope"), Some("web"));
        assert_eq!(
            unit("/system.slice/_memory.service/worker"),
            Some("memory.service")
        );
        assert_eq!(unit("/docker"), None);
    }
}

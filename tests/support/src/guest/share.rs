//! Shows a guest the host's programs and this checkout, read-only and at their own paths.

use std::path::{Path, PathBuf};
use std::process::Command;

use super::arm64::Arm64;
use super::packages::Tools;
use super::root::Tree;
use crate::Process;
use crate::cache::{cache_dir, target_dir};
use crate::timing::wait_for;

const SOCKET: &str = "share.sock";
const SYSTEM: [&str; 2] = ["/etc", "/usr"];

/// Gathers directories below `share`, in a mount namespace that ends with the server. That keeps its
/// lock file in `/run`. Each comes as its place in the guest, and its place here.
const GATHER: &str = r#"until [ "$1" = -- ]; do
    mkdir -p "share$1"; mount --bind -o ro "$2" "share$1"; shift 2
done
mount -t tmpfs run /run
shift; exec "$@""#;

/// Starts the file server in `dir`, and connects qemu and the guest's root to it. It ends when
/// qemu does.
pub fn serve(
    tools: &Tools,
    dir: &Path,
    tree: &Tree,
    qemu: &mut Command,
    memory_mib: u32,
    arm64: Option<&Arm64>,
) -> Process {
    let directories = directories();
    tree.add_shares(&directories);
    let source = |path: &PathBuf| match arm64 {
        Some(root) if SYSTEM.iter().any(|it| path == Path::new(it)) => root.path(path),
        _ => path.clone(),
    };
    let server = Process::spawn(
        Command::new("unshare")
            .current_dir(dir)
            .args(["--mount", "sh", "-ec", GATHER, "sh"])
            .args(directories.iter().flat_map(|it| [it.clone(), source(it)]))
            .arg("--")
            .args(tools.words("usr/lib/qemu/virtiofsd"))
            .args([&format!("--socket-path={SOCKET}"), "-o"])
            .arg(format!("source={}/share", dir.display()))
            .args(["-o", "cache=always,announce_submounts,xattr"]),
    );
    wait_for("the file server", || {
        assert!(server.is_running(), "the file server has ended");
        dir.join(SOCKET).exists().then_some(())
    });
    let memory = format!("memory-backend-memfd,id=memory,size={memory_mib}M,share=on");
    qemu.args(["-object", &memory, "-machine", "memory-backend=memory"])
        .args(["-chardev", &format!("socket,id=share,path={SOCKET}")])
        .args(["-device", "vhost-user-fs-pci,chardev=share,tag=host"]);
    server
}

/// Lists the directories to share, parents before their children.
fn directories() -> Vec<PathBuf> {
    let checkout = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2);
    let mut all = Vec::from(SYSTEM.map(PathBuf::from));
    all.extend([checkout.unwrap().into(), target_dir(), cache_dir()]);
    all.sort();
    all
}

//! The checkout, and the ways to build and install tracyd from it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::cache::{cached, create_dir, run, tool};
use crate::sandbox::on_host_network;

/// The root of the repository.
pub fn checkout() -> &'static Path {
    let support = Path::new(env!("CARGO_MANIFEST_DIR"));
    support.ancestors().nth(2).unwrap()
}

/// The checkout's Makefile, for a binary that is already built.
pub fn make(goal: &str, binary: &str) -> Command {
    let mut command = tool("make");
    command
        .current_dir(checkout())
        .args([goal, &format!("TRACYD={binary}")]);
    command
}

/// Names every crate that is linked into a package of the workspace, and the package itself.
pub fn linked_crates(package: &str) -> Vec<String> {
    let tree = run(tool(env!("CARGO"))
        .current_dir(checkout())
        .args(["tree", "--locked", "--edges", "normal", "--prefix", "none"])
        .args(["--package", package]));
    let tree = String::from_utf8(tree).unwrap();
    let names = tree.lines().filter_map(|line| line.split(' ').next());
    names.map(str::to_owned).collect()
}

/// What `make package` gives. Dropping it removes the files.
pub struct Package {
    /// Named `VERSION.deb`.
    pub file: PathBuf,
    pub rpm: PathBuf,
    _dir: TempDir,
}

impl Package {
    pub fn build(binary: &str, version: &str) -> Self {
        let dir = TempDir::with_prefix("tracyd-package-").unwrap();
        create_dir(dir.path());
        // xz would take longer than all the rest, and longer still in a guest.
        run(make("package", binary)
            .arg(format!("VERSION={version}"))
            .arg(format!("PACKAGE_DIR={}", dir.path().display()))
            .env("DPKG_DEB_COMPRESSOR_TYPE", "gzip")
            .env("DPKG_DEB_COMPRESSOR_LEVEL", "1"));
        let file = dir.path().join(format!("{version}.deb"));
        let built = |extension: &str| {
            let mut files = fs::read_dir(&dir).unwrap().map(|it| it.unwrap().path());
            (files.find(|it| it.extension().is_some_and(|it| it == extension))).unwrap()
        };
        fs::rename(built("deb"), &file).unwrap();
        Self {
            file,
            rpm: built("rpm"),
            _dir: dir,
        }
    }
}

/// Runs `cargo install --git` on the checkout's last commit, and returns the binary.
pub fn install_from_git(root: &Path) -> PathBuf {
    create_dir(root);
    let target = cached("git-install", (), |_| {});
    // Cargo would take the crates that it built from an earlier commit for fresh.
    let forget = ["-c", "rm -rf debug/.fingerprint/tracyd*"];
    run(tool("sh").args(forget).current_dir(&target));
    on_host_network(|| {
        run(tool(env!("CARGO"))
            .args(["install", "--debug", "--locked", "--git"])
            .arg(format!("file://{}", checkout().display()))
            .arg("--root")
            .arg(root)
            .arg("--target-dir")
            .arg(target)
            .current_dir(root));
    });
    root.join("bin/tracyd")
}

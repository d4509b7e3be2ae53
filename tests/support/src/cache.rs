//! Built and downloaded files, kept under the target directory between runs.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::sandbox::on_host_network;

/// A test panics with this text if it needs a new entry in a read-only cache, as in a guest.
pub const CACHE_IS_CLOSED: &str = "cannot write to the test cache";

/// What follows [`CACHE_IS_CLOSED`] for a compiled entry: its directory and its command, in JSON.
const RECIPE: &str = "; its recipe is ";

fn entry(name: &str, key: impl Hash) -> PathBuf {
    let mut hasher = DefaultHasher::new();
    key.hash(&mut hasher);
    cache_dir().join(format!("{name}-{:016x}", hasher.finish()))
}

/// Returns the directory for `key`, which `fill` populates once among all threads and processes.
pub(crate) fn cached(name: &str, key: impl Hash, fill: impl FnOnce(&Path) + Send) -> PathBuf {
    filled(entry(name, key), "", fill)
}

/// Returns the directory in which a compiler or an installer has run with these words. In a guest, the panic has
/// what [`follow_recipe`] needs.
pub(crate) fn compiled(name: &str, key: impl Hash, words: Vec<String>) -> PathBuf {
    let dir = entry(name, (key, std::env::consts::ARCH));
    let recipe = format!("{RECIPE}{}", serde_json::json!([dir, words]));
    filled(dir, &recipe, |dir| compile(dir, &words))
}

/// Builds the entry for which a test in a guest has asked, if it has named a recipe in this output.
/// `adapt` may replace the compiler.
pub fn follow_recipe(output: &str, adapt: impl FnOnce(Vec<String>) -> Vec<String>) -> bool {
    let Some(recipe) = output.lines().find_map(|it| Some(it.split_once(RECIPE)?.1)) else {
        return false;
    };
    let (dir, words) = serde_json::from_str(recipe).unwrap();
    let words = adapt(words);
    filled(dir, "", |dir| compile(dir, &words));
    true
}

fn compile(dir: &Path, words: &[String]) {
    run(tool(&words[0]).args(&words[1..]).current_dir(dir));
}

fn filled(dir: PathBuf, recipe: &str, fill: impl FnOnce(&Path) + Send) -> PathBuf {
    let complete = dir.join(".complete");
    if complete.exists() {
        return dir;
    }
    let lock = File::create(dir.with_added_extension("lock"))
        .unwrap_or_else(|error| panic!("{CACHE_IS_CLOSED} for {dir:?}: {error}{recipe}"));
    lock.lock().unwrap();
    if !complete.exists() {
        if dir.exists() {
            fs::remove_dir_all(&dir).unwrap();
        }
        create_dir(&dir);
        on_host_network(|| fill(&dir));
        File::create(complete).unwrap();
    }
    dir
}

/// A build tool. Under sudo it runs as the owner of the checkout, so that it leaves none of
/// root's directories there or in that user's home.
pub(crate) fn tool(program: impl AsRef<OsStr>) -> Command {
    let (uid, gid) = owner();
    let mut command = Command::new(program);
    command.uid(uid).gid(gid);
    command
}

/// Runs a build tool to success, and returns what it printed.
pub(crate) fn run(command: &mut Command) -> Vec<u8> {
    let output = command.output().unwrap_or_else(|error| {
        panic!("cannot start {command:?}: {error}; `make test` installs what the tests need")
    });
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?} failed:\n{stderr}");
    output.stdout
}

pub(crate) fn create_dir(path: &Path) {
    let (uid, gid) = owner();
    fs::create_dir_all(path).unwrap();
    chown(path, Some(uid), Some(gid)).unwrap();
}

fn owner() -> (u32, u32) {
    let target = target_dir().metadata().unwrap();
    (target.uid(), target.gid())
}

pub(crate) fn cache_dir() -> PathBuf {
    let dir = target_dir().join("test-cache");
    if !dir.exists() {
        create_dir(&dir);
    }
    dir.canonicalize().unwrap()
}

/// Test binaries are at `TARGET/PROFILE/deps/NAME`, or one folder deeper if they are cross-built.
pub(crate) fn target_dir() -> PathBuf {
    let binary = std::env::current_exe().unwrap();
    let mut candidates = binary.ancestors().skip(3);
    let is_of_platform = |it: &Path| it.to_string_lossy().ends_with("-linux-gnu");
    candidates
        .find(|it| !is_of_platform(it))
        .unwrap()
        .to_owned()
}

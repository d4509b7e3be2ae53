//! Compiles the probes, which the crate then carries inside it.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=probes");
    println!("cargo::rerun-if-env-changed=CLANG");
    let clang = env::var("CLANG").unwrap_or_else(|_| "clang".to_owned());
    let object =
        PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join("probes.o");
    let status = Command::new(&clang)
        .args([
            "-target",
            "bpf",
            "-mcpu=v3",
            "-O2",
            "-g",
            "-Wall",
            "-nostdinc",
        ])
        .args(["-fdebug-compilation-dir=.", "-c", "probes/probes.c", "-o"])
        .arg(object)
        .status();
    match status {
        Ok(status) if status.success() => {}
        Ok(status) => println!("cargo::error={clang} could not compile the probes ({status})"),
        Err(error) => println!(
            "cargo::error=cannot run {clang}: {error}. Install clang 14 or later, or name it in CLANG"
        ),
    }
}

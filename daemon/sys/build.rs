//! Compiles the library that `run` preloads, which the crate then carries inside it.

#[path = "src/preload/constants.rs"]
mod constants;

use std::env;
use std::path::PathBuf;

const SOURCES: [&str; 4] = ["client.c", "inherit.c", "loadable.c", "signals.c"];

fn main() {
    println!("cargo::rerun-if-changed=preload");
    println!("cargo::rerun-if-env-changed=CLANG");
    let mut build = cc::Build::new();
    build.compiler(env::var("CLANG").unwrap_or_else(|_| "clang".to_owned()));
    build.opt_level(2).debug(false);
    build.flag("-fvisibility=hidden").flag("-U_FORTIFY_SOURCE");

    for (name, value) in [
        ("PATH_PREFIX", constants::PATH_PREFIX),
        ("MARK_VARIABLE", constants::MARK_VARIABLE),
        ("RESERVED_PORT", &constants::RESERVED_PORT.to_string()),
    ] {
        build.define(name, &*format!("\"{value}\""));
    }
    let directory = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let status = (build.get_compiler().to_command())
        .args(["-shared", "-nostdlib", "-Wl,-z,now", "-o"])
        .arg(directory.join("preload.so"))
        .args(SOURCES.map(|it| format!("preload/{it}")))
        .status();
    if !status.as_ref().is_ok_and(|it| it.success()) {
        println!("cargo::error=clang could not build the preloaded library: {status:?}");
    }
    build.file("preload/loadable.c").compile("loadable");
}

//! Compiles the library that `run` preloads, which the crate then carries inside it.

#[path = "src/preload/constants.rs"]
mod constants;

use std::env;
use std::path::PathBuf;

const SOURCES: [&str; 5] = ["client.c", "inherit.c", "jit.c", "loadable.c", "signals.c"];
const HEAP_SOURCES: [&str; 7] = [
    "malloc.c",
    "mappings.c",
    "messages.c",
    "operators.c",
    "sampler.c",
    "spawn.c",
    "table.c",
];

fn main() {
    println!("cargo::rerun-if-changed=preload");
    println!("cargo::rerun-if-env-changed=CLANG");
    let mut build = cc::Build::new();
    build.compiler(env::var("CLANG").unwrap_or_else(|_| "clang".to_owned()));
    build.opt_level(2).debug(false);
    build.flag("-fvisibility=hidden").flag("-U_FORTIFY_SOURCE");
    let arch = env::var("CARGO_CFG_TARGET_ARCH").expect("cargo names the architecture");
    build.include(format!("preload/{arch}"));
    // clang finds a cross linker only by this form of the name.
    build.flag(format!("--target={arch}-linux-gnu"));
    // The library links to nothing, so it cannot call the compiler's helpers for atomics.
    build.flags((arch == "aarch64").then_some("-mno-outline-atomics"));

    for (name, value) in [
        ("PATH_PREFIX", constants::PATH_PREFIX),
        ("MARK_VARIABLE", constants::MARK_VARIABLE),
        ("JIT_VARIABLE", constants::JIT_VARIABLE),
        ("RESERVED_PORT", &constants::RESERVED_PORT.to_string()),
    ] {
        build.define(name, &*format!("\"{value}\""));
    }
    let directory = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    for (samples_heap, name) in constants::LIBRARY_NAMES.into_iter().enumerate() {
        let of_heap = HEAP_SOURCES.iter().filter(|_| samples_heap == 1);
        let status = (build.get_compiler().to_command())
            .arg(format!("-DSAMPLES_HEAP={samples_heap}"))
            .arg(format!("-DLIBRARY_NAME=\"{name}\""))
            .args(["-shared", "-nostdlib", "-fno-builtin", "-Wl,-z,now", "-o"])
            .arg(directory.join(format!("{name}.so")))
            .args(SOURCES.map(|it| format!("preload/{it}")))
            .args(of_heap.map(|it| format!("preload/heap/{it}")))
            .status();
        if !status.as_ref().is_ok_and(|it| it.success()) {
            println!("cargo::error=clang could not build the preloaded library: {status:?}");
        }
    }
    build.file("preload/loadable.c").compile("loadable");
}

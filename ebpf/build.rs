//! Compiles the probes, which the crate then carries inside it, and their readers of script frames
//! once more for user space.

use std::env;
use std::path::PathBuf;
use std::process::Command;

/// Each runtime's reader lies beside the code that interprets its output.
const READERS: [&str; 5] = [
    "scripts/reader.h",
    "scripts/search.h",
    "runtimes/lua/reader.h",
    "runtimes/luajit/reader.h",
    "runtimes/python/reader.h",
];

fn main() {
    let arch = env::var("CARGO_CFG_TARGET_ARCH").expect("cargo names the architecture");
    let of_arch = format!("../symbolize/src/arch/{arch}/runtimes");
    let shared_flags = [
        "-O2",
        "-fno-strict-aliasing",
        "-I../symbolize/src/scripts",
        "-I",
        &of_arch,
    ];
    println!("cargo::rerun-if-changed=probes");
    println!("cargo::rerun-if-changed=src/scripts/host.c");
    println!("cargo::rerun-if-changed={of_arch}");
    for file in READERS {
        println!("cargo::rerun-if-changed=../symbolize/src/{file}");
    }
    println!("cargo::rerun-if-env-changed=CLANG");
    let clang = env::var("CLANG").unwrap_or_else(|_| "clang".to_owned());
    let object =
        PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join("probes.o");
    let status = Command::new(&clang)
        .args(["-target", "bpf", "-mcpu=v3", "-g", "-Wall", "-nostdinc"])
        .args(shared_flags)
        .args(["-Iprobes", &format!("-Iprobes/{arch}")])
        .args(["-fdebug-compilation-dir=.", "-c", "probes/probes.c", "-o"])
        .arg(object)
        .status();
    let is_for_fuzzing = env::var("CARGO_ENCODED_RUSTFLAGS").is_ok_and(|it| it.contains("sancov"));
    match status {
        Ok(status) if status.success() => (cc::Build::new().compiler(clang))
            .flags(shared_flags)
            .flags(
                is_for_fuzzing
                    .then_some("-fsanitize-coverage=inline-8bit-counters,pc-table,trace-cmp"),
            )
            .file("src/scripts/host.c")
            .compile("scripts"),
        Ok(status) => println!("cargo::error={clang} could not compile the probes ({status})"),
        Err(error) => println!(
            "cargo::error=cannot run {clang}: {error}. Install clang 14 or later, or name it in CLANG"
        ),
    }
}

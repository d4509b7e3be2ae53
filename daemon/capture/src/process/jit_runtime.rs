//! Recognizes the runtime that generates a program's code, by the files that the program maps.

use std::path::Path;

use tracyd_recording::JitRuntime;

/// Returns the runtime that this file is, or is the main library of.
pub fn runtime_in(path: &Path) -> JitRuntime {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let name = name.trim_start_matches('_');
    let name = name.strip_prefix("lib").unwrap_or(name);
    // A version or an ending may follow.
    match name.split(|it: char| !it.is_ascii_alphabetic()).next() {
        Some("jvm") => JitRuntime::Jvm,
        Some("coreclr") => JitRuntime::DotNet,
        Some("node" | "nodejs") if !name.contains('_') => JitRuntime::Node,
        Some("wasmtime") => JitRuntime::Wasmtime,
        Some("python" | "luajit") => JitRuntime::Interpreter,
        _ => JitRuntime::Unknown,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_runtime_is_known_by_its_file_whatever_the_version() {
        for (path, runtime) in [
            ("/usr/lib/jvm/17/lib/server/libjvm.so", JitRuntime::Jvm),
            ("/usr/lib/libnode.so.108", JitRuntime::Node),
            ("/usr/bin/node (deleted)", JitRuntime::Node),
            ("/site-packages/_libwasmtime.so", JitRuntime::Wasmtime),
            ("/usr/lib/libluajit-5.1.so.2", JitRuntime::Interpreter),
            ("/usr/bin/python3.11", JitRuntime::Interpreter),
            ("/usr/bin/node_exporter", JitRuntime::Unknown),
            ("/opt/node/libjvmti.so", JitRuntime::Unknown),
        ] {
            assert_eq!(runtime_in(path.as_ref()), runtime, "{path}");
        }
    }
}

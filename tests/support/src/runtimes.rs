//! Language runtimes that Debian lacks. Each is installed when it is first needed.

use std::path::PathBuf;

use crate::cache::{cached, run, tool};
use crate::readers::python_packages;

/// Returns the prefix of a package from conda-forge, such as `nodejs=26`. It needs `micromamba`.
pub fn conda_package(spec: &str) -> PathBuf {
    let directory = cached("conda", spec, |directory| {
        let mut command = tool("micromamba");
        command.args(["create", "--yes", "--channel=conda-forge", spec, "--prefix"]);
        run(command.arg(directory.join("prefix")));
    });
    directory.join("prefix")
}

/// Returns the directory from which Python can import `wasmtime`.
pub fn wasmtime_for_python() -> PathBuf {
    python_packages("wasmtime", &["wasmtime==51.0.0"])
}

pub fn py_spy() -> PathBuf {
    python_packages("py-spy", &["py-spy==0.4.4"]).join("bin/py-spy")
}

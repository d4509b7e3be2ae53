//! Unmodified Tracy clients, from the sources that the `tracy-client-sys` crate ships.

use std::fs;
use std::path::{Path, PathBuf};

use crate::cache::{cached, compiled, run, tool};

/// Every protocol that has a stock client, oldest first.
pub const PROTOCOLS: [u32; 7] = [64, 66, 69, 74, 76, 82, 83];

/// The release of `tracy-client-sys` for each of [`PROTOCOLS`].
const RELEASES: [&str; 7] = [
    "0.22.2", "0.23.1", "0.24.3", "0.26.1", "0.28.0", "0.30.1", "0.31.0",
];

/// One build of Tracy's client. Each distinct value costs a fresh machine several seconds of
/// compiling, so prefer one that another test uses.
#[derive(Clone, Debug, Hash)]
pub struct StockClient {
    protocol: u32,
    defines: Vec<String>,
    optimized: bool,
}

impl StockClient {
    pub fn new(protocol: u32) -> Self {
        Self {
            protocol,
            defines: vec!["-DTRACY_ENABLE".into()],
            optimized: false,
        }
    }

    pub fn latest() -> Self {
        Self::new(PROTOCOLS[PROTOCOLS.len() - 1])
    }

    /// Defines a macro, such as `TRACY_ON_DEMAND`, for the client and for programs that use it.
    pub fn define(mut self, name: &str) -> Self {
        self.defines.push(format!("-D{name}"));
        self.defines.sort();
        self
    }

    /// Optimizes the client, for tests that flood it. It then takes several times as long to compile.
    pub fn optimized(mut self) -> Self {
        self.optimized = true;
        self
    }

    /// What a compiler needs to include `tracy/Tracy.hpp`. Programs can test `CLIENT_PROTOCOL`.
    pub fn compile_flags(&self) -> Vec<String> {
        let mut flags = self.defines.clone();
        flags.push(format!("-DCLIENT_PROTOCOL={}", self.protocol));
        flags.push(format!("-isystem{}", self.sources().display()));
        flags
    }

    /// The position-independent object file, which needs libstdc++.
    pub fn object(&self) -> PathBuf {
        let sources = self.sources();
        let name = format!("client-{}", self.protocol);
        let level = if self.optimized { "-O2" } else { "-O0" };
        let mut words = Vec::from(
            ["g++", "-std=c++17", "-w", "-fPIC", "-pthread", "-c", level].map(String::from),
        );
        words.extend(self.defines.clone());
        words.push(sources.join("TracyClient.cpp").display().to_string());
        compiled(&name, (self, &sources), words).join("TracyClient.o")
    }

    fn sources(&self) -> PathBuf {
        let index = PROTOCOLS.iter().position(|&known| known == self.protocol);
        let release = RELEASES[index.expect("no stock client speaks this protocol")];
        cached("client-sources", release, |dir| fetch(release, dir)).join("tracy")
    }
}

/// Cargo refuses two releases of the crate in one graph, so each gets a package of its own.
fn fetch(release: &str, dir: &Path) {
    let manifest = format!(
        "package.name = 'fetch'\nlib.path = 'none.rs'\nworkspace = {{}}\n\
         dependencies.tracy-client-sys = '={release}'\n"
    );
    fs::write(dir.join("Cargo.toml"), manifest).unwrap();
    let metadata = run(tool(env!("CARGO"))
        .args(["metadata", "--format-version=1"])
        .arg("--filter-platform=host-tuple")
        .current_dir(dir));
    let metadata: serde_json::Value = serde_json::from_slice(&metadata).unwrap();
    let mut packages = metadata["packages"].as_array().unwrap().iter();
    let package = packages.find(|p| p["name"] == "tracy-client-sys").unwrap();
    let sources = Path::new(package["manifest_path"].as_str().unwrap()).with_file_name("tracy");
    run(tool("cp").arg("-r").arg(sources).arg(dir));
}

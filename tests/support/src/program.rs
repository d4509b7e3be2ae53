//! Builds the programs in `tests/programs`.

use std::fs;
use std::path::{Path, PathBuf};

use crate::StockClient;
use crate::cache::{cached, compiled, run, tool};

/// A `.c`, `.cpp` or `.rs` file, or a directory with a Cargo example, and how to compile it.
///
/// Files are built with debug info, and optimized only if the flags say so. Packages are built
/// with their own dev profile. The binary has the name of the source, without its extension.
#[derive(Clone, Debug, Hash)]
pub struct Program {
    source: PathBuf,
    compiler: Option<String>,
    flags: Vec<String>,
    client: Option<StockClient>,
}

impl Program {
    /// `source` is relative to `tests/programs`.
    pub fn new(source: impl AsRef<Path>) -> Self {
        let tests = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
        Self {
            source: tests.join("programs").join(source),
            compiler: None,
            flags: Vec::new(),
            client: None,
        }
    }

    /// Replaces gcc, g++ or rustc.
    pub fn compiler(mut self, compiler: &str) -> Self {
        self.compiler = Some(compiler.into());
        self
    }

    /// Adds flags. They follow the source, so they may name libraries.
    pub fn flags(mut self, flags: &[&str]) -> Self {
        self.flags.extend(flags.iter().map(|&flag| flag.into()));
        self
    }

    /// Links a Tracy client into a C or C++ program.
    pub fn client(mut self, client: StockClient) -> Self {
        self.client = Some(client);
        self
    }

    pub fn source(&self) -> &Path {
        &self.source
    }

    /// Returns the binary. Other tests share it: change only a [copy](crate::Sandbox::copy).
    pub fn build(&self) -> PathBuf {
        let name = self.source.file_stem().unwrap().to_str().unwrap();
        let object = self.client.as_ref().map(StockClient::object);
        let key = (self, &object, inputs(&self.source));
        match self.source.is_dir() {
            true => cached(name, key, |dir| self.build_package(dir, name)),
            false => compiled(name, key, self.words(name, object.as_deref())),
        }
        .join(name)
    }

    fn words(&self, binary: &str, client_object: Option<&Path>) -> Vec<String> {
        let (compiler, language_flags) = match self.source.extension().and_then(|e| e.to_str()) {
            Some("c") => ("gcc", &["-pthread"][..]),
            Some("cpp") => ("g++", &["-pthread", "-std=c++17"][..]),
            Some("rs") => ("rustc", &["--edition=2024"][..]),
            _ => panic!("no compiler for {:?}", self.source),
        };
        let mut words = vec![self.compiler.as_deref().unwrap_or(compiler), "-g"];
        words.extend(language_flags);
        words.push(self.source.to_str().unwrap());
        let of_client = Vec::from_iter(self.client.iter().flat_map(StockClient::compile_flags));
        words.extend(of_client.iter().map(String::as_str));
        if let Some(object) = client_object {
            words.extend([object.to_str().unwrap(), "-lstdc++", "-lm", "-ldl"]);
        }
        words.extend(self.flags.iter().map(String::as_str));
        words.extend(["-o", binary]);
        words.into_iter().map(String::from).collect()
    }

    fn build_package(&self, dir: &Path, name: &str) {
        let target = dir.join("target");
        run(tool(env!("CARGO"))
            .args(["build", "--locked", "--examples", "--target-dir"])
            .arg(&target)
            .args(&self.flags)
            .current_dir(&self.source));
        fs::rename(target.join("debug/examples").join(name), dir.join(name)).unwrap();
        fs::remove_dir_all(target).unwrap();
    }
}

/// The contents of all files in a package, or of a file and the headers that it includes in quotes.
fn inputs(path: &Path) -> Vec<String> {
    let mut contents = Vec::new();
    let mut paths = vec![path.to_owned()];
    let mut next = 0;
    while let Some(path) = paths.get(next).cloned() {
        next += 1;
        let mut found: Vec<PathBuf> = if path.is_dir() {
            let entries = fs::read_dir(&path).unwrap().map(|e| e.unwrap().path());
            entries.filter(|path| !path.ends_with("target")).collect()
        } else {
            let text = fs::read_to_string(&path).unwrap_or_else(|e| panic!("{path:?}: {e}"));
            let headers = text
                .lines()
                .filter_map(|line| line.strip_prefix("#include \"")?.split('"').next())
                .filter_map(|header| path.with_file_name(header).canonicalize().ok())
                .collect();
            contents.push(text);
            headers
        };
        found.retain(|path| !paths.contains(path));
        found.sort();
        paths.extend(found);
    }
    contents
}

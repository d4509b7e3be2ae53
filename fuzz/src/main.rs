//! libFuzzer's entry. `FUZZ_TARGET` names the target, and its seeds are written to `FUZZ_CORPUS`.
#![no_main]

use std::path::PathBuf;
use std::sync::LazyLock;
use std::{env, fs};

use targets::{TARGETS, Target};

mod targets;

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = env::var("FUZZ_TARGET").unwrap_or_default();
    let found = TARGETS.iter().find(|target| target.name == name);
    let names = TARGETS.map(|target| target.name).join(", ");
    found.unwrap_or_else(|| {
        eprintln!("there is no fuzz target \"{name}\"; there are: {names}");
        std::process::exit(2)
    })
});

fn write_seeds() {
    let seeds = TARGET.seeds;
    if let Some(corpus) = env::var_os("FUZZ_CORPUS").map(PathBuf::from) {
        fs::create_dir_all(&corpus).unwrap();
        for (index, seed) in seeds().into_iter().enumerate() {
            fs::write(corpus.join(format!("seed-{index}")), seed).unwrap();
        }
    }
}

libfuzzer_sys::fuzz_target!(init: write_seeds(), |input: &[u8]| {
    (TARGET.run)(input);
});

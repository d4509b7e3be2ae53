//! The entry point of the `tracyd` binary.

fn main() -> std::process::ExitCode {
    tracyd::cli::main()
}

fn main() -> std::process::ExitCode {
    tracyd::cli::main()
}

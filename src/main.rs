fn main() -> std::process::ExitCode {
    sandbox_supervisor::main()
}

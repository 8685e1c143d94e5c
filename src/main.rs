fn main() -> std::process::ExitCode {
    rubrium::main(rubrium::registry())
}

//! The `flowrig` command.

fn main() -> std::process::ExitCode {
    flowrig::run_command()
}

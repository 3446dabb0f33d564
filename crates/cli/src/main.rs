//! The `packwise` binary.

fn main() -> std::process::ExitCode {
    packwise_cli::main(std::env::args_os()).into()
}

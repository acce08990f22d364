//! The `vhost-user-vram` command.

fn main() -> std::process::ExitCode {
    vhost_user_vram::run_command_line()
}

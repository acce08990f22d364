//! The command line, and everything that the user reads.

mod args;
mod ask;
mod devices;
pub mod locate;
mod logger;
mod man_pages;
mod operate;
mod render;
mod restart;
mod serve;
mod snippet;
mod top;

use std::io::Write;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser};

use self::args::{Cli, Command};
use crate::daemon::startup;

/// Prints to standard output. A reader that has left is no reason to stop a daemon.
fn say(text: impl AsRef<str>) {
    let _ = writeln!(std::io::stdout(), "{}", text.as_ref().trim_end());
}

fn say_json(value: &impl serde::Serialize) -> Result<()> {
    say(serde_json::to_string_pretty(value)?);
    Ok(())
}

/// Parses the arguments and does what they say.
pub fn run_command_line() -> ExitCode {
    logger::install();
    // The vhost-user conventions want this answered whatever else is passed.
    if std::env::args_os().any(|argument| argument == "--print-capabilities") {
        say(r#"{"type": "block", "features": ["read-only"]}"#);
        return ExitCode::SUCCESS;
    }
    match run(Cli::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            log::error!("{error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(cli: Cli) -> Result<()> {
    match cli.command {
        None => serve::run(cli.serve),
        Some(Command::Devices { json }) => devices::run(json),
        Some(Command::Bench(options)) => {
            let report = crate::bench::run(&options)?;
            if options.json {
                say_json(&report)?
            } else {
                say(render::benchmark(&report))
            }
            Ok(())
        }
        Some(Command::Selftest(options)) => crate::selftest::run(&options),
        Some(Command::Snippet(options)) => snippet::run(&options),
        Some(Command::Hook(options)) => crate::vm_hooks::run(&options),
        Some(Command::Operate(operation)) => operate::run(operation),
        Some(Command::Completions { shell }) => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "vhost-user-vram", &mut script);
            say(String::from_utf8(script)?);
            Ok(())
        }
        Some(Command::ManPages { folder }) => man_pages::write(Cli::command(), &folder),
        Some(Command::ServingProcess { can_take: Some(version), needs, .. }) => {
            startup::can_take(version, &needs).map(say)
        }
        Some(Command::ServingProcess { calls, orders, .. }) => {
            let (calls, orders) = calls.zip(orders).context("only the daemon starts this")?;
            match startup::run(calls, orders)? {}
        }
    }
}

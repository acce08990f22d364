//! The command line, and everything that the user reads.

mod args;
mod ask;
mod bench;
mod devices;
mod expect_stop;
mod files;
mod images;
pub mod locate;
mod logger;
mod man_pages;
mod migrate;
mod operate;
mod output;
mod private_daemon;
mod progress;
mod relocate;
mod render;
mod restart;
mod selftest;
mod serve;
mod signals;
mod sleep;
mod snippet;
mod sweep;
mod top;
mod vm_hooks;

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser};

use self::args::{Cli, Command};
use self::output::{say, say_json};
use crate::server::startup;
use crate::supervisor::{Inheritance, standby};

/// Parses the arguments and does what they say. Call it before any thread is started.
pub fn run_command_line() -> ExitCode {
    logger::install();
    // The vhost-user conventions want this answered whatever else is passed.
    if std::env::args_os().any(|argument| argument == "--print-capabilities") {
        say(r#"{"type": "block", "features": ["read-only"]}"#);
        return ExitCode::SUCCESS;
    }
    // SAFETY: the process has only just begun, and has started no thread.
    let outcome = match unsafe { Inheritance::take() } {
        Ok(None) => run(Cli::parse()),
        Ok(Some(inheritance)) => serve::resume(inheritance).map(|()| ExitCode::SUCCESS),
        Err(error) => Err(error),
    };
    match outcome {
        Ok(status) => status,
        Err(error) => {
            log::error!("{error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(cli: Cli) -> Result<ExitCode> {
    let outcome = match cli.command {
        None => serve::run(cli.serve),
        Some(Command::Devices { json }) => devices::run(json),
        Some(Command::Bench(options)) => {
            let report = self::bench::run(&options)?;
            if options.json {
                say_json(&report)?
            } else {
                say(render::benchmark(&report))
            }
            Ok(())
        }
        Some(Command::Selftest(options)) => self::selftest::run(&options),
        Some(Command::Snippet(options)) => snippet::run(&options),
        Some(Command::Standby) => standby::run(),
        Some(Command::ExpectStop(options)) => expect_stop::run(&options),
        Some(Command::Sweep(options)) => sweep::run(&options),
        Some(Command::Hook(options)) => self::vm_hooks::run(&options),
        Some(Command::Operate(operation)) => return operate::run(operation),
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
    };
    outcome.map(|()| ExitCode::SUCCESS)
}

//! The command line, and everything that the user reads.
//!
//! A new subcommand is a variant of `args::Command`, an arm of [`run`], and an example in
//! `man_pages`.

mod args;
mod bench;
mod client;
mod devices;
mod front_end;
mod logger;
mod man_pages;
mod manage;
mod migrate;
mod output;
mod private_daemon;
mod relocate;
mod render;
mod selftest;
mod serve;
mod sleep;
mod snippet;
mod top;
mod vm_hooks;

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser};

use self::args::{Cli, Command};
use self::output::say;
use crate::server::startup;
use crate::supervisor::{self, Inheritance, standby};

/// Parses the arguments and does what they say. Call it before any thread is started.
pub fn run_command_line() -> ExitCode {
    logger::install();
    // The vhost-user conventions want this answered whatever else is passed.
    if std::env::args_os().any(|argument| argument == "--print-capabilities") {
        say(r#"{"type": "block", "features": ["read-only"]}"#);
        return ExitCode::SUCCESS;
    }
    // SAFETY: the process has only just begun, and has started no thread.
    let outcome = unsafe { Inheritance::take() }.and_then(|inheritance| match inheritance {
        // This process replaces the parent of a running daemon, whose flags were read at its start.
        Some(daemon) => supervisor::resume(daemon, serve::CALLBACKS).map(|()| ExitCode::SUCCESS),
        None => run(Cli::parse()),
    });
    outcome.inspect_err(|error| log::error!("{error:#}")).unwrap_or(ExitCode::FAILURE)
}

fn run(cli: Cli) -> Result<ExitCode> {
    let Some(command) = cli.command else {
        return serve::run(cli.serve).map(|()| ExitCode::SUCCESS);
    };
    match command {
        Command::Devices { json } => devices::run(json)?,
        Command::Bench(options) => bench::run(&options)?,
        Command::Selftest(options) => selftest::run(&options)?,
        Command::Status(view) => manage::status(&view)?,
        Command::Top(daemon) => top::run(&daemon)?,
        Command::List(view) => manage::list(&view)?,
        Command::Add { daemon, disk } => manage::add(&daemon, disk)?,
        Command::Remove { name, force, target } => manage::remove(target, name, force)?,
        Command::Move { from, to, target } => relocate::move_between(target, from, to)?,
        Command::Park(options) => return relocate::park(options),
        Command::Unpark { hold, target } => relocate::unpark(&target, hold)?,
        Command::Save { file, target } => manage::save(target, &file)?,
        Command::Mirror(options) => migrate::mirror(&options)?,
        Command::Receive(options) => return migrate::receive(options),
        Command::HandOver { cancel, target } => manage::hand_over(target, cancel)?,
        Command::Wipe { force, target } => manage::wipe(target, force)?,
        Command::Limit(options) => manage::limit(options)?,
        Command::Resize { size, target } => manage::resize(target, size)?,
        Command::Reload { config, dry_run, daemon } => {
            return manage::reload(&daemon, config, dry_run);
        }
        Command::Stop { discard, daemon } => manage::stop(&daemon, discard)?,
        Command::Restart { binary, daemon } => manage::restart(daemon, binary)?,
        Command::Snippet(options) => snippet::run(&options)?,
        Command::Sweep(options) => serve::sweep(&options)?,
        Command::Hook(options) => vm_hooks::run(options)?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "vhost-user-vram", &mut script);
            say(String::from_utf8(script)?);
        }
        Command::ManPages { folder } => man_pages::write(Cli::command(), &folder)?,
        Command::ExpectStop { unit, user, daemon } => manage::expect_stop(&daemon, &unit, user)?,
        Command::Standby => standby::run()?,
        Command::ServingProcess { can_take: Some(version), needs, .. } => {
            // The parent looks for the answer in the first 4 KiB of our output and log together.
            log::set_max_level(log::max_level().min(log::LevelFilter::Info));
            say(startup::can_take(version, &needs)?);
        }
        Command::ServingProcess { calls, orders, .. } => {
            let (calls, orders) = calls.zip(orders).context("only the daemon starts this")?;
            match startup::run(calls, orders)? {}
        }
    }
    Ok(ExitCode::SUCCESS)
}

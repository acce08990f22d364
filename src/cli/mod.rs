//! The command line, and everything that the user reads.
//!
//! A new subcommand is a variant of [`Command`], an arm of [`run`], a name in `help` and an
//! example in `man_pages`.

mod bench;
mod child;
mod client;
mod devices;
mod doctor;
mod harness;
mod help;
mod logger;
mod man_pages;
mod manage;
mod migrate;
mod output;
mod relocate;
mod render;
mod run;
mod selftest;
mod serve;
mod sleep;
mod snippet;
mod summary;
mod top;
mod vm_hooks;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser, Subcommand};

use self::client::{Daemon, Target};
use self::output::say;
use crate::api::Request;
use crate::config::DiskConfig;
use crate::device::Spec;
use crate::server::startup;
use crate::supervisor::{self, Inheritance, run_standby};
use crate::text::amount::Amount;

/// Gives a virtual machine a disk kept in GPU memory, over vhost-user-blk
#[derive(Parser)]
#[command(version, args_conflicts_with_subcommands = true, arg_required_else_help = true)]
#[command(max_term_width = 100, after_help = "Example: vhost-user-vram --swap --size 4G")]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    serve: serve::Serve,
}

#[derive(Subcommand)]
enum Command {
    /// Run QEMU or cloud-hypervisor with a disk of its own
    Run(Box<run::Options>),
    /// Look over this host, and say what to mend
    Doctor {
        /// Print JSON, which is what a bug report needs
        #[arg(long)]
        json: bool,
    },
    /// List the devices that can hold a disk
    Devices {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Measure a disk, beside the driver's own figures
    Bench(bench::Options),
    /// Prove in half a minute that a card keeps data
    Selftest(selftest::Options),
    /// Show a line for each disk, or all about the one that is named
    Status {
        #[command(flatten)]
        view: manage::View,
        /// Show all about every disk, device and queue
        #[arg(short, long)]
        verbose: bool,
    },
    /// Watch the disks live
    Top(Daemon),
    /// List the disks
    List(manage::View),
    /// Add a disk to a running daemon
    Add {
        /// The same as --name
        #[arg(id = "NAME", conflicts_with = "name")]
        name: Option<String>,
        #[command(flatten)]
        daemon: Daemon,
        #[command(flatten)]
        disk: Box<DiskConfig>,
    },
    /// Wipe a disk and free its memory
    Remove {
        /// Even if a guest or a mirror needs its data
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        target: Target,
    },
    /// Move live data from one device to another
    Move {
        /// The device to empty; auto means every GPU
        #[arg(long, value_name = "SPEC")]
        from: Spec,
        /// The device to fill
        #[arg(long, value_name = "SPEC")]
        to: Spec,
        #[command(flatten)]
        target: Target,
    },
    /// Empty the GPUs until `unpark`, or while a command runs
    Park(relocate::Park),
    /// Move parked data back, unless something else holds it
    Unpark {
        /// The name that `park` was given [default: user]
        #[arg(long, value_name = "NAME")]
        hold: Option<String>,
        #[command(flatten)]
        target: Target,
    },
    /// Write a point-in-time raw image
    #[command(allow_missing_positional = true)]
    Save {
        #[command(flatten)]
        target: Target,
        /// The image. An old file is replaced only by a whole new one
        file: PathBuf,
    },
    /// Copy a disk to another host, for its guest to migrate there
    Mirror(migrate::Mirror),
    /// Fill a disk with what `mirror` sends to standard input
    Receive(migrate::Receive),
    /// Reserve a disk for a guest that is saved or changes its VMM
    HandOver {
        /// End the reservation for an absent guest or an unfinished mirror. If the guest has left
        /// a disk with --wipe-on-disconnect, this wipes it
        #[arg(long)]
        cancel: bool,
        #[command(flatten)]
        target: Target,
    },
    /// Blank a disk whose data nobody needs
    Wipe {
        /// Even if a guest or a mirror needs its data
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        target: Target,
    },
    /// Change a disk's limits, or how the cards are shared
    Limit(manage::Limit),
    /// Grow a disk, also while a guest is using it
    Resize {
        #[command(flatten)]
        target: Target,
        /// The new size, like 8G or 50%
        #[arg(value_name = "SIZE", conflicts_with = "size")]
        to: Option<Amount>,
        /// The same as SIZE
        #[arg(long)]
        size: Option<Amount>,
    },
    /// Apply the config file, as far as that destroys no data
    Reload {
        /// Read this file [default: the one that the daemon was started with]
        #[arg(long, value_name = "FILE")]
        config: Option<PathBuf>,
        /// Only say what would be done
        #[arg(long)]
        dry_run: bool,
        #[command(flatten)]
        daemon: Daemon,
    },
    /// End the daemon, unless a guest would lose data
    Stop {
        /// End it anyway, and even if a save fails
        #[arg(long)]
        discard: bool,
        #[command(flatten)]
        daemon: Daemon,
    },
    /// Switch to the installed binary, keeping disks and connections
    Restart {
        /// Use this binary instead
        #[arg(long, value_name = "FILE")]
        binary: Option<PathBuf>,
        #[command(flatten)]
        daemon: Daemon,
    },
    /// Print what to paste to attach a disk to a VM
    Snippet(snippet::Options),
    /// Delete the host disks of daemons that were killed
    Sweep(serve::Sweep),
    #[command(hide = true)]
    Hook(vm_hooks::Options),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Write the manual pages to a folder
    #[command(hide = true)]
    ManPages { folder: PathBuf },
    #[command(hide = true)]
    ExpectStop {
        unit: String,
        /// It is a unit of the user's own systemd
        #[arg(long)]
        user: bool,
        #[command(flatten)]
        daemon: Daemon,
    },
    #[command(hide = true)]
    Standby,
    #[command(hide = true)]
    ServingProcess {
        #[arg(long)]
        can_take: Option<u64>,
        #[arg(long)]
        needs: Vec<Spec>,
        calls: Option<i32>,
        orders: Option<i32>,
    },
}

/// Parses the arguments and does what they say. Call it before any thread is started.
pub fn run_command_line() -> ExitCode {
    logger::install();
    // The vhost-user conventions want this answered whatever else is passed.
    if std::env::args_os().any(|argument| argument == "--print-capabilities") {
        say(r#"{"type": "block", "features": ["read-only"]}"#);
        return ExitCode::SUCCESS;
    }
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    // SAFETY: the process has only just begun, and has started no thread.
    let outcome = unsafe { Inheritance::take() }.and_then(|inheritance| match inheritance {
        // This process replaces the parent of a running daemon, whose flags were read at its start.
        Some(daemon) => supervisor::resume(daemon, serve::CALLBACKS).map(|()| ExitCode::SUCCESS),
        None if arguments.is_empty() || arguments == ["-h"] => {
            say(help::short(&Cli::command()));
            Ok(ExitCode::from(if arguments.is_empty() { 2 } else { 0 }))
        }
        None => run(Cli::parse()),
    });
    outcome.inspect_err(|error| log::error!("{error:#}")).unwrap_or(ExitCode::FAILURE)
}

fn run(cli: Cli) -> Result<ExitCode> {
    let Some(command) = cli.command else {
        return serve::run(cli.serve).map(|()| ExitCode::SUCCESS);
    };
    match command {
        Command::Devices { json } => say(devices::run(json)?),
        Command::Bench(options) => say(bench::run(&options)?),
        Command::Selftest(options) => selftest::run(&options)?,
        Command::Run(options) => return run::run(*options),
        Command::Doctor { json } => return doctor::run(json),
        Command::Status { view, verbose } => {
            let text =
                if verbose || view.names_a_disk() { render::status } else { summary::status };
            say(view.show(Request::Status {}, text)?);
        }
        Command::Top(daemon) => top::run(&daemon)?,
        Command::List(view) => say(view.show(Request::List {}, render::list)?),
        Command::Add { name, daemon, mut disk } => {
            disk.name = name.or(disk.name);
            say(render::introduction(&[manage::add(&daemon, disk, None)?]));
        }
        Command::Remove { force, target } => say(manage::remove(target, force)?),
        Command::Move { from, to, target } => say(relocate::move_between(target, from, to)?),
        Command::Park(options) => return relocate::park(options),
        Command::Unpark { hold, target } => say(relocate::unpark(&target, hold)?),
        Command::Save { file, target } => say(manage::save(target, &file)?),
        Command::Mirror(options) => say(migrate::mirror(&options)?),
        Command::Receive(options) => return migrate::receive(options),
        Command::HandOver { cancel, target } => say(manage::hand_over(target, cancel)?),
        Command::Wipe { force, target } => say(manage::wipe(target, force)?),
        Command::Limit(options) => say(manage::limit(options)?),
        Command::Resize { to, size, target } => say(manage::resize(target, to.or(size))?),
        Command::Reload { config, dry_run, daemon } => {
            return manage::reload(&daemon, config, dry_run);
        }
        Command::Stop { discard, daemon } => say(manage::stop(&daemon, discard)?),
        Command::Restart { binary, daemon } => say(manage::restart(daemon, binary)?),
        Command::Snippet(options) => say(snippet::run(&options)?),
        Command::Sweep(options) => serve::sweep(&options)?,
        Command::Hook(options) => vm_hooks::run(options)?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "vhost-user-vram", &mut script);
            say(String::from_utf8(script)?);
        }
        Command::ManPages { folder } => man_pages::write(Cli::command(), &folder)?,
        Command::ExpectStop { unit, user, daemon } => manage::expect_stop(&daemon, &unit, user)?,
        Command::Standby => run_standby()?,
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

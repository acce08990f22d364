//! The command line, and everything that the user reads.
//!
//! A new subcommand is a variant of [`Command`], an arm of [`run`], and an example in
//! `man_pages`.

mod bench;
mod client;
mod devices;
mod harness;
mod logger;
mod man_pages;
mod manage;
mod migrate;
mod output;
mod relocate;
mod render;
mod selftest;
mod serve;
mod sleep;
mod snippet;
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
use crate::text::size::Size;

/// Gives a virtual machine a disk kept in GPU memory, over vhost-user-blk
#[derive(Parser)]
#[command(version, args_conflicts_with_subcommands = true, arg_required_else_help = true)]
#[command(
    max_term_width = 100,
    after_help = "Example: \
    vhost-user-vram --swap --size 4G --socket-path $XDG_RUNTIME_DIR/vram.sock"
)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    serve: serve::Serve,
}

#[derive(Subcommand)]
enum Command {
    /// List the devices that can hold a disk
    Devices {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Measure a daemon through its socket, beside the driver's own figures
    Bench(bench::Options),
    /// Prove in half a minute that a card keeps data, before you trust swap to it
    Selftest(selftest::Options),
    /// Show each disk, device and queue
    Status(manage::View),
    /// Watch the disks live
    Top(Daemon),
    /// List the disks
    List(manage::View),
    /// Add a disk to a running daemon
    Add {
        #[command(flatten)]
        daemon: Daemon,
        #[command(flatten)]
        disk: Box<DiskConfig>,
    },
    /// Wipe a disk and free its memory
    Remove {
        /// The same as --disk
        #[arg(conflicts_with = "disk", required_unless_present = "disk")]
        name: Option<String>,
        /// Even if a guest or a mirror needs its data
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        target: Target,
    },
    /// Move live data from one device to another; Ctrl-C cancels safely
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
    /// Move all data off the GPUs until `unpark`, or while a command runs
    Park(relocate::Park),
    /// Move parked data back, unless something else still wants it parked
    Unpark {
        /// The name that `park` was given [default: user]
        #[arg(long, value_name = "NAME")]
        hold: Option<String>,
        #[command(flatten)]
        target: Target,
    },
    /// Write a point-in-time raw image
    Save {
        /// The image. An old file is replaced only by a whole new one
        file: PathBuf,
        #[command(flatten)]
        target: Target,
    },
    /// Keep a copy of a disk in another daemon, until its guest has migrated there
    Mirror(migrate::Mirror),
    /// Fill a disk with the contents that `mirror` sends to standard input
    Receive(migrate::Receive),
    /// Reserve a disk for its guest, which is about to be saved or to move to another VMM process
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
    /// Show or change a disk's limits, or change how the cards are shared
    Limit(manage::Limit),
    /// Grow a disk, also while a guest is using it
    Resize {
        /// The new size, like 8G
        #[arg(long)]
        size: Size,
        #[command(flatten)]
        target: Target,
    },
    /// Apply the config file: new disks, limits and growth, and nothing that destroys data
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
    /// End the daemon, unless a guest needs a disk that would not be saved
    Stop {
        /// End it anyway, and even if a save fails
        #[arg(long)]
        discard: bool,
        #[command(flatten)]
        daemon: Daemon,
    },
    /// Run the binary now installed, and apply the config's top keys, keeping disks and connections
    Restart {
        /// Use this binary instead
        #[arg(long, value_name = "FILE")]
        binary: Option<PathBuf>,
        #[command(flatten)]
        daemon: Daemon,
    },
    /// Print what to paste to attach a disk to a VM
    Snippet(snippet::Options),
    /// Delete the host disks of daemons that were killed, and fail the I/O that waits for them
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
        Command::Devices { json } => say(devices::run(json)?),
        Command::Bench(options) => say(bench::run(&options)?),
        Command::Selftest(options) => selftest::run(&options)?,
        Command::Status(view) => say(view.show(Request::Status {}, render::status)?),
        Command::Top(daemon) => top::run(&daemon)?,
        Command::List(view) => say(view.show(Request::List {}, render::list)?),
        Command::Add { daemon, disk } => say(manage::add(&daemon, disk)?),
        Command::Remove { name, force, target } => say(manage::remove(target, name, force)?),
        Command::Move { from, to, target } => say(relocate::move_between(target, from, to)?),
        Command::Park(options) => return relocate::park(options),
        Command::Unpark { hold, target } => say(relocate::unpark(&target, hold)?),
        Command::Save { file, target } => say(manage::save(target, &file)?),
        Command::Mirror(options) => say(migrate::mirror(&options)?),
        Command::Receive(options) => return migrate::receive(options),
        Command::HandOver { cancel, target } => say(manage::hand_over(target, cancel)?),
        Command::Wipe { force, target } => say(manage::wipe(target, force)?),
        Command::Limit(options) => say(manage::limit(options)?),
        Command::Resize { size, target } => say(manage::resize(target, size)?),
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

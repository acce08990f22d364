//! The subcommands. One that has many flags declares them beside its code.

use std::path::PathBuf;

use clap::{Parser, Subcommand};

use super::client::{Daemon, Target};
use super::{bench, manage, migrate, relocate, selftest, serve, snippet, vm_hooks};
use crate::config::DiskConfig;
use crate::device::Spec;
use crate::text::size::Size;

/// Gives a virtual machine a disk kept in GPU memory, over vhost-user-blk
#[derive(Parser)]
#[command(
    name = "vhost-user-vram",
    version,
    args_conflicts_with_subcommands = true,
    arg_required_else_help = true
)]
#[command(
    max_term_width = 100,
    after_help = "Example: vhost-user-vram --swap --size 4G --socket-path $XDG_RUNTIME_DIR/vram.sock"
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,
    #[command(flatten)]
    pub serve: serve::Serve,
}

#[derive(Subcommand)]
pub enum Command {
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
    /// Say that a guest is about to be saved or handed over, so that its disk is kept for it
    HandOver {
        /// Stop keeping the disk for an absent guest or an unfinished mirror. If the guest has left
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
    /// Show or change a disk's limits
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

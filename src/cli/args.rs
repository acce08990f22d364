//! The flags and subcommands.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use clap::{Args, Parser, Subcommand};

use super::locate::control_socket;
use crate::config::{Config, DiskConfig};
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
    pub serve: Serve,
}

#[derive(Args)]
pub struct Serve {
    /// Serve the disks of this TOML file, whose keys are the flags' names
    #[arg(long, value_name = "FILE", conflicts_with_all = ["DiskConfig", "fd"])]
    pub config: Option<PathBuf>,
    /// Check the settings against this host, print them as JSON and exit
    #[arg(long)]
    pub check: bool,
    /// Use this inherited Unix socket, listening or connected, in place of --socket-path
    #[arg(long, value_name = "N", conflicts_with_all = ["socket_path", "socket_group", "ublk"])]
    pub fd: Option<i32>,
    /// Print the back end's capabilities as JSON and exit
    #[arg(long)]
    pub print_capabilities: bool,
    #[command(flatten)]
    pub disk: DiskConfig,
    #[command(flatten)]
    pub daemon: Config,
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
    Bench(super::bench::Options),
    /// Prove in half a minute that a card keeps data, before you trust swap to it
    Selftest(super::selftest::Options),
    #[command(flatten)]
    Operate(Operation),
    /// Print what to paste to attach a disk to a VM
    Snippet(super::snippet::Options),
    /// Delete the host disks of daemons that were killed, and fail the I/O that waits for them
    Sweep(super::sweep::Options),
    #[command(hide = true)]
    Hook(super::vm_hooks::Options),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Write the manual pages to a folder
    #[command(hide = true)]
    ManPages { folder: PathBuf },
    #[command(hide = true)]
    ExpectStop(super::expect_stop::Options),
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

#[derive(Args)]
pub struct Daemon {
    /// The daemon's control socket [default: $VHOST_USER_VRAM_CONTROL, your own daemon's, or the
    /// service's]
    #[arg(long, value_name = "PATH")]
    pub control: Option<PathBuf>,
    #[arg(skip)]
    found: OnceLock<PathBuf>,
}

impl Daemon {
    pub fn at(control: PathBuf) -> Self {
        Self { control: Some(control), found: OnceLock::new() }
    }

    /// It is looked for once, so that all requests of a command go to the same daemon.
    pub fn socket(&self) -> anyhow::Result<&Path> {
        if let Some(path) = self.found.get() {
            return Ok(path);
        }
        let path = control_socket(self.control.clone())?;
        Ok(self.found.get_or_init(|| path))
    }
}

#[derive(Args)]
pub struct View {
    #[command(flatten)]
    pub target: Target,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct Target {
    #[command(flatten)]
    pub daemon: Daemon,
    /// Which disk [default: the only one; all for status, list, move, park and unpark]
    #[arg(long, value_name = "NAME")]
    pub disk: Option<String>,
}

#[derive(Args)]
pub struct Park {
    /// Where to: ram or file:DIR [default: the daemon's --park-to, or ram]
    #[arg(long, value_name = "SPEC")]
    pub to: Option<Spec>,
    /// Park under this name, which only an `unpark` of the same name ends [default: user]
    #[arg(long, value_name = "NAME")]
    pub hold: Option<String>,
    #[command(flatten)]
    pub target: Target,
    /// Run this, unpark however it ends, and exit with its status
    #[arg(last = true)]
    pub command: Vec<OsString>,
}

#[derive(Args)]
pub struct Mirror {
    #[command(flatten)]
    pub target: Target,
    /// The transport: a command that leads to `receive`, like ssh HOST vhost-user-vram receive
    #[arg(last = true, required = true)]
    pub command: Vec<OsString>,
}

#[derive(Args)]
pub struct Receive {
    /// How long a guest that arrives before its data waits, until it gets I/O errors [default: 120]
    #[arg(long, value_name = "SECONDS")]
    pub wait: Option<u32>,
    /// Overwrite the data that the disk holds, even if it is kept for a guest
    #[arg(long)]
    pub force: bool,
    #[command(flatten)]
    pub target: Target,
}

#[derive(Subcommand)]
pub enum Operation {
    /// Show each disk, device and queue
    Status(View),
    /// Watch the disks live
    Top(Daemon),
    /// List the disks
    List(View),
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
    Park(Park),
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
    Mirror(Mirror),
    /// Fill a disk with the contents that `mirror` sends to standard input
    Receive(Receive),
    /// Say that a guest is about to be saved or handed over, so that its disk is kept for it
    HandOver {
        /// Stop keeping the disk for an absent guest or an unfinished mirror. If the guest has left a
        /// disk with --wipe-on-disconnect, this wipes it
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
    Limit {
        /// Requests a second; 0 is no limit
        #[arg(long, value_name = "N")]
        max_iops: Option<u64>,
        /// Bytes a second; 0 is no limit
        #[arg(long, value_name = "SIZE")]
        max_bandwidth: Option<Size>,
        /// Raise the most memory that a thin or compressed disk may take
        #[arg(long, value_name = "SIZE")]
        memory_limit: Option<Size>,
        #[command(flatten)]
        target: Target,
    },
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
}

//! The requests and their results.
//!
//! An older daemon refuses fields that it does not know, so newer ones are left out unless used.

use std::io::Write;
use std::num::NonZeroU64;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::link::Manner;
use crate::config::DiskConfig;
use crate::device::Spec;
use crate::mirror::Stage;
use crate::records::is_default;
use crate::server::contents::GuestNote;
use crate::text::size::Size;

/// Where `disk` is left out, it means the only disk or, for moves, all. Where `attached` is set, the
/// client has opened the file that the request names, and sends it when asked.
#[derive(Serialize, Deserialize)]
#[serde(
    tag = "command",
    rename_all = "kebab-case",
    rename_all_fields = "kebab-case",
    deny_unknown_fields
)]
pub enum Request {
    Status {},
    List {},
    Add {
        disk: Box<DiskConfig>,
        /// The program that will look after the disk.
        #[serde(default, skip_serializing_if = "is_default")]
        owner: Option<String>,
        #[serde(default, skip_serializing_if = "is_default")]
        attached: bool,
        /// What lies beside the attached image.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        note: Option<GuestNote>,
    },
    Remove {
        disk: String,
        #[serde(default)]
        force: bool,
        /// Remove the disk only if it was added with this owner. Otherwise do nothing.
        #[serde(default, skip_serializing_if = "is_default")]
        owner: Option<String>,
    },
    Move {
        disk: Option<String>,
        from: Spec,
        to: Spec,
    },
    Park {
        disk: Option<String>,
        #[serde(default, skip_serializing_if = "is_default")]
        to: Option<Spec>,
        #[serde(default, skip_serializing_if = "is_default")]
        hold: Option<String>,
        /// The hold also ends when the client's process does.
        #[serde(default, skip_serializing_if = "is_default")]
        while_client_lives: bool,
    },
    Unpark {
        disk: Option<String>,
        #[serde(default, skip_serializing_if = "is_default")]
        hold: Option<String>,
    },
    Save {
        disk: Option<String>,
        file: PathBuf,
        #[serde(default, skip_serializing_if = "is_default")]
        attached: bool,
    },
    HandOver {
        disk: Option<String>,
        #[serde(default)]
        action: HandOverAction,
    },
    Wipe {
        disk: Option<String>,
        #[serde(default, skip_serializing_if = "is_default")]
        force: bool,
    },
    Limit {
        disk: Option<String>,
        max_iops: Option<u64>,
        max_bandwidth: Option<Size>,
        #[serde(default, skip_serializing_if = "is_default")]
        memory_limit: Option<Size>,
    },
    Resize {
        disk: Option<String>,
        size: Size,
    },
    Reload {
        /// Without it, the file that the daemon was started with.
        config: Option<PathBuf>,
        #[serde(default)]
        attached: bool,
        /// Only say what would be done.
        #[serde(default)]
        dry_run: bool,
    },
    /// The client sends what comes from the destination, and then what goes there.
    Mirror {
        disk: Option<String>,
        /// A random number, which the client repeats when it sends the request again. A mirror that
        /// has finished without an answer is known by it.
        #[serde(default)]
        run: Option<NonZeroU64>,
    },
    /// Ends a stopped mirror's claim on the disk, if the guest is still running here.
    CancelMirror {
        disk: Option<String>,
    },
    /// The client sends what comes from the source, and then what goes there.
    Receive {
        disk: Option<String>,
        /// The seconds for which a guest that arrives before its data is held.
        #[serde(default, skip_serializing_if = "is_default")]
        wait: Option<u32>,
        #[serde(default, skip_serializing_if = "is_default")]
        force: bool,
    },
    Stop {
        #[serde(default)]
        discard: bool,
    },
    /// Says what the next signal is to mean. The service's unit knows that, and the daemon does not.
    ExpectStop {
        manner: Manner,
    },
    /// Asks what parking would take, without a word to any GPU.
    ParkingCost {},
    Restart {
        binary: Option<PathBuf>,
        #[serde(default, skip_serializing_if = "is_default")]
        attached: bool,
    },
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum HandOverAction {
    /// The present guest is about to be saved, or taken over by another process.
    #[default]
    Announce,
    /// Any guest of this disk may be, without notice.
    Always,
    Cancel,
    /// Change nothing.
    Show,
}

impl Request {
    /// Whether it changes nothing, so that it may run at any time.
    pub fn only_looks(&self) -> bool {
        matches!(
            self,
            Self::Status {}
                | Self::List {}
                | Self::ParkingCost {}
                | Self::Reload { dry_run: true, .. }
        )
    }

    /// A `park` or `unpark` as version 0.1 takes it, which has no holds and parks only in RAM.
    pub fn without_hold(&self) -> Option<Self> {
        match self {
            Self::Park { disk, to: None, .. } => Some(Self::Park {
                disk: disk.clone(),
                to: None,
                hold: None,
                while_client_lives: false,
            }),
            Self::Unpark { disk, .. } => Some(Self::Unpark { disk: disk.clone(), hold: None }),
            _ => None,
        }
    }

    /// Whether sending it again finishes what a killed process began, and does nothing more.
    pub fn may_repeat(&self) -> bool {
        self.only_looks()
            || matches!(
                self,
                Self::Park { .. }
                    | Self::Unpark { .. }
                    | Self::Resize { .. }
                    | Self::Reload { .. }
                    | Self::Limit { .. }
                    | Self::CancelMirror { .. }
                    | Self::HandOver { .. }
            )
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reply {
    Progress {
        done: u64,
        total: u64,
    },
    /// A mirror has reached this stage.
    Stage(Stage),
    /// The client is to send one byte, with the descriptor of its next attached file.
    SendFile {},
    Ok(Value),
    Error(String),
}

/// The result of `move`, `park` and `unpark`.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Moved {
    pub bytes: u64,
    pub seconds: f64,
    /// The GPUs that the daemon no longer has open.
    pub released: Vec<Spec>,
    /// Devices that the data has moved to, and whose memory dies with the serving process.
    pub lost_in_a_crash: Vec<Spec>,
    /// After `unpark`, the other holds that keep some disk parked.
    pub holds: Vec<String>,
}

/// The result of `parking-cost`.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct ParkingCost {
    /// All that is on GPUs.
    pub bytes: u64,
    /// A cautious guess. `None` if the data would not fit.
    pub seconds: Option<f64>,
    /// The disks with data on a GPU that somebody needs.
    pub needed: Vec<String>,
}

/// The result of `mirror` and `receive`.
#[derive(Serialize, Deserialize)]
pub struct Streamed {
    /// False if the serving process is leaving. A new stream carries on with the next.
    pub finished: bool,
}

pub const NO_CONFIG_FILE: &str = "the daemon knows of no config file: name one with --config";

/// The result of `reload`, as sentences.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Reloaded {
    pub applied: Vec<String>,
    /// Differences that a running daemon cannot take on, or that would destroy data.
    pub not_applied: Vec<String>,
    /// Changes that were tried in vain.
    pub failed: Vec<String>,
}

pub fn parse(request: Value) -> Result<Request> {
    serde_json::from_value(request).context("the request is not understood")
}

pub fn send(mut stream: &UnixStream, message: &impl Serialize) -> Result<()> {
    Ok(stream.write_all((serde_json::to_string(message)? + "\n").as_bytes())?)
}

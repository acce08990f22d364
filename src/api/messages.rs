//! The requests, replies and errors of the control protocol.

use std::num::NonZeroU64;
use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::link::{Manner, Restarted};
use super::note::GuestNote;
use super::status::{DiskStatus, Status};
use crate::config::DiskConfig;
use crate::device::Spec;
use crate::disk::{DataNeeded, ImageGuest, Limits, OwnershipStatus};
use crate::mirror::Stage;
use crate::records::is_default;
use crate::sharing::CardStatus;
use crate::text::amount::Amount;
use crate::text::size::Size;

/// Where `disk` is left out, it means the only disk or, for moves, all. Where `attached` is set,
/// the client has opened the file that the request names, and sends it when asked.
#[derive(Serialize, Deserialize)]
#[serde(
    tag = "command",
    rename_all = "kebab-case",
    rename_all_fields = "kebab-case",
    deny_unknown_fields
)]
pub enum Request {
    /// Asks about the daemon, its disks and its devices.
    Status {},
    /// Asks about the disks alone.
    List {},
    Add {
        disk: Box<DiskConfig>,
        /// The program that manages the disk, such as a VM's hook.
        owner: Option<String>,
        #[serde(default, skip_serializing_if = "is_default")]
        attached: bool,
        /// The note beside the attached image.
        note: Option<GuestNote>,
        /// How many backing files of a qcow2 image are attached after it, from the top down.
        #[serde(default, skip_serializing_if = "is_default")]
        backing_files: usize,
        /// The disk is removed once the client's process has ended, and no guest needs the data.
        #[serde(default, skip_serializing_if = "is_default")]
        while_client_lives: bool,
    },
    Remove {
        disk: String,
        #[serde(default, skip_serializing_if = "is_default")]
        force: bool,
        /// Remove the disk only if it was added with this owner. Otherwise do nothing.
        owner: Option<String>,
    },
    /// Moves data to another device for good.
    Move { disk: Option<String>, from: Spec, to: Spec },
    Park {
        disk: Option<String>,
        to: Option<Spec>,
        /// The park request's name.
        hold: Option<String>,
        /// The park request also ends when the client's process does.
        #[serde(default, skip_serializing_if = "is_default")]
        while_client_lives: bool,
    },
    /// Ends the park request that `hold` names.
    Unpark { disk: Option<String>, hold: Option<String> },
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
    /// Changes those of a disk's limits that are given.
    Limit {
        disk: Option<String>,
        max_iops: Option<u64>,
        max_bandwidth: Option<Size>,
        memory_limit: Option<Amount>,
    },
    /// Changes those of the daemon's settings for sharing that are given, and moves data to match.
    /// It spells them out, since `SharingSettings` is stored and so ignores unknown fields.
    LimitCards { keep_free: Option<Size>, vram_limit: Option<Size>, yield_to_compute: Option<bool> },
    /// Grows a disk.
    Resize { disk: Option<String>, size: Amount },
    Reload {
        /// Without it, the file that the daemon was started with.
        config: Option<PathBuf>,
        #[serde(default, skip_serializing_if = "is_default")]
        attached: bool,
        /// Only say what would be done.
        #[serde(default, skip_serializing_if = "is_default")]
        dry_run: bool,
    },
    /// The client attaches two descriptors: the stream from the destination, then the one to it.
    Mirror {
        disk: Option<String>,
        /// A random number, which the client repeats when it sends the request again. It identifies
        /// a mirror that has finished but whose answer was lost.
        run: Option<NonZeroU64>,
    },
    /// Ends a stopped mirror's claim on the disk, if the guest is still running here.
    CancelMirror { disk: Option<String> },
    /// The client attaches two descriptors: the stream from the source, then the one to it.
    Receive {
        disk: Option<String>,
        /// The seconds for which a guest waits if it arrives before its data.
        wait: Option<u32>,
        #[serde(default, skip_serializing_if = "is_default")]
        force: bool,
    },
    Stop {
        #[serde(default, skip_serializing_if = "is_default")]
        discard: bool,
        /// Stop only a daemon that `run` has started, and that has no disk.
        #[serde(default, skip_serializing_if = "is_default")]
        if_unused: bool,
    },
    /// Says what the next signal means, which only the service's unit knows.
    ExpectStop { manner: Manner },
    /// Asks what parking would take, without waking any GPU.
    ParkingCost {},
    Restart {
        binary: Option<PathBuf>,
        /// A parent of version 0.1 refuses a request that has this field.
        #[serde(default, skip_serializing_if = "is_default")]
        attached: bool,
    },
}

/// What `hand-over` does to the reservation that keeps a disk's contents for its guest.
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
    /// It leaves out what is not given. An earlier release refuses any field that it does not know,
    /// and a parent refuses the control group any field that names a place.
    pub fn to_json(&self) -> Result<Value> {
        let mut json = serde_json::to_value(self)?;
        if let Some(fields) = json.as_object_mut() {
            fields.retain(|_, value| !value.is_null());
        }
        Ok(json)
    }

    /// Whether it changes nothing, so that it may run at any time.
    pub fn only_looks(&self) -> bool {
        match self {
            Self::Status {} | Self::List {} | Self::ParkingCost {} => true,
            Self::Reload { dry_run, .. } => *dry_run,
            _ => false,
        }
    }

    /// Whether sending it again finishes what a killed process began, and does nothing more.
    pub fn may_repeat(&self) -> bool {
        match self {
            Self::Park { .. } | Self::Unpark { .. } | Self::Resize { .. } => true,
            Self::Reload { .. } | Self::Limit { .. } | Self::LimitCards { .. } => true,
            Self::CancelMirror { .. } | Self::HandOver { .. } => true,
            _ => self.only_looks(),
        }
    }
}

pub fn parse(request: Value) -> Result<Request> {
    serde_json::from_value(request).map_err(not_understood)
}

pub fn not_understood(cause: impl std::fmt::Display) -> anyhow::Error {
    ErrorCode::BadRequest.error(format!("the request is not understood: {cause}"))
}

pub fn invalid(why: impl std::fmt::Display) -> anyhow::Error {
    ErrorCode::Invalid.error(why)
}

/// One line of the daemon's answer.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Reply<T> {
    Progress {
        done: u64,
        total: u64,
    },
    /// A mirror has reached this stage.
    Stage(Stage),
    /// The client is to send one byte, with the descriptor of its next attached file.
    SendFile {},
    Ok(T),
    #[serde(untagged)]
    Error(Failure),
}

/// The result of a request that has succeeded.
#[derive(Serialize)]
#[serde(untagged)]
pub enum Response {
    /// There is nothing to report.
    Done {},
    Status(Status),
    Disks(Vec<DiskStatus>),
    Disk(Box<DiskStatus>),
    Moved(Moved),
    Saved(Saved),
    Streamed(Streamed),
    HandedOver(HandedOver),
    Limits(Limits),
    Cards(Vec<CardStatus>),
    Resized(Resized),
    Reloaded(Reloaded),
    ParkingCost(ParkingCost),
    Stopped(Stopped),
    Restarted(Restarted),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Saved {
    pub bytes: u64,
    pub block_size: Option<u64>,
    /// What the image's note is to say.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub guest: Option<ImageGuest>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct HandedOver {
    /// The claims that stand afterwards.
    #[serde(flatten)]
    pub claims: OwnershipStatus,
    #[serde(default)]
    pub was_wiped: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Resized {
    pub disk: String,
    pub bytes: Size,
}

#[derive(Serialize, Deserialize)]
pub struct Stopped {
    /// The parent, which is about to exit.
    pub pid: u32,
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
    /// After `unpark`, the other park requests that keep some disk parked.
    pub holds: Vec<String>,
    /// After `unpark`, the cards that have no room for all of their data yet.
    pub crowded_cards: Vec<CardStatus>,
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

/// Programs go by the code of an error, and people by its message.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ErrorCode {
    /// The request is not understood.
    BadRequest,
    /// The request is understood, but one of its values cannot be accepted.
    Invalid,
    /// This client may not send it.
    NotAllowed,
    NoSuchDisk,
    NoConfigFile,
    /// It would destroy data that a guest or a mirror needs.
    DataNeeded,
    /// The daemon cannot take it at the moment.
    Unavailable,
    #[serde(other)]
    Failed,
}

/// The last line of a request that has failed.
#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{error}")]
pub struct Failure {
    pub error: String,
    /// Versions 0.1 and 0.2 send none.
    pub code: Option<ErrorCode>,
}

impl ErrorCode {
    pub fn error(self, message: impl std::fmt::Display) -> anyhow::Error {
        Failure { error: format!("{message:#}"), code: Some(self) }.into()
    }

    pub fn of(error: &anyhow::Error) -> Self {
        if error.is::<DataNeeded>() {
            return Self::DataNeeded;
        }
        error.downcast_ref::<Failure>().and_then(|failure| failure.code).unwrap_or(Self::Failed)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_request_names_no_field_that_it_does_not_use() {
        for command in ["park", "unpark", "receive", "wipe", "reload", "restart", "limit"] {
            let bare = json!({"command": command});
            assert_eq!(parse(bare.clone()).unwrap().to_json().unwrap(), bare);
        }
    }
}

//! The requests of the control protocol.

use std::num::NonZeroU64;
use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::errors::ErrorCode;
use super::link::Manner;
use crate::config::DiskConfig;
use crate::device::Spec;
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
        owner: Option<String>,
        #[serde(default)]
        attached: bool,
        /// What lies beside the attached image.
        note: Option<GuestNote>,
    },
    Remove {
        disk: String,
        #[serde(default)]
        force: bool,
        /// Remove the disk only if it was added with this owner. Otherwise do nothing.
        owner: Option<String>,
    },
    Move {
        disk: Option<String>,
        from: Spec,
        to: Spec,
    },
    Park {
        disk: Option<String>,
        to: Option<Spec>,
        hold: Option<String>,
        /// The hold also ends when the client's process does.
        #[serde(default)]
        while_client_lives: bool,
    },
    Unpark {
        disk: Option<String>,
        hold: Option<String>,
    },
    Save {
        disk: Option<String>,
        file: PathBuf,
        #[serde(default)]
        attached: bool,
    },
    HandOver {
        disk: Option<String>,
        #[serde(default)]
        action: HandOverAction,
    },
    Wipe {
        disk: Option<String>,
        #[serde(default)]
        force: bool,
    },
    Limit {
        disk: Option<String>,
        max_iops: Option<u64>,
        max_bandwidth: Option<Size>,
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
        wait: Option<u32>,
        #[serde(default)]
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
        /// A parent of version 0.1 refuses a request that has this field.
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

pub fn parse(request: Value) -> Result<Request> {
    serde_json::from_value(request).map_err(|error| {
        ErrorCode::BadRequest.error(format!("the request is not understood: {error}"))
    })
}

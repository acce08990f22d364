//! The lines that answer a request.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::errors::Failure;
use super::status::{DiskStatus, Status};
use crate::device::Spec;
use crate::disk::{Claims, ImageGuest, Limits};
use crate::mirror::Stage;
use crate::text::size::Size;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reply<T> {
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
    Done(Done),
    Status(Status),
    Disks(Vec<DiskStatus>),
    Disk(Box<DiskStatus>),
    Moved(Moved),
    Saved(Saved),
    Streamed(Streamed),
    HandedOver(HandedOver),
    Limits(Limits),
    Resized(Resized),
    Reloaded(Reloaded),
    ParkingCost(ParkingCost),
    Stopped(Stopped),
    Restarted(Restarted),
}

/// The result of a request that has nothing to report.
#[derive(Serialize, Deserialize)]
pub struct Done {}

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
    pub claims: Claims,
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

/// The result of `restart`. A serving process gives the first two fields, and its parent the others.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Restarted {
    pub version: String,
    pub pid: u32,
    /// `None` if the parent is too old to be replaced.
    pub parent_pid: Option<u32>,
    pub control: Option<PathBuf>,
    /// Why the parent has kept its old settings.
    pub not_applied: Option<String>,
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

pub fn send(mut stream: &UnixStream, message: &impl Serialize) -> Result<()> {
    Ok(stream.write_all((serde_json::to_string(message)? + "\n").as_bytes())?)
}

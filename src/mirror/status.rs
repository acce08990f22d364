//! How far a disk's migration has come, as its commands and `status` show it.

use anyhow::Result;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Stage {
    /// The other end has not answered yet.
    Connecting,
    /// The first pass over the disk is under way.
    #[default]
    Copying,
    /// More is left than could be sent in a guest's pause.
    CatchingUp,
    InStep,
    /// The other end has confirmed nothing for a second.
    Stalled,
    /// The stream has ended early, and the disk is kept for the next.
    Unfinished,
    Receiving,
    /// A stream into this disk has ended early, so it serves nobody.
    Incomplete,
    /// The disk has arrived whole, and its guest has yet to.
    Received,
    /// A stage that only a later release knows.
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct MirrorStatus {
    pub stage: Stage,
    /// At the source, the bytes that the destination has not confirmed.
    pub bytes_left: u64,
}

impl From<Stage> for MirrorStatus {
    fn from(stage: Stage) -> Self {
        Self { stage, bytes_left: 0 }
    }
}

/// A callback that gets a stream's status every few milliseconds. An error ends the stream.
pub type Watcher<'a> = &'a dyn Fn(MirrorStatus) -> Result<()>;

impl std::fmt::Display for Stage {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(match self {
            Self::Connecting => "waiting for the other end",
            Self::Copying => "copying",
            Self::CatchingUp => "catching up with the guest's writes",
            Self::InStep => "in step",
            Self::Stalled => "stalled",
            Self::Unfinished => "unfinished, so run `mirror` again",
            Self::Receiving => "receiving",
            Self::Incomplete => "received in part, so run `mirror` again at the source, or `wipe`",
            Self::Received => "received, and waiting for its guest",
            Self::Unknown => "unknown to this version",
        })
    }
}

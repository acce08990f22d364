//! How a disk is served.

use serde::{Deserialize, Serialize};

use super::ownership::Privacy;
use super::poll::Poll;
use crate::device::Engine;
use crate::sys::cpus::CpuList;

/// What stays the same for a disk's life, with every default filled in. It is stored between
/// processes, so a new field needs a default.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Settings {
    pub name: String,
    pub serial: String,
    pub block_size: u32,
    pub read_only: bool,
    /// The most queues that a front end may use.
    pub queues: u16,
    pub engine: Engine,
    /// The most guest memory to pin. With 0, everything is staged.
    pub pin_limit: u64,
    pub cpus: Option<CpuList>,
    pub poll: Option<Poll>,
    pub wipe_on_disconnect: bool,
    /// Whether the front end is offered the log of written pages that saving a VM needs.
    #[serde(default)]
    pub migratable: bool,
    /// Whether it is a block device of this host, and not a VM's disk.
    #[serde(default)]
    pub ublk: bool,
    /// Whether a guest swaps to it.
    #[serde(default)]
    pub is_swap: bool,
    /// Whether its contents are written to an image when it ends.
    #[serde(default)]
    pub is_saved_on_exit: bool,
}

impl Settings {
    pub(super) fn privacy(&self) -> Privacy {
        if self.wipe_on_disconnect {
            Privacy::WipedOnDisconnect
        } else if self.is_swap && !self.read_only && !self.ublk {
            Privacy::Private
        } else {
            Privacy::Shared
        }
    }
}

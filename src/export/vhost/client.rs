//! What `status` says about the front end that is connected.

use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Client {
    /// 0 if it is in another namespace.
    pub pid: u32,
    /// What the front end calls its VM, where that can be found.
    #[serde(default)]
    pub vm: Option<String>,
    /// The queues that are running.
    pub queues: Vec<usize>,
    /// Queues that are stopped until the guest resets the device.
    pub broken_queues: Vec<usize>,
    /// Its data is not on this disk, so its requests fail.
    pub orphaned: bool,
    /// The connection outlives this serving process.
    #[serde(default)]
    pub kept: bool,
    /// What is wrong with the front end's set-up, and the cure.
    #[serde(default)]
    pub problem: Option<String>,
}

impl Client {
    /// The front end, as a message names it.
    pub fn who(&self) -> String {
        match (&self.vm, self.pid) {
            (Some(vm), pid) => format!("VM '{vm}' (process {pid})"),
            (None, 0) => "a process in another namespace".into(),
            (None, pid) => format!("process {pid}"),
        }
    }
}

/// Where a connection publishes its state for other threads.
pub type ClientReport = Arc<Mutex<Option<Client>>>;

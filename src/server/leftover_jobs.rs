//! Jobs that an earlier serving process has left on a GPU.
//!
//! Such a job may still write to a disk, or to a guest's buffer. So until it has ended, its device
//! is not used, and no request of a disk on that device is answered, not even with an error: the
//! guest would then use the buffer for something else.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::Deserialize;
use serde_json::Value;

use super::server::Server;
use crate::device::{Spec, catalog};
use crate::disk::Disk;
use crate::records::Records;
use crate::store::Placement;
use crate::sys::spawn;
use crate::transfer::ScratchStore;

/// How long all disks wait. amdgpu ends a hung job after 10 s. This leaves time for that and for
/// the reset, and stays under the time that a serving process has to start.
const WAIT_AT_START: Duration = Duration::from_secs(40);

/// Why a device that has such jobs is out of use.
pub const STILL_RUNNING: &str =
    "copies of an earlier process are still on the GPU, and requests wait until those have ended";

/// The devices whose jobs outlasted [`WAIT_AT_START`], each with some memory that the jobs use.
pub struct LeftoverJobs(HashMap<Spec, OwnedFd>);

/// The device whose memory a record holds, if it is that of a piece or of scratch memory.
fn device_of(key: &str, record: &Value) -> Option<Spec> {
    match Placement::deserialize(&record["placement"]) {
        Ok(placement) => Some(placement.device),
        Err(_) => ScratchStore::device_of(key),
    }
}

impl LeftoverJobs {
    /// Waits a while for the jobs on all memory in `records`, and returns those that are left.
    pub fn wait(records: &Records) -> Result<Self> {
        let is_brief = crate::sys::test_switch::on("short-timeouts");
        let deadline = Instant::now() + if is_brief { Duration::ZERO } else { WAIT_AT_START };
        let mut busy = HashMap::new();
        for (key, (record, memory)) in &records.0 {
            if let (Some(device), Some(memory)) = (device_of(key, record), memory)
                && !busy.contains_key(&device)
                && !catalog::wait_for_leftover_jobs(&device, memory.as_fd(), deadline)
            {
                busy.insert(device, memory.try_clone()?);
            }
        }
        Ok(Self(busy))
    }

    pub fn devices(&self) -> impl Iterator<Item = &Spec> {
        self.0.keys()
    }

    /// Keeps `disk` from taking requests in this process, if the jobs may concern it.
    pub fn suspend_if_affected(&self, disk: &Disk) {
        if let Some(usage) = disk.store.usage().iter().find(|it| self.0.contains_key(&it.device)) {
            log::error!("{}: on {}, {STILL_RUNNING}", disk.name(), usage.device);
            disk.limiter.suspend();
        }
    }

    /// Blocks until the jobs on some device have ended, and returns that device.
    fn wait_for_any(&self) -> &Spec {
        loop {
            for (device, memory) in &self.0 {
                let deadline = Instant::now() + Duration::from_secs(1);
                if catalog::wait_for_leftover_jobs(device, memory.as_fd(), deadline) {
                    return device;
                }
            }
        }
    }
}

impl Server {
    /// Only a takeover can put a device's memory back into use. So this makes way for a new process
    /// once leftover jobs have ended.
    pub fn restart_after_leftover_jobs(self: &Arc<Self>) -> Result<()> {
        if self.faults.leftover_jobs.0.is_empty() {
            return Ok(());
        }
        let server = self.clone();
        spawn("leftover-jobs", move || {
            let device = server.faults.leftover_jobs.wait_for_any();
            log::info!("the copies that were left on {device} have ended");
            let Err(error) = server.retire(&|_, _| true);
            log::error!("requests for {device} wait for a `restart`: {error:#}");
        })?;
        Ok(())
    }
}

//! Devices that are out of use: those that have failed, and those that have leftover jobs.
//!
//! A *leftover job* is a copy that an earlier serving process has left running on a GPU. It may
//! still write to a disk, or to a guest's buffer. So until it has ended, its device is not used,
//! and no request of a disk on that device is answered, not even with an error: the guest would
//! then use the buffer for something else.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use anyhow::Result;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::api::link::{NEEDS_KEY, News, ParentLink};
use crate::device::{Error, ErrorKind, Spec, catalog, numbering};
use crate::disk::Disk;
use crate::records::{RecordStore, Records};
use crate::store::Placement;
use crate::sys::{now_ns, process, test_switch};
use crate::transfer::{Fault, Pool, ScratchStore};

/// The record that maps each device to its last [`FaultRecord`].
const KEY: &str = "faults";
/// A device that is lost again within this time is given up.
const PROBATION_NS: u64 = 60_000_000_000;
/// How long all disks wait for leftover jobs. amdgpu ends a hung job after 10 s. This leaves time
/// for that and for the reset, and stays under the time that a serving process has to start.
const WAIT_AT_START: Duration = Duration::from_secs(40);
const STILL_RUNNING: &str =
    "copies of an earlier process are still on the GPU, and requests wait until those have ended";

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Verdict {
    /// A new process gets a try.
    Retry,
    /// Out of use until an operator's `restart`.
    Failed,
    /// Its contents are damaged, which no restart changes.
    Damaged,
}

#[derive(Clone, Serialize, Deserialize)]
struct FaultRecord {
    verdict: Verdict,
    why: String,
    /// On the monotonic clock.
    at: u64,
}

pub struct Faults {
    known: Mutex<HashMap<Spec, FaultRecord>>,
    /// The devices whose leftover jobs outlasted [`WAIT_AT_START`], with memory that the jobs use.
    busy: HashMap<Spec, OwnedFd>,
    pub scratch: Arc<ScratchStore>,
    record_store: RecordStore,
    parent: Arc<ParentLink>,
    /// Set once start-up is over. Before that, a new process would only meet the same fault.
    pub replaceable: AtomicBool,
}

impl Faults {
    /// Picks up after the last process. No device can be opened, and so no disk served, before
    /// this has waited for leftover jobs, even on devices that are out of use.
    pub fn restore(records: &mut Records, parent: &Arc<ParentLink>) -> Result<Arc<Self>> {
        let timeout =
            if test_switch::on("short-timeouts") { Duration::ZERO } else { WAIT_AT_START };
        let deadline = Instant::now() + timeout;
        let mut busy = HashMap::new();
        for (key, (record, memory)) in &records.0 {
            // Device memory is in the records of pieces, and in those of scratch memory.
            let of_piece = Placement::deserialize(&record["placement"]).ok().map(|it| it.device);
            let device = of_piece.or_else(|| ScratchStore::device_of(key));
            if let (Some(device), Some(memory)) = (device, memory)
                && !busy.contains_key(&device)
                && !catalog::wait_for_leftover_jobs(&device, memory.as_fd(), deadline)
            {
                busy.insert(device, memory.try_clone()?);
            }
        }
        let record_store = RecordStore::new(parent.clone());
        numbering::restore(records, &record_store)?;
        let known = Mutex::new(records.take_value(KEY)?.unwrap_or_default());
        let scratch = Arc::new(ScratchStore::restore(records, &record_store)?);
        let (parent, replaceable) = (parent.clone(), false.into());
        Ok(Arc::new(Self { known, busy, scratch, record_store, parent, replaceable }))
    }

    /// A pool that refuses the failed devices, and reports new faults here.
    pub fn pool(self: &Arc<Self>) -> Arc<Pool> {
        let faults = self.clone();
        Arc::new_cyclic(|pool: &Weak<Pool>| {
            let pool = pool.clone();
            let earlier_faults = self.known.lock().keys().cloned().collect();
            Pool::new(self.failed(), self.scratch.clone(), move |device, error, fault| {
                faults.handle(&pool, device, error, fault)
            })
            .retrying(earlier_faults)
        })
    }

    /// The devices that are out of use, and why.
    pub fn failed(&self) -> HashMap<Spec, String> {
        let known = self.known.lock();
        let failed = known.iter().filter(|(_, record)| record.verdict != Verdict::Retry);
        let failed = failed.map(|(device, record)| (device.clone(), record.why.clone()));
        failed.chain(self.busy.keys().map(|it| (it.clone(), STILL_RUNNING.into()))).collect()
    }

    pub fn has_leftover_jobs(&self) -> bool {
        !self.busy.is_empty()
    }

    /// Keeps `disk` from taking requests in this process, if leftover jobs may concern it.
    pub fn suspend_if_jobs_are_left(&self, disk: &Disk) {
        let usage = disk.store.usage_with_cache();
        if let Some(it) = usage.iter().find(|it| self.busy.contains_key(&it.device)) {
            log::error!("{}: on {}, {STILL_RUNNING}", disk.name(), it.device);
            disk.limiter.suspend();
        }
    }

    /// Blocks until the leftover jobs on some device have ended, and returns that device.
    pub fn wait_for_leftover_jobs(&self) -> &Spec {
        loop {
            for (device, memory) in &self.busy {
                let deadline = Instant::now() + Duration::from_secs(1);
                if catalog::wait_for_leftover_jobs(device, memory.as_fd(), deadline) {
                    return device;
                }
            }
        }
    }

    /// Lets the next process try the failed devices again.
    pub fn forgive(&self) -> Result<()> {
        let mut known = self.known.lock();
        known.retain(|_, record| record.verdict == Verdict::Damaged);
        self.record_store.put(KEY, &*known, None)
    }

    fn handle(&self, pool: &Weak<Pool>, device: &Spec, error: &Error, fault: Fault) {
        if fault == Fault::Unstoppable {
            self.leave(format!("{device} hangs, and only the end of the process stops its copies"));
        }
        let mut known = self.known.lock();
        let open = pool.upgrade().map(|pool| pool.all()).unwrap_or_default();
        let was_just_tried =
            known.get(device).is_some_and(|last| now_ns().saturating_sub(last.at) < PROBATION_NS);
        // Memory that is not exported would die with the process, on any device.
        let may_leave =
            self.replaceable.load(Relaxed) && open.iter().all(|it| it.capabilities.exports);
        // A hang is tried again too, since a card stalls for as long as we wait when another
        // program has hung it. A process that is stuck on storage, though, might never end.
        let is_worth_a_new_process = device.is_gpu() && may_leave && !was_just_tried;
        let verdict = match error.kind {
            ErrorKind::Ecc => Verdict::Damaged,
            ErrorKind::Lost | ErrorKind::OutOfMemory if is_worth_a_new_process => Verdict::Retry,
            _ => Verdict::Failed,
        };
        known.insert(device.clone(), FaultRecord { verdict, why: error.to_string(), at: now_ns() });
        // If the parent cannot be told, the requests must still be failed, so this goes on.
        let _ = self.record_store.put(KEY, &*known, None);
        // A new binary must be able to open the devices in `needs`. One that has failed must not
        // stand in the way of the restart that could cure it.
        let still_good = open.iter().filter(|it| it.spec != *device && it.failure().is_none());
        let needs: Vec<_> = still_good.map(|it| numbering::portable_name(&it.info)).collect();
        let _ = self.record_store.put(NEEDS_KEY, &needs, None);
        if verdict == Verdict::Retry {
            self.leave(format!("{device}: {error}"));
        }
        log::error!("{device} has failed, and requests that touch it give I/O errors: {error}");
    }

    fn leave(&self, why: String) -> ! {
        self.parent.tell(News::Leaving(why));
        process::exit_now(1)
    }
}

//! What the serving process does about a device that fails.

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use anyhow::Result;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::leftover_jobs::{LeftoverJobs, STILL_RUNNING};
use crate::api::link::{NEEDS_KEY, News, Parent};
use crate::device::{Error, ErrorKind, Spec, numbering};
use crate::records::{RecordStore, Records};
use crate::sys::{now_ns, process};
use crate::transfer::{Fault, OpenDevice, Pool, ScratchStore};

/// The record that maps each device to its last [`FaultRecord`].
const KEY: &str = "faults";
/// A device that is lost again within this time is given up.
const PROBATION_NS: u64 = 60_000_000_000;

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
    pub leftover_jobs: LeftoverJobs,
    scratch: Arc<ScratchStore>,
    record_store: RecordStore,
    parent: Arc<Parent>,
    /// Set once start-up is over. Before that, a new process would only meet the same fault.
    pub replaceable: AtomicBool,
}

impl Faults {
    /// Picks up after the last process. No device can be opened, and so no disk served, before
    /// this has waited for the jobs that it left, even on devices that are out of use.
    pub fn new(
        records: &mut Records,
        record_store: &RecordStore,
        parent: &Arc<Parent>,
    ) -> Result<Arc<Self>> {
        let leftover_jobs = LeftoverJobs::wait(records)?;
        numbering::restore(records, record_store)?;
        let known = Mutex::new(records.take_value(KEY)?.unwrap_or_default());
        Ok(Arc::new(Self {
            known,
            leftover_jobs,
            scratch: Arc::new(ScratchStore::restore(records, record_store)?),
            record_store: record_store.clone(),
            parent: parent.clone(),
            replaceable: false.into(),
        }))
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

    /// Call this once every disk has been taken over. It frees what an earlier process had
    /// reserved on devices that no disk uses any more.
    pub fn release_unused_scratch(&self) -> Result<()> {
        self.scratch.release_unclaimed()
    }

    /// The devices that are out of use, and why.
    pub fn failed(&self) -> HashMap<Spec, String> {
        let known = self.known.lock();
        let failed = known.iter().filter(|(_, record)| record.verdict != Verdict::Retry);
        let failed = failed.map(|(device, record)| (device.clone(), record.why.clone()));
        let busy =
            self.leftover_jobs.devices().map(|device| (device.clone(), STILL_RUNNING.into()));
        failed.chain(busy).collect()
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
        let verdict = if error.kind == ErrorKind::Ecc {
            Verdict::Damaged
        } else if matches!(error.kind, ErrorKind::Lost | ErrorKind::OutOfMemory)
            // A hang is tried again too, since a card stalls for as long as we wait when another
            // program has hung it. A process that is stuck on storage, though, might never end.
            && device.is_gpu()
            && self.is_worth_a_new_process(known.get(device), &open)
        {
            Verdict::Retry
        } else {
            Verdict::Failed
        };
        known.insert(device.clone(), FaultRecord { verdict, why: error.to_string(), at: now_ns() });
        // If the parent cannot be told, the requests must still be failed, so this goes on.
        let _ = self.record_store.put(KEY, &*known, None);
        // A new binary must be able to open the devices in `needs`. One that has failed must not
        // stand in the way of the restart that could cure it.
        let still_good = open.iter().filter(|it| it.spec != *device && it.failure().is_none());
        let needs: Vec<_> = still_good.map(|it| it.portable_name()).collect();
        let _ = self.record_store.put(NEEDS_KEY, &needs, None);
        if verdict == Verdict::Retry {
            self.leave(format!("{device}: {error}"));
        }
        log::error!("{device} has failed, and requests that touch it give I/O errors: {error}");
    }

    /// Whether a lost context is to be cured by ending this process. `last` is the device's
    /// previous fault.
    fn is_worth_a_new_process(&self, last: Option<&FaultRecord>, open: &[Arc<OpenDevice>]) -> bool {
        let was_just_tried =
            last.is_some_and(|last| now_ns().saturating_sub(last.at) < PROBATION_NS);
        // Memory that is not exported would die with the process, on any device.
        let all_data_survives = open.iter().all(|device| device.traits.exports);
        !was_just_tried && all_data_survives && self.replaceable.load(Relaxed)
    }

    fn leave(&self, why: String) -> ! {
        self.parent.tell(News::Leaving(why));
        process::exit_now(1)
    }
}

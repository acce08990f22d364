//! What the serving process does about a device that fails.

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use anyhow::Result;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::link::{NEEDS_KEY, News, Parent};
use crate::device::{Error, ErrorKind, Spec};
use crate::ledger::{Ledger, Records};
use crate::sys::{now_ns, process};
use crate::transfer::{Fault, Pool, ScratchStore};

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
    scratch: Arc<ScratchStore>,
    ledger: Ledger,
    parent: Arc<Parent>,
    /// Whether a new process could take the disks over.
    pub replaceable: AtomicBool,
}

impl Faults {
    pub fn new(records: &mut Records, ledger: &Ledger, parent: &Arc<Parent>) -> Result<Arc<Self>> {
        let known = Mutex::new(records.take_value("faults")?.unwrap_or_default());
        Ok(Arc::new(Self {
            known,
            scratch: Arc::new(ScratchStore::restore(records, ledger)?),
            ledger: ledger.clone(),
            parent: parent.clone(),
            replaceable: false.into(),
        }))
    }

    /// A pool that refuses the failed devices, and reports new faults here.
    pub fn pool(self: &Arc<Self>) -> Arc<Pool> {
        let faults = self.clone();
        Arc::new_cyclic(|pool: &Weak<Pool>| {
            let pool = pool.clone();
            Pool::new(self.failed(), self.scratch.clone(), move |device, error, fault| {
                faults.handle(&pool, device, error, fault)
            })
        })
    }

    /// Call this once every disk has been taken over. It frees what an earlier process had
    /// reserved on devices that no disk uses any more.
    #[allow(dead_code)]
    pub fn release_unused_scratch(&self) -> Result<()> {
        self.scratch.release_unclaimed()
    }

    /// The devices that are out of use, and why.
    pub fn failed(&self) -> HashMap<Spec, String> {
        let known = self.known.lock();
        let failed = known.iter().filter(|(_, record)| record.verdict != Verdict::Retry);
        failed.map(|(device, record)| (device.clone(), record.why.clone())).collect()
    }

    /// Lets the next process try the failed devices again.
    pub fn forgive(&self) -> Result<()> {
        let mut known = self.known.lock();
        known.retain(|_, record| record.verdict == Verdict::Damaged);
        self.ledger.put("faults", &*known, None)
    }

    fn handle(&self, pool: &Weak<Pool>, device: &Spec, error: &Error, fault: Fault) {
        if fault == Fault::Unstoppable {
            self.leave(format!("{device} hangs, and only the end of the process stops its copies"));
        }
        let mut known = self.known.lock();
        let repeated =
            known.get(device).is_some_and(|last| now_ns().saturating_sub(last.at) < PROBATION_NS);
        let open = pool.upgrade().map(|pool| pool.all()).unwrap_or_default();
        // A new process must not cost another device its contents.
        let all_survive = open.iter().all(|it| it.traits.exports);
        let verdict = match error.kind {
            ErrorKind::Ecc => Verdict::Damaged,
            ErrorKind::Lost
                if fault == Fault::Reported
                    && !repeated
                    && all_survive
                    && self.replaceable.load(Relaxed) =>
            {
                Verdict::Retry
            }
            _ => Verdict::Failed,
        };
        known.insert(device.clone(), FaultRecord { verdict, why: error.to_string(), at: now_ns() });
        let _ = self.ledger.put("faults", &*known, None);
        // A failed device must not stand in the way of a restart.
        let good = open.iter().filter(|it| it.spec != *device && it.failure().is_none());
        let _ = self.ledger.put(NEEDS_KEY, &good.map(|it| &it.spec).collect::<Vec<_>>(), None);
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

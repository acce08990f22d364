//! The mirror's place in the guest's queues: it marks what they write, and holds them back.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use anyhow::{Context, Result, ensure};

use super::pace::Brake;
use super::written::{LAYOUT, Written};
use crate::disk::{Disk, WriteObserver};
use crate::records::{RecordStore, Records};
use crate::store::Range;
use crate::sys::now_ns;

/// The record that keeps the memory file. Its value is the number of the file's layout.
const RECORD: &str = "written";

/// A disk gets one at its first mirror, and keeps it.
pub struct Tracker {
    pub written: Written,
    pub brake: Brake,
    is_on: AtomicBool,
}

impl Tracker {
    pub fn create(disk: &Disk, record_store: &RecordStore) -> Result<Arc<Self>> {
        let written = Written::create().context("cannot make the map of written blocks")?;
        record_store.put(RECORD, &LAYOUT, Some(written.file()))?;
        Self::attach(disk, written)
    }

    /// Takes over from an earlier process. This must come before any queue runs.
    pub fn resume(disk: &Disk, records: &mut Records) -> Result<Option<Arc<Self>>> {
        // Without the marks, the next mirror copies the whole disk.
        let Some((LAYOUT, Some(file))) = records.take(RECORD)? else { return Ok(None) };
        let written = Written::recover(file, disk.store.size())
            .context("cannot read the map of written blocks")?;
        Self::attach(disk, written).map(Some)
    }

    fn attach(disk: &Disk, written: Written) -> Result<Arc<Self>> {
        let is_on = AtomicBool::new(written.transfer().is_some());
        let tracker = Arc::new(Self { written, brake: Brake::default(), is_on });
        ensure!(disk.observe_writes(tracker.clone()), "its writes are being observed already");
        Ok(tracker)
    }

    /// Begins a transfer to a destination that has nothing of a disk of this `size`.
    pub fn start(&self, transfer: u64, size: u64) {
        self.written.set_transfer(None);
        // A write that does not see this has ended before it, so the first copy has that write.
        self.is_on.store(true, SeqCst);
        self.written.mark_all(size);
        self.written.set_transfer(Some(transfer));
    }

    /// Ends the transfer, so that the guest's writes cost nothing again.
    pub fn stop(&self) {
        self.written.set_transfer(None);
        self.is_on.store(false, SeqCst);
        self.written.clear();
    }
}

impl WriteObserver for Tracker {
    fn written(&self, range: Range) {
        if !self.is_on.load(Relaxed) {
            return;
        }
        let added = self.written.mark(range);
        if added > 0 {
            self.brake.charge(added, self.written.marked_bytes(), now_ns());
        }
    }

    fn delay(&self, now: u64) -> u64 {
        self.brake.delay(self.written.marked_bytes(), now)
    }
}

//! Which guests have their data on this disk.
//!
//! A guest is known by its memory files. One whose rings show earlier use, and that is not known,
//! was running on a disk that is gone: serving it would pass this disk off as that one.

use anyhow::Result;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::ledger::{Ledger, Records};
use crate::transfer::{FileId, GuestMemory};

/// Enough for the largest guest's files.
const REMEMBERED: usize = 1024;

#[derive(Clone, Default, Serialize, Deserialize)]
struct Record {
    files: Vec<FileId>,
    wiping: bool,
}

pub struct Guests {
    record: Mutex<Record>,
    ledger: Ledger,
}

impl Guests {
    pub fn new(records: &mut Records, ledger: Ledger) -> Result<Self> {
        Ok(Self { record: Mutex::new(records.take_value("guests")?.unwrap_or_default()), ledger })
    }

    fn change(&self, change: impl FnOnce(&mut Record)) -> Result<()> {
        let mut record = self.record.lock();
        let mut changed = record.clone();
        change(&mut changed);
        self.ledger.put("guests", &changed, None)?;
        *record = changed;
        Ok(())
    }

    pub(super) fn knows(&self, memory: &GuestMemory) -> bool {
        let record = self.record.lock();
        memory.files().any(|file| record.files.contains(&file))
    }

    /// Whether any guest may have written since the last wipe.
    pub fn any(&self) -> bool {
        !self.record.lock().files.is_empty()
    }

    pub(super) fn wipe_unfinished(&self) -> bool {
        self.record.lock().wiping
    }

    pub(super) fn adopt(&self, memory: &GuestMemory) -> Result<()> {
        self.change(|record| {
            for file in memory.files() {
                record.files.retain(|known| *known != file);
                record.files.push(file);
            }
            record.files.drain(..record.files.len().saturating_sub(REMEMBERED));
        })
    }

    pub(super) fn disown(&self, memory: &GuestMemory) -> Result<()> {
        self.change(|record| record.files.retain(|known| memory.files().all(|file| file != *known)))
    }

    pub(super) fn begin_wipe(&self) -> Result<()> {
        self.change(|record| *record = Record { files: Vec::new(), wiping: true })
    }

    pub(super) fn end_wipe(&self) -> Result<()> {
        self.change(|record| record.wiping = false)
    }
}

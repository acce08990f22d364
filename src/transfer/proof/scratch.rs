//! Keeps each device's scratch memory, and its last verdicts, for the next serving process.
//!
//! That process may find the card filled by a game. It can then still run its proofs, or go by
//! the verdicts if they are too slow.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::ways::CopyMethods;
use crate::device::{Export, Spec};
use crate::records::{RecordStore, Records};

const FOLDER: &str = "scratch";

/// A slash, as in the name of a `file:` device, would make a folder of records.
fn key(device: &Spec) -> String {
    device.to_string().replace('%', "%25").replace('/', "%2F")
}

/// The value of `scratch/DEVICE`, whose descriptor is the memory.
#[derive(Serialize, Deserialize)]
struct ScratchRecord {
    detail: u64,
    ways: CopyMethods,
}

/// What an earlier process left for one device.
pub(super) struct Inheritance {
    pub scratch: Export,
    pub ways: CopyMethods,
}

#[derive(Default)]
struct State {
    /// Left by an earlier process, for devices that this one has not opened.
    inherited: HashMap<String, Inheritance>,
    /// How many open devices rely on each record. It can be two for a moment, because a device
    /// closes in the background and may be opened again meanwhile.
    holders: HashMap<String, usize>,
}

/// The default store keeps nothing beyond the process.
#[derive(Default)]
pub struct ScratchStore {
    record_store: RecordStore,
    state: Mutex<State>,
}

impl ScratchStore {
    /// Takes over the records of an earlier process. One that cannot be read is only a
    /// reservation lost, so it is dropped.
    pub fn restore(records: &mut Records, record_store: &RecordStore) -> Result<Self> {
        let record_store = record_store.folder(FOLDER);
        let mut records = records.take_folder(FOLDER);
        let mut state = State::default();
        for device in records.names() {
            if let Ok(Some((ScratchRecord { detail, ways }, Some(fd)))) = records.take(&device) {
                let scratch = Export { fd, detail };
                state.inherited.insert(device, Inheritance { scratch, ways });
            } else {
                record_store.delete(&device)?;
            }
        }
        Ok(Self { record_store, state: Mutex::new(state) })
    }

    /// The GPU whose scratch memory the record with this key holds, if it is such a record.
    pub fn device_of(key: &str) -> Option<Spec> {
        key.strip_prefix(FOLDER)?.strip_prefix('/')?.parse().ok().filter(Spec::is_gpu)
    }

    /// Frees the inherited memory on devices that this process has not opened.
    pub fn release_unclaimed(&self) -> Result<()> {
        let mut state = self.state.lock();
        state.inherited.drain().try_for_each(|(device, _)| self.record_store.delete(&device))
    }

    pub(super) fn inheritance(&self, device: &Spec) -> Option<Inheritance> {
        if crate::sys::test_switch::on("no-scratch") {
            return None;
        }
        let state = self.state.lock();
        let inherited = state.inherited.get(&key(device))?;
        let scratch = inherited.scratch.try_clone().ok()?;
        Some(Inheritance { scratch, ways: inherited.ways.clone() })
    }

    /// Keeps `scratch` and `ways` on record until the result is dropped.
    pub(super) fn reserve(
        self: &Arc<Self>,
        device: &Spec,
        scratch: &Export,
        ways: &CopyMethods,
    ) -> Result<Reservation> {
        let device = key(device);
        let record = ScratchRecord { detail: scratch.detail, ways: ways.clone() };
        let mut state = self.state.lock();
        self.record_store.put(&device, &record, Some(scratch.fd.as_fd()))?;
        state.inherited.remove(&device);
        *state.holders.entry(device.clone()).or_default() += 1;
        Ok(Reservation { store: self.clone(), device })
    }
}

/// An open device's claim on its record. A device that is closed must leave nothing on the card.
pub struct Reservation {
    store: Arc<ScratchStore>,
    device: String,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut state = self.store.state.lock();
        let holders = state.holders.entry(self.device.clone()).or_insert(1);
        *holders -= 1;
        if *holders == 0 {
            let _ = self.store.record_store.delete(&self.device);
        }
    }
}

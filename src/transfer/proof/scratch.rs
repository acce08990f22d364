//! Persists each device's scratch memory and verdicts for the next serving process.
//!
//! That process may find the card filled by a game. It can then still run its proofs, or go by
//! the verdicts if the proofs are too slow.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::methods::CopyMethods;
use crate::device::{ExportedMemory, Spec};
use crate::records::{RecordStore, Records};

const FOLDER: &str = "scratch";

/// Escapes slashes, as in the name of a `file:` device, which would make a folder of records.
fn key(device: &Spec) -> String {
    device.to_string().replace('%', "%25").replace('/', "%2F")
}

/// The value of `scratch/DEVICE`, whose descriptor is the memory.
#[derive(Serialize, Deserialize)]
struct ScratchRecord {
    detail: u64,
    #[serde(rename = "ways")]
    methods: CopyMethods,
}

/// What one process leaves to the next, for one device.
pub(super) struct Scratch {
    pub export: ExportedMemory,
    pub methods: CopyMethods,
}

#[derive(Default)]
struct State {
    /// Only for devices that this process has not opened.
    inherited: HashMap<String, Scratch>,
    /// How many open devices rely on each record. It can be two for a moment, because a device
    /// closes in the background and may be opened again meanwhile.
    claims: HashMap<String, usize>,
}

/// The default one keeps nothing beyond the process.
#[derive(Default)]
pub struct ScratchStore {
    records: RecordStore,
    state: Mutex<State>,
}

impl ScratchStore {
    /// Takes over the records of an earlier process. One that cannot be read holds only scratch
    /// memory, so it is deleted.
    pub fn restore(earlier: &mut Records, records: &RecordStore) -> Result<Self> {
        let (mut earlier, records) = (earlier.take_folder(FOLDER), records.folder(FOLDER));
        let mut state = State::default();
        for key in earlier.names() {
            if let Ok(Some((ScratchRecord { detail, methods }, Some(fd)))) = earlier.take(&key) {
                let export = ExportedMemory { fd, detail };
                state.inherited.insert(key, Scratch { export, methods });
            } else {
                records.delete(&key)?;
            }
        }
        Ok(Self { records, state: Mutex::new(state) })
    }

    /// The GPU whose scratch memory the record with this key holds, if it is such a record.
    pub fn device_of(key: &str) -> Option<Spec> {
        key.strip_prefix(FOLDER)?.strip_prefix('/')?.parse().ok().filter(Spec::is_gpu)
    }

    /// Frees the inherited memory on devices that this process has not opened.
    pub fn release_unclaimed(&self) -> Result<()> {
        self.state.lock().inherited.drain().try_for_each(|(key, _)| self.records.delete(&key))
    }

    pub(super) fn inherited(&self, device: &Spec) -> Option<Scratch> {
        if crate::sys::test_switch::on("no-scratch") {
            return None;
        }
        let state = self.state.lock();
        let Scratch { export, methods } = state.inherited.get(&key(device))?;
        Some(Scratch { export: export.try_clone().ok()?, methods: methods.clone() })
    }

    /// Keeps `scratch` on record until the claim is dropped.
    pub(super) fn persist(
        self: &Arc<Self>,
        device: &Spec,
        scratch: Scratch,
    ) -> Result<ScratchClaim> {
        let key = key(device);
        let record = ScratchRecord { detail: scratch.export.detail, methods: scratch.methods };
        let mut state = self.state.lock();
        self.records.put(&key, &record, Some(scratch.export.fd.as_fd()))?;
        state.inherited.remove(&key);
        *state.claims.entry(key.clone()).or_default() += 1;
        Ok(ScratchClaim { store: self.clone(), key })
    }
}

/// An open device's claim on its record. A device that is closed must leave nothing on the card.
pub struct ScratchClaim {
    store: Arc<ScratchStore>,
    key: String,
}

impl Drop for ScratchClaim {
    fn drop(&mut self) {
        let mut state = self.store.state.lock();
        let claims = state.claims.entry(self.key.clone()).or_insert(1);
        *claims -= 1;
        if *claims == 0 {
            let _ = self.store.records.delete(&self.key);
        }
    }
}

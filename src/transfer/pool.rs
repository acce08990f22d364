//! The open devices of a process. Each is opened once, and closed when nothing uses it.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;
use parking_lot::Mutex;

use super::budget::Budget;
use super::health::{Fault, FaultHandler, Health};
use super::open_device::{OpenDevice, watchdog};
use super::proof::{CopyMethodState, MethodVerdict, Purpose, ScratchStore, open_and_prove};
use crate::device::{Api, Error, Info, LOST_IN_A_CRASH, Spec, catalog};

struct Entry {
    device: Weak<OpenDevice>,
    /// Outlives `device` by the time that the driver takes to close it.
    context: Weak<()>,
}

#[derive(Default)]
pub struct Pool {
    pub budget: Budget,
    entries: Mutex<HashMap<Spec, Entry>>,
    /// Held while a driver starts, which takes too long to hold `entries` for.
    opening: Mutex<()>,
    /// Held instead of `opening` for a `file:` device, so that slow storage delays no GPU.
    opening_folder: Mutex<()>,
    /// Devices that failed under an earlier process, and how.
    banned: HashMap<Spec, String>,
    /// Devices that an earlier process has lost, and that this process tries again.
    retried: Vec<Spec>,
    scratch: Arc<ScratchStore>,
    on_fault: Option<FaultHandler>,
}

impl Pool {
    pub fn new(
        banned: HashMap<Spec, String>,
        scratch: Arc<ScratchStore>,
        on_fault: impl Fn(&Spec, &Error, Fault) + Send + Sync + 'static,
    ) -> Self {
        Self { banned, scratch, on_fault: Some(Arc::new(on_fault)), ..Self::default() }
    }

    /// Names the devices that an earlier process has lost, and that get another try. Their codecs
    /// stay unused: a codec that caused the fault would do so again, and cost us the device.
    pub fn retrying(self, retried: Vec<Spec>) -> Self {
        Self { retried, ..self }
    }

    pub fn find(&self, spec: &Spec) -> Option<Arc<OpenDevice>> {
        self.entries.lock().get(spec)?.device.upgrade()
    }

    /// Unlike `find`, it does not keep the device open, and is true until the context is gone.
    pub fn is_open(&self, spec: &Spec) -> bool {
        self.entries.lock().get(spec).is_some_and(|entry| entry.context.strong_count() > 0)
    }

    /// Whether this process has ever had a GPU open.
    pub fn has_opened_a_gpu(&self) -> bool {
        self.entries.lock().keys().any(Spec::is_gpu)
    }

    pub fn is_banned(&self, spec: &Spec) -> bool {
        self.banned.contains_key(spec)
    }

    pub fn all(&self) -> Vec<Arc<OpenDevice>> {
        let entries = self.entries.lock();
        let devices = entries.values().filter_map(|entry| entry.device.upgrade());
        devices.sorted_by_key(|device| device.spec.to_string()).collect()
    }

    /// Opens the devices that `spec` means, for a new disk. Only `auto` gives several. It passes
    /// over the GPUs that it cannot use, and logs why.
    pub fn open_all(&self, spec: &Spec) -> Result<Vec<Arc<OpenDevice>>> {
        if *spec != Spec::Auto {
            return Ok(vec![self.open_found(catalog::resolve_one(spec)?)?]);
        }
        let selection = catalog::select(|info| {
            let device = self.open_found(info.clone())?;
            let (spec, exports) = (&device.spec, device.capabilities.exports);
            ensure!(exports, "{LOST_IN_A_CRASH}; accept that with --device {spec}");
            Ok(device)
        })?;
        selection.passed_over.iter().for_each(|sentence| log::warn!("{sentence}"));
        Ok(selection.devices)
    }

    /// Opens the one device that `spec` means, to put data there. For `auto`, it is the first.
    pub fn open(&self, spec: &Spec) -> Result<Arc<OpenDevice>> {
        match self.find_usable(spec)? {
            Some(device) => require_proofs(device),
            None => self.open_all(spec)?.into_iter().next().context("there is no device"),
        }
    }

    /// Opens a device that already holds a disk's data, even if its proofs are slow or cannot run.
    pub fn open_stored(&self, spec: &Spec) -> Result<Arc<OpenDevice>> {
        match self.find_usable(spec)? {
            Some(device) => Ok(device),
            None => self.open_for(Purpose::StoredData, catalog::resolve_stored(spec)?),
        }
    }

    /// Opens a device that has been listed, for a new disk.
    pub fn open_found(&self, info: Info) -> Result<Arc<OpenDevice>> {
        require_proofs(self.open_for(Purpose::NewData, info)?)
    }

    /// The device if it is open, or an error if it has failed.
    fn find_usable(&self, spec: &Spec) -> Result<Option<Arc<OpenDevice>>> {
        let device = self.find(spec);
        let failure = || Some(device.as_ref()?.failure()?.to_string());
        if let Some(why) = self.banned.get(spec).cloned().or_else(failure) {
            bail!("{spec} has failed: {why}");
        }
        Ok(device)
    }

    fn open_for(&self, purpose: Purpose, info: Info) -> Result<Arc<OpenDevice>> {
        let spec = info.spec();
        let turn = if info.api == Api::File { &self.opening_folder } else { &self.opening };
        let _alone = turn.lock();
        if let Some(device) = self.find_usable(&spec)? {
            return Ok(device);
        }
        let device = self.start(purpose, info).with_context(|| format!("cannot open {spec}"))?;
        let context = Arc::downgrade(&device.context);
        self.entries.lock().insert(spec, Entry { device: Arc::downgrade(&device), context });
        Ok(device)
    }

    fn start(&self, purpose: Purpose, info: Info) -> Result<Arc<OpenDevice>> {
        let proved = open_and_prove(&info, purpose, &self.scratch)?;
        log::debug!("opened {}, whose proofs took {:?}", info.spec(), proved.proof.took);
        let health = Health::new(info.spec(), self.on_fault.clone());
        let device = Arc::new(OpenDevice::new(info, proved, health));
        if self.retried.contains(&device.spec) && device.capabilities.has_codec {
            let why = "the device was lost under an earlier process; `restart` tries again";
            let _ = device.codec.verdict.set(Err(why.into()));
        }
        if !device.capabilities.cpu_copies {
            let watched = Arc::downgrade(&device);
            crate::sys::spawn("watchdog", move || watchdog(&watched))?;
        }
        for MethodVerdict { method, state, why } in &device.proof.methods.verdicts {
            let what = match state {
                CopyMethodState::Failed => "failed its proof and is not used",
                CopyMethodState::Unproved => "is unproved",
                CopyMethodState::Proved | CopyMethodState::Unavailable => continue,
            };
            let why = why.as_deref().unwrap_or_default();
            log::warn!("{}: the copy method '{method}' {what} ({why})", device.spec);
        }
        Ok(device)
    }
}

/// A device that was opened without its proofs, for the sake of its data, gets no new data.
fn require_proofs(device: Arc<OpenDevice>) -> Result<Arc<OpenDevice>> {
    let verdicts = &device.proof.methods.verdicts;
    if let Some(unproved) = verdicts.iter().find(|it| it.state == CopyMethodState::Unproved) {
        let why = unproved.why.as_deref().unwrap_or_default();
        bail!("{} could not be tested ({why}); `restart` tries again", device.spec);
    }
    Ok(device)
}

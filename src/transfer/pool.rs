//! The open devices of a process. Each is opened once, and closed when nothing uses it.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;

use super::health::{Fault, Health};
use super::open_device::OpenDevice;
use super::proof::{CopyMethodState, Purpose, ScratchStore, open_and_prove};
use super::watchdog;
use crate::device::{Api, CpuAccess, Error, Info, LOST_IN_A_CRASH, Spec, catalog};

type FaultHandler = Arc<dyn Fn(&Spec, &Error, Fault) + Send + Sync>;

struct Entry {
    device: Weak<OpenDevice>,
    /// Outlives `device` by the time that the driver takes to close it.
    context: Weak<()>,
}

pub struct Pool {
    entries: Mutex<HashMap<Spec, Entry>>,
    /// Held while a driver starts, which takes too long to hold `entries` for.
    opening: Mutex<()>,
    /// The same for folders, so that slow storage keeps no GPU from opening.
    opening_folder: Mutex<()>,
    /// Devices that failed under an earlier process, and how.
    banned: HashMap<Spec, String>,
    /// Devices on their second try.
    retried: Vec<Spec>,
    scratch: Arc<ScratchStore>,
    on_fault: FaultHandler,
}

/// A device may have been opened without a proof, for the sake of the data that it holds.
fn fit_for_new_data(device: Arc<OpenDevice>) -> Result<Arc<OpenDevice>> {
    let verdicts = device.ways().verdicts();
    if let Some(unproved) = verdicts.iter().find(|it| it.state == CopyMethodState::Unproved) {
        let why = unproved.why.as_deref().unwrap_or_default();
        bail!("{} could not be tested ({why}); `restart` tries again", device.spec);
    }
    Ok(device)
}

impl Default for Pool {
    fn default() -> Self {
        Self::new(HashMap::new(), Arc::default(), |device, error, _| {
            log::error!("{device} has failed: {error}");
        })
    }
}

impl Pool {
    pub fn new(
        banned: HashMap<Spec, String>,
        scratch: Arc<ScratchStore>,
        on_fault: impl Fn(&Spec, &Error, Fault) + Send + Sync + 'static,
    ) -> Self {
        Self {
            entries: Mutex::default(),
            opening: Mutex::default(),
            opening_folder: Mutex::default(),
            banned,
            retried: Vec::new(),
            scratch,
            on_fault: Arc::new(on_fault),
        }
    }

    /// Names the devices that an earlier process has lost, and that get another try. Their codecs
    /// stay unused: had one caused the fault, it would do so again, and the device be given up.
    pub fn retrying(self, retried: Vec<Spec>) -> Self {
        Self { retried, ..self }
    }

    pub fn find(&self, spec: &Spec) -> Option<Arc<OpenDevice>> {
        self.entries.lock().get(spec)?.device.upgrade()
    }

    /// Unlike `find`, it does not keep the device open, and holds until its context is gone.
    pub fn is_open(&self, spec: &Spec) -> bool {
        self.entries.lock().get(spec).is_some_and(|entry| entry.context.strong_count() > 0)
    }

    pub fn is_banned(&self, spec: &Spec) -> bool {
        self.banned.contains_key(spec)
    }

    pub fn all(&self) -> Vec<Arc<OpenDevice>> {
        let mut devices: Vec<_> =
            self.entries.lock().values().filter_map(|entry| entry.device.upgrade()).collect();
        devices.sort_by_key(|device| device.spec.to_string());
        devices
    }

    /// Opens the devices that `spec` means, for a new disk. Only `auto` gives several. It passes
    /// over the GPUs that it cannot use, and logs why.
    pub fn open_all(&self, spec: &Spec) -> Result<Vec<Arc<OpenDevice>>> {
        if *spec != Spec::Auto {
            return Ok(vec![self.open_found(catalog::resolve_one(spec)?)?]);
        }
        let selection = catalog::select(|info| {
            let device = self.open_found(info.clone())?;
            let spec = &device.spec;
            ensure!(device.traits.exports, "{LOST_IN_A_CRASH}; accept that with --device {spec}");
            Ok(device)
        })?;
        for sentence in &selection.passed_over {
            log::warn!("{sentence}");
        }
        Ok(selection.devices)
    }

    /// Opens the one device that `spec` means, to put data there. For `auto`, it is the first.
    pub fn open(&self, spec: &Spec) -> Result<Arc<OpenDevice>> {
        match self.find_usable(spec)? {
            Some(device) => fit_for_new_data(device),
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
        fit_for_new_data(self.open_for(Purpose::NewData, info)?)
    }

    /// The device if it is open, or an error if it has failed.
    fn find_usable(&self, spec: &Spec) -> Result<Option<Arc<OpenDevice>>> {
        if let Some(why) = self.banned.get(spec) {
            bail!("{spec} has failed: {why}");
        }
        let device = self.find(spec);
        if let Some(why) = device.as_ref().and_then(|device| device.failure()) {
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
        let entry =
            Entry { device: Arc::downgrade(&device), context: Arc::downgrade(&device.context) };
        self.entries.lock().insert(spec, entry);
        Ok(device)
    }

    fn start(&self, purpose: Purpose, info: Info) -> Result<Arc<OpenDevice>> {
        let proved = open_and_prove(&info, purpose, &self.scratch)?;
        let spec = info.spec();
        let on_fault = self.on_fault.clone();
        let health = Health::new(move |error, fault| on_fault(&spec, error, fault));
        let device = Arc::new(OpenDevice::new(info, proved, health));
        if self.retried.contains(&device.spec) && device.driver.has_codec() {
            device
                .codec
                .rule_out("the device was lost under an earlier process; `restart` tries again");
        }
        if device.traits.cpu != CpuAccess::Always {
            watchdog::start(&device)?;
        }
        for verdict in device.ways().verdicts() {
            if matches!(verdict.state, CopyMethodState::Failed | CopyMethodState::Unproved) {
                log::warn!("{}: {verdict}", device.spec);
            }
        }
        Ok(device)
    }
}

//! The open devices of a process. Each is opened once, and closed when nothing uses it.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use anyhow::{Context, Result, bail};
use parking_lot::Mutex;

use super::health::{Fault, Health};
use super::open_device::OpenDevice;
use super::watchdog;
use crate::device::{CpuAccess, Error, Info, Spec, catalog};

type FaultHandler = Arc<dyn Fn(&Spec, &Error, Fault) + Send + Sync>;

pub struct Pool {
    devices: Mutex<HashMap<Spec, Weak<OpenDevice>>>,
    contexts: Mutex<HashMap<Spec, Weak<()>>>,
    /// Held while a driver starts, which takes too long to hold `devices` for.
    opening: Mutex<()>,
    /// Devices that failed under an earlier process, and how.
    banned: HashMap<Spec, String>,
    on_fault: FaultHandler,
}

impl Default for Pool {
    fn default() -> Self {
        Self::new(HashMap::new(), |device, error, _| log::error!("{device} has failed: {error}"))
    }
}

impl Pool {
    pub fn new(
        banned: HashMap<Spec, String>,
        on_fault: impl Fn(&Spec, &Error, Fault) + Send + Sync + 'static,
    ) -> Self {
        Self {
            devices: Mutex::default(),
            contexts: Mutex::default(),
            opening: Mutex::default(),
            banned,
            on_fault: Arc::new(on_fault),
        }
    }

    pub fn find(&self, spec: &Spec) -> Option<Arc<OpenDevice>> {
        self.devices.lock().get(spec)?.upgrade()
    }

    /// Unlike `find`, it does not keep the device open, and holds until its context is gone.
    pub fn is_open(&self, spec: &Spec) -> bool {
        self.contexts.lock().get(spec).is_some_and(|context| context.strong_count() > 0)
    }

    pub fn is_banned(&self, spec: &Spec) -> bool {
        self.banned.contains_key(spec)
    }

    pub fn all(&self) -> Vec<Arc<OpenDevice>> {
        let mut devices: Vec<_> = self.devices.lock().values().filter_map(Weak::upgrade).collect();
        devices.sort_by_key(|device| device.spec.to_string());
        devices
    }

    pub fn open(&self, spec: &Spec) -> Result<Arc<OpenDevice>> {
        if let Some(why) = self.banned.get(spec) {
            bail!("{spec} has failed: {why}");
        }
        match self.find(spec) {
            Some(device) if device.failure().is_none() => Ok(device),
            _ => self.open_found(catalog::resolve_one(spec)?),
        }
    }

    /// Opens the devices that `spec` means, for a new disk. Only `auto` gives several.
    #[allow(dead_code)]
    pub fn open_all(&self, spec: &Spec) -> Result<Vec<Arc<OpenDevice>>> {
        catalog::resolve(spec)?.into_iter().map(|info| self.open_found(info)).collect()
    }

    /// Opens a device that already holds a disk's data.
    #[allow(dead_code)]
    pub fn open_stored(&self, spec: &Spec) -> Result<Arc<OpenDevice>> {
        self.open(spec)
    }

    pub fn open_found(&self, info: Info) -> Result<Arc<OpenDevice>> {
        let (spec, _alone) = (info.spec(), self.opening.lock());
        let open = self.find(&spec);
        let failure = open.as_ref().and_then(|device| device.failure().map(Error::to_string));
        if let Some(why) = failure.as_ref().or(self.banned.get(&spec)) {
            bail!("{spec} has failed: {why}");
        }
        if let Some(device) = open {
            return Ok(device);
        }
        let device = self.start(info).with_context(|| format!("cannot open {spec}"))?;
        self.contexts.lock().insert(spec.clone(), Arc::downgrade(&device.context));
        self.devices.lock().insert(spec, Arc::downgrade(&device));
        Ok(device)
    }

    fn start(&self, info: Info) -> Result<Arc<OpenDevice>> {
        let (spec, on_fault) = (info.spec(), self.on_fault.clone());
        let health = Health::new(move |error, fault| on_fault(&spec, error, fault));
        let driver = catalog::open(&info)?;
        let device = Arc::new(OpenDevice::new(info, driver, health));
        if device.traits.cpu != CpuAccess::Always {
            watchdog::start(&device)?;
        }
        // With one lane in hand, the disk works even after others have filled the card.
        device.lanes.put_back(device.take_lane()?);
        Ok(device)
    }
}

//! The open devices of a process. Each is opened once, and closed when nothing uses it.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use anyhow::{Context, Result, bail};
use parking_lot::Mutex;

use super::health::Fault;
use super::open_device::{FaultHandler, OpenDevice};
use crate::device::{Error, Info, Spec, catalog};

pub struct Pool {
    slots: Mutex<HashMap<Spec, Weak<OpenDevice>>>,
    contexts: Mutex<HashMap<Spec, Weak<()>>>,
    /// Held while a driver starts, which takes too long to hold `slots` for.
    opening: Mutex<()>,
    /// Devices that failed under an earlier process, and how.
    banned: HashMap<Spec, String>,
    on_fault: FaultHandler,
}

impl Default for Pool {
    fn default() -> Self {
        Self::new(HashMap::new(), |slot, error, _| log::error!("{} has failed: {error}", slot.spec))
    }
}

impl Pool {
    pub fn new(
        banned: HashMap<Spec, String>,
        on_fault: impl Fn(&OpenDevice, &Error, Fault) + Send + Sync + 'static,
    ) -> Self {
        Self {
            slots: Mutex::default(),
            contexts: Mutex::default(),
            opening: Mutex::default(),
            banned,
            on_fault: Arc::new(on_fault),
        }
    }

    pub fn find(&self, spec: &Spec) -> Option<Arc<OpenDevice>> {
        self.slots.lock().get(spec)?.upgrade()
    }

    /// Unlike `find`, it does not keep the device open, and holds until its context is gone.
    pub fn is_open(&self, spec: &Spec) -> bool {
        self.contexts.lock().get(spec).is_some_and(|context| context.strong_count() > 0)
    }

    pub fn is_banned(&self, spec: &Spec) -> bool {
        self.banned.contains_key(spec)
    }

    pub fn all(&self) -> Vec<Arc<OpenDevice>> {
        let mut slots: Vec<_> = self.slots.lock().values().filter_map(Weak::upgrade).collect();
        slots.sort_by_key(|slot| slot.spec.to_string());
        slots
    }

    pub fn open(&self, spec: &Spec) -> Result<Arc<OpenDevice>> {
        if let Some(why) = self.banned.get(spec) {
            bail!("{spec} has failed: {why}");
        }
        match self.find(spec) {
            Some(slot) if slot.failure().is_none() => Ok(slot),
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
        let failure = open.as_ref().and_then(|slot| slot.failure().map(Error::to_string));
        if let Some(why) = failure.as_ref().or(self.banned.get(&spec)) {
            bail!("{spec} has failed: {why}");
        }
        if let Some(slot) = open {
            return Ok(slot);
        }
        let slot = OpenDevice::open(info, self.on_fault.clone())
            .with_context(|| format!("cannot open {spec}"))?;
        self.contexts.lock().insert(spec.clone(), Arc::downgrade(&slot.context));
        self.slots.lock().insert(spec, Arc::downgrade(&slot));
        Ok(slot)
    }
}

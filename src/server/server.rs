//! The serving process's disks, and the state that its commands share.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, bail, ensure};
use parking_lot::{Mutex, MutexGuard};

use super::adding::Pending;
use super::faults::Faults;
use super::holds::Holds;
use super::host_disks::HostDisks;
use super::records::{Changeable, DaemonRecord};
use super::served::ServedDisk;
use super::stopping::StopState;
use crate::api::link::{self, History, Parent};
use crate::api::{ErrorCode, OtherUsers};
use crate::records::{RecordStore, Records};
use crate::sys::activity::Activity;
use crate::text::quote::quoted;
use crate::transfer::Pool;

/// The folder of records that has a folder for each disk.
pub(super) const DISKS: &str = "disk";

pub(super) struct Server {
    pub disks: Mutex<BTreeMap<String, Arc<ServedDisk>>>,
    /// The disks that are being made, by name.
    pub pending: Mutex<BTreeMap<String, Pending>>,
    pub pool: Arc<Pool>,
    /// `None` in a daemon that serves guests.
    pub host: Option<Box<dyn HostDisks>>,
    pub faults: Arc<Faults>,
    pub parent: Arc<Parent>,
    pub record_store: RecordStore,
    pub history: History,
    pub at_start: DaemonRecord,
    pub changeable: Mutex<Changeable>,
    holds: Mutex<Holds>,
    /// Held through a whole `park` or `unpark`, so that the last to begin decides where data is.
    pub parking: Mutex<()>,
    /// Commands that change something. It is closed while the process is leaving.
    pub changes: Arc<Activity>,
    /// All commands, from the reading of their order to their answer.
    pub answers: Arc<Activity>,
    pub other_users: OtherUsers,
    /// Held by whichever of a restart and a shutdown came first.
    pub leaving: Mutex<()>,
    /// Set while a shutdown waits for the commands that are running.
    pub is_stopping: AtomicBool,
    /// A disk's record has settings that only the next process will use.
    pub has_new_settings: AtomicBool,
    pub stop: Mutex<StopState>,
    membership: Mutex<()>,
}

impl Server {
    /// A server with no disks yet, and with the daemon's own settings from `records`.
    pub fn new(
        parent: &Arc<Parent>,
        at_start: DaemonRecord,
        host: Option<Box<dyn HostDisks>>,
        records: &mut Records,
    ) -> Result<Self> {
        let record_store = RecordStore::new(parent.clone());
        let faults = Faults::new(records, &record_store, parent)?;
        let changeable = match records.take_record()? {
            Some((reloaded, _)) => reloaded,
            None => at_start.changeable_at_start(),
        };
        Ok(Self {
            disks: Mutex::default(),
            pending: Mutex::default(),
            pool: faults.pool(),
            host,
            faults,
            parent: parent.clone(),
            record_store,
            history: records.take_value(link::HISTORY_KEY)?.unwrap_or_default(),
            at_start,
            changeable: Mutex::new(changeable),
            holds: Mutex::new(records.take_record()?.map(|(holds, _)| holds).unwrap_or_default()),
            parking: Mutex::default(),
            changes: Arc::default(),
            answers: Arc::default(),
            other_users: OtherUsers::default(),
            leaving: Mutex::default(),
            is_stopping: AtomicBool::new(false),
            has_new_settings: AtomicBool::new(false),
            stop: Mutex::new(StopState::read(records)?),
            membership: Mutex::default(),
        })
    }

    pub fn holds(&self) -> Holds {
        self.holds.lock().clone()
    }

    /// The change counts only once it is on record.
    pub fn change_holds(&self, change: impl FnOnce(&mut Holds) -> Result<()>) -> Result<()> {
        let mut holds = self.holds.lock();
        let mut changed = holds.clone();
        change(&mut changed)?;
        if changed != *holds {
            self.record_store.persist(&changed, None)?;
            if changed.is_host_asleep() {
                self.pending.lock().values_mut().for_each(Pending::note_suspend);
            }
            *holds = changed;
        }
        Ok(())
    }

    pub fn all(&self) -> Vec<Arc<ServedDisk>> {
        self.disks.lock().values().cloned().collect()
    }

    /// The disk of that name, or all.
    pub fn some(&self, name: Option<String>) -> Result<Vec<Arc<ServedDisk>>> {
        let Some(name) = name else { return Ok(self.all()) };
        let disks = self.disks.lock();
        if let Some(served) = disks.get(&name) {
            return Ok(vec![served.clone()]);
        }
        let names: Vec<_> = disks.keys().map(String::as_str).collect();
        let message =
            format!("there is no disk {} (there are: {})", quoted(&name), names.join(", "));
        Err(ErrorCode::NoSuchDisk.error(message))
    }

    /// The disk of that name, or the only one.
    pub fn one(&self, name: Option<String>) -> Result<Arc<ServedDisk>> {
        match &self.some(name)?[..] {
            [disk] => Ok(disk.clone()),
            [] => Err(ErrorCode::NoSuchDisk.error("the daemon has no disk")),
            _ => bail!("the daemon has several disks: name one with --disk"),
        }
    }

    /// While the result lives, no other command adds or removes a disk.
    pub fn lock_membership(&self) -> Result<MutexGuard<'_, ()>> {
        let alone = self.membership.lock();
        // Each command in a long queue for this lock would otherwise hold a shutdown up. A restart
        // waits for them all instead, so that no client notices it.
        ensure!(
            !self.is_stopping.load(Relaxed),
            ErrorCode::Unavailable.error("the daemon is stopping")
        );
        Ok(alone)
    }

    /// For work that can wait until no command has the lock.
    pub fn try_lock_membership(&self) -> Option<MutexGuard<'_, ()>> {
        self.membership.try_lock()
    }

    pub fn record_store_of(&self, disk: &str) -> RecordStore {
        self.record_store.folder(DISKS).folder(disk)
    }

    pub fn delete_records_of(&self, disk: &str) -> Result<()> {
        self.record_store.folder(DISKS).delete(disk)
    }

    /// Writes down the devices that a new binary must be able to open.
    pub fn record_needs(&self) -> Result<()> {
        let usages = self.all().into_iter().flat_map(|served| served.disk.store.usage());
        let good = usages.filter(|usage| usage.lost_bytes == 0).filter_map(|usage| usage.open);
        let needs: BTreeSet<_> = good.map(|device| device.portable_name().to_string()).collect();
        self.record_store.put(link::NEEDS_KEY, &needs, None)
    }
}

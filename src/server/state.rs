//! The serving process's disks, and the state that its threads share.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Instant;

use anyhow::{Result, ensure};
use itertools::Itertools;
use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};

use super::faults::Faults;
use super::park_requests::ParkRequests;
use super::served::{Resources, SOCKET, ServedDisk};
use crate::api::link::{self, DISKS_KEY, History, Manner, ParentLink};
use crate::api::status::Landlock;
use crate::api::{Changeable, DaemonRecord, DiskSpec, ErrorCode, invalid};
use crate::device::{Spec, numbering};
use crate::export::Driver;
use crate::records::RecordStore;
use crate::sharing::{Sharing, SharingSettings, Tenant};
use crate::store::Usage;
use crate::sys::sync::Activity;
use crate::text::quote::quoted;
use crate::text::size::Size;
use crate::transfer::Pool;

pub struct Server {
    pub disks: Mutex<BTreeMap<String, Arc<ServedDisk>>>,
    /// The disks that are being made, by name.
    pub pending: Mutex<BTreeMap<String, Pending>>,
    pub pool: Arc<Pool>,
    /// Only a daemon of host disks has the ublk driver.
    pub driver: Option<Arc<Driver>>,
    pub faults: Arc<Faults>,
    pub parent: Arc<ParentLink>,
    pub record_store: RecordStore,
    pub history: History,
    pub landlock: Landlock,
    pub at_start: DaemonRecord,
    pub changeable: Mutex<Changeable>,
    pub park_requests: Mutex<ParkRequests>,
    pub sharing: Sharing,
    pub locks: Locks,
    /// Counts the commands that change something. It is closed while the process is leaving.
    pub changes: Arc<Activity>,
    /// Counts all commands, from the reading of their order to their answer.
    pub answers: Arc<Activity>,
    /// A disk's record has settings that only the next process will use.
    pub has_new_settings: AtomicBool,
    pub stop: Mutex<StopState>,
}

/// The locks that are held through long operations, in the order in which they are taken.
#[derive(Default)]
pub struct Locks {
    /// Held by whichever of a restart and a shutdown came first.
    pub leaving: Mutex<()>,
    /// Held through a whole `park` or `unpark`, so that the last to begin decides where data is,
    /// and through each of the daemon's own moves.
    pub parking: Mutex<()>,
    /// The `park`s that wait for that lock. A suspend has little time, so the daemon's own moves
    /// stop for them.
    pub waiting_parks: AtomicUsize,
    /// While it is held, no other thread adds or removes a disk.
    pub membership: Mutex<()>,
}

/// A disk that is being made. No other may take its name or its socket.
pub struct Pending {
    pub socket_path: Option<PathBuf>,
    /// The host was suspended meanwhile, and no `park` could reach this disk.
    pub has_met_a_suspend: bool,
}

#[derive(Default)]
pub struct StopState {
    /// Set while a shutdown is under way.
    pub is_stopping: bool,
    /// What `expect-stop` has announced, under an old parent that passes that command on.
    pub expected: Option<Manner>,
    /// Set while the daemon waits for its guests to go.
    pub deferred: Option<Attendance>,
    pub next_try: Option<Instant>,
    /// Why the last process could not stow the records.
    pub stow_failure: Option<String>,
}

/// Whether the operator can still reach the daemon, once it has been told to stop.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Attendance {
    Attended,
    /// systemd is waiting, or the parent is too old to take another command, or has gone.
    Unattended,
}

impl Server {
    pub fn all(&self) -> Vec<Arc<ServedDisk>> {
        self.disks.lock().values().cloned().collect()
    }

    /// The disk of that name, or all.
    pub fn some(&self, name: Option<&str>) -> Result<Vec<Arc<ServedDisk>>> {
        let Some(name) = name else { return Ok(self.all()) };
        let disks = self.disks.lock();
        disks.get(name).map(|served| vec![served.clone()]).ok_or_else(|| {
            let (name, names) = (quoted(name), disks.keys().join(", "));
            ErrorCode::NoSuchDisk.error(format!("there is no disk {name} (there are: {names})"))
        })
    }

    /// The disk of that name, or the only one.
    pub fn one(&self, name: Option<&str>) -> Result<Arc<ServedDisk>> {
        match &self.some(name)?[..] {
            [disk] => Ok(disk.clone()),
            [] => Err(ErrorCode::NoSuchDisk.error("the daemon has no disk")),
            _ => Err(invalid("the daemon has several disks: name one with --disk")),
        }
    }

    /// What each disk has on each device, its cache included.
    pub fn usage(&self) -> impl Iterator<Item = Usage> {
        self.all().into_iter().flat_map(|served| served.disk.store.usage_with_cache())
    }

    /// Fails during a shutdown, which each command in a long queue for this lock would otherwise
    /// hold up. A restart waits for them all instead, so that no client notices it.
    pub fn lock_membership(&self) -> Result<MutexGuard<'_, ()>> {
        let guard = self.locks.membership.lock();
        let is_stopping = self.stop.lock().is_stopping;
        ensure!(!is_stopping, ErrorCode::Unavailable.error("the daemon is stopping"));
        Ok(guard)
    }

    pub fn park_requests(&self) -> ParkRequests {
        self.park_requests.lock().clone()
    }

    /// The change counts only once it is on record.
    pub fn change_park_requests(&self, change: impl FnOnce(&mut ParkRequests)) -> Result<()> {
        let mut requests = self.park_requests.lock();
        let mut changed = requests.clone();
        change(&mut changed);
        if changed != *requests {
            self.record_store.persist(&changed, None)?;
            if changed.is_host_asleep() {
                self.pending.lock().values_mut().for_each(|it| it.has_met_a_suspend = true);
            }
            *requests = changed;
        }
        Ok(())
    }

    /// Whether the host may be swapping to this daemon. Its swap must then stay out of files, and
    /// leaves the card only when that is asked for.
    pub fn is_locked_for_swap(&self) -> bool {
        self.driver.is_some() && self.at_start.lock_memory
    }

    /// The `park-to` setting. Without it, data is parked in RAM and then in the state folder.
    pub fn park_to(&self) -> Option<Spec> {
        self.pool.budget.park_to.lock().clone()
    }

    pub fn configure_sharing(&self, Changeable { sharing, park_to, .. }: &Changeable) {
        let for_swap = self.is_locked_for_swap();
        let defaults =
            SharingSettings { keep_free: for_swap.then_some(Size(0)), ..Default::default() };
        self.sharing
            .configure(sharing.or(defaults), park_to.clone().or(for_swap.then_some(Spec::RAM)));
    }

    /// Whether a move that nobody has asked for may begin, or go on.
    pub fn may_move_by_itself(&self) -> bool {
        !self.changes.is_closed() && self.locks.waiting_parks.load(Relaxed) == 0
    }

    /// The change counts only once it is on record.
    pub fn change_settings(&self, change: impl FnOnce(&mut Changeable)) -> Result<()> {
        let mut settings = self.changeable.lock();
        let mut changed = settings.clone();
        change(&mut changed);
        self.record_store.persist(&changed, None)?;
        self.configure_sharing(&changed);
        *settings = changed;
        Ok(())
    }

    /// Runs `work` with all disks and caches, as `sharing` sees them.
    pub fn with_tenants<T>(&self, work: impl FnOnce(&[Tenant<'_>]) -> T) -> T {
        let (disks, requests) = (self.all(), self.park_requests());
        let (mut tenants, mut caches) = (Vec::new(), Vec::new());
        for served in &disks {
            let (name, store) = (served.name(), &served.disk.store);
            let tenant = |pieces, cache| Tenant {
                name,
                pieces,
                cache,
                has_park_request: requests.cover(name),
                has_named_place: requests.name_a_place_for(name),
            };
            tenants.extend((!store.is_backed()).then(|| tenant(store.pieces(), None)));
            caches.extend(store.cache().map(|cache| tenant(cache.pieces(), Some(&**cache))));
        }
        // A cache that disks share stays parked only while all of them are.
        caches.sort_by_key(|cache| cache.has_park_request);
        tenants.extend(caches.into_iter().unique_by(|cache| std::ptr::from_ref(cache.pieces)));
        work(&tenants)
    }

    pub fn resources_for(&self, disk: &str) -> Resources<'_> {
        let record_store = self.record_store.folder(DISKS_KEY).folder(disk);
        Resources { pool: &self.pool, driver: self.driver.clone(), record_store }
    }

    pub fn delete_records_of(&self, disk: &str) -> Result<()> {
        self.record_store.folder(DISKS_KEY).delete(disk)
    }

    /// Has the parent make a disk's socket, and keep it.
    pub fn listen(&self, spec: &DiskSpec) -> Result<OwnedFd> {
        let key = self.resources_for(&spec.settings.name).record_store.key(SOCKET);
        self.parent.listen(key, spec)
    }

    /// Records the devices that a new binary must be able to open.
    pub fn record_needs(&self) -> Result<()> {
        let of_data = self.all().into_iter().flat_map(|served| served.disk.store.usage());
        let good = of_data.filter(|it| it.lost_bytes == 0).filter_map(|it| it.open);
        let needs: BTreeSet<_> =
            good.map(|device| numbering::portable_name(&device.info).to_string()).collect();
        self.record_store.put(link::NEEDS_KEY, &needs, None)
    }
}

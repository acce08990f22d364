//! The serving process's disks: adding them, looking after them, and their end.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use parking_lot::{Mutex, MutexGuard};

use super::contents::{self, OpenedImage, Start};
use super::control::OtherUsers;
use super::faults::Faults;
use super::holds::Holds;
use super::host_disks::HostDisks;
use super::link::{self, History, News, Parent};
use super::records::{Changeable, DaemonRecord};
use super::served::{Audience, SOCKET, Served};
use crate::activity::Activity;
use crate::config::DiskConfig;
use crate::disk::Occupied;
use crate::ledger::{Ledger, Records};
use crate::quote::quoted;
use crate::sys::process;
use crate::throttled_log::warn_throttled;
use crate::transfer::Pool;

/// The folder of records that has a folder for each disk.
pub(super) const DISKS: &str = "disk";
const HOUSEKEEPING: Duration = Duration::from_millis(500);
/// How often a shutdown cancels the moves and saves that are still running.
const INTERRUPT_EVERY: Duration = Duration::from_millis(50);
/// How long clients that are slow to take their answers may hold a shutdown up.
const LAST_ANSWERS: Duration = Duration::from_secs(2);

pub(super) struct Server {
    pub disks: Mutex<BTreeMap<String, Arc<Served>>>,
    pub pool: Arc<Pool>,
    /// `None` in a daemon that serves guests.
    pub host: Option<Box<dyn HostDisks>>,
    pub faults: Arc<Faults>,
    pub parent: Arc<Parent>,
    pub ledger: Ledger,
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
        let ledger = Ledger::new(parent.clone());
        let faults = Faults::new(records, &ledger, parent)?;
        let changeable = match records.take_record()? {
            Some((reloaded, _)) => reloaded,
            None => at_start.changeable_at_start(),
        };
        Ok(Self {
            disks: Mutex::default(),
            pool: faults.pool(),
            host,
            faults,
            parent: parent.clone(),
            ledger,
            history: records.take_value(link::HISTORY_KEY)?.unwrap_or_default(),
            at_start,
            changeable: Mutex::new(changeable),
            holds: Mutex::new(records.take_record()?.map(|(holds, _)| holds).unwrap_or_default()),
            parking: Mutex::default(),
            changes: Arc::default(),
            answers: Arc::default(),
            other_users: OtherUsers::default(),
            leaving: Mutex::default(),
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
            self.ledger.keep(&changed, None)?;
            *holds = changed;
        }
        Ok(())
    }

    pub fn all(&self) -> Vec<Arc<Served>> {
        self.disks.lock().values().cloned().collect()
    }

    /// The disk of that name, or all.
    pub fn some(&self, name: Option<String>) -> Result<Vec<Arc<Served>>> {
        let Some(name) = name else { return Ok(self.all()) };
        let disks = self.disks.lock();
        if let Some(served) = disks.get(&name) {
            return Ok(vec![served.clone()]);
        }
        let names: Vec<_> = disks.keys().map(String::as_str).collect();
        bail!("there is no disk {} (there are: {})", quoted(&name), names.join(", "))
    }

    /// The disk of that name, or the only one.
    pub fn one(&self, name: Option<String>) -> Result<Arc<Served>> {
        match &self.some(name)?[..] {
            [disk] => Ok(disk.clone()),
            [] => bail!("the daemon has no disk"),
            _ => bail!("the daemon has several disks: name one with --disk"),
        }
    }

    /// While the result lives, no other command adds or removes a disk.
    pub fn lock_membership(&self) -> Result<MutexGuard<'_, ()>> {
        let alone = self.membership.lock();
        // Each command in a long queue for this lock would otherwise hold a shutdown up.
        ensure!(!self.changes.is_closed(), "the serving process is leaving: try again");
        Ok(alone)
    }

    pub fn ledger_of(&self, disk: &str) -> Ledger {
        self.ledger.folder(DISKS).folder(disk)
    }

    pub fn delete_records_of(&self, disk: &str) -> Result<()> {
        self.ledger.folder(DISKS).delete(disk)
    }

    /// `image` is the file of `--load`, if a client has opened it.
    pub fn add(
        &self,
        config: &DiskConfig,
        owner: Option<String>,
        image: Option<OpenedImage>,
    ) -> Result<Arc<Served>> {
        let _alone = self.lock_membership()?;
        config.validate()?;
        config.validate_for(self.host.is_some())?;
        let name = config.name();
        for other in self.all() {
            let theirs = other.disk.name();
            ensure!(
                theirs != name,
                "there is a disk named '{name}' already: give this one another name"
            );
            let same_socket =
                config.socket_path.is_some() && config.socket_path == other.record.socket_path;
            ensure!(!same_socket, "'{theirs}' has that socket already");
        }
        let start = Start { image, parked_on: self.holds().place_for_new_disks() };
        let ledger = self.ledger_of(&name);
        let created = self.audience_of(config, &ledger).and_then(|audience| {
            Served::create(config, owner, start, audience, &self.pool, ledger)
        });
        let served = Arc::new(created.inspect_err(|_| drop(self.delete_records_of(&name)))?);
        self.disks.lock().insert(name, served.clone());
        Ok(served)
    }

    fn audience_of(&self, config: &DiskConfig, ledger: &Ledger) -> Result<Audience<'_>> {
        if let Some(host) = &self.host {
            return Ok(Audience::Host(host.as_ref()));
        }
        let (path, group) = (config.socket_path.clone(), config.socket_group.clone());
        self.parent.listen(ledger.key(SOCKET), path, group).map(Audience::Guests)
    }

    /// Wipes a disk and forgets it.
    pub fn remove(&self, served: &Served, occupied: Occupied) -> Result<()> {
        let name = served.disk.name();
        self.disks.lock().remove(name);
        served.release(occupied);
        self.delete_records_of(name)?;
        self.change_holds(|holds| {
            holds.forget(name);
            Ok(())
        })
    }

    /// Writes down the devices that a new binary must be able to open.
    pub fn record_needs(&self) -> Result<()> {
        let usages = self.all().into_iter().flat_map(|served| served.disk.volume.usage());
        let good = usages.filter(|usage| usage.lost_bytes == 0).filter_map(|usage| usage.open);
        let needs: BTreeSet<_> = good.map(|device| device.portable_name().to_string()).collect();
        self.ledger.put(link::NEEDS_KEY, &needs, None)
    }

    pub fn keep_house(self: &Arc<Self>) {
        loop {
            std::thread::sleep(HOUSEKEEPING);
            self.end_abandoned_hold();
            for served in self.all() {
                if served.backend.has_ended() && !served.disk.is_needed() {
                    self.shut_down(None);
                }
                served.backend.tend();
                if let Err(error) = served.disk.volume.reclaim() {
                    let name = served.disk.name();
                    warn_throttled!("{name}: cannot free discarded memory: {error:#}");
                }
            }
        }
    }

    /// Saves and wipes every disk, and ends the daemon, with an error if there is a `complaint`.
    pub fn shut_down(&self, complaint: Option<&str>) -> ! {
        // A second caller would cancel the first one's save.
        static FIRST: Mutex<()> = Mutex::new(());
        let _only = FIRST.lock();
        contents::cancel_loads();
        let interrupt = || self.all().iter().for_each(|served| served.disk.volume.interrupt());
        let _for_good = loop {
            if let Some(guard) = self.leaving.try_lock_for(INTERRUPT_EVERY) {
                break guard;
            }
            interrupt();
        };
        self.changes.close();
        while !self.changes.wait_for(INTERRUPT_EVERY) {
            interrupt();
        }
        // A `status` changes nothing, but its client was promised an answer too.
        self.answers.close();
        self.answers.wait_for(LAST_ANSWERS);
        let mut errors: Vec<String> = complaint.into_iter().map(String::from).collect();
        for served in self.all() {
            let occupied = served.hang_up();
            if let Err(error) = served.save_on_exit(&occupied) {
                errors.push(format!("{error:#}"));
            }
            let _ = self.remove(&served, occupied);
        }
        // The parent reports the last, since a message to it has no room for hundreds.
        let last = errors.pop();
        errors.iter().for_each(|error| log::error!("{error}"));
        self.parent.tell(News::Finished(last));
        process::exit_now(0)
    }
}

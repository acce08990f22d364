//! Adding a disk. Its image may be slow to load, so only its name is locked meanwhile.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};

use super::contents::{OpenedImage, Start};
use super::parking::{parked, unparked};
use super::served::{Audience, SOCKET, ServedDisk};
use super::server::Server;
use crate::config::DiskConfig;
use crate::device::Spec;
use crate::records::RecordStore;

/// A disk that is being made. No other may take its name or its socket.
pub struct Pending {
    socket_path: Option<PathBuf>,
    /// The host was suspended meanwhile, and no `park` could reach this disk.
    has_met_a_suspend: bool,
}

impl Pending {
    pub fn note_suspend(&mut self) {
        self.has_met_a_suspend = true;
    }
}

impl Server {
    /// `image` is the file of `--load`, if a client has opened it.
    pub fn add(
        &self,
        config: &DiskConfig,
        owner: Option<String>,
        image: Option<OpenedImage>,
    ) -> Result<Arc<ServedDisk>> {
        config.validate()?;
        config.validate_for(self.host.is_some())?;
        let name = config.name();
        let parked_on = self.reserve(config)?;
        let start = Start { image, parked_on: parked_on.clone() };
        let record_store = self.record_store_of(&name);
        let added = self
            .audience_of(config, &record_store)
            .and_then(|audience| {
                ServedDisk::create(config, owner, start, audience, &self.pool, record_store)
            })
            .and_then(|served| self.enlist(Arc::new(served), parked_on.is_some()))
            .inspect_err(|_| drop(self.delete_records_of(&name)));
        self.pending.lock().remove(&name);
        let served = added?;
        self.follow_holds(&served, parked_on);
        Ok(served)
    }

    /// Takes the disk's name and socket. Returns where it has to start, if all disks are parked.
    fn reserve(&self, config: &DiskConfig) -> Result<Option<Spec>> {
        let _alone = self.lock_membership()?;
        let parked_on = self.holds().place_for_new_disks();
        let name = config.name();
        let mut pending = self.pending.lock();
        let disks = self.all();
        let served = disks.iter().map(|it| (it.disk.name(), &it.record.socket_path));
        let being_made = pending.iter().map(|(name, it)| (name.as_str(), &it.socket_path));
        for (theirs, socket_path) in served.chain(being_made) {
            ensure!(
                theirs != name,
                "there is a disk named '{name}' already: give this one another name"
            );
            let is_same_socket = socket_path.is_some() && *socket_path == config.socket_path;
            ensure!(!is_same_socket, "'{theirs}' has that socket already");
        }
        let socket_path = config.socket_path.clone();
        pending.insert(name, Pending { socket_path, has_met_a_suspend: false });
        Ok(parked_on)
    }

    fn audience_of(&self, config: &DiskConfig, record_store: &RecordStore) -> Result<Audience<'_>> {
        if let Some(host) = &self.host {
            return Ok(Audience::Host(host.as_ref()));
        }
        let (path, group) = (config.socket_path.clone(), config.socket_group.clone());
        self.parent.listen(record_store.key(SOCKET), path, group).map(Audience::Guests)
    }

    /// Lets commands see the new disk.
    fn enlist(&self, served: Arc<ServedDisk>, began_parked: bool) -> Result<Arc<ServedDisk>> {
        let name = served.disk.name();
        let pending = self.pending.lock();
        let is_on_a_gpu = || served.disk.store.usage().iter().any(|it| it.device.is_gpu());
        if pending[name].has_met_a_suspend && !began_parked && is_on_a_gpu() {
            drop(pending);
            served.release(served.hang_up());
            bail!("the host was suspended while '{name}' was being loaded: add it again");
        }
        self.disks.lock().insert(name.into(), served.clone());
        Ok(served)
    }

    /// Does for a new disk the `park` or `unpark` that has come since it began on `began_on`.
    fn follow_holds(&self, served: &ServedDisk, began_on: Option<Spec>) {
        if self.holds().place_for_new_disks() == began_on {
            return;
        }
        let _alone = self.parking.lock();
        let store = &served.disk.store;
        let moved = match self.holds().place_for_new_disks() {
            Some(place) => store.relocate(&|at, _| parked(at, &place), &|_, _| true),
            None => store.relocate(&unparked, &|_, _| true),
        };
        if let Err(error) = moved {
            log::warn!("{}: cannot follow the other disks: {error:#}", served.disk.name());
        }
    }
}

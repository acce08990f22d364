//! One disk in a serving process, with its export and its image, from its start to its end.

use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, bail};
use parking_lot::Mutex;

use super::host_files;
use super::loading::{self, NewStore, Origin};
use super::opening::OpenedImage;
use super::saving::ExitImage;
use crate::api::{DiskSpec, invalid};
use crate::config::DiskConfig;
use crate::device::Spec;
use crate::disk::{Action, Disk, ExclusiveAccess, Force, Limits, Process};
use crate::export::vhost::{LastProcess, PersistedConnection, Socket};
use crate::export::{Driver, Export};
use crate::mirror::Mirroring;
use crate::records::{Record, RecordStore, Records};
use crate::store::Store;
use crate::text::size::Size;
use crate::transfer::Pool;
use crate::upgrade;

/// The record under which the parent keeps the disk's listening socket.
pub const SOCKET: &str = "socket";

pub struct ServedDisk {
    pub disk: Arc<Disk>,
    pub export: Export,
    /// As this process began to serve the disk. The limits in force are in `disk`.
    pub spec: DiskSpec,
    /// As the next process will serve it.
    next_spec: Mutex<DiskSpec>,
    pub record_store: RecordStore,
    pub mirroring: Mirroring,
    pub exit_image: Option<ExitImage>,
}

/// What a disk gets from the process that serves it.
pub struct Resources<'a> {
    pub pool: &'a Arc<Pool>,
    pub driver: Option<Arc<Driver>>,
    pub record_store: RecordStore,
}

/// What a new disk needs besides its settings.
#[derive(Default)]
pub struct Start {
    /// The program that manages the disk.
    pub owner: Option<String>,
    pub ends_with: Option<Process>,
    /// A listening or a connected socket. A host disk has none.
    pub socket: Option<OwnedFd>,
    /// The disk's image, if the client has opened it.
    pub image: Option<OpenedImage>,
    /// Where the daemon's disks are parked, if they are. The new disk joins them.
    pub parked_on: Option<Spec>,
}

impl ServedDisk {
    /// Makes a new disk from valid settings, and serves it.
    pub fn create(config: &DiskConfig, start: Start, resources: Resources) -> Result<Self> {
        let Start { owner, ends_with, socket, image, parked_on } = start;
        let Resources { pool, record_store, .. } = &resources;
        let mut spec = DiskSpec { owner, ends_with, ..DiskSpec::of(config) };
        let (listener, stream) = match socket.map(Socket::new).transpose()? {
            None => (None, None),
            Some(Socket::Listening(listener)) => (Some(listener), None),
            Some(Socket::Connected(stream)) => {
                // The export records it as a connection instead.
                record_store.delete(SOCKET)?;
                (None, Some(stream))
            }
        };
        let mut exit_image = ExitImage::create(&spec, record_store)?;
        let NewStore { store, origin, block_size } =
            loading::create_store(config, image, parked_on, &mut exit_image, pool, record_store)?;
        spec.settings.block_size = block_size as u32;
        let served =
            Self::new(spec, store, exit_image, listener, &mut Records::default(), resources)?;
        let serve = || {
            if let Origin::Image(guest) = origin {
                served.disk.note_image(guest)?;
            }
            if let Some(path) = served.guest_file_key() {
                served.disk.recall_guest(&path)?;
            }
            served.change_spec(|_| ())?;
            served.export.vhost().map_or_else(|| served.export.serve(), |it| it.start(stream))
        };
        serve().inspect_err(|_| served.release(None))?;
        Ok(served)
    }

    /// Reads a disk from an earlier process's records. It writes nothing and serves nothing, so
    /// that process's binary could still take the disk back.
    pub fn restore(
        spec: DiskSpec,
        listener: Option<UnixListener>,
        records: &mut Records,
        resources: Resources,
    ) -> Result<Self> {
        let file = host_files::restore(records, spec.backing.is_some())?;
        let store =
            upgrade::store::restore(records, file, resources.pool, resources.record_store.clone())?;
        let exit_image = ExitImage::restore(&spec, records, &resources.record_store)?;
        Self::new(spec, store, exit_image, listener, records, resources)
    }

    fn new(
        spec: DiskSpec,
        store: Store,
        exit_image: Option<ExitImage>,
        listener: Option<UnixListener>,
        records: &mut Records,
        Resources { driver, record_store, .. }: Resources,
    ) -> Result<Self> {
        let settings = spec.settings.clone();
        let disk = Disk::new(settings, spec.limits, store, records, record_store.clone())?;
        let export = Export::new(disk.clone(), driver, listener, records, record_store.clone())?;
        let mirroring = Mirroring::new(&disk, records, record_store.clone())?;
        let next_spec = Mutex::new(spec.clone());
        Ok(Self { disk, export, spec, next_spec, record_store, mirroring, exit_image })
    }

    /// Carries on where the last process stopped, with the records that [`Self::restore`] has left.
    pub fn resume(&self, mut records: Records, last: LastProcess) -> Result<()> {
        if let Some(path) = self.guest_file_key() {
            self.disk.resume_guest_file(&path);
        }
        let finished = upgrade::store::finish_takeover(&self.disk.store);
        let locked = self.exit_image.iter().try_for_each(ExitImage::finish_takeover);
        if let Err(error) = finished.and(locked) {
            log::warn!("{}: {error:#}", self.name());
        }
        let Some(backend) = self.export.vhost() else {
            // Housekeeping tries again, and the other disks need not wait for that.
            let _ = self.export.serve().inspect_err(|it| log::error!("{}: {it:#}", self.name()));
            return Ok(());
        };
        if let Some(connection) = PersistedConnection::take(&mut records) {
            return backend.resume(connection, last);
        }
        self.disk.expect_return();
        backend.start(None)
    }

    pub fn name(&self) -> &str {
        self.disk.name()
    }

    /// The key of the file in which a daemon notes the disk's guest for the next daemon. It is the
    /// socket, unless the data is in a backing file: only that very file may serve the guest again.
    fn guest_file_key(&self) -> Option<PathBuf> {
        let socket =
            self.spec.socket_path.as_deref().filter(|_| self.record_store.is_persistent())?;
        let Some(backing) = self.disk.store.backing_file() else { return Some(socket.into()) };
        let file = backing.metadata().ok()?;
        let identity = format!("{}-{}-{:?}", file.dev(), file.ino(), file.created().ok());
        // Many guests may read one file, but only the last that wrote it has seen all of it.
        Some(if self.spec.settings.read_only { socket.join(identity) } else { identity.into() })
    }

    /// Records the settings that the next process is to use. The caller keeps out other changes,
    /// and the disk's removal, with the membership lock.
    pub fn change_spec(&self, change: impl FnOnce(&mut DiskSpec)) -> Result<()> {
        let mut spec = self.next_spec.lock().clone();
        change(&mut spec);
        self.record_store.persist(&spec, None)?;
        *self.next_spec.lock() = spec;
        Ok(())
    }

    pub fn set_limits(&self, limits: Limits) -> Result<()> {
        self.change_spec(|spec| spec.limits = limits)?;
        self.disk.limiter.set(limits);
        Ok(())
    }

    /// Grows the disk, and tells its user.
    pub fn resize(&self, size @ Size(bytes): Size) -> Result<()> {
        let block = self.disk.settings.block_size;
        if !bytes.is_multiple_of(block.into()) {
            bail!(invalid(format!(
                "{bytes} bytes is not a whole number of {block}-byte blocks (sizes take units, like 4G)"
            )));
        }
        let old = Size(self.disk.store.size());
        self.export.resize(&self.disk, bytes)?;
        if size != old {
            log::info!("{}: grown from {old} to {size}", self.name());
        }
        Ok(())
    }

    /// Finishes the requests in flight and stops serving.
    pub fn hang_up(&self) -> ExclusiveAccess {
        self.export.hang_up();
        self.disk.wait_for_access()
    }

    /// Fails if the daemon's end would lose data that somebody needs. It changes nothing.
    pub fn check_unneeded(&self) -> Result<()> {
        self.disk.may(Action::Stop, Force::No)?;
        if self.exit_image.is_some() { Ok(()) } else { self.export.check_unused(&self.disk) }
    }

    /// The process whose end would leave nobody in need of the data, if there is one.
    pub fn only_dependent(&self) -> Option<Process> {
        if self.exit_image.is_some() || self.disk.is_needed_later() {
            return None;
        }
        self.disk.running_process().or_else(|| Process::with_id(self.export.client()?.pid))
    }

    /// Stops serving, unless the disk's ownership forbids `action`. [`Export::serve`] undoes that.
    ///
    /// A guest may be connected if the action is forced, or is a stop that saves the disk. That
    /// guest is only paused and keeps its connection, so there is no [`ExclusiveAccess`].
    pub fn withdraw(&self, action: Action, force: Force) -> Result<Option<ExclusiveAccess>> {
        let is_saved_by_stop = action == Action::Stop && self.exit_image.is_some();
        if force == Force::No && !is_saved_by_stop {
            return self.export.hang_up_for(&self.disk, action).map(Some);
        }
        self.disk.may(action, force)?;
        match self.export.vhost() {
            Some(backend) => backend.pause(),
            None => self.export.hang_up(),
        }
        // No guest is served during a wipe, so a front end loses only its connection.
        Ok(self.disk.is_wiping().then(|| self.hang_up()))
    }

    /// Writes the image of `--save-on-exit`, if any. `access` is from [`Self::withdraw`].
    pub fn save_on_exit(&self, access: Option<&ExclusiveAccess>) -> Result<()> {
        let Some(image) = &self.exit_image else { return Ok(()) };
        if let Some(access) = access {
            self.disk.finish_wipe(access)?;
        }
        image.save_on_exit(&self.disk)
    }

    pub fn wipe(&self, force: Force) -> Result<()> {
        if force == Force::No {
            self.export.wipe(&self.disk)?;
            self.mirroring.stop_unneeded_tracking();
            return Ok(());
        }
        self.disk.may(Action::Wipe, force)?;
        let _no_mirror = self.mirroring.lock_out_streams(force)?;
        let wiped = self.disk.wipe(&self.hang_up(), force);
        wiped.and(self.export.serve())
    }

    /// Wipes and frees the disk. Without `access` it first hangs up.
    pub fn release(&self, access: Option<ExclusiveAccess>) {
        // A command that is waiting for the disk would write records for it, and by then its name
        // may be another disk's.
        access.unwrap_or_else(|| self.hang_up()).for_good();
        // From here on no process may serve it, or save it over a good image.
        let _ = self.record_store.delete(DiskSpec::KEY);
        self.disk.store.release();
        self.exit_image.iter().for_each(ExitImage::release);
    }
}

//! One disk in a serving process, with its front end and its image, from its settings to its end.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;

use super::contents::{self, ExitImage, Start};
use super::front_end::FrontEnd;
use super::host_disks::HostDisks;
use super::records::DiskRecord;
use crate::config::DiskConfig;
use crate::disk::{Action, Disk, Force, Limits, Occupied, Process};
use crate::export::vhost::{Backend, LastProcess, PersistedConnection, Socket};
use crate::mirror::Mirroring;
use crate::records::{Record, RecordStore, Records};
use crate::text::size::Size;
use crate::transfer::Pool;
use crate::upgrade;

/// The record under which the parent keeps the disk's listening socket.
pub const SOCKET: &str = "socket";

pub struct ServedDisk {
    pub disk: Arc<Disk>,
    pub backend: Box<dyn FrontEnd>,
    /// The limits that are in force are the disk's, and not these.
    pub record: DiskRecord,
    next_record: Mutex<Option<DiskRecord>>,
    pub record_store: RecordStore,
    pub mirroring: Mirroring,
    pub(super) exit_image: ExitImage,
}

/// Whom a new disk is served to.
pub enum Audience<'a> {
    /// VMs, on this socket.
    Guests(OwnedFd),
    Host(&'a dyn HostDisks),
}

/// A disk that has been read from an earlier process's records. Nothing has been written, so that
/// process's binary could still take it back.
pub struct Restored {
    served: ServedDisk,
    connection: Option<PersistedConnection>,
}

/// With `host` it is a block device, and otherwise a VM's disk.
fn front_end(
    disk: &Arc<Disk>,
    host: Option<&dyn HostDisks>,
    listener: Option<UnixListener>,
    records: &mut Records,
    record_store: &RecordStore,
) -> Result<Box<dyn FrontEnd>> {
    match host {
        Some(host) => host.front_end(disk, records, record_store),
        None => Ok(Box::new(Backend::new(disk.clone(), listener, record_store.clone()))),
    }
}

impl ServedDisk {
    /// Makes a new disk, and serves it.
    pub fn create(
        config: &DiskConfig,
        owner: Option<String>,
        start: Start,
        audience: Audience<'_>,
        pool: &Arc<Pool>,
        record_store: RecordStore,
    ) -> Result<Self> {
        let mut listener = None;
        let mut stream = None;
        let mut host = None;
        match audience {
            Audience::Host(disks) => host = Some(disks),
            Audience::Guests(socket) => match Socket::new(socket)? {
                Socket::Listening(socket) => listener = Some(socket),
                Socket::Connected(socket) => {
                    // The back end keeps it as a connection instead.
                    record_store.delete(SOCKET)?;
                    stream = Some(socket);
                }
            },
        }
        let record = DiskRecord { owner, ..DiskRecord::from(config) };
        let (store, exit_image, origin) =
            contents::start(config, pool, record_store.clone(), start)?;
        let settings = record.settings.clone();
        let disk = Disk::new(
            settings,
            record.limits,
            store,
            &mut Records::default(),
            record_store.clone(),
        )?;
        let backend = front_end(&disk, host, listener, &mut Records::default(), &record_store)?;
        let mirroring = Mirroring::new(&disk, &mut Records::default(), record_store.clone())?;
        let served = Self {
            disk,
            backend,
            record,
            next_record: Mutex::default(),
            record_store,
            mirroring,
            exit_image,
        };
        let start = || match served.backend.vhost() {
            Some(backend) => backend.start(stream),
            None => served.backend.serve(),
        };
        let recorded = origin
            .tell(&served.disk)
            .and_then(|()| served.mark_path().map_or(Ok(()), |path| served.disk.recall_guest(path)))
            .and_then(|()| served.write_record(served.record.limits));
        if let Err(error) = recorded.and_then(|()| start()) {
            served.release(served.hang_up());
            return Err(error);
        }
        Ok(served)
    }

    /// The socket under which a daemon marks the disk's guest for the next daemon.
    fn mark_path(&self) -> Option<&Path> {
        self.record.socket_path.as_deref().filter(|_| self.record_store.is_persistent())
    }

    fn write_record(&self, limits: Limits) -> Result<()> {
        let record = self.next_record.lock().clone().unwrap_or_else(|| self.record.clone());
        self.record_store.persist(&DiskRecord { limits, ..record }, None)
    }

    /// Has the next serving process serve the disk with these settings.
    pub fn change_record(&self, record: DiskRecord) -> Result<()> {
        *self.next_record.lock() = Some(record);
        self.write_record(self.disk.limiter.get())
    }

    pub fn set_limits(&self, limits: Limits) -> Result<()> {
        self.write_record(limits)?;
        self.disk.limiter.set(limits);
        Ok(())
    }

    /// Grows the disk, and tells its user.
    pub fn resize(&self, size: Size) -> Result<()> {
        let block_size = self.disk.settings.block_size;
        ensure!(
            size.0.is_multiple_of(block_size.into()),
            "{} bytes is not a whole number of {block_size}-byte blocks (sizes take units, like 4G)",
            size.0
        );
        let old = Size(self.disk.store.size());
        self.backend.resize(&self.disk, size.0)?;
        if size != old {
            log::info!("{}: grown from {old} to {size}", self.disk.name());
        }
        Ok(())
    }

    /// Finishes the requests in flight and stops serving.
    pub fn hang_up(&self) -> Occupied {
        self.backend.hang_up();
        self.disk.take_from_front_ends()
    }

    /// Fails if the daemon's end would lose data that somebody needs. It changes nothing.
    pub fn check_unneeded(&self) -> Result<()> {
        self.disk.may(Action::Stop, Force::No)?;
        if self.record.save_on_exit.is_some() {
            Ok(())
        } else {
            self.backend.check_unused(&self.disk)
        }
    }

    /// The process whose end would leave nobody in need of the data, if there is one.
    pub fn only_dependent(&self) -> Option<Process> {
        if self.record.save_on_exit.is_some() || self.disk.is_needed() {
            return None;
        }
        self.disk.running_process().or_else(|| Process::with_id(self.backend.client()?.pid))
    }

    /// Stops serving, unless the gate objects to `action`. The front end's `serve` undoes that.
    ///
    /// A guest may be connected if the action is forced, or is a stop that saves the disk. It is
    /// only paused, and there is no [`Occupied`] then.
    pub fn withdraw(&self, action: Action, force: Force) -> Result<Option<Occupied>> {
        let is_saved_by_stop = action == Action::Stop && self.record.save_on_exit.is_some();
        if force == Force::No && !is_saved_by_stop {
            return self.backend.hang_up_for(&self.disk, action).map(Some);
        }
        self.disk.may(action, force)?;
        self.backend.pause();
        // No guest is being served during a wipe, so a front end loses only its place.
        Ok(self.disk.is_wiping().then(|| self.hang_up()))
    }

    /// Writes the image of `--save-on-exit`, if the disk has one. It takes what [`Self::withdraw`]
    /// has returned.
    pub fn save_on_exit(&self, occupied: Option<&Occupied>) -> Result<()> {
        if let Some(occupied) = occupied.filter(|_| self.record.save_on_exit.is_some()) {
            self.disk.finish_wipe(occupied)?;
        }
        self.exit_image.save(&self.disk)
    }

    pub fn wipe(&self, force: Force) -> Result<()> {
        if force == Force::No {
            self.backend.wipe(&self.disk)?;
            self.mirroring.tidy_up();
            return Ok(());
        }
        self.disk.may(Action::Wipe, force)?;
        let _no_mirror = self.mirroring.make_way(force)?;
        let wiped = self.disk.wipe(&self.hang_up(), force);
        wiped.and(self.backend.serve())
    }

    /// Wipes and frees the disk.
    pub fn release(&self, occupied: Occupied) {
        // A command that is waiting for the disk would write records for it, and by then its name
        // may be another disk's.
        occupied.for_good();
        // From here on no process may serve it, or save it over a good image.
        let _ = self.record_store.delete(DiskRecord::KEY);
        self.disk.store.release();
        self.exit_image.release();
    }
}

impl Restored {
    /// Whether `records` are of a disk that was being made or removed.
    pub fn is_remnant(records: &Records) -> bool {
        !records.0.contains_key(DiskRecord::KEY)
    }

    pub fn read(
        mut records: Records,
        pool: &Arc<Pool>,
        host: Option<&dyn HostDisks>,
        record_store: RecordStore,
    ) -> Result<Self> {
        let (record, _): (DiskRecord, _) = records.take_record()?.context("it has no settings")?;
        let listener = match records.take::<()>(SOCKET)? {
            Some(((), fd)) => Some(fd.context("its socket is missing")?.into()),
            None => None,
        };
        let store = upgrade::store::restore(&mut records, pool, record_store.clone())?;
        let settings = record.settings.clone();
        let image = record.save_on_exit.clone();
        let exit_image =
            ExitImage::resume(&settings.name, image, &mut records, record_store.clone())?;
        let disk = Disk::new(settings, record.limits, store, &mut records, record_store.clone())?;
        let backend = front_end(&disk, host, listener, &mut records, &record_store)?;
        let connection = PersistedConnection::take(&mut records);
        let mirroring = Mirroring::new(&disk, &mut records, record_store.clone())?;
        let served = ServedDisk {
            disk,
            backend,
            record,
            next_record: Mutex::default(),
            record_store,
            mirroring,
            exit_image,
        };
        Ok(Self { served, connection })
    }

    pub fn disk(&self) -> &Disk {
        &self.served.disk
    }

    /// The block device that the last process has left for it.
    pub fn device_node(&self) -> Option<PathBuf> {
        self.served.backend.block_device()?.node
    }

    /// Carries on where the last process stopped.
    pub fn serve(self, last: LastProcess) -> Result<ServedDisk> {
        let Self { served, connection } = self;
        if let Some(path) = served.mark_path() {
            served.disk.mark_guests_at(path);
        }
        let tidied = upgrade::store::finish_takeover(&served.disk.store)
            .and(served.exit_image.finish_takeover());
        if let Err(error) = tidied {
            log::warn!("{}: {error:#}", served.disk.name());
        }
        match (served.backend.vhost(), connection) {
            (Some(backend), Some(connection)) => backend.resume(connection, last)?,
            (Some(backend), None) => {
                served.disk.expect_return();
                backend.start(None)?;
            }
            // Housekeeping tries again, and the other disks need not wait for that.
            (None, _) => {
                if let Err(error) = served.backend.serve() {
                    log::error!("{}: {error:#}", served.disk.name());
                }
            }
        }
        Ok(served)
    }
}

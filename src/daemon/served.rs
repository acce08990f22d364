//! One disk in a serving process, with its socket and its image, from its settings to its end.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::contents::{self, ExitImage, Start};
use super::records::DiskRecord;
use crate::config::DiskConfig;
use crate::disk::{Disk, Limits, Occupied};
use crate::ledger::{Ledger, Record, Records};
use crate::mirror::Mirroring;
use crate::size::Size;
use crate::transfer::Pool;
use crate::vhost::{Backend, KeptConnection, LastProcess, Socket};
use crate::volume::Volume;

/// The record under which the parent keeps the disk's listening socket.
pub const SOCKET: &str = "socket";

pub struct Served {
    pub disk: Arc<Disk>,
    pub backend: Backend,
    /// The limits that are in force are the disk's, and not these.
    pub record: DiskRecord,
    pub ledger: Ledger,
    pub mirroring: Mirroring,
    exit_image: ExitImage,
}

/// A disk that has been read from an earlier process's records. Nothing has been written, so that
/// process's binary could still take it back.
pub struct Restored {
    served: Served,
    connection: Option<KeptConnection>,
}

impl Served {
    /// Makes a new disk, and serves it on `socket`.
    pub fn create(
        config: &DiskConfig,
        owner: Option<String>,
        start: Start,
        socket: OwnedFd,
        pool: &Arc<Pool>,
        ledger: Ledger,
    ) -> Result<Self> {
        let (listener, stream) = match Socket::new(socket)? {
            Socket::Listening(listener) => (Some(listener), None),
            Socket::Connected(stream) => {
                // The back end keeps it as a connection instead.
                ledger.delete(SOCKET)?;
                (None, Some(stream))
            }
        };
        let record = DiskRecord { owner, ..DiskRecord::from(config) };
        let (volume, exit_image) = contents::start(config, pool, ledger.clone(), start)?;
        let settings = record.settings.clone();
        let disk =
            Disk::new(settings, record.limits, volume, &mut Records::default(), ledger.clone())?;
        let backend = Backend::new(disk.clone(), listener, ledger.clone());
        let mirroring = Mirroring::new(&disk, &mut Records::default(), ledger.clone())?;
        let served = Self { disk, backend, record, ledger, mirroring, exit_image };
        let started =
            served.write_record(served.record.limits).and_then(|()| served.backend.start(stream));
        if let Err(error) = started {
            served.release(served.hang_up());
            return Err(error);
        }
        Ok(served)
    }

    fn write_record(&self, limits: Limits) -> Result<()> {
        self.ledger.keep(&DiskRecord { limits, ..self.record.clone() }, None)
    }

    pub fn set_limits(&self, limits: Limits) -> Result<()> {
        self.write_record(limits)?;
        self.disk.limiter.set(limits);
        Ok(())
    }

    /// Grows the disk, and tells its guest.
    pub fn resize(&self, size: Size) -> Result<()> {
        let block_size = self.disk.settings.block_size;
        ensure!(
            size.0.is_multiple_of(block_size.into()),
            "{} bytes is not a whole number of {block_size}-byte blocks (sizes take units, like 4G)",
            size.0
        );
        let old = Size(self.disk.volume.size());
        self.disk.volume.resize(size.0)?;
        self.backend.announce_size();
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

    /// Writes the image of `--save-on-exit`, if the disk has one.
    pub fn save_on_exit(&self, occupied: &Occupied) -> Result<()> {
        if self.record.save_on_exit.is_some() {
            self.disk.finish_wipe(occupied)?;
        }
        self.exit_image.save(&self.disk.volume)
    }

    /// Wipes and frees the disk.
    pub fn release(&self, occupied: Occupied) {
        // A command that is waiting for the disk would write records for it, and by then its name
        // may be another disk's.
        occupied.for_good();
        // From here on no process may serve it, or save it over a good image.
        let _ = self.ledger.delete(DiskRecord::KEY);
        self.disk.volume.release();
        self.exit_image.release();
    }
}

impl Restored {
    /// Whether `records` are of a disk that was being made or removed.
    pub fn is_remnant(records: &Records) -> bool {
        !records.0.contains_key(DiskRecord::KEY)
    }

    pub fn read(mut records: Records, pool: &Arc<Pool>, ledger: Ledger) -> Result<Self> {
        let (record, _): (DiskRecord, _) = records.take_record()?.context("it has no settings")?;
        let listener = match records.take::<()>(SOCKET)? {
            Some(((), fd)) => Some(fd.context("its socket is missing")?.into()),
            None => None,
        };
        let volume = Volume::restore(&mut records, pool, ledger.clone())?;
        let settings = record.settings.clone();
        let image = record.save_on_exit.clone();
        let exit_image = ExitImage::resume(&settings.name, image, &mut records, ledger.clone())?;
        let disk = Disk::new(settings, record.limits, volume, &mut records, ledger.clone())?;
        let backend = Backend::new(disk.clone(), listener, ledger.clone());
        let connection = KeptConnection::take(&mut records);
        let mirroring = Mirroring::new(&disk, &mut records, ledger.clone())?;
        let served = Served { disk, backend, record, ledger, mirroring, exit_image };
        Ok(Self { served, connection })
    }

    pub fn disk(&self) -> &Disk {
        &self.served.disk
    }

    /// Writes the records of format 1 again in today's.
    pub fn commit_migration(&self) -> Result<()> {
        let served = &self.served;
        served.write_record(served.record.limits)?;
        served.disk.rewrite_records()
    }

    /// Carries on where the last process stopped.
    pub fn serve(self, last: LastProcess) -> Result<Served> {
        let Self { served, connection } = self;
        let tidied = served.disk.volume.finish_takeover().and(served.exit_image.finish_takeover());
        if let Err(error) = tidied {
            log::warn!("{}: {error:#}", served.disk.name());
        }
        match connection {
            Some(connection) => served.backend.resume(connection, last)?,
            None => {
                served.disk.expect_return();
                served.backend.start(None)?;
            }
        }
        Ok(served)
    }
}

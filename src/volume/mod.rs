//! The disk: a table from offsets to device memory. It knows no virtio and no vendor API.

mod create;
mod image;
mod io;
mod layout;
mod relocate;
mod restore;
mod seal;
mod thin;

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};

use anyhow::{Context, Result, bail};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

pub use self::create::{Blueprint, Share};
pub use self::image::image_size;
pub use self::io::{Io, Progress, Range};
use self::layout::Layout;
pub use self::relocate::Rule;
use crate::device::Spec;
use crate::ledger::Ledger;
use crate::transfer::{Extent, Grace, OpenDevice, Pool, Rcu};

/// Is told the bytes done and the total, and returns false to cancel.
pub type Report<'a> = &'a (dyn Fn(u64, u64) -> bool + Sync);

/// Which device something is on.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Placement {
    pub device: Spec,
    /// Where it came from, if it is in RAM only for a while.
    pub parked_from: Option<Spec>,
}

impl From<Spec> for Placement {
    fn from(device: Spec) -> Self {
        Self { device, parked_from: None }
    }
}

struct Backing {
    placement: Placement,
    /// `None` once the contents are lost.
    extent: Option<Extent>,
    /// The contents are out of reach, but the parent holds memory that may still have them.
    recoverable: bool,
}

impl Backing {
    fn live(&self) -> Result<&Extent> {
        let lost = || format!("the data on {} is lost", self.placement.device);
        self.extent.as_ref().filter(|extent| extent.device.failure().is_none()).with_context(lost)
    }
}

/// The part of the disk that one allocation holds.
#[derive(Default)]
struct Piece {
    /// Empty on a thin disk while the piece is all zeros.
    backing: Rcu<Backing>,
    /// Writes are noted in `written`, while the piece is being moved.
    tracked: AtomicBool,
    /// A bit for each [`Layout::part_len`] bytes.
    written: AtomicU64,
    /// Writes wait, while the piece must not change.
    frozen: AtomicBool,
    /// A write is waiting.
    wanted: AtomicBool,
    /// Something was discarded, so it may be all zeros now.
    trimmed: AtomicBool,
}

#[derive(Serialize, Deserialize)]
struct PieceRecord {
    placement: Placement,
    detail: u64,
}

fn piece_key(index: usize) -> String {
    format!("piece/{index}")
}

#[derive(Serialize, Deserialize)]
struct VolumeRecord {
    columns: Vec<u64>,
    stripe_size: u64,
    piece_size: u64,
    /// On a thin disk, where each column's new pieces go, and then where they spill.
    targets: Vec<Placement>,
}

struct Target {
    placement: Placement,
    /// Kept open, so that a write never waits for a driver to start.
    slot: Option<Arc<OpenDevice>>,
}

/// How much of a disk is on one device.
pub struct Usage {
    pub device: Spec,
    /// `None` while the device is not open.
    pub open: Option<Arc<OpenDevice>>,
    pub bytes: u64,
    pub lost_bytes: u64,
}

pub struct Volume {
    layout: Layout,
    pieces: Box<[Piece]>,
    pub grace: Arc<Grace>,
    pool: Arc<Pool>,
    ledger: Ledger,
    thin: bool,
    /// Queue threads take this lock to grow a thin disk, so no holder may wait for them.
    targets: Mutex<Vec<Target>>,
    seals: Mutex<Vec<Extent>>,
    /// Held by whatever moves, frees, saves or wipes pieces.
    maintenance: Mutex<()>,
    /// Cancels moves and saves.
    interrupted: AtomicBool,
}

/// Holds off writes to a piece until dropped.
struct Frozen<'a>(&'a Piece);

impl<'a> Frozen<'a> {
    /// Writes that have begun go on until the next [`Grace::synchronize`] has returned.
    fn new(piece: &'a Piece) -> Self {
        piece.frozen.store(true, SeqCst);
        Self(piece)
    }
}

impl Drop for Frozen<'_> {
    fn drop(&mut self) {
        self.0.frozen.store(false, SeqCst);
        self.0.wanted.store(false, Relaxed);
    }
}

impl Volume {
    fn blank(record: VolumeRecord, pool: &Arc<Pool>, ledger: Ledger) -> Self {
        let layout = Layout::new(record.columns, record.stripe_size, record.piece_size);
        let target =
            |placement: Placement| Target { slot: pool.open(&placement.device).ok(), placement };
        Self {
            pieces: (0..layout.pieces()).map(|_| Piece::default()).collect(),
            layout,
            grace: Grace::new(),
            pool: pool.clone(),
            ledger,
            thin: !record.targets.is_empty(),
            targets: Mutex::new(record.targets.into_iter().map(target).collect()),
            seals: Mutex::default(),
            maintenance: Mutex::default(),
            interrupted: AtomicBool::new(false),
        }
    }

    fn record(&self, targets: &[Target]) -> Result<()> {
        let record = VolumeRecord {
            columns: self.layout.columns.clone(),
            stripe_size: self.layout.stripe_size,
            piece_size: self.layout.piece_size,
            targets: targets.iter().map(|target| target.placement.clone()).collect(),
        };
        self.ledger.put("volume", &record, None)
    }

    pub fn size(&self) -> u64 {
        self.layout.size
    }

    pub fn is_thin(&self) -> bool {
        self.thin
    }

    /// Writes down that `extent` holds piece `index`. From here on a crash leaves the piece there,
    /// so it must have the piece's contents, and go into the table before any further write.
    fn commit(
        &self,
        index: usize,
        mut extent: Extent,
        placement: Placement,
    ) -> Result<Arc<Backing>> {
        let mut record = || {
            let export = if self.ledger.is_kept() { extent.export()? } else { None };
            if export.is_some() {
                self.seal(&extent.device)?;
            }
            let detail = export.as_ref().map_or(0, |export| export.detail);
            let record = PieceRecord { placement: placement.clone(), detail };
            self.ledger.put(&piece_key(index), &record, export.as_ref().map(|it| it.fd.as_fd()))
        };
        record().inspect_err(|_| extent.scrub())?;
        Ok(Arc::new(Backing { placement, extent: Some(extent), recoverable: false }))
    }

    /// Changes a piece's entry and thaws it. The old memory is wiped once no job can be using it.
    fn switch(&self, piece: Frozen<'_>, backing: Option<Arc<Backing>>) {
        let old = piece.0.backing.replace(backing);
        drop(piece);
        for backing in self.grace.reclaim([old]) {
            backing.extent.iter().for_each(Extent::scrub);
        }
    }

    pub fn usage(&self) -> Vec<Usage> {
        let mut all: Vec<Usage> = Vec::new();
        let mut count = |device: &Spec, bytes: u64, lost: bool| {
            let at = all.iter().position(|usage| usage.device == *device).unwrap_or_else(|| {
                all.push(Usage {
                    device: device.clone(),
                    open: self.pool.find(device),
                    bytes: 0,
                    lost_bytes: 0,
                });
                all.len() - 1
            });
            *(if lost { &mut all[at].lost_bytes } else { &mut all[at].bytes }) += bytes;
        };
        for (index, piece) in self.pieces.iter().enumerate() {
            if let Some(backing) = piece.backing.snapshot() {
                count(
                    &backing.placement.device,
                    self.layout.piece_len(index) as u64,
                    backing.live().is_err(),
                );
            }
        }
        // A queue may hold this lock inside a driver that hangs, which must not hide the rest.
        for target in self
            .targets
            .try_lock_for(std::time::Duration::from_millis(100))
            .iter()
            .flat_map(|it| it.iter())
        {
            count(&target.placement.device, 0, false);
        }
        all
    }

    /// Cancels the moves and saves that are running or waiting.
    pub fn interrupt(&self) {
        self.interrupted.store(true, Relaxed);
        drop(self.maintenance.lock());
        self.interrupted.store(false, Relaxed);
    }

    fn go_on(&self, report: Report<'_>, done: u64, total: u64) -> Result<()> {
        if self.interrupted.load(Relaxed) || !report(done, total) {
            bail!("cancelled");
        }
        Ok(())
    }

    /// Makes the whole disk read as zeros, lost parts included. No queue may be running.
    pub fn wipe(&self) -> Result<()> {
        let _alone = self.maintenance.lock();
        self.forsake_lost_pieces()?;
        for (index, piece) in self.pieces.iter().enumerate() {
            let Some(backing) = piece.backing.snapshot() else { continue };
            if self.thin {
                drop(backing);
                self.free(index, Frozen::new(piece))?;
            } else if let Ok(extent) = backing.live() {
                Extent::zero(&extent.device, [extent])?;
            } else {
                let extent = self.allocate(&self.pool.open(&backing.placement.device)?, index)?;
                let fresh = self.commit(index, extent, backing.placement.clone())?;
                self.switch(Frozen::new(piece), Some(fresh));
            }
        }
        Ok(())
    }

    fn allocate(&self, slot: &Arc<OpenDevice>, index: usize) -> Result<Extent> {
        let extents = Extent::allocate(slot, &[self.layout.piece_len(index)]);
        extents
            .with_context(|| slot.spec.to_string())?
            .pop()
            .context("the device returned no memory")
    }

    /// Wipes and frees all memory. No queue may be running, now or later. Dropping a volume does
    /// not wipe it, since the next process may need it.
    pub fn release(&self) {
        self.interrupted.store(true, Relaxed);
        let _alone = self.maintenance.lock();
        self.targets.lock().clear();
        for piece in &self.pieces {
            self.switch(Frozen::new(piece), None);
        }
        self.seals.lock().clear();
    }
}

//! The seam between the two kinds of volume. Nothing above it knows which one a disk has.

use std::fs::File;
use std::sync::Arc;

use anyhow::Result;

use super::linear::{Blueprint, PlainVolume, Relocation, Report, Rule, Usage};
use super::paged::{CompressedVolume, Compression};
use super::range::Range;
use crate::image::Image;
use crate::records::{RecordStore, Records};
use crate::text::throttled_log::warn_throttled;
use crate::transfer::{Grace, Pool};

pub(super) enum Kind {
    Plain(Box<PlainVolume>),
    Compressed(CompressedVolume),
}

pub struct Volume {
    pub(super) kind: Kind,
    /// Tells when the queues have stopped using device memory, or a pin, that was taken away.
    pub grace: Arc<Grace>,
}

impl Kind {
    /// The device memory. It is moved and counted in the same way, whatever it holds.
    fn pieces(&self) -> &PlainVolume {
        match self {
            Self::Plain(plain) => plain,
            Self::Compressed(compressed) => compressed.pieces(),
        }
    }
}

impl Volume {
    fn new(kind: Kind) -> Self {
        Self { grace: kind.pieces().grace.clone(), kind }
    }

    pub fn create(
        blueprint: &Blueprint,
        pool: &Arc<Pool>,
        record_store: RecordStore,
    ) -> Result<Self> {
        Ok(Self::new(match blueprint.compress_with {
            Some(engine) => {
                Kind::Compressed(CompressedVolume::create(blueprint, engine, pool, record_store)?)
            }
            None => Kind::Plain(Box::new(PlainVolume::create(blueprint, pool, record_store)?)),
        }))
    }

    /// Changes none of the disk's records, so the binary that wrote them can still take over
    /// instead. Once that is ruled out, call [`Self::finish_takeover`], before any queue runs.
    pub fn restore(
        records: &mut Records,
        pool: &Arc<Pool>,
        record_store: RecordStore,
    ) -> Result<Self> {
        Ok(Self::new(if CompressedVolume::is_in(records) {
            Kind::Compressed(CompressedVolume::restore(records, pool, record_store)?)
        } else {
            Kind::Plain(Box::new(PlainVolume::restore(records, pool, record_store)?))
        }))
    }

    /// The disk serves on whatever this returns.
    pub fn finish_takeover(&self) -> Result<()> {
        self.kind.pieces().scrub_stale_copies();
        match &self.kind {
            Kind::Plain(plain) => plain.finish_takeover(),
            Kind::Compressed(compressed) => compressed.finish_takeover(),
        }
    }

    #[inline]
    pub fn size(&self) -> u64 {
        match &self.kind {
            Kind::Plain(plain) => plain.size(),
            Kind::Compressed(compressed) => compressed.size(),
        }
    }

    /// Whether memory is taken as it is needed, as it always is on a compressed disk.
    pub fn is_thin(&self) -> bool {
        self.kind.pieces().is_thin()
    }

    pub fn is_compressed(&self) -> bool {
        matches!(self.kind, Kind::Compressed(_))
    }

    pub fn compression(&self) -> Option<Compression> {
        match &self.kind {
            Kind::Plain(_) => None,
            Kind::Compressed(compressed) => Some(compressed.compression()),
        }
    }

    pub fn memory_limit(&self) -> Option<u64> {
        match &self.kind {
            Kind::Plain(plain) => plain.memory_limit(),
            Kind::Compressed(compressed) => compressed.memory_limit(),
        }
    }

    pub fn raise_memory_limit(&self, limit: u64) -> Result<()> {
        match &self.kind {
            Kind::Plain(plain) => plain.raise_memory_limit(limit),
            Kind::Compressed(compressed) => compressed.raise_memory_limit(limit),
        }
    }

    /// Whether a write could ever find no room. Only memory that is set aside counts.
    pub fn can_run_out(&self) -> bool {
        match &self.kind {
            Kind::Plain(plain) => plain.can_run_out(),
            Kind::Compressed(compressed) => !compressed.is_fully_reserved(),
        }
    }

    /// How many bytes at the start of `range` are known to be zeros without reading them.
    pub fn blank_len(&self, range: Range) -> u64 {
        match &self.kind {
            Kind::Plain(plain) => plain.blank_len(range),
            Kind::Compressed(compressed) => compressed.blank_len(range),
        }
    }

    /// One entry for each device that holds part of the disk, or that it would grow on.
    pub fn usage(&self) -> Vec<Usage> {
        self.kind.pieces().usage()
    }

    /// Fails unless the devices have room for applying `rule` to all `volumes`.
    pub fn check_relocation<'a>(
        volumes: impl IntoIterator<Item = &'a Self>,
        rule: Rule<'_>,
    ) -> Result<Relocation> {
        PlainVolume::check_relocation(volumes.into_iter().map(|it| it.kind.pieces()), rule)
    }

    /// Moves device memory as `rule` says, and returns the bytes moved.
    pub fn relocate(&self, rule: Rule<'_>, report: Report<'_>) -> Result<u64> {
        self.kind.pieces().relocate(rule, report)
    }

    /// Cancels the move or save that is running, and waits for its end.
    pub fn interrupt(&self) {
        self.kind.pieces().interrupt();
    }

    /// Frees what discards have emptied, which a compressed disk does by itself, and replaces files
    /// that are not encrypted. Call it regularly.
    pub fn reclaim(&self) -> Result<()> {
        if let Err(error) = self.kind.pieces().encrypt_old_files() {
            warn_throttled!("an earlier release's files cannot be encrypted yet: {error:#}");
        }
        match &self.kind {
            Kind::Plain(plain) => plain.reclaim(),
            Kind::Compressed(_) => Ok(()),
        }
    }

    /// Adds zeros to the disk's end. If that fails, the disk is as it was.
    pub fn resize(&self, size: u64) -> Result<()> {
        match &self.kind {
            Kind::Plain(plain) => plain.resize(size),
            Kind::Compressed(compressed) => compressed.resize(size),
        }
    }

    /// Fills a new disk. What the image does not cover stays blank.
    pub fn load(&self, image: Image) -> Result<()> {
        match &self.kind {
            Kind::Plain(plain) => plain.load(image),
            Kind::Compressed(compressed) => compressed.load(image),
        }
    }

    /// Runs `write`, which puts in what another disk has held. A compressed disk has a little more
    /// room for that than it gives a guest, so no guest may be writing meanwhile.
    pub fn refill<T>(&self, write: impl FnOnce() -> T) -> T {
        match &self.kind {
            Kind::Plain(_) => write(),
            Kind::Compressed(compressed) => compressed.refill(write),
        }
    }

    /// Frees at once what discards have emptied. False if that could give a write no more room.
    pub fn make_room(&self) -> Result<bool> {
        match &self.kind {
            Kind::Plain(plain) if plain.is_thin() => plain.reclaim_now().map(|()| true),
            Kind::Plain(_) | Kind::Compressed(_) => Ok(false),
        }
    }

    /// Writes the disk as it is at this moment to a new file, and returns its size.
    pub fn save_to(&self, file: &File, report: Report<'_>) -> Result<u64> {
        match &self.kind {
            Kind::Plain(plain) => plain.save_to(file, report),
            Kind::Compressed(compressed) => compressed.save_to(file, report),
        }
    }

    /// Makes sure that nothing which the disk held can ever be read again. No queue may be running.
    pub fn wipe(&self) -> Result<()> {
        match &self.kind {
            Kind::Plain(plain) => plain.wipe(),
            Kind::Compressed(compressed) => compressed.wipe(),
        }
    }

    /// Wipes and frees all memory. No queue may be running, now or later.
    pub fn release(&self) {
        match &self.kind {
            Kind::Plain(plain) => plain.release(),
            Kind::Compressed(compressed) => compressed.release(),
        }
    }
}

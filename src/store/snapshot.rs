//! A store's contents at one moment, for a save.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, bail, ensure};

use super::instance::{Layout, Store};
use super::linear::LinearStore;
use super::paged::{FrozenLeaf, LEAF_LEN, PagedStore};
use super::pieces::{ContentsLock, Frozen, WriteGate};
use super::request::{OnLongWait, Range};
use crate::device::Op;
use crate::text::size::Size;

impl Store {
    /// The disk as it is at this moment. It waits for a move or another snapshot to end, and lets
    /// later moves run.
    pub fn snapshot(&self) -> Result<Snapshot<'_>> {
        let pieces = self.pieces();
        let maintenance = pieces.maintain()?;
        let regions: BTreeMap<_, _> = match &self.layout {
            Layout::Linear(linear) => {
                let gates = (0..pieces.sections.piece_count()).map(|it| &pieces.piece(it).gate);
                let frozen = WriteGate::freeze_all(gates, &self.grace).into_iter().enumerate();
                let region = |(index, _frozen)| (index, Region::Piece { linear, _frozen });
                frozen.filter(|(index, _)| pieces.location(*index).is_some()).map(region).collect()
            }
            Layout::Backed(_) => bail!("the disk's data is in its backing file already: copy that"),
            Layout::Paged(paged, _) => {
                let leaves = paged.freeze(&maintenance)?.into_iter();
                leaves.map(|leaf| (leaf.number as usize, Region::Leaf(paged, leaf))).collect()
            }
        };
        let left = regions.iter().map(|(&number, region)| region.len(number)).sum();
        Ok(Snapshot { store: self, regions, left, _contents: maintenance.contents })
    }
}

/// A part of a store that may hold data. Writes to it wait until this is dropped.
enum Region<'a> {
    Piece { linear: &'a LinearStore, _frozen: Frozen<'a> },
    Leaf(&'a PagedStore, FrozenLeaf<'a>),
}

impl Region<'_> {
    fn len(&self, number: usize) -> u64 {
        match self {
            Self::Piece { linear, .. } => linear.pieces.piece_len(number),
            Self::Leaf(paged, _) => {
                paged.size().saturating_sub(number as u64 * LEAF_LEN).min(LEAF_LEN)
            }
        }
    }
}

/// A store's contents at one moment, which are read once, a region at a time. Guests' reads go on.
/// A write waits until its region has been read, and that region is taken next.
pub struct Snapshot<'a> {
    store: &'a Store,
    /// By the number of the piece or leaf. All else is zeros.
    regions: BTreeMap<usize, Region<'a>>,
    /// The bytes of `regions`.
    pub left: u64,
    _contents: ContentsLock<'a>,
}

impl Snapshot<'_> {
    /// Reads one region, and gives `sink` its bytes, in parts with their offsets on the disk. They
    /// are known to be intact only once this has succeeded.
    pub fn read_next(
        &mut self,
        buffer: &mut Vec<u8>,
        on_long_wait: OnLongWait<'_>,
        mut sink: impl FnMut(u64, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let (store, pieces) = (self.store, self.store.pieces());
        // What is read can be verified only in the memory that it was read from.
        let no_moves = pieces.lock_moves()?;
        let wanted = match &store.layout {
            Layout::Linear(linear) => linear.wanted.load(Relaxed),
            Layout::Paged(paged, _) => paged.shared.table.wanted.load(Relaxed),
            Layout::Backed(_) => 0,
        };
        let next = self.regions.remove_entry(&wanted).or_else(|| self.regions.pop_first());
        let (number, region) = next.context("the snapshot has been read")?;
        let len = region.len(number);
        self.left -= len;
        let (ranges, origins) = match &region {
            Region::Piece { linear, .. } => {
                (linear.ranges_of(number, LEAF_LEN)?, pieces.origins([number].into_iter()))
            }
            Region::Leaf(paged, leaf) => {
                (vec![Range { offset: number as u64 * LEAF_LEN, len }], paged.origins(leaf))
            }
        };
        let mut region = Some((region, no_moves));
        for (position, &range) in ranges.iter().enumerate() {
            buffer.resize(range.len as usize, 0);
            let is_last = position + 1 == ranges.len();
            let is_intact = store.transfer([(Op::Read, range, &mut buffer[..])], on_long_wait)?
                && (!is_last || pieces.verify(&origins, store.layout.engine()).is_ok());
            if !is_intact
                && matches!(store.layout, Layout::Linear(_))
                && let Some(location) = pieces.location(number)
            {
                // This error names the device.
                location.live()?;
            }
            let Range { offset, len } = range;
            ensure!(is_intact, "some of the {} at byte {offset} are lost or damaged", Size(len));
            // Writes and moves need not wait for the last part to be stored.
            region.take_if(|_| is_last);
            sink(offset, buffer)?;
        }
        Ok(())
    }
}

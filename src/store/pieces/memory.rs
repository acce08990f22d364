//! The memory behind one piece, or what is known of it once it has gone.
//!
//! A GPU's reset can blank some allocations and spare others, and the driver need not say which.
//! So each allocation on a GPU holds a random reset marker of its own, and its contents are trusted
//! only while that marker reads back.
//!
//! Drivers round an allocation up by as much as 2 MiB, so making it a little longer for the marker
//! would waste 6 to 50% of the card. Instead the marker takes the place of the piece's last 4 KiB,
//! the *displaced page*. All of a disk's displaced pages are in one memory file, which the parent
//! holds and no reset can touch. For a disk of up to 8 GiB that is at most 1 MiB.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, bail};
use parking_lot::Mutex;
use vm_memory::VolatileSlice;

use super::descriptors::PersistedDescriptor;
use super::records::{DISPLACED_PAGES, Evidence, Marker, PieceRecord, Placement};
use crate::device::{Engine, ExportedMemory};
use crate::records::RecordStore;
use crate::store::request::is_zero;
use crate::sys::mapping::Mapping;
use crate::sys::memory_file;
use crate::transfer::{Allocation, OpenDevice};

/// The largest block size, so that no block is divided between a device and the host.
pub const DISPLACED_LEN: usize = 4096;
/// How much of a piece is read at a time, to see whether it is blank.
const LONGEST_LOOK: usize = 1 << 20;

/// Where a piece is, and the memory that it has there.
pub struct Location {
    pub placement: Placement,
    /// `None` if the piece is lost.
    pub memory: Option<PieceMemory>,
    /// Counts the descriptor that the parent holds for this piece, if it holds one.
    pub descriptor: Option<PersistedDescriptor>,
}

impl Location {
    /// The memory, unless it has gone or its device has failed.
    pub fn live(&self) -> Result<&PieceMemory> {
        match &self.memory {
            Some(memory) if memory.device().failure().is_none() => Ok(memory),
            _ => bail!("the data on {} is lost", self.placement.device),
        }
    }

    pub fn has_displaced_page(&self) -> bool {
        self.memory.as_ref().is_some_and(|memory| memory.displaced.get().is_some())
    }

    /// This process could not take the memory over. The parent holds it for the next one to try.
    pub fn is_out_of_reach(&self) -> bool {
        self.memory.is_none() && self.descriptor.is_some()
    }
}

/// A piece's bytes. Only on a GPU does it have a marker and a displaced page. An upgrade adds both
/// to memory that is in use.
pub struct PieceMemory {
    pub allocation: Allocation,
    /// Once this is set, the piece's last bytes are here and not in `allocation`.
    pub displaced: OnceLock<DisplacedPage>,
    pub marker: OnceLock<Marker>,
    /// A copy of the memory's descriptor, with which an upgrade will record the piece again.
    pub spare_export: Mutex<Option<ExportedMemory>>,
}

impl PieceMemory {
    pub fn new(allocation: Allocation) -> Self {
        let (displaced, marker, spare_export) = Default::default();
        Self { allocation, displaced, marker, spare_export }
    }

    pub fn device(&self) -> &Arc<OpenDevice> {
        &self.allocation.device
    }

    /// How many of the piece's bytes are in the allocation. The marker lies right after them.
    pub fn len_on_device(&self) -> usize {
        self.displaced.get().map_or(self.allocation.len, |page| page.start)
    }

    pub fn record(&self, placement: &Placement) -> PieceRecord {
        let evidence = match (self.displaced.get(), self.marker.get()) {
            (None, _) => Evidence::None,
            (Some(_), None) => Evidence::PageDisplaced,
            (Some(_), Some(marker)) => Evidence::Marker(*marker),
        };
        let vram_losses = self.device().vram_losses;
        PieceRecord { placement: placement.clone(), evidence, vram_losses }
    }

    /// Divides `buffer`, which stands for the bytes at `offset`, where the displaced page starts.
    fn divide<'b>(&self, offset: usize, buffer: &'b mut [u8]) -> (&'b mut [u8], &'b mut [u8]) {
        buffer.split_at_mut(self.len_on_device().saturating_sub(offset).min(buffer.len()))
    }

    pub fn read(&self, offset: usize, buffer: &mut [u8]) -> Result<()> {
        let (on_device, rest) = self.divide(offset, buffer);
        self.allocation.read(offset, on_device)?;
        if let Some(page) = self.displaced.get().filter(|_| !rest.is_empty()) {
            page.bytes(offset + on_device.len(), rest.len())?.copy_to(rest);
        }
        Ok(())
    }

    pub fn write(&self, offset: usize, buffer: &mut [u8]) -> Result<()> {
        let (on_device, rest) = self.divide(offset, buffer);
        self.allocation.write(offset, on_device)?;
        if let Some(page) = self.displaced.get().filter(|_| !rest.is_empty()) {
            page.bytes(offset + on_device.len(), rest.len())?.copy_from(rest);
        }
        Ok(())
    }

    /// The length of a run of zeros at the start. It is the piece's length only if all is zeros.
    pub fn leading_zeros(&self) -> Result<usize> {
        // Most pieces hold data from their first page on, so the first look is a short one.
        let (mut buffer, mut offset) = (vec![0; DISPLACED_LEN], 0);
        while offset < self.allocation.len {
            buffer.truncate(self.allocation.len - offset);
            self.read(offset, &mut buffer)?;
            if !is_zero(&buffer) {
                break;
            }
            offset += buffer.len();
            buffer.resize(offset.min(LONGEST_LOOK), 0);
        }
        Ok(offset)
    }

    /// Blanks the piece, and leaves the marker.
    pub fn zero(&self) -> Result<()> {
        self.allocation.zero_front(self.len_on_device())?;
        if let Some(page) = self.displaced.get() {
            page.bytes(page.start, page.len)?.copy_from(&[0u8; DISPLACED_LEN]);
        }
        Ok(())
    }

    /// Writes a new marker where the displaced page was. Nothing may be using those bytes any more.
    pub fn write_marker(&self) -> Result<Marker> {
        let marker = fastrand::u128(1..).to_le_bytes();
        let mut block = marker.to_vec();
        block.resize(self.allocation.len - self.len_on_device(), 0);
        self.allocation.write(self.len_on_device(), &mut block)?;
        Ok(marker)
    }

    /// Takes note of the marker that the memory holds.
    pub fn set_marker(&self, marker: Marker) {
        self.marker.get_or_init(|| marker);
        self.allocation.note_marker(self.len_on_device(), marker);
    }

    /// Confirms that earlier reads gave real data. If the marker has gone, it takes the device out
    /// of use.
    pub fn check_marker(&self) -> Result<()> {
        let Some(marker) = self.marker.get() else { return Ok(()) };
        Ok(self.allocation.expect(self.len_on_device(), marker)?)
    }

    /// Whether each marker reads back, with one submission. All must have one, on the same device.
    pub fn are_intact(memories: &[&Self], engine: Engine) -> Result<Vec<bool>> {
        let Some(first) = memories.first() else { return Ok(Vec::new()) };
        let places: Vec<_> =
            memories.iter().map(|it| (&it.allocation, it.len_on_device())).collect();
        let found: Vec<Marker> = Allocation::read_each(first.device(), &places, engine)?;
        Ok(memories.iter().zip(&found).map(|(it, found)| it.marker.get() == Some(found)).collect())
    }
}

/// The old and the new memory of a piece that is being moved share one displaced page.
pub struct DisplacedPage {
    /// Where it starts in its piece.
    pub start: usize,
    pub len: usize,
    mapping: Arc<Mapping>,
    index: usize,
}

impl DisplacedPage {
    /// The `len` bytes at `offset` of the piece, which must lie in this page.
    pub fn bytes(&self, offset: usize, len: usize) -> Result<VolatileSlice<'_>> {
        let page = self.mapping.bytes().subslice(self.index * DISPLACED_LEN, self.len)?;
        Ok(page.subslice(offset.wrapping_sub(self.start), len)?)
    }
}

/// A sparse file with room for each piece's displaced page, in their order, and its newest mapping.
/// A disk that has never been on a GPU has none.
#[derive(Default)]
pub struct DisplacedPages(Mutex<Option<(File, Arc<Mapping>)>>);

impl DisplacedPages {
    /// Maps all of `file`, with room for piece `index`. The room starts at 256 pages, and doubles.
    fn map(file: &File, index: usize) -> Result<Arc<Mapping>> {
        let room = (index + 1).next_power_of_two().max(256);
        let len = memory_file::lengthen(file, (room * DISPLACED_LEN) as u64)?;
        Ok(Arc::new(Mapping::shared(file, 0, len as usize)?))
    }

    /// Takes over the file that an earlier process made.
    pub fn adopt(&self, fd: OwnedFd) -> Result<()> {
        let file = File::from(fd);
        let mapping = Self::map(&file, 0)?;
        *self.0.lock() = Some((file, mapping));
        Ok(())
    }

    /// The page that has been allocated for piece `index`.
    pub fn get(&self, index: usize, piece_len: usize) -> Result<DisplacedPage> {
        let mapping = self.0.lock().as_ref().map(|(_, mapping)| mapping.clone());
        let mapping = mapping.context("the record of the displaced pages is missing")?;
        let len = piece_len.min(DISPLACED_LEN);
        Ok(DisplacedPage { start: piece_len - len, len, mapping, index })
    }

    /// Makes sure that the page of piece `index` has memory. It keeps whatever it held.
    pub fn allocate(&self, index: usize, record_store: &RecordStore) -> Result<()> {
        let mut current = self.0.lock();
        let (file, mapping) = match &mut *current {
            Some(existing) => existing,
            none => {
                let file = memory_file::create("vram-tails", 0)?;
                let mapping = Self::map(&file, index)?;
                record_store.put(DISPLACED_PAGES, &(), Some(file.as_fd()))?;
                none.insert((file, mapping))
            }
        };
        let offset = index * DISPLACED_LEN;
        if offset >= mapping.len() {
            *mapping = Self::map(file, index)?;
        }
        memory_file::allocate(file, offset as u64, DISPLACED_LEN as u64)
            .context("out of host memory")
    }

    /// Blanks a page that nothing writes to any more, and gives its memory back.
    pub fn discard(&self, index: usize) {
        if let Some((file, _)) = &*self.0.lock() {
            let len = DISPLACED_LEN as u64;
            let _ = memory_file::punch_hole(file, index as u64 * len, len);
        }
    }
}

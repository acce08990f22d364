//! Whether a transfer goes through a pin or through the staging buffer.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::data::Data;
use super::grace::Reader;
use super::open_device::OpenDevice;
use super::pin::{Stamp, WINDOW};
use super::pinner::Pinner;
use super::region::{FileId, Region};
use crate::device::{ALIGNMENT, Place};

/// Transfers are cut only between sectors, because the rest of one that has to wait may go to
/// another device after a move, and a sector must reach host memory whole.
const SECTOR: usize = 512;
/// Under light load a shorter transfer gains nothing from a pin, while making one holds up the
/// driver, and with it the next requests. So such a transfer does not ask for one.
const WORTH_A_PIN_ALONE: usize = 32 << 10;

/// What a queue has learned since it last looked for requests. It is needed to start a transfer,
/// and belongs to whatever does the looking, so no request is started on older knowledge.
#[derive(Default)]
pub struct Batch {
    /// The stamps of guest memory that were read after these requests were seen.
    stamps: Vec<(FileId, Option<Stamp>)>,
    requests: usize,
}

impl Batch {
    /// It allocates nothing for memory that lies in one file.
    pub fn with_room() -> Self {
        Self { stamps: Vec::with_capacity(1), requests: 0 }
    }

    /// Forgets what was learned before these requests were seen.
    #[inline]
    pub fn renew(&mut self, requests: usize) {
        self.stamps.clear();
        self.requests = requests;
    }

    /// Whether the load is so light that latency matters more than throughput.
    #[inline]
    pub fn is_sparse(&self) -> bool {
        self.requests <= 4
    }

    #[inline]
    fn stamp(&mut self, region: &Region) -> Option<Stamp> {
        if let Some((_, stamp)) = self.stamps.iter().find(|(id, _)| *id == region.id) {
            return *stamp;
        }
        self.stamps.push_mut((region.id, region.stamp())).1
    }
}

/// The way for the first bytes of a transfer, and how many take it.
pub enum Route {
    Pinned(Place, usize),
    Staged(usize),
}

/// One queue's view of the pins, for one device.
pub struct Router<'a> {
    pub pinner: &'a Pinner,
    pub reader: &'a Reader,
    pub device: &'a Arc<OpenDevice>,
    /// The queue has many jobs running, however few requests it has just found.
    pub busy: bool,
}

impl Router<'_> {
    /// The route for the first of the next `len` bytes of `data`.
    #[inline(always)]
    pub fn choose(&self, batch: &mut Batch, data: &Data<'_>, len: usize) -> Route {
        let (Some(shortest), Some(front)) = (self.device.traits.pin_from, data.front()) else {
            return Route::Staged(len);
        };
        let address = front.as_ptr() as usize;
        let run = whole_sectors(front.len().min(len));
        // A shorter segment is staged together with its neighbours.
        let fits = run >= shortest.max(SECTOR) && address.is_multiple_of(ALIGNMENT);
        let Some(region) = front.region.filter(|_| fits) else { return Route::Staged(len) };
        let offset = address - region.mapping.as_ptr() as usize;
        let index = offset / WINDOW;
        let run = whole_sectors(run.min(WINDOW - offset % WINDOW));
        if run == 0 {
            return Route::Staged(SECTOR);
        }

        if let Some(pin) = region.windows.get(index).pin(self.reader, self.device)
            && pin.range.start <= offset
            && offset + SECTOR <= pin.range.end
        {
            let within = offset - pin.range.start;
            let run = whole_sectors(run.min(pin.range.end - offset));
            // The pin is wanted even if this transfer cannot use it. Storing only a change keeps
            // the cache line shared between queues.
            if !pin.used.load(Relaxed) {
                pin.used.store(true, Relaxed);
            }
            let stamp = batch.stamp(region);
            if !pin.canary.was_verified_at(stamp) {
                region.windows.set_restless(true);
            }
            if pin.canary.vouches_for(within, run, stamp) {
                return Route::Pinned(pin.place.at(within), run);
            }
        } else if self.busy || !batch.is_sparse() || len >= WORTH_A_PIN_ALONE {
            self.pinner.note_staged(region, index, self.device, run);
        }
        Route::Staged(run)
    }
}

#[inline]
fn whole_sectors(len: usize) -> usize {
    len / SECTOR * SECTOR
}

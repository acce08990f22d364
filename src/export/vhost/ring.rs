//! A split virtqueue (virtio 1.2, section 2.7), read and written a batch at a time.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ring::{VRING_AVAIL_F_NO_INTERRUPT, VRING_USED_F_NO_NOTIFY};
use vm_memory::{Bytes, VolatileSlice};

use super::chain::Table;
use crate::transfer::{Batch, GuestMemory};

const FLAGS: usize = 0;
const INDEX: usize = 2;
const ENTRIES: usize = 4;
/// It is set in the `id` of a used entry that holds a nonce. No descriptor has so high an index.
const NONCE_BIT: u32 = 1 << 31;

/// A ring as the front end describes it. The addresses are its own, not the guest's.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct RingSpec {
    /// A power of two.
    pub size: u16,
    pub descriptors: u64,
    pub available: u64,
    pub used: u64,
    pub event_index: bool,
}

pub struct Ring<'m> {
    pub table: Table<'m>,
    /// It is renewed by the only call that shows new requests, [`Self::refresh`].
    pub batch: Batch,
    available: VolatileSlice<'m>,
    used: VolatileSlice<'m>,
    size: u16,
    event_index: bool,
    /// The available index when it was last read.
    seen: u16,
    next_available: u16,
    next_used: u16,
    published: u16,
}

// `Ring::new` has checked bounds and alignment, so these cannot fail.
#[inline]
fn load(slice: &VolatileSlice<'_>, offset: usize) -> u16 {
    u16::from_le(slice.load(offset, Acquire).unwrap_or(0))
}

#[inline]
fn store(slice: &VolatileSlice<'_>, offset: usize, value: u16) {
    let _ = slice.store(value.to_le(), offset, Release);
}

impl<'m> Ring<'m> {
    /// `None` unless all three parts are in guest memory. It resumes at the used index, whatever
    /// base the front end sent: some send the available index, which would skip requests.
    pub fn new(memory: &'m GuestMemory, spec: RingSpec) -> Option<Self> {
        if !spec.size.is_power_of_two() {
            return None;
        }
        let size = usize::from(spec.size);
        let part = |address, len, alignment| {
            let segment = memory.whole(memory.guest_address_of(address)?, len)?;
            (segment.as_ptr() as usize).is_multiple_of(alignment).then_some(segment.bytes)
        };
        let event = if spec.event_index { 2 } else { 0 };
        let used = part(spec.used, ENTRIES + 8 * size + event, 4)?;
        let start = load(&used, INDEX);
        Some(Self {
            table: Table(part(spec.descriptors, 16 * size, 16)?),
            batch: Batch::default(),
            available: part(spec.available, ENTRIES + 2 * size + event, 2)?,
            used,
            size: spec.size,
            event_index: spec.event_index,
            seen: start,
            next_available: start,
            next_used: start,
            published: start,
        })
    }

    /// Where in the used ring we write its index and its entries.
    pub fn completions_at(&self) -> Range<usize> {
        INDEX..ENTRIES + 8 * usize::from(self.size)
    }

    /// Where in the used ring [`Self::want_kicks`] writes.
    pub fn kick_wish_at(&self) -> Range<usize> {
        let start = if self.event_index { self.completions_at().end } else { FLAGS };
        start..start + 2
    }

    /// A copy of the used index and all entries. The index alone may have wrapped to 0.
    pub fn completions(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.completions_at().len()];
        let _ = self.used.read_slice(&mut bytes, INDEX);
        bytes
    }

    #[inline]
    fn used_entry_at(&self, index: u16) -> usize {
        ENTRIES + 8 * usize::from(index & (self.size - 1))
    }

    fn used_id(&self, index: u16) -> u32 {
        u32::from_le(self.used.load(self.used_entry_at(index), Relaxed).unwrap_or(0))
    }

    /// Whether the next used entry holds a nonce. The next completion overwrites it.
    pub fn has_nonce(&self) -> bool {
        self.used_id(self.published) & NONCE_BIT != 0
    }

    /// Whether the guest has offered requests that are not completed.
    pub fn has_open_requests(&self) -> bool {
        load(&self.available, INDEX) != self.published
    }

    /// Whether the guest is certain to have read the completion that the next used entry held.
    ///
    /// It has, unless every descriptor is the head of a completion that it has yet to read. Then it
    /// can have no other request open, all heads differ, and each request is one indirect descriptor.
    pub fn is_next_used_free(&self) -> bool {
        let mut is_seen = vec![false; self.size.into()];
        let mut is_a_new_head = |index| match is_seen.get_mut(self.used_id(index) as usize) {
            Some(is_seen) => !std::mem::replace(is_seen, true),
            None => false,
        };
        self.has_open_requests()
            || !(0..self.size).all(|index| is_a_new_head(index) && self.table.is_indirect(index))
    }

    /// Puts a random number in the next used entry, which must be free. A driver reads only the
    /// entries before the used index, so the number goes wherever the guest's memory goes, unseen.
    pub fn set_nonce(&self, nonce: u64) {
        let offset = self.used_entry_at(self.published);
        let _ = self.used.store(nonce as u32, offset + 4, Relaxed);
        let _ = self.used.store(((nonce >> 32) as u32 | NONCE_BIT).to_le(), offset, Release);
    }

    /// Whether the guest has ever offered a request here, short of its index wrapping to 0.
    pub fn has_had_requests(&self) -> bool {
        load(&self.available, INDEX) != 0
    }

    pub fn position(&self) -> u16 {
        self.published
    }

    /// How many requests were waiting at the last [`Self::refresh`].
    #[inline]
    pub fn pending(&self) -> usize {
        self.seen.wrapping_sub(self.next_available).into()
    }

    /// Looks for new requests.
    #[inline]
    pub fn refresh(&mut self) -> Result<usize, &'static str> {
        let seen = load(&self.available, INDEX);
        let outstanding = seen.wrapping_sub(self.published);
        if outstanding > self.size || outstanding < self.next_available.wrapping_sub(self.published)
        {
            return Err("its available index is corrupt");
        }
        self.seen = seen;
        if self.pending() > 0 {
            self.batch.renew(self.pending());
        }
        Ok(self.pending())
    }

    /// Whether [`Self::refresh`] would find anything new.
    #[inline]
    pub fn has_changed(&self) -> bool {
        load(&self.available, INDEX) != self.seen
    }

    /// The head of the pending request that is `ahead` places from the next.
    #[inline]
    pub fn head(&self, ahead: usize) -> u16 {
        let slot = self.next_available.wrapping_add(ahead as u16) & (self.size - 1);
        load(&self.available, ENTRIES + 2 * usize::from(slot))
    }

    #[inline]
    pub fn advance(&mut self) {
        self.next_available = self.next_available.wrapping_add(1);
    }

    #[inline]
    pub fn add_used(&mut self, head: u16, written: u32) {
        let offset = self.used_entry_at(self.next_used);
        let _ = self.used.store(u32::from(head).to_le(), offset, Relaxed);
        let _ = self.used.store(written.to_le(), offset + 4, Relaxed);
        self.next_used = self.next_used.wrapping_add(1);
    }

    /// Shows the guest what was added, and says whether it wants an interrupt for that.
    #[inline]
    pub fn publish(&mut self) -> bool {
        let old = self.published;
        let new = self.next_used;
        self.published = new;
        store(&self.used, INDEX, new);
        fence(SeqCst);
        if self.event_index {
            let event = load(&self.available, ENTRIES + 2 * usize::from(self.size));
            new.wrapping_sub(event).wrapping_sub(1) < new.wrapping_sub(old)
        } else {
            u32::from(load(&self.available, FLAGS)) & VRING_AVAIL_F_NO_INTERRUPT == 0
        }
    }

    /// Asks the guest to kick, or not to. After asking, look for requests once more.
    pub fn want_kicks(&mut self, wanted: bool) {
        if !self.event_index {
            store(&self.used, FLAGS, if wanted { 0 } else { VRING_USED_F_NO_NOTIFY as u16 });
        } else if wanted {
            // The guest kicks only when its index passes this value. So turning kicks off needs no
            // store: the old value is behind the guest's index, and stays there until that wraps.
            store(&self.used, ENTRIES + 8 * usize::from(self.size), self.next_available);
        }
        fence(SeqCst);
    }
}

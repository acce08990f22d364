//! A split virtqueue (virtio 1.2, section 2.7), read and written a batch at a time: the descriptor
//! table, the available ring and the used ring in guest memory, and the walk of a descriptor chain.
//!
//! The guest can change all of it at any moment, so each descriptor is read once and then checked.

use std::mem::replace;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ring::{VRING_AVAIL_F_NO_INTERRUPT, VRING_USED_F_NO_NOTIFY};
use virtio_queue::desc::split::Descriptor;
use vm_memory::{Bytes, VolatileMemory, VolatileSlice};

use crate::export::blk::{Chain, Defect};
use crate::sys::cache::prefetch;
use crate::transfer::{Batch, GuestMemory};

// The offsets of the fields of both rings.
const FLAGS: usize = 0;
const INDEX: usize = 2;
const ENTRIES: usize = 4;
/// Is set in the `id` of a used entry that holds a nonce. No descriptor has so high an index.
const NONCE_BIT: u32 = 1 << 31;
/// Windows sends indirect chains far longer than `seg_max`.
const MAX_DESCRIPTORS: usize = 2048;
const DESCRIPTOR: usize = size_of::<Descriptor>();

/// Where a virtqueue is. The addresses are the front end's own, not the guest's.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct RingLayout {
    /// A power of two.
    pub size: u16,
    pub descriptors: u64,
    pub available: u64,
    pub used: u64,
    pub event_index: bool,
}

pub struct Virtqueue<'m> {
    pub table: DescriptorTable<'m>,
    /// The batch is renewed by the only call that shows new requests, [`Self::refresh`].
    pub batch: Batch,
    available: VolatileSlice<'m>,
    used: VolatileSlice<'m>,
    size: u16,
    event_index: bool,
    /// The available index when it was last read.
    seen: u16,
    next_available: u16,
    next_used: u16,
    /// The used index as the guest sees it.
    published: u16,
}

// `Virtqueue::new` has checked bounds and alignment, so these cannot fail.
#[inline]
fn load(slice: &VolatileSlice<'_>, offset: usize) -> u16 {
    u16::from_le(slice.load(offset, Acquire).unwrap_or(0))
}

#[inline]
fn store(slice: &VolatileSlice<'_>, offset: usize, value: u16) {
    let _ = slice.store(value.to_le(), offset, Release);
}

impl<'m> Virtqueue<'m> {
    /// `None` unless all three parts are in guest memory. It resumes at the used index, whatever
    /// base the front end sent: some send the available index, which would skip requests.
    pub fn new(memory: &'m GuestMemory, layout: RingLayout) -> Option<Self> {
        if !layout.size.is_power_of_two() {
            return None;
        }
        let size = usize::from(layout.size);
        let part = |address, len, alignment| {
            let segment = memory.whole(memory.guest_address_of(address)?, len)?;
            (segment.as_ptr() as usize).is_multiple_of(alignment).then_some(segment.bytes)
        };
        let event = if layout.event_index { 2 } else { 0 };
        let used = part(layout.used, ENTRIES + 8 * size + event, 4)?;
        let start = load(&used, INDEX);
        Some(Self {
            table: DescriptorTable(part(layout.descriptors, 16 * size, 16)?),
            batch: Batch::default(),
            available: part(layout.available, ENTRIES + 2 * size + event, 2)?,
            used,
            size: layout.size,
            event_index: layout.event_index,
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

    /// Where in the used ring [`Self::want_kicks`] writes: `avail_event`, or the flags.
    pub fn kick_suppression_at(&self) -> Range<usize> {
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

    pub fn used_id(&self, index: u16) -> u32 {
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
    /// It has, unless every descriptor is the head of a completion that it has yet to read. Then
    /// no other request is open, all heads differ, and each request is one indirect descriptor.
    pub fn is_next_used_free(&self) -> bool {
        let mut is_seen = vec![false; self.size.into()];
        let mut is_new = |head| is_seen.get_mut(head).is_some_and(|it| !replace(it, true));
        let is_indirect = |at| self.table.get(at).is_some_and(|it| it.refers_to_indirect_table());
        self.has_open_requests()
            || !(0..self.size).all(|at| is_new(self.used_id(at) as usize) && is_indirect(at))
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

    pub fn size(&self) -> u16 {
        self.size
    }

    /// Whether nothing has ever been completed here.
    pub fn is_unused(&self) -> bool {
        self.completions().iter().all(|&byte| byte == 0)
    }

    pub fn used_index(&self) -> u16 {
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
        let open = seen.wrapping_sub(self.published);
        if open > self.size || open < self.next_available.wrapping_sub(self.published) {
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
        let new = self.next_used;
        let old = replace(&mut self.published, new);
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

/// A descriptor table: the virtqueue's own, or an indirect one.
#[derive(Clone, Copy)]
pub struct DescriptorTable<'m>(VolatileSlice<'m>);

impl DescriptorTable<'_> {
    #[inline]
    fn get(&self, index: u16) -> Option<Descriptor> {
        Some(self.0.get_ref(usize::from(index) * DESCRIPTOR).ok()?.load())
    }

    /// The first of three steps that get a request's cache lines moving before it is walked.
    #[inline]
    pub fn prefetch_head(&self, head: u16) {
        prefetch(self.0.ptr_guard().as_ptr().wrapping_add(usize::from(head) * DESCRIPTOR));
    }

    /// The second step. What it reads is only a hint.
    #[inline]
    pub fn prefetch_rest(&self, memory: &GuestMemory, head: u16) {
        let Some(first) = self.get(head) else { return };
        if let Some(buffer) = memory.segment(first.addr().0, 1) {
            prefetch(buffer.as_ptr());
        }
        if first.has_next() {
            self.prefetch_head(first.next());
            self.prefetch_head(first.next().wrapping_add(1));
        }
    }

    /// The third step, for the data that follows the header. What it reads is only a hint.
    #[inline]
    pub fn prefetch_pin(&self, memory: &GuestMemory, head: u16) {
        let Some(first) = self.get(head) else { return };
        let data = if first.refers_to_indirect_table() {
            memory
                .whole(first.addr().0, 2 * DESCRIPTOR)
                .and_then(|it| DescriptorTable(it.bytes).get(1))
        } else {
            self.get(first.next())
        };
        if let Some(buffer) = data.and_then(|data| memory.segment(data.addr().0, 1)) {
            buffer.prefetch_pin();
        }
    }
}

/// The outcome of a walk that found where the status goes.
pub struct Walked<'m> {
    pub status: VolatileSlice<'m>,
    pub status_address: u64,
    pub defect: Option<Defect>,
}

/// Why a chain cannot even be failed, which stops its virtqueue.
pub enum Broken {
    Unmapped,
    Because(&'static str),
}

/// Fills `chain` with the buffers that start at `head` (section 2.7.5), and shows the guest address
/// and the length of each writable one to `note_writable`.
#[inline(always)]
pub fn walk<'m>(
    memory: &'m GuestMemory,
    mut table: DescriptorTable<'m>,
    head: u16,
    chain: &mut Chain<'m>,
    mut note_writable: impl FnMut(u64, usize),
) -> Result<Walked<'m>, Broken> {
    use Broken::{Because, Unmapped};
    chain.readable.clear();
    chain.writable.clear();
    let (mut index, mut indirect) = (head, false);
    // More steps in one table than it has entries can only be a loop.
    let mut steps = 0;
    let (mut count, mut writing, mut defect) = (0, false, None);
    // The address of the last byte so far, which at the end is the status.
    let mut last = None;
    loop {
        let descriptor = table.get(index).ok_or(Because("a descriptor index is out of range"))?;
        steps += 1;
        if steps > (table.0.len() / DESCRIPTOR).min(1 << 16) {
            return Err(Because("a descriptor chain loops"));
        }
        let (address, len) = (descriptor.addr().0, descriptor.len() as usize);
        if descriptor.refers_to_indirect_table() {
            if indirect || descriptor.has_next() || !len.is_multiple_of(DESCRIPTOR) {
                return Err(Because("an indirect descriptor is malformed"));
            }
            table = DescriptorTable(memory.whole(address, len).ok_or(Unmapped)?.bytes);
            (index, indirect, steps) = (0, true, 0);
            continue;
        }
        count += 1;
        if len > 0 {
            if count > MAX_DESCRIPTORS {
                defect = Some(Defect::Malformed("it has more than 2048 descriptors"));
            } else if writing && !descriptor.is_write_only() {
                defect = Some(Defect::Malformed("a readable buffer follows a writable one"));
            }
            writing = descriptor.is_write_only();
            last = address.checked_add(len as u64 - 1);
            let data = if writing { &mut chain.writable } else { &mut chain.readable };
            // A buffer may span regions that touch.
            let mut done = 0;
            while done < len && defect.is_none() {
                match last.and_then(|_| memory.segment(address + done as u64, len - done)) {
                    Some(segment) => {
                        count += usize::from(done > 0);
                        done += segment.len();
                        data.push(segment);
                    }
                    None => defect = Some(Defect::Unmapped),
                }
            }
            if writing && defect.is_none() {
                note_writable(address, len);
            }
        }
        if !descriptor.has_next() {
            break;
        }
        index = descriptor.next();
    }
    if !writing {
        return Err(Because("a request has no status byte"));
    }
    let status_address = last.ok_or(Unmapped)?;
    let status = memory.whole(status_address, 1).ok_or(Unmapped)?;
    chain.writable.drop_last_byte();
    Ok(Walked { status: status.bytes, status_address, defect })
}

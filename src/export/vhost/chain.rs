//! Walking a descriptor chain (section 2.7.5). Each descriptor is read once.

use virtio_queue::desc::split::Descriptor;
use vm_memory::{VolatileMemory, VolatileSlice};

use crate::export::blk::{Chain, Defect};
use crate::sys::cache::prefetch;
use crate::transfer::GuestMemory;

/// Windows sends indirect chains far longer than `seg_max`.
const MAX_DESCRIPTORS: usize = 2048;
const DESCRIPTOR: usize = size_of::<Descriptor>();

#[derive(Clone, Copy)]
pub struct Table<'m>(pub VolatileSlice<'m>);

impl Table<'_> {
    #[inline]
    fn get(&self, index: u16) -> Option<Descriptor> {
        Some(self.0.get_ref(usize::from(index) * DESCRIPTOR).ok()?.load())
    }

    pub fn is_indirect(&self, index: u16) -> bool {
        self.get(index).is_some_and(|descriptor| descriptor.refers_to_indirect_table())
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
            memory.whole(first.addr().0, 2 * DESCRIPTOR).and_then(|it| Table(it.bytes).get(1))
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

/// Why a chain cannot even be answered, which stops its ring.
#[derive(Clone, Copy, PartialEq)]
pub enum Broken {
    Unmapped,
    Because(&'static str),
}

/// Fills `chain` with the buffers that start at `head`.
#[inline]
pub fn walk<'m>(
    memory: &'m GuestMemory,
    table: Table<'m>,
    head: u16,
    chain: &mut Chain<'m>,
) -> Result<Walked<'m>, Broken> {
    walk_noting(memory, table, head, chain, |_, _| ())
}

/// Like [`walk`], and shows the guest address and the length of each writable buffer.
#[inline]
pub fn walk_noting<'m>(
    memory: &'m GuestMemory,
    mut table: Table<'m>,
    head: u16,
    chain: &mut Chain<'m>,
    mut note_writable: impl FnMut(u64, usize),
) -> Result<Walked<'m>, Broken> {
    chain.readable.clear();
    chain.writable.clear();
    let mut index = head;
    let mut indirect = false;
    // More steps in one table than it has entries can only be a loop.
    let mut steps = 0;
    let mut count = 0;
    let mut defect = None;
    // The address of the last byte so far, which at the end is the status.
    let mut last = None;
    let mut writing = false;
    loop {
        let descriptor =
            table.get(index).ok_or(Broken::Because("a descriptor index is out of range"))?;
        steps += 1;
        if steps > (table.0.len() / DESCRIPTOR).min(1 << 16) {
            return Err(Broken::Because("a descriptor chain loops"));
        }
        let (address, len) = (descriptor.addr().0, descriptor.len() as usize);
        if descriptor.refers_to_indirect_table() {
            if indirect || descriptor.has_next() || !len.is_multiple_of(DESCRIPTOR) {
                return Err(Broken::Because("an indirect descriptor is malformed"));
            }
            table = Table(memory.whole(address, len).ok_or(Broken::Unmapped)?.bytes);
            index = 0;
            indirect = true;
            steps = 0;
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
        return Err(Broken::Because("a request has no status byte"));
    }
    let status_address = last.ok_or(Broken::Unmapped)?;
    let status = memory.whole(status_address, 1).ok_or(Broken::Unmapped)?;
    chain.writable.drop_last_byte();
    Ok(Walked { status: status.bytes, status_address, defect })
}

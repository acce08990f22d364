//! The CPU's copies to and from VRAM that is mapped into this process.
//!
//! For a lone request this is quicker than a submission, and it waits for no other program. But
//! nothing reports such a copy as done: a card that is being reset drops stores and answers loads
//! with rubbish. So a copy counts only if the allocation's reset marker reads back before and after
//! it, so close together that no reset can lie between. The second read also pushes a write's
//! stores out to the card, since PCIe lets no read overtake them.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::open_device::OpenDevice;
use crate::device::block::PAGE;
use crate::sys::cache::{read_uncached, write_uncached};
use crate::sys::now_ns;

/// The CPU reads across the bus at a fraction of a GPU's rate, so the GPU does longer copies.
pub const LONGEST: usize = PAGE;
/// No reset is over this quickly.
const TOO_SHORT_FOR_A_RESET_NS: u64 = 5_000_000;

/// An allocation's memory in our address space.
pub struct Mapped {
    address: usize,
    /// The reset marker's offset and value. Until it is known, the GPU does all copies.
    pub marker: OnceLock<(usize, [u8; 16])>,
    /// When the marker last read back.
    verified_at: AtomicU64,
}

impl Mapped {
    pub fn new(address: usize) -> Self {
        Self { address, marker: OnceLock::new(), verified_at: AtomicU64::new(0) }
    }

    /// False if `bytes` cannot be trusted, and the GPU has to do the read.
    ///
    /// # Safety
    /// The range lies in the allocation, and is aligned as a job's is.
    pub unsafe fn read(&self, device: &OpenDevice, offset: usize, bytes: &mut [u8]) -> bool {
        // SAFETY: as the caller promises.
        self.verified(device, || unsafe { read_uncached((self.address + offset) as _, bytes) })
    }

    /// False if the bytes may not have arrived, and the GPU has to do the write.
    ///
    /// # Safety
    /// `to` lies in the allocation and is aligned as a job's range is, and `from` is as long.
    pub unsafe fn write(&self, device: &OpenDevice, to: Range<usize>, from: *const u8) -> bool {
        let start = (self.address + to.start) as *mut u8;
        // SAFETY: as the caller promises.
        self.verified(device, || unsafe { write_uncached(from, start, to.len()) })
    }

    fn verified(&self, device: &OpenDevice, copy: impl FnOnce()) -> bool {
        let (mut before, now) = (self.verified_at.load(Relaxed), now_ns());
        // The last copy's check will do for this one, unless there was a pause.
        if now.saturating_sub(before) > TOO_SHORT_FOR_A_RESET_NS / 2 {
            if !self.has_marker(device) || device.has_lost_vram() {
                return false;
            }
            before = now;
        }
        copy();
        let checked_at = now_ns();
        let is_good = self.has_marker(device) && now_ns() - before <= TOO_SHORT_FOR_A_RESET_NS;
        if is_good {
            self.verified_at.store(checked_at, Relaxed);
        }
        is_good
    }

    /// If the marker has gone, this takes the device out of use.
    fn has_marker(&self, device: &OpenDevice) -> bool {
        let Some((offset, marker)) = self.marker.get() else { return false };
        let mut found = [0; 16];
        // SAFETY: `Allocation::note_marker` has checked the range.
        unsafe { read_uncached((self.address + offset) as _, &mut found) };
        if found != *marker {
            device.health.note_lost_contents();
        }
        found == *marker
    }
}

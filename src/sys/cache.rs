//! Copies and hints for memory that is not in the processor's caches.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::{
    __m128i, _MM_HINT_T0, _MM_HINT_T1, _mm_loadu_si128, _mm_prefetch, _mm_sfence, _mm_store_si128,
    _mm_stream_si128,
};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

pub const LINE: usize = 64;
/// A batch of up to this many copies means that a guest is waiting, so its data stays in the cache.
const FEW: usize = 4;

/// Asks for the cache line at `address`, which need not be valid.
#[inline]
pub fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults and changes nothing that the program can see.
    unsafe {
        _mm_prefetch(address.cast(), _MM_HINT_T0);
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

#[derive(Clone, Copy)]
pub struct CpuCopy {
    pub from: *const u8,
    pub to: *mut u8,
    pub len: usize,
}

/// Where the bytes of some copies go.
#[derive(Clone, Copy, PartialEq)]
pub enum Locality {
    /// A buffer that is used over and over, and so is in the cache.
    Cached,
    /// Memory that is not worth reading into the cache only to overwrite it.
    Cold,
}

/// Does copies in order. If they are many, each fetches the next one's source meanwhile.
///
/// # Safety
/// Each copy's two ranges are valid, and do not overlap.
#[inline]
pub unsafe fn copy_all(copies: &[CpuCopy], locality: Locality) {
    if copies.len() <= FEW {
        for it in copies {
            // SAFETY: as the caller promises.
            unsafe { it.to.copy_from_nonoverlapping(it.from, it.len) };
        }
        return;
    }
    // A walk of the page tables takes as long as a quarter of a page's copy. Side by side in one
    // short loop, the walks overlap.
    for it in copies {
        prefetch(it.from);
        prefetch(it.to);
    }
    for (index, it) in copies.iter().enumerate() {
        let next = copies.get(index + 1).unwrap_or(it).from;
        // SAFETY: as the caller promises.
        unsafe { copy_fetching_next(*it, next, locality) };
    }
    finish_streaming();
}

#[inline]
pub fn finish_streaming() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a fence has no preconditions. Streamed stores need it before anything may see them.
    unsafe {
        _mm_sfence();
    }
}

/// One copy, which fetches as much at `next` meanwhile. After a copy to cold memory, call
/// [`finish_streaming`] before anything may read what it wrote.
///
/// # Safety
/// The copy's two ranges are valid, and do not overlap.
#[inline(always)]
pub unsafe fn copy_fetching_next(it: CpuCopy, next: *const u8, locality: Locality) {
    let CpuCopy { from, to, len } = it;
    #[cfg(target_arch = "x86_64")]
    if (to as usize | len).is_multiple_of(LINE) {
        for line in (0..len).step_by(LINE) {
            // SAFETY: the line lies in both ranges, `to` is aligned, and a prefetch never faults.
            unsafe {
                _mm_prefetch(next.wrapping_add(line).cast(), _MM_HINT_T1);
                for at in (line..line + LINE).step_by(size_of::<__m128i>()) {
                    let bytes = _mm_loadu_si128(from.add(at).cast());
                    match locality {
                        Locality::Cached => _mm_store_si128(to.add(at).cast(), bytes),
                        Locality::Cold => _mm_stream_si128(to.add(at).cast(), bytes),
                    }
                }
            }
        }
        return;
    }
    let _ = (next, locality);
    // SAFETY: as the caller promises.
    unsafe { to.copy_from_nonoverlapping(from, len) }
}

/// Fills `bytes` from a device's memory, which ordinary loads would fetch a few bytes at a time.
///
/// # Safety
/// `from` is valid for as many bytes, and both it and their number are multiples of 16.
pub unsafe fn read_uncached(from: *const u8, bytes: &mut [u8]) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("sse4.1") {
        // SAFETY: the processor has the feature, and the caller's promise is the same.
        return unsafe { stream_loads(from, bytes) };
    }
    fence(SeqCst);
    for (index, part) in bytes.as_chunks_mut().0.iter_mut().enumerate() {
        // SAFETY: as the caller promises.
        *part = unsafe { from.cast::<u128>().add(index).read_volatile() }.to_ne_bytes();
    }
    fence(SeqCst);
}

/// # Safety
/// As for [`read_uncached`].
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "sse4.1")]
unsafe fn stream_loads(from: *const u8, bytes: &mut [u8]) {
    use std::arch::x86_64::{_mm_mfence, _mm_storeu_si128, _mm_stream_load_si128};
    // Only a full fence orders these loads, and drops the lines that earlier ones have buffered.
    // SAFETY: as the caller promises, and each part is 16 bytes long.
    unsafe {
        _mm_mfence();
        for (index, part) in bytes.as_chunks_mut::<16>().0.iter_mut().enumerate() {
            let loaded = _mm_stream_load_si128(from.cast::<__m128i>().add(index));
            _mm_storeu_si128(part.as_mut_ptr().cast(), loaded);
        }
        _mm_mfence();
    }
}

/// Copies to a device's memory, and sends the stores on their way.
///
/// # Safety
/// Both ranges are valid, and do not overlap.
pub unsafe fn write_uncached(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise is the same.
    unsafe { copy_fetching_next(CpuCopy { from, to, len }, from, Locality::Cold) };
    finish_streaming();
    fence(SeqCst);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_fills_exactly_its_range_at_any_alignment() {
        let mut rng = fastrand::Rng::with_seed(1);
        let source: Vec<_> = (0..1024).map(|_| rng.u8(1..)).collect();
        let shapes = [(0, 9), (16, 9), (64, 9), (512, 9), (512, 1)];
        for (start, (len, times)) in (0..2 * LINE).flat_map(|at| shapes.map(|it| (at, it))) {
            let (mut found, mut wanted, from) = ([0; 1024], [0; 1024], rng.usize(..512));
            wanted[start..][..len].copy_from_slice(&source[from..][..len]);
            let it =
                CpuCopy { from: source[from..].as_ptr(), to: found[start..].as_mut_ptr(), len };
            let locality = if rng.bool() { Locality::Cached } else { Locality::Cold };
            // SAFETY: both ranges lie in their arrays.
            unsafe { copy_all(&vec![it; times], locality) };
            assert_eq!(found, wanted);
        }
    }
}

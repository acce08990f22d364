//! A request's buffers as one stream of bytes.

use std::sync::Arc;

use vm_memory::VolatileSlice;

use super::guest::Segment;

const SECTOR: usize = 512;

/// Segments that are used up from the front.
#[derive(Default)]
pub struct Data<'m> {
    segments: Vec<Segment<'m>>,
    /// The segments before this one are used up.
    first: usize,
    len: usize,
}

// SAFETY: the segments are only ever accessed as volatile memory, which a guest shares anyway.
unsafe impl Send for Data<'_> {}

impl<'m> From<&'m mut [u8]> for Data<'m> {
    fn from(buffer: &'m mut [u8]) -> Self {
        let mut data = Self::default();
        data.set_to(buffer.into());
        data
    }
}

impl<'m> Data<'m> {
    /// An empty stream that will allocate nothing for its first segment.
    pub fn with_room() -> Self {
        Self { segments: Vec::with_capacity(1), ..Self::default() }
    }

    #[inline]
    pub fn clear(&mut self) {
        self.segments.clear();
        self.first = 0;
        self.len = 0;
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Appends a segment, joining it to the last if they touch, since long runs copy faster.
    #[inline]
    pub fn push(&mut self, segment: Segment<'m>) {
        let len = segment.len();
        // A request's first buffer is prefetched by the ring, with those of other requests.
        if self.len >= SECTOR && len >= SECTOR {
            segment.prefetch_pin();
        }
        self.len += len;
        match self.segments[self.first..].last_mut() {
            Some(last)
                if last.as_ptr().wrapping_add(last.len()) == segment.as_ptr()
                    && last.region.zip(segment.region).is_some_and(|(a, b)| Arc::ptr_eq(a, b)) =>
            {
                // SAFETY: both parts lie in one region's mapping, side by side.
                last.bytes = unsafe { VolatileSlice::new(last.as_ptr(), last.len() + len) };
            }
            _ if len > 0 => self.segments.push(segment),
            _ => {}
        }
    }

    /// Removes the last byte.
    #[inline]
    pub fn drop_last_byte(&mut self) {
        let Some(last) = self.segments[self.first..].last_mut() else { return };
        self.len -= 1;
        if last.len() > 1 {
            *last = last.part(0, last.len() - 1);
        } else {
            self.segments.pop();
        }
    }

    #[inline]
    pub fn front(&self) -> Option<&Segment<'m>> {
        self.segments.get(self.first)
    }

    /// Uses up `len` bytes, or all that are left, and shows each part with its offset in them.
    #[inline(always)]
    pub(super) fn consume(&mut self, len: usize, mut each: impl FnMut(Segment<'m>, usize)) {
        let mut done = 0;
        while let Some(front) = self.segments.get_mut(self.first).filter(|_| done < len) {
            let part = front.part(0, len - done);
            *front = front.part(part.len(), usize::MAX);
            self.first += usize::from(front.len() == 0);
            each(part, done);
            done += part.len();
        }
        self.len -= done;
    }

    /// Makes this the stream of one buffer of our own.
    #[inline]
    pub fn set_to(&mut self, bytes: VolatileSlice<'m>) {
        self.clear();
        self.push(Segment { bytes, region: None });
    }

    /// Uses up `len` bytes, and makes `other` the stream of those.
    #[inline]
    pub fn move_front(&mut self, len: usize, other: &mut Self) {
        other.clear();
        self.consume(len, |part, _| {
            other.segments.push(part);
            other.len += part.len();
        });
    }

    /// Uses up `len` bytes, and returns the stream of those.
    pub fn take_front(&mut self, len: usize) -> Self {
        let mut front = Self::default();
        self.move_front(len, &mut front);
        front
    }

    /// Makes this a second stream of the bytes that `other` has left.
    #[inline]
    pub fn set_to_copy_of(&mut self, other: &Self) {
        self.clear();
        self.segments.extend_from_slice(&other.segments[other.first..]);
        self.len = other.len;
    }

    /// Copies as many bytes out as `buffer` holds, or all that are left.
    #[inline]
    pub fn read_into(&mut self, buffer: &mut [u8]) {
        self.consume(buffer.len(), |part, at| _ = part.bytes.copy_to(&mut buffer[at..]));
    }

    /// Copies the next `N` bytes out, so that the guest cannot change them any more.
    #[inline]
    pub fn read<const N: usize>(&mut self) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        if self.len < N {
            return None;
        }
        self.read_into(&mut bytes);
        // The compiler must not go back to guest memory for a second look.
        Some(std::hint::black_box(bytes))
    }

    /// Copies as much of `bytes` as fits, and returns how much that was.
    pub fn write(&mut self, bytes: &[u8]) -> usize {
        let len = bytes.len().min(self.len);
        self.consume(len, |part, at| part.bytes.copy_from(&bytes[at..at + part.len()]));
        len
    }

    #[inline]
    pub fn write_zeros(&mut self, len: usize) {
        // SAFETY: each part is mapped.
        self.consume(len, |part, _| unsafe { part.as_ptr().write_bytes(0, part.len()) });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_that_is_used_up_stays_consistent() {
        let (mut first, mut second) = ([1, 2], [3, 4, 5]);
        let mut data = Data::from(&mut first[..]);
        assert_eq!(data.read::<3>(), None);
        assert_eq!(data.read(), Some([1, 2]));
        data.drop_last_byte();
        data.push(Segment { bytes: second.as_mut_slice().into(), region: None });
        data.drop_last_byte();
        assert_eq!((data.read(), data.len()), (Some([3, 4]), 0));
    }
}

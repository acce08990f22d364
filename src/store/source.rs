//! What lies below a cache or an overlay.

use std::io;

use crate::device::block::PAGE;
use crate::sys::direct_file::DirectFile;

/// A disk's contents on the host's storage. Every call may block.
pub trait Source: Send + Sync {
    /// In whole sectors.
    fn size(&self) -> u64;

    /// Fills `buffer`, with zeros where it reaches past the end.
    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()>;

    /// Skips what is known to be zeros at `offset`. `None` if there is nothing else from there on.
    fn next_data(&self, offset: u64) -> Option<u64>;

    /// The aligned length around `offset` that costs no more to read than any part of it. It is a
    /// power of two, and at least a page.
    fn read_unit(&self, _offset: u64) -> u64 {
        PAGE as u64
    }
}

impl Source for DirectFile {
    fn size(&self) -> u64 {
        self.len.next_multiple_of(512)
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        Self::read(self, offset, buffer)
    }

    fn next_data(&self, offset: u64) -> Option<u64> {
        Self::next_data(self, offset)
    }
}

//! One thread's transfers to and from a heap.

use super::heap::{Heap, HeapAddress};
use crate::device::{Engine, Op};
use crate::store::range::{Progress, Range};
use crate::transfer::{Batch, Data, Pinner, Reader, Step, StoredBlock, Transfers};

pub struct HeapIo<'m> {
    heap: &'m Heap,
    transfers: Transfers<'m>,
    reader: Reader,
}

impl<'m> HeapIo<'m> {
    pub fn new(heap: &'m Heap, engine: Engine, pinner: Option<&'m Pinner>) -> Self {
        Self { heap, transfers: Transfers::new(engine, pinner), reader: heap.reader() }
    }

    /// Like a volume's `Io::start`, for a `range` of heap addresses that lies in one piece.
    #[inline]
    pub fn start(
        &mut self,
        batch: &mut Batch,
        op: Op,
        range: &mut Range,
        data: &mut Data<'m>,
        request: u32,
        jobs: &mut u32,
    ) -> Progress {
        while range.len > 0 {
            if op != Op::Read && !self.heap.admits_write(&self.reader, *range) {
                return Progress::Blocked;
            }
            let address = HeapAddress(range.offset);
            let Some(extent) = self.heap.extent(&self.reader, address) else {
                return Progress::Failed;
            };
            let bytes = address.offset()..address.offset() + range.len as usize;
            let step =
                self.transfers.start(batch, (&self.reader, extent), op, bytes, data, request);
            if let Some(stop) = range.advance(step, jobs) {
                return stop;
            }
        }
        Progress::Started
    }

    /// Has the device decompress the `len` bytes at `address` into the front of `data`, and check them
    /// with `key`. `None` if the CPU must do that.
    #[inline]
    pub fn decompress(
        &mut self,
        batch: &mut Batch,
        address: HeapAddress,
        (len, key): (usize, u32),
        data: &mut Data<'m>,
        request: u32,
    ) -> Option<Step> {
        let extent = self.heap.extent(&self.reader, address)?;
        let block = StoredBlock { offset: address.offset(), len, key };
        self.transfers.decompress(batch, (&self.reader, extent), block, data, request)
    }

    #[inline]
    pub fn reap(&mut self, more: bool, ended: impl FnMut(u32, bool)) -> bool {
        self.transfers.reap(&mut self.reader, more, ended)
    }

    pub fn watch(&mut self, done: impl FnMut() -> bool) {
        self.transfers.watch(&mut self.reader, done);
    }

    pub fn sleep<T>(&mut self, sleep: impl FnOnce() -> T) -> T {
        self.transfers.sleep(&mut self.reader, sleep)
    }

    pub fn trim(&mut self) -> bool {
        self.transfers.trim()
    }

    /// Waits for every job, and reports none.
    pub fn finish(&mut self) {
        self.transfers.finish(&self.reader);
    }
}

impl Drop for HeapIo<'_> {
    fn drop(&mut self) {
        // Once the reader has left, memory that running jobs use could be freed.
        self.finish();
    }
}

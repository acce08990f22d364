//! One thread's transfers to and from pieces. Both layouts have a [`PieceIo`]. A paged store calls
//! its `start`, while a linear one finds each piece itself, and goes straight to the transfers.

use super::layout::Address;
use super::table::Pieces;
use crate::device::{Engine, Op};
use crate::store::request::{AsyncIo, Progress, Range};
use crate::transfer::{Batch, Data, Pinner, Reader, Transfers};

pub struct PieceIo<'m> {
    pub pieces: &'m Pieces,
    pub transfers: Transfers<'m>,
    /// Keeps the memory that running jobs use from being freed.
    pub reader: Reader,
}

impl<'m> PieceIo<'m> {
    pub fn new(pieces: &'m Pieces, engine: Engine, pinner: Option<&'m Pinner>) -> Self {
        Self { pieces, transfers: Transfers::new(engine, pinner), reader: pieces.grace.reader() }
    }

    /// Runs `sleep`. If no job is running, no move of a piece waits for this thread meanwhile.
    pub fn sleep<T>(&mut self, sleep: impl FnOnce() -> T) -> T {
        self.transfers.sleep(&mut self.reader, sleep)
    }
}

/// A range holds [`Address`]es of one piece, short of its displaced page. For a paged store, a
/// request here is one of its tasks, of which a guest's request may have many.
impl<'m> AsyncIo<'m> for PieceIo<'m> {
    #[inline]
    fn start(
        &mut self,
        batch: &mut Batch,
        op: Op,
        range: &mut Range,
        data: &mut Data<'m>,
        request: u32,
        jobs: &mut u32,
    ) -> Progress {
        let Self { pieces, transfers, reader } = self;
        while range.len > 0 {
            if op != Op::Read && !pieces.admits_write(reader, *range) {
                return Progress::Blocked;
            }
            let address = Address(range.offset);
            let Some(allocation) = pieces.allocation(reader, address) else {
                return Progress::Failed;
            };
            let bytes = address.offset()..address.offset() + range.len as usize;
            let step = transfers.start(batch, (reader, allocation), op, bytes, data, request);
            if let Some(stop) = range.advance(step, jobs) {
                return stop;
            }
        }
        Progress::Started
    }

    #[inline]
    fn reap(&mut self, more: bool, ended: impl FnMut(u32, bool)) -> bool {
        self.transfers.reap(&mut self.reader, more, ended)
    }
}

impl Drop for PieceIo<'_> {
    fn drop(&mut self) {
        // Once the reader has left, memory that running jobs use could be freed.
        self.transfers.finish(&self.reader);
    }
}

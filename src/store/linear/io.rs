//! One queue's way into a plain disk. It takes no lock, except to grow a thin disk.

use std::sync::atomic::Ordering::Relaxed;

use super::table::PlainVolume;
use super::tails::Tail;
use crate::device::{Engine, Op};
use crate::store::range::{Progress, Range};
use crate::sys::journal::{Journal, JournalWriter};
use crate::text::throttled_log::warn_throttled;
use crate::transfer::{Batch, Data, Pinner, Reader, Step, Transfers};

/// After copying this much itself, a queue looks at its other duties.
const CPU_TURN: usize = 16 << 20;
const SECTOR: usize = 512;

pub struct PlainIo<'m> {
    volume: &'m PlainVolume,
    transfers: Transfers<'m>,
    reader: Reader,
    /// For writes to tails.
    journal: Option<JournalWriter>,
}

impl<'m> PlainIo<'m> {
    pub fn new(volume: &'m PlainVolume, engine: Engine, pinner: Option<&'m Pinner>) -> Self {
        let mut transfers = Transfers::new(engine, pinner);
        transfers.journal = volume.journal.get().map(|(journal, _)| journal);
        if crate::sys::test_switch::on("no-journal") {
            transfers.journal = None;
        }
        let journal = transfers.journal.and_then(Journal::writer);
        Self { volume, transfers, reader: volume.grace.reader(), journal }
    }

    #[inline(always)]
    pub fn start(
        &mut self,
        batch: &mut Batch,
        op: Op,
        range: &mut Range,
        data: &mut Data<'m>,
        request: u32,
        jobs: &mut u32,
    ) -> Progress {
        let mut by_cpu = 0;
        while range.len > 0 {
            if by_cpu >= CPU_TURN {
                return Progress::Blocked;
            }
            let step = self.step(batch, op, *range, data, request);
            if let Step::Done(len) = step {
                by_cpu += len;
            }
            if let Some(stop) = range.advance(step, jobs) {
                return stop;
            }
        }
        Progress::Started
    }

    #[inline(always)]
    fn step(
        &mut self,
        batch: &mut Batch,
        op: Op,
        range: Range,
        data: &mut Data<'m>,
        request: u32,
    ) -> Step {
        let Some((run, piece, layout)) = self.volume.tiers.locate(range.offset, range.len) else {
            return Step::Failed;
        };
        if op != Op::Read && !piece.gate.admits(|| layout.parts_of(&run)) {
            return self.wait_for(run.piece);
        }
        let Some(backing) = piece.backing.get(&self.reader) else {
            match op {
                Op::Read => data.write_zeros(run.len),
                Op::Zero => {}
                Op::Write => return self.grow(run.piece),
            }
            return Step::Done(run.len);
        };
        let Some(memory) = backing.memory() else { return Step::Failed };
        if op == Op::Zero {
            piece.trimmed.store(true, Relaxed);
        }
        let mut bytes = run.offset..run.offset + run.len;
        if let Some(tail) = memory.tail.get().filter(|tail| bytes.end > tail.start) {
            if bytes.start < tail.start {
                bytes.end = tail.start;
            } else if memory.device().failure().is_none() {
                let position = memory.extent.journal_position;
                return self.copy_tail(op, tail, position, bytes, data);
            } else {
                return Step::Failed;
            }
        }
        self.transfers.start(batch, (&self.reader, &memory.extent), op, bytes, data, request)
    }

    /// Does a transfer in the tail of the piece that starts at `position` in the journal.
    #[cold]
    fn copy_tail(
        &self,
        op: Op,
        tail: &Tail,
        position: u64,
        bytes: std::ops::Range<usize>,
        data: &mut Data<'_>,
    ) -> Step {
        if !bytes.len().is_multiple_of(SECTOR) || (op != Op::Zero && data.len() < bytes.len()) {
            return Step::Failed;
        }
        for offset in bytes.clone().step_by(SECTOR) {
            let Ok(stored) = tail.bytes(offset, SECTOR) else { return Step::Failed };
            let mut sector = [0u8; SECTOR];
            if op == Op::Read {
                stored.copy_to(&mut sector);
                data.write(&sector);
                continue;
            }
            if op == Op::Write {
                let Some(new) = data.read() else { return Step::Failed };
                sector = new;
            }
            let store = || stored.copy_from(&sector);
            match &self.journal {
                Some(journal) => {
                    journal.block().copy_from(&sector);
                    journal.write(position + offset as u64, SECTOR, store);
                }
                None => store(),
            }
        }
        Step::Done(bytes.len())
    }

    #[cold]
    fn wait_for(&self, piece: usize) -> Step {
        // This is repeated until the piece thaws, and the other queues read that cache line.
        if self.volume.wanted.load(Relaxed) != piece {
            self.volume.wanted.store(piece, Relaxed);
        }
        Step::Busy
    }

    #[cold]
    fn grow(&self, piece: usize) -> Step {
        match self.volume.grow(piece) {
            Ok(()) => Step::Done(0),
            Err(error) => {
                warn_throttled!("a write fails, since the thin disk cannot grow: {error:#}");
                Step::Failed
            }
        }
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

    pub fn keep_device_queues(&mut self) {
        let usages = self.volume.usage().into_iter().filter(|usage| usage.bytes > 0);
        for device in usages.filter_map(|usage| usage.open) {
            self.transfers.keep_device_queue(&device);
        }
    }

    pub fn trim(&mut self) -> bool {
        self.transfers.trim()
    }
}

impl Drop for PlainIo<'_> {
    fn drop(&mut self) {
        // Once the reader has left, memory that running jobs use could be freed.
        self.transfers.finish(&self.reader);
    }
}

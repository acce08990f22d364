//! What a queue asks of a store, and how a thread that may block waits for the answer.

use anyhow::Result;

use crate::device::Op;
use crate::sys::now_ns;
use crate::transfer::{Batch, Data, Step, back_off};

/// A batch of this many requests tells the devices to favour throughput over latency.
const UNDER_LOAD: usize = 32;
/// A longer wait than this may be for a `save` or a device queue, and may never end.
const LONG_WAIT_NS: u64 = 10_000_000;

/// Bytes of the disk, in whole sectors, or addresses in a piece.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Range {
    pub offset: u64,
    pub len: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Progress {
    /// All of the range is done or queued.
    Started,
    /// What is left of the range has to wait.
    Blocked,
    Failed,
}

impl Range {
    /// Uses up what `step` has dealt with, and counts its job. `Some` if it has dealt with nothing.
    #[inline]
    pub(super) fn advance(&mut self, step: Step, jobs: &mut u32) -> Option<Progress> {
        let len = match step {
            Step::Done(len) => len,
            Step::Queued(len) => {
                *jobs += 1;
                len
            }
            Step::Busy => return Some(Progress::Blocked),
            Step::Failed => return Some(Progress::Failed),
        };
        self.offset += len as u64;
        self.len -= len as u64;
        None
    }
}

pub fn is_zero(bytes: &[u8]) -> bool {
    // Folding a block at a time lets the compiler use vector instructions.
    bytes.chunks(512).all(|block| block.iter().fold(0, |any, byte| any | byte) == 0)
}

/// One thread's I/O on a store or on its pieces.
pub trait AsyncIo<'m> {
    /// Starts as much of `range` as it can, using it and `data` up, and counts the `jobs` whose
    /// end `reap` will report for `request`.
    fn start(
        &mut self,
        batch: &mut Batch,
        op: Op,
        range: &mut Range,
        data: &mut Data<'m>,
        request: u32,
        jobs: &mut u32,
    ) -> Progress;

    /// Submits what was started, and reports each job that has ended, with its request and whether
    /// it succeeded. False if none has. While `more` requests are coming, a small batch may wait.
    fn reap(&mut self, more: bool, ended: impl FnMut(u32, bool)) -> bool;
}

/// Is called repeatedly during a long wait, with the nanoseconds so far. An error ends the wait.
pub type OnLongWait<'a> = &'a dyn Fn(u64) -> Result<()>;

/// Drives requests to their end, for a thread that may block.
pub struct BlockingIo<'a, I> {
    io: I,
    on_long_wait: OnLongWait<'a>,
    batch: Batch,
    jobs: u32,
    /// For each request so far, whether it is free of failures.
    pub succeeded: Vec<bool>,
    pub has_failed: bool,
    last_progress: u64,
}

impl<'a, 'm, I: AsyncIo<'m>> BlockingIo<'a, I> {
    pub fn new(io: I, on_long_wait: OnLongWait<'a>) -> Self {
        let mut batch = Batch::default();
        batch.renew(UNDER_LOAD);
        let (succeeded, last_progress) = (Vec::new(), now_ns());
        Self { io, on_long_wait, batch, jobs: 0, succeeded, has_failed: false, last_progress }
    }

    /// Returns once the whole request is under way, or has failed.
    pub fn submit(&mut self, op: Op, mut range: Range, data: &mut Data<'m>) -> Result<()> {
        let request = self.succeeded.len();
        self.succeeded.push(true);
        while range.len > 0 && self.succeeded[request] {
            let left = range.len;
            let Self { io, batch, jobs, .. } = self;
            let progress = io.start(batch, op, &mut range, data, request as u32, jobs);
            self.succeeded[request] = progress != Progress::Failed;
            self.has_failed |= progress == Progress::Failed;
            if progress == Progress::Blocked {
                self.poll(range.len < left)?;
            }
        }
        Ok(())
    }

    /// Waits until all requests have ended.
    pub fn finish(&mut self) -> Result<()> {
        while self.jobs > 0 {
            self.poll(false)?;
        }
        Ok(())
    }

    fn poll(&mut self, has_advanced: bool) -> Result<()> {
        let any_ended = self.io.reap(false, |request, succeeded| {
            self.jobs -= 1;
            self.succeeded[request as usize] &= succeeded;
            self.has_failed |= !succeeded;
        });
        if any_ended || has_advanced {
            self.last_progress = now_ns();
        }
        let waited = now_ns() - self.last_progress;
        if waited > LONG_WAIT_NS {
            (self.on_long_wait)(waited)?;
        }
        back_off(waited);
        Ok(())
    }
}

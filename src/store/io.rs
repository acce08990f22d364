//! One queue's way into a volume of either kind.
//!
//! The way of a request through `transfer` has two callers, so the compiler would by itself make it
//! a row of calls, and mix the compressed disk's code into the queue's loop. The attributes on those
//! functions keep a plain disk's way in one piece, and the other apart.

use super::either::{Kind, Volume};
use super::linear::PlainIo;
use super::paged::CompressedIo;
use super::range::{Progress, Range};
use crate::device::{Engine, Op};
use crate::transfer::{Batch, Data, Pinner};

pub enum Io<'m> {
    Plain(PlainIo<'m>),
    Compressed(Box<CompressedIo<'m>>),
}

impl<'m> Io<'m> {
    pub fn new(volume: &'m Volume, engine: Engine, pinner: Option<&'m Pinner>) -> Self {
        match &volume.kind {
            Kind::Plain(plain) => Self::Plain(PlainIo::new(plain, engine, pinner)),
            Kind::Compressed(compressed) => {
                Self::Compressed(Box::new(compressed.io(engine, pinner)))
            }
        }
    }

    /// Starts as much of `range` as it can, using it and `data` up, and counts the `jobs` whose
    /// end `reap` will report for `request`.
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
        match self {
            Self::Plain(io) => io.start(batch, op, range, data, request, jobs),
            Self::Compressed(io) => io.start(batch, op, range, data, request, jobs),
        }
    }

    /// Submits what was started, and reports each job that has ended, with its request and
    /// whether it succeeded. False if none has. Call it regularly, or `sleep`.
    #[inline]
    pub fn reap(&mut self, more: bool, ended: impl FnMut(u32, bool)) -> bool {
        match self {
            Self::Plain(io) => io.reap(more, ended),
            Self::Compressed(io) => io.reap(more, ended),
        }
    }

    /// Spins until `done`, with the devices kept ready for a lone request.
    pub fn watch(&mut self, done: impl FnMut() -> bool) {
        match self {
            Self::Plain(io) => io.watch(done),
            Self::Compressed(io) => io.watch(done),
        }
    }

    /// Runs `sleep`. If no job is running, nobody has to wait for this queue meanwhile.
    pub fn sleep<T>(&mut self, sleep: impl FnOnce() -> T) -> T {
        match self {
            Self::Plain(io) => io.sleep(sleep),
            Self::Compressed(io) => io.sleep(sleep),
        }
    }

    /// On a plain disk, opens a device queue on each device that holds it and keeps device queues from then on, so
    /// that no request has to open one. A device that gives none now is asked again by the first.
    pub fn keep_device_queues(&mut self) {
        if let Self::Plain(io) = self {
            io.keep_device_queues();
        }
    }

    /// Lets go of devices that were not used since the last call. True if any remain.
    pub fn trim(&mut self) -> bool {
        match self {
            Self::Plain(io) => io.trim(),
            Self::Compressed(io) => io.trim(),
        }
    }
}

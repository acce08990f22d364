//! One thread's I/O on a store, whichever layout that has.

use std::sync::Arc;

use anyhow::Result;

use super::cache::CachedIo;
use super::instance::{Layout, Store};
use super::linear::LinearIo;
use super::paged::PagedIo;
use super::pieces::PieceIo;
use super::request::{AsyncIo, BlockingIo, OnLongWait, Progress, Range};
use crate::device::{Engine, Op};
use crate::sys::sync::EventFd;
use crate::transfer::{Batch, Data, Pinner};

/// One queue's I/O on a store.
///
/// All layouts call into `transfer`, so the compiler would not inline those calls by itself, yet it
/// would inline the paged store into the queue's loop. The `inline` attributes reverse both
/// choices, so that the linear path stays short.
pub enum Io<'m> {
    Linear(LinearIo<'m>),
    Paged(Box<PagedIo<'m>>),
    Cached(Box<CachedIo<'m>>),
}

impl<'m> AsyncIo<'m> for Io<'m> {
    #[inline(always)]
    fn start(
        &mut self,
        batch: &mut Batch,
        op: Op,
        range: &mut Range,
        data: &mut Data<'m>,
        request: u32,
        jobs: &mut u32,
    ) -> Progress {
        match self {
            Self::Linear(linear) => linear.start(batch, op, range, data, request, jobs),
            Self::Paged(paged) => paged.start(batch, op, range, data, request, jobs),
            Self::Cached(cached) => cached.start(batch, op, range, data, request, jobs),
        }
    }

    #[inline]
    fn reap(&mut self, more: bool, ended: impl FnMut(u32, bool)) -> bool {
        match self {
            Self::Linear(linear) => linear.reap(more, ended),
            Self::Paged(paged) => paged.reap(more, ended),
            Self::Cached(cached) => cached.reap(more, ended),
        }
    }
}

impl<'m> Io<'m> {
    /// Its owner must call `reap` regularly, or else [`Self::sleep`].
    pub fn new(store: &'m Store, engine: Engine, pinner: Option<&'m Pinner>) -> Self {
        match &store.layout {
            Layout::Linear(linear) => Self::Linear(LinearIo::new(linear, engine, pinner)),
            Layout::Paged(paged, None) => {
                Self::Paged(PagedIo::new(&paged.shared, engine, pinner).into())
            }
            Layout::Paged(paged, Some(base)) => {
                Self::Cached(CachedIo::new(base, Some(&paged.shared), engine, pinner).into())
            }
            Layout::Backed(file) => Self::Cached(CachedIo::new(file, None, engine, pinner).into()),
        }
    }

    fn pause<T>(&mut self, pause: impl FnOnce(&mut PieceIo<'m>) -> T) -> T {
        match self {
            Self::Linear(linear) => pause(&mut linear.io),
            Self::Paged(paged) => paged.pause(pause),
            Self::Cached(cached) => cached.pause(pause),
        }
    }

    /// Spins until `done`, with the devices kept ready for a lone request.
    pub fn watch(&mut self, done: impl FnMut() -> bool) {
        self.pause(|io| io.transfers.watch(&mut io.reader, done));
    }

    /// Runs `sleep`. If no job is running, nobody has to wait for this queue meanwhile.
    pub fn sleep<T>(&mut self, sleep: impl FnOnce() -> T) -> T {
        self.pause(|io| io.sleep(sleep))
    }

    /// Lets go of devices that were not used since the last call. True if any remain.
    pub fn trim(&mut self) -> bool {
        match self {
            Self::Cached(cached) => cached.trim(),
            _ => self.pause(|io| io.transfers.trim()),
        }
    }

    /// Makes the writes that have ended durable, and returns how many jobs that takes. A write to
    /// device memory is as durable as it can be when it ends.
    pub fn flush(&mut self, request: u32) -> u32 {
        if let Self::Cached(cached) = self { cached.flush(request) } else { 0 }
    }

    /// Has each write end only once it is durable, for a guest that sends no flushes.
    pub fn make_writes_durable(&mut self) {
        if let Self::Cached(cached) = self {
            cached.writes_are_durable = true;
        }
    }

    /// Has `event` signalled when a job on the disk's file ends.
    pub fn wake_by(&self, event: &Arc<EventFd>) {
        if let Self::Cached(cached) = self {
            cached.wake_by(event);
        }
    }

    /// Whether every running job will signal the event of [`Self::wake_by`], and needs no polling.
    #[inline]
    pub fn needs_no_polling(&self) -> bool {
        matches!(self, Self::Cached(cached) if cached.are_devices_idle())
    }

    /// On a linear store, opens a device queue on each device that holds data, and keeps all device
    /// queues from then on, so that no request has to open one. If a device gives none here, its
    /// first request asks again.
    pub fn keep_device_queues(&mut self) {
        let Self::Linear(LinearIo { io, .. }) = self else { return };
        let usages = io.pieces.usage().into_iter().filter(|usage| usage.bytes > 0);
        usages.filter_map(|usage| usage.open).for_each(|it| io.transfers.keep_device_queue(&it));
    }
}

impl Store {
    /// Does `requests`, each with its own buffer, and blocks until they have ended. False if one
    /// has failed. Between calls the thread holds no device queue and delays no grace period.
    pub fn transfer<'m>(
        &'m self,
        requests: impl IntoIterator<Item = (Op, Range, &'m mut [u8])>,
        on_long_wait: OnLongWait<'_>,
    ) -> Result<bool> {
        let mut io = BlockingIo::new(Io::new(self, self.layout.engine(), None), on_long_wait);
        for (op, range, buffer) in requests {
            io.submit(op, range, &mut buffer.into())?;
            if io.has_failed {
                break;
            }
        }
        io.finish()?;
        Ok(!io.has_failed)
    }
}

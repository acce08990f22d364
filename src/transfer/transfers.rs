//! One queue's transfers over all devices: pinned where that is provably safe, else staged.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::canary::Stamp;
use super::data::Data;
use super::extent::Extent;
use super::grace::Reader;
use super::guest::FileId;
use super::open_device::{Health, OpenDevice};
use super::pin::WINDOW;
use super::pinner::Pinner;
use super::port::{Port, Step};
use crate::device::{ALIGNMENT, Engine, Job, Op, Place};
use crate::throttled_log::warn_throttled;

/// A shorter segment is staged together with its neighbours.
const SHORTEST_DIRECT: usize = 512;
const RETRY_OPEN_NS: u64 = 20_000_000;

/// What a queue has learned since it last looked for requests. It is needed to start a transfer,
/// and belongs to whatever does the looking, so no request is started on older knowledge.
#[derive(Default)]
pub struct Batch {
    /// The stamps of guest memory that were read after these requests were seen.
    stamps: Vec<(FileId, Option<Stamp>)>,
    requests: usize,
}

impl Batch {
    /// Forgets what was learned before these requests were seen.
    #[inline]
    pub fn renew(&mut self, requests: usize) {
        self.stamps.clear();
        self.requests = requests;
    }

    /// Whether the load is so light that latency matters more than throughput.
    #[inline]
    fn is_sparse(&self) -> bool {
        self.requests <= 4
    }
}

pub struct Transfers<'m> {
    ports: Vec<Port<'m>>,
    guard: Guard<'m>,
    engine: Engine,
    /// The epoch to report once every port's old jobs have ended.
    pending_epoch: Option<u64>,
    /// When a lane may next be asked for.
    open_after: u64,
}

struct Guard<'m> {
    pinner: Option<&'m Pinner>,
}

enum Route {
    Pinned(Place, usize),
    Staged(usize),
}

impl<'m> Transfers<'m> {
    pub fn new(engine: Engine, pinner: Option<&'m Pinner>) -> Self {
        let guard = Guard { pinner };
        Self { ports: Vec::new(), guard, engine, pending_epoch: None, open_after: 0 }
    }

    /// Waits for every job, and gives the lanes back. After this the reader may leave.
    pub fn finish(&mut self, _: &Reader) {
        self.ports.clear();
    }

    /// Starts on the first bytes of a transfer. `extent` must be an entry that `reader` has read.
    #[inline]
    pub fn start<'r>(
        &mut self,
        batch: &mut Batch,
        (reader, extent): (&'r Reader, &'r Extent),
        op: Op,
        bytes: std::ops::Range<usize>,
        data: &mut Data<'m>,
        request: u32,
    ) -> Step {
        let (offset, len) = (bytes.start, bytes.len());
        let slot = &extent.device;
        let complete = op == Op::Zero || data.len() >= len;
        if slot.health() != Health::Good || !extent.admits(offset, len) || !complete {
            slot.errors.fetch_add(1, Relaxed);
            return Step::Failed;
        }
        let found = self.ports.iter().position(|port| Arc::ptr_eq(&port.slot, slot));
        let Some(index) = found.or_else(|| self.open(slot)) else { return Step::Busy };
        if self.ports[index].yielding {
            if self.ports[index].in_flight() == 0 {
                self.ports.remove(index);
                self.open_after = crate::sys::now_ns() + 2 * RETRY_OPEN_NS;
            }
            return Step::Busy;
        }
        let (port, disk) = (&mut self.ports[index], extent.place.at(offset));
        port.used = true;
        if !batch.is_sparse()
            // SAFETY: the range was checked, and the extent lives as for any other job below.
            && let Some(step) = unsafe { port.by_cpu_later(op, (extent, offset), len, data, request) }
        {
            return step;
        }
        if port.by_cpu(op, extent, offset, len, data, batch.is_sparse()) {
            return Step::Done(len);
        }
        if !port.has_room() {
            return Step::Busy;
        }
        let route = match op {
            Op::Zero => Route::Pinned(Place::default(), len),
            _ => self.guard.route(batch, reader, slot, data, len),
        };
        // SAFETY: the extent and the pin are entries that `reader` has read, and `reap` lets the
        // reader move on only once this job has ended.
        unsafe {
            match route {
                Route::Staged(len) => port.staged(op, disk, len, data, request),
                Route::Pinned(host, len) => {
                    data.consume(if op == Op::Zero { 0 } else { len }, |_, _| ());
                    port.direct(Job { op, disk, host, len }, request)
                }
            }
        }
    }

    /// A lane may be refused on a full card. Queues then take turns with those that exist.
    #[cold]
    fn open(&mut self, slot: &Arc<OpenDevice>) -> Option<usize> {
        let now = crate::sys::now_ns();
        (now >= self.open_after).then_some(())?;
        let port = Port::open(slot).inspect_err(|error| {
            warn_throttled!("cannot open a command queue on {}: {error}", slot.spec);
            self.open_after = now + RETRY_OPEN_NS;
        });
        self.ports.push(port.ok()?);
        Some(self.ports.len() - 1)
    }

    /// Submits what was started, and reports each job that has ended. False if none has. While
    /// `more` requests are coming, a small batch may wait for them.
    #[inline]
    pub fn reap(
        &mut self,
        reader: &mut Reader,
        more: bool,
        mut ended: impl FnMut(u32, bool),
    ) -> bool {
        let due = self.ports.iter_mut().filter(|port| !more || port.has_batch());
        due.for_each(|port| port.flush(self.engine));
        let progress = self.ports.iter_mut().fold(false, |any, port| port.reap(&mut ended) | any);
        if self.pending_epoch.is_none() {
            self.pending_epoch = reader.behind();
            if self.pending_epoch.is_some() {
                self.ports.iter_mut().for_each(|port| port.old_jobs = port.in_flight());
            }
        }
        if let Some(epoch) =
            self.pending_epoch.take_if(|_| self.ports.iter().all(|port| port.old_jobs == 0))
        {
            reader.reach(epoch);
        }
        progress
    }

    /// Runs `sleep`. If no job is running, nobody has to wait for this queue meanwhile.
    pub fn sleep<T>(&mut self, reader: &mut Reader, sleep: impl FnOnce() -> T) -> T {
        if self.ports.iter().any(|port| port.in_flight() > 0) {
            return sleep();
        }
        self.pending_epoch = None;
        reader.while_asleep(|| {
            self.ports.iter_mut().for_each(Port::rest);
            sleep()
        })
    }

    /// Gives back the lanes that were not used since the last call. True if any remain.
    pub fn trim(&mut self) -> bool {
        let unused = |port: &mut Port<'_>| !std::mem::take(&mut port.used) && port.in_flight() == 0;
        for port in self.ports.extract_if(.., unused) {
            let slot = port.slot.clone();
            drop(port);
            slot.let_go();
        }
        for port in &mut self.ports {
            port.yielding |= port.slot.lane_wanted.swap(false, Relaxed);
        }
        !self.ports.is_empty()
    }
}

impl Guard<'_> {
    /// How the first of the next `len` bytes of `data` reach `slot`.
    #[inline]
    fn route(
        &mut self,
        batch: &mut Batch,
        reader: &Reader,
        slot: &Arc<OpenDevice>,
        data: &Data<'_>,
        len: usize,
    ) -> Route {
        let staged = Route::Staged(len);
        let (Some(pinner), Some(shortest), Some(front)) =
            (self.pinner, slot.traits.pin_from, data.front())
        else {
            return staged;
        };
        let run = front.len().min(len) / ALIGNMENT * ALIGNMENT;
        let fit = run >= shortest.max(SHORTEST_DIRECT)
            && (front.as_ptr() as usize).is_multiple_of(ALIGNMENT);
        let Some(region) = front.region.filter(|_| fit) else { return staged };
        let offset = front.as_ptr() as usize - region.mapping.as_ptr() as usize;
        let (index, run) = (offset / WINDOW, run.min(WINDOW - offset % WINDOW));
        let pins = region.windows.get(index).pins.get(reader).map_or(&[][..], Vec::as_slice);
        let pin =
            pins.iter().find(|pin| Arc::ptr_eq(&pin.slot, slot) && pin.range.contains(&offset));
        if let Some(pin) = pin {
            let (within, run) = (offset - pin.range.start, run.min(pin.range.end - offset));
            let known =
                batch.stamps.iter().find(|(id, _)| *id == region.id).map(|(_, stamp)| *stamp);
            let stamp =
                known.unwrap_or_else(|| batch.stamps.push_mut((region.id, Stamp::of(region))).1);
            if pin.canary.vouches_for(within, run, stamp) {
                if !pin.used.load(Relaxed) {
                    pin.used.store(true, Relaxed);
                }
                return Route::Pinned(pin.place.at(within), run);
            }
        }
        pinner.missed(region, index, slot, run);
        Route::Staged(run)
    }
}

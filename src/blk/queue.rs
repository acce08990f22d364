//! One queue's requests, from their start to their completion in the order taken.
//!
//! That order makes the used index the exact place to resume after a crash.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;

use virtio_bindings::virtio_blk::{VIRTIO_BLK_S_IOERR, VIRTIO_BLK_S_OK};
use vm_memory::{Bytes, VolatileSlice};

use super::offer::SERIAL_LEN;
use super::request::{Chain, Defect, Kind, Reply, parse};
use crate::device::Op;
use crate::disk::{Disk, QueueStats, Tenancy};
use crate::throttled_log::warn_throttled;
use crate::transfer::Batch;
use crate::volume::{Io, Progress, Range};

pub const MAX_IN_FLIGHT: usize = 1024;
const OK: u8 = VIRTIO_BLK_S_OK as u8;

struct InFlight<'m> {
    reply: Reply<'m>,
    kind: Kind,
    status: u8,
    bytes: u64,
    jobs: u32,
    began: u64,
}

pub struct Queue<'m> {
    tenancy: &'m Tenancy,
    disk: &'m Disk,
    stats: &'m QueueStats,
    pub io: Io<'m>,
    /// The newest request's buffers. Fill it only while [`Self::has_room`].
    pub chain: Chain<'m>,
    /// What the newest request has yet to start.
    ranges: Vec<Range>,
    requests: VecDeque<InFlight<'m>>,
    /// The number of the oldest request.
    first: u32,
}

impl<'m> Queue<'m> {
    pub fn new(tenancy: &'m Tenancy, index: usize, io: Io<'m>) -> Self {
        Self {
            tenancy,
            disk: &tenancy.disk,
            stats: &tenancy.disk.queues[index],
            io,
            chain: Chain::default(),
            ranges: Vec::new(),
            requests: VecDeque::new(),
            first: 0,
        }
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.requests.is_empty()
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.ranges.is_empty() && self.requests.len() < MAX_IN_FLIGHT
    }

    /// The unfinished jobs of the newest request.
    #[inline]
    pub fn newest_jobs(&self) -> u32 {
        self.requests.back().map_or(0, |request| request.jobs)
    }

    /// Starts the request in `chain`, or refuses it if the chain has a `defect`.
    #[inline]
    pub fn take(
        &mut self,
        batch: &mut Batch,
        head: u16,
        status: VolatileSlice<'m>,
        defect: Option<Defect>,
        now: u64,
    ) {
        let reply = Reply { head, status };
        let mut request =
            InFlight { reply, kind: Kind::Flush, status: OK, bytes: 0, jobs: 0, began: now };
        match self.check(defect) {
            Ok(Kind::GetId) => {
                let mut serial = self.disk.settings.serial.clone().into_bytes();
                serial.resize(SERIAL_LEN, 0);
                request.kind = Kind::GetId;
                request.bytes = self.chain.writable.write(&serial) as u64;
            }
            // A flush has no ranges: a write is in the device's memory before it completes.
            Ok(kind) => {
                request.kind = kind;
                request.bytes = self.ranges.iter().map(|range| range.len).sum();
            }
            Err(defect) => {
                self.ranges.clear();
                request.status = defect.status();
                explain(defect);
            }
        }
        let moved =
            if matches!(request.kind, Kind::Read | Kind::Write) { request.bytes } else { 0 };
        self.disk.limiter.charge(moved, now);
        self.requests.push_back(request);
        self.resume(batch);
    }

    /// Parses the request in `chain` into `ranges`, and says whether it may run.
    #[inline]
    fn check(&mut self, defect: Option<Defect>) -> Result<Kind, Defect> {
        if let Some(defect) = defect {
            return Err(defect);
        }
        let kind = parse(self.disk, &mut self.chain, &mut self.ranges)?;
        if matches!(kind, Kind::Write | Kind::Zero)
            && let Err(error) = self.tenancy.allow_write()
        {
            warn_throttled!("{}: a write is refused: {error:#}", self.disk.name());
            return Err(Defect::Refused);
        }
        Ok(kind)
    }

    /// Starts what is left of the newest request. True if any of it could be.
    #[inline]
    pub fn resume(&mut self, batch: &mut Batch) -> bool {
        let number = self.first.wrapping_add(self.requests.len() as u32).wrapping_sub(1);
        let Some(request) = self.requests.back_mut() else { return false };
        let before = self.ranges.last().copied();
        while let Some(range) = self.ranges.last_mut() {
            let (op, data) = match request.kind {
                Kind::Read => (Op::Read, &mut self.chain.writable),
                Kind::Write => (Op::Write, &mut self.chain.readable),
                _ => (Op::Zero, &mut self.chain.readable),
            };
            match self.io.start(batch, op, range, data, number, &mut request.jobs) {
                Progress::Started => drop(self.ranges.pop()),
                Progress::Blocked => break,
                Progress::Failed => {
                    self.abandon();
                    break;
                }
            }
        }
        self.ranges.last().copied() != before
    }

    /// Fails what is left of the newest request.
    pub fn abandon(&mut self) {
        if let Some(request) = self.requests.back_mut().filter(|_| !self.ranges.is_empty()) {
            request.status = VIRTIO_BLK_S_IOERR as u8;
            self.ranges.clear();
        }
    }

    /// Drives the devices, saying whether `more` requests are coming. True if any job has ended.
    #[inline]
    pub fn reap(&mut self, more: bool) -> bool {
        self.io.reap(more, |number, succeeded| {
            let request = &mut self.requests[number.wrapping_sub(self.first) as usize];
            request.jobs -= 1;
            if !succeeded {
                request.status = VIRTIO_BLK_S_IOERR as u8;
            }
        })
    }

    /// Writes the status of the oldest requests that have ended, and passes on each one's head
    /// and the bytes written to its buffers.
    #[inline]
    pub fn complete(&mut self, mut used: impl FnMut(u16, u32)) -> bool {
        let before = self.first;
        // The clock is read once, and only if something has ended.
        let mut clock = None;
        // The newest request may have no job running, and yet have ranges that have not started.
        let unfinished = usize::from(!self.ranges.is_empty());
        while self.requests.len() > unfinished {
            let Some(request) = self.requests.pop_front_if(|request| request.jobs == 0) else {
                break;
            };
            self.first = self.first.wrapping_add(1);
            let now = *clock.get_or_insert_with(crate::sys::now_ns);
            let succeeded = request.status == OK;
            let done = succeeded.then_some((request.kind.operation(), request.bytes));
            self.stats.count(done, now - request.began);
            let has_data = succeeded && matches!(request.kind, Kind::Read | Kind::GetId);
            let data_len = if has_data { request.bytes as u32 } else { 0 };
            let _ = request.reply.status.store(request.status, 0, Relaxed);
            used(request.reply.head, data_len + 1);
        }
        self.first != before
    }
}

#[cold]
fn explain(defect: Defect) {
    match defect {
        Defect::Malformed(why) => warn_throttled!("a request is refused: {why}"),
        // Drivers probe for what is supported, and the others are explained where they are found.
        Defect::Unsupported | Defect::Unmapped | Defect::Refused => {}
    }
}

//! Load from libblkio, with a thread for each queue.

use std::mem::MaybeUninit;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use blkio::{Blkio, Blkioq, Completion, ReqFlags, iovec};

use super::Sample;
use crate::device::Op;
use crate::sys::now_ns;

const PAGE: usize = 4096;
/// Each queue's buffers. Requests go round them, so they do not stay in a core's cache.
const BUFFERS: usize = 16 << 20;
const STALL: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
pub enum Shape {
    Contiguous(usize),
    /// This many pages from all over the buffers, as a guest sends.
    Pages(usize),
}

impl Shape {
    pub fn bytes(self) -> usize {
        match self {
            Shape::Contiguous(bytes) => bytes,
            Shape::Pages(pages) => pages * PAGE,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Work {
    pub shape: Shape,
    pub queues: usize,
    /// Requests in flight on each queue.
    pub depth: usize,
    pub interrupts: bool,
    /// Between one request's end and the next one's start.
    pub pause: Duration,
}

struct Driver {
    queue: Blkioq,
    buffers: usize,
    next_buffer: usize,
    capacity: u64,
    rng: fastrand::Rng,
    /// Each request's segments, which must outlive it.
    vectors: Vec<Vec<iovec>>,
}

// SAFETY: the pointers are into shared memory that the client keeps mapped.
unsafe impl Send for Driver {}

pub struct Client {
    // The queues go before their connection.
    drivers: Vec<Driver>,
    _connection: Blkio,
    work: Work,
}

/// Fills a writable disk with random data, and returns the disk's size.
pub fn prepare(socket: &Path, writable: bool) -> Result<u64> {
    let work = Work {
        shape: Shape::Contiguous(1 << 20),
        queues: 1,
        depth: 8,
        interrupts: true,
        pause: Duration::ZERO,
    };
    let mut client = Client::connect(socket, work, writable)?;
    let driver = &mut client.drivers[0];
    let (capacity, mut offsets) =
        (driver.capacity, (0..driver.capacity >> 20).map(|index| index << 20));
    if writable {
        driver.pump(Op::Write, work, |_, _| offsets.next())?;
    }
    Ok(capacity)
}

impl Client {
    pub fn connect(socket: &Path, work: Work, writable: bool) -> Result<Self> {
        let mut connection = Blkio::new("virtio-blk-vhost-user")?;
        connection.set_str("path", socket.to_str().context("the path is not UTF-8")?)?;
        connection.set_bool("read-only", !writable)?;
        connection.connect().with_context(|| format!("cannot use {}", socket.display()))?;
        let capacity = connection.get_u64("capacity")?;
        ensure!(capacity >= 1 << 20, "the disk is smaller than 1 MiB");
        let queues = connection.get_i32("max-queues")?.min(work.queues as i32);
        connection.set_i32("queue-size", 1024)?;
        connection.set_i32("num-queues", if work.interrupts { queues } else { 0 })?;
        connection.set_i32("num-poll-queues", if work.interrupts { 0 } else { queues })?;
        let started = connection.start()?;
        let region = connection.alloc_mem_region(queues as usize * BUFFERS)?;
        // SAFETY: the region was just mapped, and no request uses it yet.
        fastrand::fill(unsafe {
            std::slice::from_raw_parts_mut(region.addr as *mut u8, region.len)
        });
        connection.map_mem_region(&region)?;
        let driver = |(index, queue)| Driver {
            queue,
            buffers: region.addr + index * BUFFERS,
            next_buffer: 0,
            capacity,
            rng: fastrand::Rng::new(),
            vectors: vec![Vec::new(); work.depth],
        };
        let drivers =
            started.queues.into_iter().chain(started.poll_queues).enumerate().map(driver).collect();
        Ok(Self { drivers, _connection: connection, work })
    }

    /// Gets the first connection's delay, page faults and pinning out of the way.
    pub fn warm_up(&mut self, op: Op) -> Result<()> {
        let work = Work { pause: Duration::ZERO, ..self.work };
        [Duration::ZERO, Duration::from_millis(150)]
            .into_iter()
            .try_for_each(|time| self.run_as(work, op, time).map(drop))
    }

    /// Random requests for `duration`.
    pub fn run(&mut self, op: Op, duration: Duration) -> Result<Sample> {
        self.run_as(self.work, op, duration)
    }

    fn run_as(&mut self, work: Work, op: Op, duration: Duration) -> Result<Sample> {
        let bytes = work.shape.bytes() as u64;
        let drive = move |driver: &mut Driver| {
            let (mut end, slots) = (None, driver.capacity / bytes);
            driver.pump(op, work, |rng, now| {
                (now <= *end.get_or_insert(now + duration.as_nanos() as u64))
                    .then(|| rng.u64(..slots) * bytes)
            })
        };
        std::thread::scope(|scope| {
            let threads: Vec<_> =
                self.drivers.iter_mut().map(|driver| scope.spawn(move || drive(driver))).collect();
            threads.into_iter().try_fold(Sample::default(), |mut sum, thread| {
                let sample = thread.join().ok().context("a thread failed")??;
                sum.requests += sample.requests;
                sum.per_second += sample.per_second;
                sum.latencies_ns.extend(sample.latencies_ns);
                Ok(sum)
            })
        })
    }
}

impl Driver {
    fn submit(&mut self, op: Op, shape: Shape, offset: u64, slot: usize) {
        let (vector, flags) = (&mut self.vectors[slot], ReqFlags::empty());
        let segment =
            |at: usize, iov_len| iovec { iov_base: (self.buffers + at) as *mut _, iov_len };
        vector.clear();
        match shape {
            Shape::Contiguous(bytes) => {
                self.next_buffer = (self.next_buffer + bytes) % BUFFERS;
                vector.push(segment(self.next_buffer, bytes));
            }
            Shape::Pages(pages) => vector
                .extend((0..pages).map(|_| segment(self.rng.usize(..BUFFERS / PAGE) * PAGE, PAGE))),
        }
        match (op, &vector[..]) {
            (Op::Read, [one]) => {
                self.queue.read(offset, one.iov_base.cast(), one.iov_len, slot, flags)
            }
            (Op::Read, all) => {
                self.queue.readv(offset, all.as_ptr(), all.len() as u32, slot, flags)
            }
            (_, [one]) => self.queue.write(offset, one.iov_base.cast(), one.iov_len, slot, flags),
            (_, all) => self.queue.writev(offset, all.as_ptr(), all.len() as u32, slot, flags),
        }
    }

    /// Keeps requests in flight until `next`, which is told the time, has no more offsets.
    fn pump(
        &mut self,
        op: Op,
        work: Work,
        mut next: impl FnMut(&mut fastrand::Rng, u64) -> Option<u64>,
    ) -> Result<Sample> {
        let mut completions = [const { MaybeUninit::<Completion>::uninit() }; 32];
        let (mut free, mut started): (Vec<_>, _) = ((0..work.depth).collect(), vec![0; work.depth]);
        let (mut sample, began) = (Sample::default(), now_ns());
        let mut now = began;
        loop {
            while let Some(&slot) = free.last() {
                let Some(offset) = next(&mut self.rng, now) else { break };
                free.pop();
                started[slot] = now;
                self.submit(op, work.shape, offset, slot);
            }
            if free.len() == work.depth {
                break;
            }
            let count = self
                .queue
                .do_io(&mut completions, 1, Some(&mut { STALL }), None)
                .context("the back end does not answer")?;
            now = now_ns();
            for completion in &completions[..count] {
                // SAFETY: `do_io` has filled this many.
                let Completion { user_data: slot, ret, .. } =
                    *unsafe { completion.assume_init_ref() };
                ensure!(ret == 0, "a request failed: {}", std::io::Error::from_raw_os_error(-ret));
                sample.requests += 1;
                if work.depth == 1 || sample.requests % 61 == 0 {
                    sample.latencies_ns.push(now - started[slot]);
                }
                free.push(slot);
            }
            if !work.pause.is_zero() {
                std::thread::sleep(work.pause);
                now = now_ns();
            }
        }
        sample.per_second = sample.requests as f64 * 1e9 / (now - began).max(1) as f64;
        Ok(sample)
    }
}

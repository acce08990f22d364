//! Load from libblkio, with a thread for each queue.

use std::mem::MaybeUninit;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use blkio::{Blkio, Blkioq, Completion, ReqFlags, iovec};

use super::guest_ram::{GuestRam, PAGE};
use super::report::Sample;
use super::subject::Subject;
use crate::device::Op;
use crate::sys::now_ns;
use crate::text::size::MIB;

const MAX_DEPTH: usize = 256;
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
    /// The addresses at which buffers may lie.
    buffers: std::ops::Range<usize>,
    capacity: u64,
    rng: fastrand::Rng,
    /// Each request's segments, which must outlive it.
    vectors: Vec<Vec<iovec>>,
}

// SAFETY: the pointers are into shared memory that the client keeps mapped.
unsafe impl Send for Driver {}

/// It must be dropped before the memory that it was connected with.
pub struct Client {
    // The queues go before their connection.
    drivers: Vec<Driver>,
    _connection: Blkio,
}

/// How disks are filled.
const FILLING: Work = Work {
    shape: Shape::Contiguous(MIB as usize),
    queues: 1,
    depth: 8,
    interrupts: true,
    pause: Duration::ZERO,
};

/// Fills a writable disk from the first `buffers` bytes of `ram`, and returns the disk's size.
pub fn fill_disk(subject: &Subject, ram: &GuestRam, buffers: usize) -> Result<u64> {
    let mut client = Client::connect(subject, FILLING, ram, buffers)?;
    if subject.writable {
        client.fill()?;
    }
    Ok(client.capacity())
}

impl Client {
    /// It gets the queues that `work` needs. Buffers lie in the first `buffers` bytes of `ram`.
    pub fn connect(subject: &Subject, work: Work, ram: &GuestRam, buffers: usize) -> Result<Self> {
        let socket = &subject.socket;
        let mut connection = Blkio::new("virtio-blk-vhost-user")?;
        connection.set_str("path", socket.to_str().context("the path is not UTF-8")?)?;
        connection.set_bool("read-only", !subject.writable)?;
        connection.connect().with_context(|| format!("cannot use {}", socket.display()))?;
        let capacity = connection.get_u64("capacity")?;
        ensure!(capacity >= 1 << 20, "the disk is smaller than 1 MiB");
        let queues = connection.get_i32("max-queues")?.min(work.queues as i32);
        connection.set_i32("queue-size", 1024)?;
        connection.set_i32("num-queues", if work.interrupts { queues } else { 0 })?;
        connection.set_i32("num-poll-queues", if work.interrupts { 0 } else { queues })?;
        let started = connection.start()?;
        connection.map_mem_region(&ram.region(buffers))?;
        let driver = |queue| Driver {
            queue,
            buffers: ram.buffers()..ram.buffers() + buffers,
            capacity,
            rng: fastrand::Rng::new(),
            vectors: vec![Vec::new(); MAX_DEPTH],
        };
        let drivers = started.queues.into_iter().chain(started.poll_queues).map(driver).collect();
        Ok(Self { drivers, _connection: connection })
    }

    pub fn capacity(&self) -> u64 {
        self.drivers[0].capacity
    }

    /// Writes the whole disk once, on all queues.
    pub fn fill(&mut self) -> Result<()> {
        let work = Work { queues: self.drivers.len(), ..FILLING };
        let next = AtomicU64::new(0);
        let filled = self.on_each_queue(work, |driver| {
            let capacity = driver.capacity;
            driver.pump(Op::Write, work, |_, _| {
                Some(next.fetch_add(MIB, Relaxed)).filter(|offset| offset + MIB <= capacity)
            })
        });
        filled.map(drop)
    }

    /// Writes from the start of the disk until a write fails, and returns how much it took.
    pub fn fill_until_refused(&mut self) -> Result<u64> {
        let capacity = self.capacity();
        let mut sent = 0;
        let result = self.drivers[0].pump(Op::Write, Work { depth: 1, ..FILLING }, |_, _| {
            sent += MIB;
            (sent <= capacity).then_some(sent - MIB)
        });
        match result {
            Err(error) if !error.is::<std::io::Error>() => Err(error),
            _ => Ok(sent - MIB),
        }
    }

    /// Random requests for `duration`, and at least one round of them.
    pub fn run(&mut self, work: Work, op: Op, duration: Duration) -> Result<Sample> {
        let bytes = work.shape.bytes() as u64;
        self.on_each_queue(work, |driver| {
            let positions = driver.capacity / bytes;
            let mut end = None;
            driver.pump(op, work, |rng, now| {
                let end = *end.get_or_insert(now + duration.as_nanos() as u64);
                (now <= end).then(|| rng.u64(..positions) * bytes)
            })
        })
    }

    /// Random requests that move `total` bytes in all. The rate is that of the whole run, since
    /// the queues that end last have the back end to themselves.
    pub fn transfer(&mut self, work: Work, op: Op, total: u64) -> Result<Sample> {
        let bytes = work.shape.bytes() as u64;
        let each = total.div_ceil(bytes * work.queues.min(self.drivers.len()) as u64);
        let began = Instant::now();
        let sample = self.on_each_queue(work, |driver| {
            let positions = driver.capacity / bytes;
            let mut left = 0..each;
            driver.pump(op, work, |rng, _| left.next().map(|_| rng.u64(..positions) * bytes))
        })?;
        Ok(Sample { per_second: sample.requests as f64 / began.elapsed().as_secs_f64(), ..sample })
    }

    fn on_each_queue(
        &mut self,
        work: Work,
        drive: impl Fn(&mut Driver) -> Result<Sample> + Sync,
    ) -> Result<Sample> {
        let drive = &drive;
        std::thread::scope(|scope| {
            let drivers = self.drivers.iter_mut().take(work.queues);
            let threads: Vec<_> = drivers.map(|it| scope.spawn(move || drive(it))).collect();
            let mut sum = Sample::default();
            for thread in threads {
                sum.merge(thread.join().ok().context("a thread failed")??);
            }
            Ok(sum)
        })
    }
}

impl Driver {
    fn submit(&mut self, op: Op, shape: Shape, offset: u64, slot: usize) {
        let (segments, len) = match shape {
            Shape::Contiguous(bytes) => (1, bytes),
            Shape::Pages(pages) => (pages, PAGE),
        };
        let vector = &mut self.vectors[slot];
        vector.clear();
        for _ in 0..segments {
            let address = self.buffers.start + self.rng.usize(..self.buffers.len() / len) * len;
            vector.push(iovec { iov_base: address as *mut _, iov_len: len });
        }
        let flags = ReqFlags::empty();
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
        let mut free: Vec<_> = (0..work.depth).collect();
        let mut started = vec![0; work.depth];
        let mut sample = Sample::default();
        let began = now_ns();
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
            let second = ((now - began) / 1_000_000_000) as usize;
            sample.seconds.resize(second + 1, 0);
            sample.seconds[second] += count as u64;
            for completion in &completions[..count] {
                // SAFETY: `do_io` has filled this many.
                let Completion { user_data: slot, ret, .. } =
                    *unsafe { completion.assume_init_ref() };
                if ret != 0 {
                    return Err(std::io::Error::from_raw_os_error(-ret))
                        .context("a request failed");
                }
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

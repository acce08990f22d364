//! The load: random requests from a thread for each queue, and the buffers that they use.

use std::io;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use blkio::{Blkioq, Completion, ReqFlags, iovec};

use super::report::Sample;
use crate::cli::harness::{Connection, GuestMemory, complete};
use crate::device::block::PAGE;
use crate::device::{HostRange, Op};
use crate::sys::{host, now_ns};
use crate::text::size::MIB;

const MAX_DEPTH: usize = 256;
/// The start of guest memory holds no buffers. Holes are punched there, and fresh pages touched.
const SPARE: usize = 256 << 20;

#[derive(Clone, Copy, Default)]
pub struct Work {
    /// Each request has this many segments of `segment_len` bytes, from all over the buffers.
    pub segments: usize,
    pub segment_len: usize,
    pub queues: usize,
    /// Requests in flight on each queue.
    pub depth: usize,
    pub interrupts: bool,
    /// Between one request's end and the next one's start.
    pub pause: Duration,
}

impl Work {
    /// The length of each request.
    pub fn bytes(self) -> usize {
        self.segments * self.segment_len
    }
}

const NO_PAUSE: Duration = Duration::ZERO;
pub const ONE_PAGE: Work = Work {
    segments: 1,
    segment_len: PAGE,
    queues: 1,
    depth: 1,
    interrupts: false,
    pause: NO_PAUSE,
};
pub const FILLING: Work = Work { segment_len: 1 << 20, depth: 8, interrupts: true, ..ONE_PAGE };

/// What happens to guest memory while requests run.
#[derive(Clone, Copy)]
pub enum Churn {
    /// 100 holes a second, as from a balloon or free page reporting.
    Holes,
    /// First touches of pages without pause, as in a guest that has just booted.
    FreshPages,
}

/// `len` bytes that nothing can compress.
pub fn noise(len: usize) -> Vec<u8> {
    let mut data = vec![0; len];
    fastrand::fill(&mut data);
    data
}

/// Does `work` while another thread runs `background`, which is told whether to go on.
pub fn alongside<W, B: Send>(
    background: impl FnOnce(&dyn Fn() -> bool) -> Result<B> + Send,
    work: impl FnOnce() -> Result<W>,
) -> Result<(W, B)> {
    let working = AtomicBool::new(true);
    std::thread::scope(|scope| {
        let thread = scope.spawn(|| background(&|| working.load(Relaxed)));
        let result = work();
        working.store(false, Relaxed);
        Ok((result?, thread.join().ok().context("a thread failed")??))
    })
}

pub struct Buffers {
    memory: GuestMemory,
    /// How many bytes of buffers exist so far.
    pub filled: usize,
}

impl Buffers {
    /// Reserves addresses for up to `most` bytes of buffers.
    pub fn new(most: usize) -> Result<Self> {
        Ok(Self { memory: GuestMemory::new(SPARE + most)?, filled: 0 })
    }

    /// Makes sure that the first `len` bytes of buffers exist. New ones get random data.
    pub fn fill(&mut self, len: usize) {
        self.repeat(&noise(1 << 20), self.filled..len);
    }

    /// Puts `data` in a range of the buffers over and over, on all cores.
    pub fn repeat(&mut self, data: &[u8], range: Range<usize>) {
        self.filled = self.filled.max(range.end);
        let threads = host::cpu_count();
        let fill_share = &|thread: usize| {
            for offset in range.clone().step_by(data.len()).skip(thread).step_by(threads) {
                let len = data.len().min(range.end - offset);
                let part = self.memory.mapping.bytes().subslice(SPARE + offset, len);
                part.expect("the mapping was made for the largest row").copy_from(data);
            }
        };
        std::thread::scope(|scope| {
            (0..threads).for_each(|thread| drop(scope.spawn(move || fill_share(thread))));
        });
    }

    /// Some of the buffers, as a device in this process can pin them.
    pub fn range(&self, offset: usize, len: usize) -> HostRange<'_> {
        let file = Some((self.memory.file.as_fd(), (SPARE + offset) as u64));
        HostRange { address: self.memory.mapping.as_ptr().wrapping_add(SPARE + offset), len, file }
    }

    /// Churns the spare pages while `go_on` says so, and then gives them back.
    pub fn churn(&self, churn: Option<Churn>, go_on: impl Fn() -> bool) -> Result<()> {
        let Some(churn) = churn else { return Ok(()) };
        // SAFETY: each offset lies in the spare pages, which are mapped and hold nothing.
        let touch = |offset| unsafe { self.memory.mapping.as_ptr().add(offset).write_volatile(1) };
        let mut next_hole = Instant::now();
        for offset in (0..SPARE).step_by(PAGE).cycle().take_while(|_| go_on()) {
            match churn {
                Churn::Holes => {
                    touch(offset);
                    self.memory.punch(offset, PAGE)?;
                    next_hole += Duration::from_millis(10);
                    std::thread::sleep(next_hole.saturating_duration_since(Instant::now()));
                }
                Churn::FreshPages => {
                    // Each lap needs pages that are fresh again. Small holes keep the pauses short.
                    if offset.is_multiple_of(1 << 20) {
                        self.memory.punch(offset, 1 << 20)?;
                    }
                    touch(offset);
                }
            }
        }
        self.memory.punch(0, SPARE)
    }
}

/// It must be dropped before its buffers. Its queues are dropped before their connection.
pub struct Client {
    queues: Vec<Queue>,
    pub connection: Connection,
}

impl Client {
    /// Starts the queues that `work` needs. Requests use the first `len` bytes of `buffers`.
    pub fn new(mut disk: Connection, work: Work, buffers: &Buffers, len: usize) -> Result<Self> {
        ensure!(disk.capacity >= MIB, "the disk is smaller than 1 MiB");
        let queues = disk.start(work.queues, work.interrupts)?;
        disk.share(&buffers.memory, SPARE + len)?;
        let start = buffers.range(0, len).address as usize;
        let queue = |blkio| Queue {
            blkio,
            buffers: start..start + len,
            rng: fastrand::Rng::new(),
            vectors: vec![Vec::new(); MAX_DEPTH],
        };
        Ok(Self { queues: queues.into_iter().map(queue).collect(), connection: disk })
    }

    /// Writes the whole disk once, on all queues.
    pub fn fill(&mut self) -> Result<()> {
        let (next, capacity) = (AtomicU64::new(0), self.connection.capacity);
        let next = || Some(next.fetch_add(MIB, Relaxed)).filter(|offset| offset + MIB <= capacity);
        let fill = |queue: &mut Queue| queue.pump(Op::Write, FILLING, |_, _| next());
        Sample::in_parallel(&mut self.queues, fill).map(drop)
    }

    /// Writes from the start of the disk until a write fails, and returns how much it took.
    pub fn fill_until_refused(&mut self) -> Result<u64> {
        let mut sent = 0;
        let result = self.queues[0].pump(Op::Write, Work { depth: 1, ..FILLING }, |_, _| {
            sent += MIB;
            (sent <= self.connection.capacity).then_some(sent - MIB)
        });
        result.err().filter(|error| !error.is::<io::Error>()).map_or(Ok(sent - MIB), Err)
    }

    /// Random requests for `duration`, and at least one round of them.
    pub fn run(&mut self, work: Work, op: Op, duration: Duration) -> Result<Sample> {
        let bytes = work.bytes() as u64;
        let positions = self.connection.capacity / bytes;
        Sample::in_parallel(self.queues.iter_mut().take(work.queues), |queue| {
            let mut end = None;
            queue.pump(op, work, |rng, now| {
                let end = *end.get_or_insert(now + duration.as_nanos() as u64);
                (now <= end).then(|| rng.u64(..positions) * bytes)
            })
        })
    }

    /// Random requests that move `total` bytes in all.
    pub fn transfer(&mut self, work: Work, op: Op, total: u64) -> Result<Sample> {
        let bytes = work.bytes() as u64;
        let positions = self.connection.capacity / bytes;
        let each = total.div_ceil(bytes * work.queues.min(self.queues.len()) as u64);
        let began = Instant::now();
        let sample = Sample::in_parallel(self.queues.iter_mut().take(work.queues), |queue| {
            let mut left = 0..each;
            queue.pump(op, work, |rng, _| left.next().map(|_| rng.u64(..positions) * bytes))
        });
        // The rate is that of the whole run, since the last queues have the back end to themselves.
        Ok(sample?.since(began))
    }
}

struct Queue {
    blkio: Blkioq,
    /// The addresses at which buffers may lie.
    buffers: Range<usize>,
    rng: fastrand::Rng,
    /// Each request's segments, which must outlive it.
    vectors: Vec<Vec<iovec>>,
}

// SAFETY: the pointers are into shared memory that stays mapped while the client lives.
unsafe impl Send for Queue {}

impl Queue {
    fn submit(&mut self, op: Op, work: Work, offset: u64, slot: usize) {
        let (vector, len) = (&mut self.vectors[slot], work.segment_len);
        vector.clear();
        for _ in 0..work.segments {
            let address = self.buffers.start + self.rng.usize(..self.buffers.len() / len) * len;
            vector.push(iovec { iov_base: address as *mut _, iov_len: len });
        }
        let (queue, flags) = (&mut self.blkio, ReqFlags::empty());
        match (op, &vector[..]) {
            (Op::Read, [one]) => queue.read(offset, one.iov_base.cast(), len, slot, flags),
            (Op::Read, all) => queue.readv(offset, all.as_ptr(), all.len() as u32, slot, flags),
            (_, [one]) => queue.write(offset, one.iov_base.cast(), len, slot, flags),
            (_, all) => queue.writev(offset, all.as_ptr(), all.len() as u32, slot, flags),
        }
    }

    /// Keeps requests in flight until `next`, which is told the time, has no more offsets.
    fn pump(
        &mut self,
        op: Op,
        work: Work,
        mut next: impl FnMut(&mut fastrand::Rng, u64) -> Option<u64>,
    ) -> Result<Sample> {
        let mut room = [const { MaybeUninit::<Completion>::uninit() }; 32];
        let mut free: Vec<_> = (0..work.depth).collect();
        let mut started = vec![0; work.depth];
        let mut sample = Sample::default();
        let began = now_ns();
        let mut now = began;
        loop {
            while let Some(&slot) = free.last()
                && let Some(offset) = next(&mut self.rng, now)
            {
                free.pop();
                started[slot] = now;
                self.submit(op, work, offset, slot);
            }
            if free.len() == work.depth {
                sample.per_second = sample.requests as f64 * 1e9 / (now - began).max(1) as f64;
                return Ok(sample);
            }
            let completions = complete(&mut self.blkio, &mut room, 1)?;
            now = now_ns();
            let second = ((now - began) / 1_000_000_000) as usize;
            sample.seconds.resize(second + 1, 0);
            sample.seconds[second] += completions.len() as u64;
            for &Completion { user_data: slot, ret, .. } in completions {
                if ret != 0 {
                    return Err(io::Error::from_raw_os_error(-ret)).context("a request failed");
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
    }
}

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
use fastrand::Rng;

use super::report::Sample;
use crate::cli::harness::{Connection, SharedMemory, complete};
use crate::device::block::PAGE;
use crate::device::{HostRange, Op};
use crate::sys::{host, now_ns};
use crate::text::size::MIB;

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
    /// Each request starts where the last has ended, as when a guest swaps out.
    pub is_sequential: bool,
    /// Requests from this offset on are left out of the latencies.
    pub untimed_from: Option<u64>,
}

impl Work {
    /// The length of each request.
    pub fn bytes(self) -> usize {
        self.segments * self.segment_len
    }
}

pub const ONE_PAGE: Work = Work {
    segments: 1,
    segment_len: PAGE,
    queues: 1,
    depth: 1,
    interrupts: false,
    pause: Duration::ZERO,
    is_sequential: false,
    untimed_from: None,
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
    memory: SharedMemory,
    /// How many bytes of buffers exist so far.
    pub filled: usize,
}

impl Buffers {
    /// Reserves addresses for up to `most` bytes of buffers.
    pub fn new(most: usize) -> Result<Self> {
        Ok(Self { memory: SharedMemory::new(SPARE + most)?, filled: 0 })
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

/// A connection that sends random requests. It must be dropped before its buffers.
pub struct LoadClient {
    pub connection: Connection,
    /// The addresses at which requests' buffers may lie.
    buffers: Range<usize>,
}

impl LoadClient {
    /// Starts the queues that `work` needs. Requests use the first `len` bytes of `buffers`.
    pub fn new(mut disk: Connection, work: Work, buffers: &Buffers, len: usize) -> Result<Self> {
        ensure!(disk.capacity >= MIB, "the disk is smaller than 1 MiB");
        disk.start(work.queues, work.interrupts)?;
        disk.share(&buffers.memory, SPARE + len)?;
        let start = buffers.range(0, len).address as usize;
        Ok(Self { connection: disk, buffers: start..start + len })
    }

    /// Writes the whole disk once, on all queues.
    pub fn fill(&mut self) -> Result<()> {
        self.cover(Op::Write, self.connection.capacity)
    }

    /// Reads or writes each whole MiB of the first `len` bytes once, on all queues.
    pub fn cover(&mut self, op: Op, len: u64) -> Result<()> {
        let next = AtomicU64::new(0);
        let next = || Some(next.fetch_add(MIB, Relaxed)).filter(|offset| offset + MIB <= len);
        let work = Work { queues: self.connection.queues.len(), ..FILLING };
        self.on_each_queue(work, op, |_, _| next()).map(drop)
    }

    /// Writes from the start of the disk until a write fails, and returns how much the disk took.
    pub fn fill_until_refused(&mut self) -> Result<u64> {
        let (queue, work) = (&mut self.connection.queues[0], Work { depth: 1, ..FILLING });
        let mut sent = 0;
        let result = pump(queue, &self.buffers, work, Op::Write, |_, _| {
            sent += MIB;
            (sent <= self.connection.capacity).then_some(sent - MIB)
        });
        result.err().filter(|error| !error.is::<io::Error>()).map_or(Ok(sent - MIB), Err)
    }

    /// Random requests for `duration`, and at least one round of them.
    pub fn run(&mut self, work: Work, op: Op, duration: Duration) -> Result<Sample> {
        let bytes = work.bytes() as u64;
        let (positions, mut last) = (self.connection.capacity / bytes, None);
        self.run_at(work, op, duration, move |rng| {
            let following = last.filter(|_| work.is_sequential).map(|last| (last + 1) % positions);
            *last.insert(following.unwrap_or_else(|| rng.u64(..positions))) * bytes
        })
    }

    /// Like [`Self::run`], at the offsets that `choose` gives.
    pub fn run_at(
        &mut self,
        work: Work,
        op: Op,
        duration: Duration,
        mut choose: impl FnMut(&mut Rng) -> u64 + Clone + Sync,
    ) -> Result<Sample> {
        let mut end = None;
        self.on_each_queue(work, op, move |rng, now| {
            let end = *end.get_or_insert(now + duration.as_nanos() as u64);
            (now <= end).then(|| choose(rng))
        })
    }

    /// Random requests that move `total` bytes in all.
    pub fn transfer(&mut self, work: Work, op: Op, total: u64) -> Result<Sample> {
        let bytes = work.bytes() as u64;
        let (positions, began) = (self.connection.capacity / bytes, Instant::now());
        let queues = work.queues.min(self.connection.queues.len()) as u64;
        let mut left = 0..total.div_ceil(bytes * queues);
        let next = move |rng: &mut Rng, _| left.next().map(|_| rng.u64(..positions) * bytes);
        // The rate is that of the whole run, since the last queues have the back end to themselves.
        Ok(self.on_each_queue(work, op, next)?.since(began))
    }

    /// Runs [`pump`] on the queues of `work` at once. Each queue gets its own clone of `next`.
    fn on_each_queue<F>(&mut self, work: Work, op: Op, next: F) -> Result<Sample>
    where
        F: FnMut(&mut Rng, u64) -> Option<u64> + Clone + Sync,
    {
        let queues = self.connection.queues.iter_mut().take(work.queues);
        Sample::in_parallel(queues, |queue| pump(queue, &self.buffers, work, op, next.clone()))
    }
}

/// Keeps requests in flight until `next`, which is told the time, has no more offsets.
///
/// After an error the queue must not be used again, since it may still refer to freed segments.
fn pump(
    queue: &mut Blkioq,
    buffers: &Range<usize>,
    work: Work,
    op: Op,
    mut next: impl FnMut(&mut Rng, u64) -> Option<u64>,
) -> Result<Sample> {
    let mut room = [const { MaybeUninit::<Completion>::uninit() }; 32];
    let mut free: Vec<_> = (0..work.depth).collect();
    let mut started = vec![None; work.depth];
    // Each request's segments, which must outlive it.
    let unset = iovec { iov_base: std::ptr::null_mut(), iov_len: work.segment_len };
    let mut vectors = vec![vec![unset; work.segments]; work.depth];
    let (mut rng, mut sample) = (Rng::new(), Sample::default());
    let (len, flags) = (work.segment_len, ReqFlags::empty());
    let began = now_ns();
    let mut now = began;
    loop {
        while let Some(&slot) = free.last()
            && let Some(offset) = next(&mut rng, now)
        {
            free.pop();
            started[slot] = work.untimed_from.is_none_or(|from| offset < from).then_some(now);
            for segment in &mut vectors[slot] {
                segment.iov_base = (buffers.start + rng.usize(..buffers.len() / len) * len) as _;
            }
            match (op, &vectors[slot][..]) {
                (Op::Read, [one]) => queue.read(offset, one.iov_base.cast(), len, slot, flags),
                (Op::Read, all) => queue.readv(offset, all.as_ptr(), all.len() as u32, slot, flags),
                (_, [one]) => queue.write(offset, one.iov_base.cast(), len, slot, flags),
                (_, all) => queue.writev(offset, all.as_ptr(), all.len() as u32, slot, flags),
            }
        }
        if free.len() == work.depth {
            sample.per_second = sample.requests as f64 * 1e9 / (now - began).max(1) as f64;
            return Ok(sample);
        }
        let completions = complete(queue, &mut room, 1)?;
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
                sample.latencies_ns.extend(started[slot].map(|started| now - started));
            }
            free.push(slot);
        }
        if !work.pause.is_zero() {
            std::thread::sleep(work.pause);
            now = now_ns();
        }
    }
}

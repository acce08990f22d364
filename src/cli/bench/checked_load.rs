//! A load that checks every page that it reads, and notes how long requests wait.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use blkio::{Completion, ReqFlags};
use itertools::Itertools;

use crate::cli::harness::{Connection, SharedMemory, complete};
use crate::device::Op;
use crate::device::block::PAGE;

/// Requests in flight together.
const DEPTH: usize = 32;
/// The pages of one request, while the disk is filled.
const FILLING_PAGES: usize = 256;
const WORDS: usize = PAGE / 8;

pub struct CheckedLoad {
    // It is dropped before the memory that it has shared.
    connection: Connection,
    memory: SharedMemory,
    /// How often each page of the disk has been overwritten.
    versions: Vec<u32>,
}

impl CheckedLoad {
    /// Connects, and fills the disk. Its size is a whole number of MiB.
    pub fn start(socket: &Path) -> Result<Self> {
        let len = DEPTH * FILLING_PAGES * PAGE;
        let (memory, mut connection) = (SharedMemory::new(len)?, Connection::open(socket, true)?);
        connection.start(1, true)?;
        connection.share(&memory, len)?;
        let versions = vec![0; connection.capacity as usize / PAGE];
        let mut load = Self { connection, memory, versions };
        let starts = (0..load.pages()).step_by(FILLING_PAGES).map(|page| (Op::Write, page));
        for batch in starts.collect_vec().chunks(DEPTH) {
            load.batch(batch, FILLING_PAGES)?;
        }
        Ok(load)
    }

    pub fn pages(&self) -> usize {
        self.versions.len()
    }

    /// Sends random requests for `pages` while another thread does `work`. If `writes`, a quarter of
    /// them are writes. Returns the work's result, and the longest time that a batch took.
    pub fn during<T: Send>(
        &mut self,
        pages: Range<usize>,
        writes: bool,
        work: impl FnOnce() -> Result<T> + Send,
    ) -> Result<(T, Duration)> {
        std::thread::scope(|scope| {
            let worker = scope.spawn(work);
            let mut longest = Duration::ZERO;
            while !worker.is_finished() {
                let chosen = (0..DEPTH).map(|_| fastrand::usize(pages.clone())).unique();
                let op = || if writes && fastrand::u8(..4) == 0 { Op::Write } else { Op::Read };
                let batch = chosen.map(|page| (op(), page)).collect_vec();
                for &(_, page) in batch.iter().filter(|(op, _)| *op == Op::Write) {
                    self.versions[page] += 1;
                }
                longest = longest.max(self.batch(&batch, 1)?);
            }
            Ok((worker.join().ok().context("a thread failed")??, longest))
        })
    }

    /// The word that fills a page. It is never zero, so no piece of the disk is blank.
    fn word(&self, page: usize) -> u64 {
        (page as u64 + 1) << 32 | u64::from(self.versions[page])
    }

    /// One page of the buffers.
    fn buffer(&mut self, number: usize) -> &mut [u64] {
        assert!(number < DEPTH * FILLING_PAGES);
        let start = self.memory.mapping.as_ptr().wrapping_add(number * PAGE);
        // SAFETY: the page is mapped and aligned, and no request is using it between batches.
        unsafe { std::slice::from_raw_parts_mut(start.cast(), WORDS) }
    }

    /// Does requests of `count` pages each, at once. Returns how long the last one took.
    fn batch(&mut self, requests: &[(Op, usize)], count: usize) -> Result<Duration> {
        let each_page = || {
            requests.iter().flat_map(|&(op, first)| (first..first + count).map(move |it| (op, it)))
        };
        for (number, (op, page)) in each_page().enumerate() {
            let word = if op == Op::Write { self.word(page) } else { 0 };
            self.buffer(number).fill(word);
        }
        let (queue, len, began) = (&mut self.connection.queues[0], count * PAGE, Instant::now());
        for (number, &(op, page)) in requests.iter().enumerate() {
            let (offset, buffer) =
                ((page * PAGE) as u64, self.memory.mapping.as_ptr().wrapping_add(number * len));
            match op {
                Op::Read => queue.read(offset, buffer, len, 0, ReqFlags::empty()),
                _ => queue.write(offset, buffer, len, 0, ReqFlags::empty()),
            }
        }
        let mut room = [const { MaybeUninit::<Completion>::uninit() }; DEPTH];
        let completions = complete(queue, &mut room, requests.len())?;
        let took = began.elapsed();
        ensure!(completions.iter().all(|it| it.ret == 0), "a request failed");
        for (number, (_, page)) in each_page().enumerate().filter(|(_, (op, _))| *op == Op::Read) {
            let word = self.word(page);
            ensure!(self.buffer(number).iter().all(|it| *it == word), "page {page} has WRONG DATA");
        }
        Ok(took)
    }
}

//! A stand-in for a guest: it sends mixed requests through libblkio and checks every byte it reads.

use std::fs::File;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use blkio::{Blkio, Blkioq, Completion, MemoryRegion, ReqFlags, iovec};
use fastrand::Rng;
use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags};

use crate::sys::mapping::Mapping;

pub const QUEUES: usize = 4;
/// The requests of one round, which are all in flight together.
const REQUESTS: usize = 16;
/// The guest memory that each of them has to itself.
const BUFFER: usize = 1 << 20;
const MEMORY: usize = REQUESTS * BUFFER;
/// A disk's size must be a multiple of this, so that each request has a zone of whole buffers.
pub const SIZE_UNIT: usize = MEMORY;
const MAX_SEGMENTS: usize = 4;
/// Longer than the 15 s after which the daemon fails the requests of a hung device.
const STALL: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Read,
    Write,
    Discard,
    WriteZeroes,
}

struct Request {
    kind: Kind,
    queue: usize,
    /// Where it starts on the disk.
    offset: usize,
    /// Its buffers, in guest memory.
    segments: Vec<Range<usize>>,
}

impl Request {
    fn len(&self) -> usize {
        self.segments.iter().map(Range::len).sum()
    }

    /// Each buffer, with the part of the disk that it stands for.
    fn parts(&self) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        let mut next = self.offset;
        self.segments.iter().map(move |segment| {
            let on_disk = next..next + segment.len();
            next = on_disk.end;
            (segment.clone(), on_disk)
        })
    }
}

/// The daemon answered a request with an error, as opposed to wrong data or no answer.
#[derive(Debug)]
pub struct IoError {
    offset: usize,
    len: usize,
}

impl std::fmt::Display for IoError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "a request for {} bytes at offset {} got an I/O error", self.len, self.offset)
    }
}

impl std::error::Error for IoError {}

pub struct Guest {
    // The fields are dropped in this order: the queues, their connection, and then its memory.
    queues: Vec<Blkioq>,
    _connection: Blkio,
    mapping: Mapping,
    /// The same memory as `mapping`. Buffers are filled and read back through it.
    file: File,
    /// What the disk must hold.
    expected: Vec<u8>,
    block_size: usize,
    /// Whether to write data that shrinks, in place of random bytes.
    pub writes_packable_data: bool,
    rng: Rng,
    requests: u64,
}

/// Turns random pages into pages of every shape: some stay, and in the others stretches of any
/// length repeat what came any distance before.
fn make_packable(rng: &mut Rng, bytes: &mut [u8]) {
    for page in bytes.chunks_mut(4096) {
        let longest_repeat = [0, 12, 40, 300, 4096][rng.usize(..5)];
        let mut done = rng.usize(1..32);
        while done < page.len() {
            let distance = rng.usize(1..=done);
            let end = page.len().min(done + rng.usize(..=longest_repeat));
            for at in done..end {
                page[at] = page[at - distance];
            }
            done = end + rng.usize(1..16);
        }
    }
}

impl Guest {
    /// Connects to a new disk, which must be blank.
    pub fn connect(socket: &Path) -> Result<Self> {
        let mut connection = Blkio::new("virtio-blk-vhost-user")?;
        connection.set_str("path", socket.to_str().context("the socket's path is not UTF-8")?)?;
        connection.connect().context("cannot connect to the disk")?;
        let size = connection.get_u64("capacity")? as usize;
        let block_size = connection.get_i32("request-alignment")? as usize;
        connection.set_i32("num-queues", QUEUES as i32)?;
        let queues = connection.start()?.queues;

        // Sealed as QEMU seals a guest's memory, since some drivers can pin no other kind.
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = File::from(rustix::fs::memfd_create("selftest", flags)?);
        file.write_all_at(&vec![0; MEMORY], 0)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        let mapping = Mapping::shared(&file, 0, MEMORY)?;
        connection.map_mem_region(&MemoryRegion {
            addr: mapping.as_ptr() as usize,
            iova: 0,
            len: MEMORY,
            fd: file.as_raw_fd(),
            fd_offset: 0,
            flags: 0,
        })?;
        Ok(Self {
            queues,
            _connection: connection,
            mapping,
            file,
            expected: vec![0; size],
            block_size,
            writes_packable_data: false,
            rng: Rng::new(),
            requests: 0,
        })
    }

    /// How many requests have been answered and checked.
    pub fn requests(&self) -> u64 {
        self.requests
    }

    /// Writes new data over the whole disk.
    pub fn fill_disk(&mut self) -> Result<()> {
        self.sweep(Kind::Write)
    }

    /// Reads the whole disk and compares it.
    pub fn check_disk(&mut self) -> Result<()> {
        self.sweep(Kind::Read)
    }

    fn sweep(&mut self, kind: Kind) -> Result<()> {
        for start in (0..self.expected.len()).step_by(MEMORY) {
            let request = |index: usize| {
                let buffer = index * BUFFER..(index + 1) * BUFFER;
                let offset = start + buffer.start;
                Request { kind, queue: index % QUEUES, offset, segments: vec![buffer] }
            };
            self.carry_out(&(0..REQUESTS).map(request).collect::<Vec<_>>())?;
        }
        Ok(())
    }

    /// Sends one round of requests of every kind, size and alignment, over all queues.
    pub fn mixed_round(&mut self) -> Result<()> {
        let requests: Vec<_> = (0..REQUESTS).map(|index| self.random_request(index)).collect();
        self.carry_out(&requests)
    }

    /// Gives all memory back to the host, as a balloon does. New pages then take its place.
    pub fn punch_holes(&self) -> Result<()> {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        rustix::fs::fallocate(&self.file, flags, 0, MEMORY as u64)?;
        Ok(self.file.write_all_at(&vec![0; MEMORY], 0)?)
    }

    /// Each request of a round keeps to its own buffer and its own zone of the disk, so that the
    /// order in which the daemon serves them does not matter.
    fn random_request(&mut self, index: usize) -> Request {
        let kind = match self.rng.u8(..10) {
            0 => Kind::Discard,
            1 => Kind::WriteZeroes,
            2..6 => Kind::Write,
            _ => Kind::Read,
        };
        let block = self.block_size;
        let count = self.rng.usize(1..=MAX_SEGMENTS);
        let room = BUFFER / count / 4096 * 4096;
        let mut segments = Vec::new();
        for place in 0..count {
            // A device copies aligned buffers in place, and the daemon must stage the others.
            let misalignment = if self.rng.u8(..8) == 0 { self.rng.usize(1..16) } else { 0 };
            let len = match self.rng.u8(..4) {
                0 => block * self.rng.usize(1..room / block),
                1 => block * self.rng.usize(1..16),
                _ => 4096,
            };
            let start = index * BUFFER + place * room + misalignment;
            segments.push(start..start + len);
        }
        self.rng.shuffle(&mut segments);
        let zone = self.expected.len() / REQUESTS;
        let len: usize = segments.iter().map(Range::len).sum();
        let offset = index * zone + block * self.rng.usize(..=(zone - len) / block);
        Request { kind, queue: self.rng.usize(..QUEUES), offset, segments }
    }

    fn carry_out(&mut self, requests: &[Request]) -> Result<()> {
        // libblkio may read these lists until their requests are answered.
        let vectors: Vec<_> = requests.iter().map(|request| self.vector(request)).collect();
        for request in requests {
            self.prepare(request)?;
        }
        for (index, (request, vector)) in requests.iter().zip(&vectors).enumerate() {
            self.enqueue(request, vector, index);
        }
        // Every queue is set going before any is waited for, so that they run at the same time.
        for queue in &mut self.queues {
            queue.do_io(&mut [], 0, None, None)?;
        }
        let mut failed = Vec::new();
        for queue in 0..QUEUES {
            let sent = requests.iter().filter(|request| request.queue == queue).count();
            failed.extend(self.await_answers(queue, sent)?);
        }
        // Wrong data is the graver finding, so it is looked for even if some requests failed.
        for (index, request) in requests.iter().enumerate() {
            if request.kind == Kind::Read && !failed.contains(&index) {
                self.compare(request)?;
            }
        }
        if let Some(&index) = failed.first() {
            bail!(IoError { offset: requests[index].offset, len: requests[index].len() });
        }
        self.requests += requests.len() as u64;
        Ok(())
    }

    fn vector(&self, request: &Request) -> Vec<iovec> {
        let entry = |segment: &Range<usize>| iovec {
            iov_base: self.mapping.as_ptr().wrapping_add(segment.start).cast(),
            iov_len: segment.len(),
        };
        request.segments.iter().map(entry).collect()
    }

    /// Fills a request's buffers, and notes what it will do to the disk.
    fn prepare(&mut self, request: &Request) -> Result<()> {
        for (segment, on_disk) in request.parts() {
            let expected = &mut self.expected[on_disk];
            match request.kind {
                Kind::Read => {
                    // Every byte starts out wrong, so a copy that never happens cannot pass.
                    let wrong: Vec<_> = expected.iter().map(|byte| !byte).collect();
                    self.file.write_all_at(&wrong, segment.start as u64)?;
                }
                Kind::Write => {
                    self.rng.fill(expected);
                    if self.writes_packable_data {
                        make_packable(&mut self.rng, expected);
                    }
                    self.file.write_all_at(expected, segment.start as u64)?;
                }
                Kind::Discard | Kind::WriteZeroes => expected.fill(0),
            }
        }
        Ok(())
    }

    fn enqueue(&mut self, request: &Request, vector: &[iovec], index: usize) {
        let queue = &mut self.queues[request.queue];
        let offset = request.offset as u64;
        let flags = ReqFlags::empty();
        match request.kind {
            Kind::Read => queue.readv(offset, vector.as_ptr(), vector.len() as u32, index, flags),
            Kind::Write => queue.writev(offset, vector.as_ptr(), vector.len() as u32, index, flags),
            Kind::Discard => queue.discard(offset, request.len() as u64, index, flags),
            Kind::WriteZeroes => queue.write_zeroes(offset, request.len() as u64, index, flags),
        }
    }

    /// Waits for `count` answers on a queue. Returns the indexes of the requests that failed.
    fn await_answers(&mut self, queue: usize, count: usize) -> Result<Vec<usize>> {
        let mut answers = [const { MaybeUninit::<Completion>::uninit() }; REQUESTS];
        let mut timeout = STALL;
        let answered = self.queues[queue]
            .do_io(&mut answers, count, Some(&mut timeout), None)
            .with_context(|| format!("queue {queue} gave no answer within {STALL:?}"))?;
        ensure!(answered == count, "queue {queue} answered {answered} of {count} requests");
        // SAFETY: `do_io` has filled in this many.
        let answers = answers[..answered].iter().map(|answer| unsafe { answer.assume_init_ref() });
        Ok(answers.filter(|answer| answer.ret != 0).map(|answer| answer.user_data).collect())
    }

    fn compare(&self, request: &Request) -> Result<()> {
        for (segment, on_disk) in request.parts() {
            let mut found = vec![0; segment.len()];
            self.file.read_exact_at(&mut found, segment.start as u64)?;
            let expected = &self.expected[on_disk.clone()];
            if found == expected {
                continue;
            }
            let wrong: Vec<_> = (0..found.len()).filter(|&at| found[at] != expected[at]).collect();
            bail!(
                "WRONG DATA: {} of {} bytes that were read differ, the first at offset {} \
                 ({:#04x} in place of {:#04x})",
                wrong.len(),
                found.len(),
                on_disk.start + wrong[0],
                found[wrong[0]],
                expected[wrong[0]]
            );
        }
        Ok(())
    }
}

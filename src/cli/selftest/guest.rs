//! A stand-in for a guest: it sends mixed requests and checks every byte that it reads.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use blkio::{ReqFlags, iovec};
use fastrand::Rng;

use crate::cli::harness::{Connection, SharedMemory, complete};

pub const QUEUES: usize = 4;
/// The requests of one round, which are all in flight together.
const REQUESTS: usize = 16;
/// The guest memory that each request has to itself.
const BUFFER: usize = 1 << 20;
/// A disk's size must be a multiple of this, so that each request has a zone of whole buffers.
pub const MEMORY: usize = REQUESTS * BUFFER;
const MAX_SEGMENTS: usize = 4;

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
    on_disk: Range<usize>,
    /// Its buffers, in guest memory.
    segments: Vec<Range<usize>>,
}

impl Request {
    /// The start of each buffer, with the part of the disk that the buffer stands for.
    fn parts(&self) -> impl Iterator<Item = (u64, Range<usize>)> {
        let mut next = self.on_disk.start;
        self.segments.iter().map(move |segment| {
            next += segment.len();
            (segment.start as u64, next - segment.len()..next)
        })
    }
}

/// The daemon answered a request with an error, as opposed to wrong data or no answer.
#[derive(Debug, thiserror::Error)]
#[error("a request for {} bytes at offset {} got an I/O error", .0.len(), .0.start)]
pub struct IoError(Range<usize>);

pub struct FakeGuest {
    // The connection is declared first, so that it ends before its memory.
    connection: Connection,
    memory: SharedMemory,
    /// What the disk must hold.
    expected: Vec<u8>,
    /// Whether to write data that shrinks, in place of random bytes.
    pub writes_compressible: bool,
    /// How many requests have been answered and checked.
    pub requests: usize,
}

/// Gives random pages every degree of compressibility. Some stay random. In the others, stretches
/// of any length repeat the bytes that came any distance before.
fn make_compressible(bytes: &mut [u8]) {
    let mut rng = Rng::new();
    for page in bytes.chunks_mut(4096) {
        let longest_repeat = [0, 12, 40, 300, 4096][rng.usize(..5)];
        let mut done = rng.usize(1..32);
        while done < page.len() {
            let distance = rng.usize(1..=done);
            let end = page.len().min(done + rng.usize(..=longest_repeat));
            (done..end).for_each(|at| page[at] = page[at - distance]);
            done = end + rng.usize(1..16);
        }
    }
}

impl FakeGuest {
    /// Connects to a new disk, which must be blank.
    pub fn connect(socket: &Path) -> Result<Self> {
        let memory = SharedMemory::new(MEMORY)?;
        memory.file.write_all_at(&vec![0; MEMORY], 0)?;
        let mut connection = Connection::open(socket, true)?;
        connection.start(QUEUES, true)?;
        connection.share(&memory, MEMORY)?;
        let expected = vec![0; connection.capacity as usize];
        Ok(Self { connection, memory, expected, writes_compressible: false, requests: 0 })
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
            self.carry_out(std::array::from_fn(|index| {
                let buffer = index * BUFFER..(index + 1) * BUFFER;
                let on_disk = start + buffer.start..start + buffer.end;
                Request { kind, queue: index % QUEUES, on_disk, segments: vec![buffer] }
            }))?;
        }
        Ok(())
    }

    /// Sends one round of requests of every kind, size and alignment, over all queues.
    pub fn mixed_round(&mut self) -> Result<()> {
        self.carry_out(std::array::from_fn(|index| self.random_request(index)))
    }

    /// Gives all memory back to the host, as a balloon does. New pages then take its place.
    pub fn replace_memory(&self) -> Result<()> {
        self.memory.punch(0, MEMORY)?;
        Ok(self.memory.file.write_all_at(&vec![0; MEMORY], 0)?)
    }

    /// Each request of a round keeps to its own buffer and its own zone of the disk, so that the
    /// order in which the daemon serves them does not matter.
    fn random_request(&self, index: usize) -> Request {
        let (mut rng, block) = (Rng::new(), self.connection.block_size);
        let kind = match rng.u8(..10) {
            0 => Kind::Discard,
            1 => Kind::WriteZeroes,
            2..6 => Kind::Write,
            _ => Kind::Read,
        };
        let count = rng.usize(1..=MAX_SEGMENTS);
        let room = BUFFER / count / 4096 * 4096;
        let mut segments = Vec::new();
        for place in 0..count {
            // A device copies aligned buffers in place, and the daemon must stage the others.
            let misalignment = if rng.u8(..8) == 0 { rng.usize(1..16) } else { 0 };
            let len = match rng.u8(..4) {
                0 => block * rng.usize(1..room / block),
                1 => block * rng.usize(1..16),
                _ => 4096,
            };
            let start = index * BUFFER + place * room + misalignment;
            segments.push(start..start + len);
        }
        rng.shuffle(&mut segments);
        let zone = self.expected.len() / REQUESTS;
        let len: usize = segments.iter().map(Range::len).sum();
        let offset = index * zone + block * rng.usize(..=(zone - len) / block);
        Request { kind, queue: rng.usize(..QUEUES), on_disk: offset..offset + len, segments }
    }

    fn carry_out(&mut self, requests: [Request; REQUESTS]) -> Result<()> {
        requests.iter().try_for_each(|request| self.prepare(request))?;
        let base = self.memory.mapping.as_ptr();
        let entry = |it: &Range<usize>| iovec {
            iov_base: base.wrapping_add(it.start).cast(),
            iov_len: it.len(),
        };
        // libblkio may read these lists until their requests are answered.
        let vectors =
            requests.each_ref().map(|it| it.segments.iter().map(entry).collect::<Vec<_>>());
        for (index, (request, vector)) in requests.iter().zip(&vectors).enumerate() {
            let (queue, flags) = (&mut self.connection.queues[request.queue], ReqFlags::empty());
            let (offset, len) = (request.on_disk.start as u64, request.on_disk.len() as u64);
            let (list, count) = (vector.as_ptr(), vector.len() as u32);
            match request.kind {
                Kind::Read => queue.readv(offset, list, count, index, flags),
                Kind::Write => queue.writev(offset, list, count, index, flags),
                Kind::Discard => queue.discard(offset, len, index, flags),
                Kind::WriteZeroes => queue.write_zeroes(offset, len, index, flags),
            }
        }
        // Every queue is set going before any is waited for, so that they run at the same time.
        let queues = &mut self.connection.queues;
        queues.iter_mut().try_for_each(|it| it.do_io(&mut [], 0, None, None).map(drop))?;
        let mut failed = Vec::new();
        for (number, queue) in queues.iter_mut().enumerate() {
            let sent = requests.iter().filter(|request| request.queue == number).count();
            let mut room = [const { MaybeUninit::uninit() }; REQUESTS];
            let answers = complete(queue, &mut room, sent).context(format!("queue {number}"))?;
            let answered = answers.len();
            ensure!(answered == sent, "queue {number} answered {answered} of {sent} requests");
            failed.extend(answers.iter().filter(|it| it.ret != 0).map(|it| it.user_data));
        }
        // Wrong data is the graver finding, so it is looked for even if some requests failed.
        for (index, request) in requests.iter().enumerate() {
            if request.kind == Kind::Read && !failed.contains(&index) {
                request.parts().try_for_each(|(buffer, on_disk)| self.compare(buffer, on_disk))?;
            }
        }
        ensure!(failed.is_empty(), IoError(requests[failed[0]].on_disk.clone()));
        self.requests += REQUESTS;
        Ok(())
    }

    /// Fills a request's buffers, and notes what it will do to the disk.
    fn prepare(&mut self, request: &Request) -> Result<()> {
        for (buffer, on_disk) in request.parts() {
            let expected = &mut self.expected[on_disk];
            match request.kind {
                Kind::Read => {
                    // Every byte starts out wrong, so a copy that never happens cannot pass.
                    let wrong: Vec<_> = expected.iter().map(|byte| !byte).collect();
                    self.memory.file.write_all_at(&wrong, buffer)?;
                }
                Kind::Write => {
                    Rng::new().fill(expected);
                    if self.writes_compressible {
                        make_compressible(expected);
                    }
                    self.memory.file.write_all_at(expected, buffer)?;
                }
                Kind::Discard | Kind::WriteZeroes => expected.fill(0),
            }
        }
        Ok(())
    }

    fn compare(&self, buffer: u64, on_disk: Range<usize>) -> Result<()> {
        let (start, len, expected) = (on_disk.start, on_disk.len(), &self.expected[on_disk]);
        let mut found = vec![0; len];
        self.memory.file.read_exact_at(&mut found, buffer)?;
        if found == expected {
            return Ok(());
        }
        let wrong: Vec<_> = (0..len).filter(|&at| found[at] != expected[at]).collect();
        let (count, offset) = (wrong.len(), start + wrong[0]);
        let (found, expected) = (found[wrong[0]], expected[wrong[0]]);
        bail!(
            "WRONG DATA: {count} of {len} bytes that were read differ, the first at offset \
             {offset} ({found:#04x} in place of {expected:#04x})"
        )
    }
}

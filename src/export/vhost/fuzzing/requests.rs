//! The chain and request targets. The input describes valid requests, and a few bytes to corrupt.

use std::sync::LazyLock;

use itertools::concat;
use parking_lot::Mutex;
use virtio_bindings::virtio_blk::{VIRTIO_BLK_T_IN as READ, VIRTIO_BLK_T_OUT as WRITE, *};
use virtio_bindings::virtio_ring::{VRING_DESC_F_INDIRECT, VRING_DESC_F_WRITE};

use super::{Buffer, Input, MemoryFile, link, start_disk};
use crate::disk::{Attachment, FileIdentity, Fingerprint, ObservedGuest, RingPlace};
use crate::export::blk::Chain;
use crate::export::vhost::dirty_log::{DirtyLog, LogSpec};
use crate::export::vhost::virtqueue::{RingLayout, Virtqueue, walk};
use crate::export::vhost::worker::{Events, Setup, Worker, WorkerFlags};
use crate::sys::sync::EventFd;

// Guest memory has the descriptor table, both rings, indirect tables and headers, and then data.
const AVAILABLE: u64 = 0x800;
const USED: u64 = 0xa00;
const TABLES: u64 = 0x1000;
const DATA: u64 = 0x2000;
const MEMORY: u64 = 0x20000;
const LAYOUT: RingLayout =
    RingLayout { size: 128, descriptors: 0, available: AVAILABLE, used: USED, event_index: true };
/// It follows guest memory in its file.
const GUARD: [u8; 4096] = [0x5a; 4096];
const LOG_LEN: u64 = MEMORY / 4096 / 8;
const ZEROING: [u32; 2] = [VIRTIO_BLK_T_DISCARD, VIRTIO_BLK_T_WRITE_ZEROES];

struct Request {
    head: u16,
    kind: u32,
    /// The bytes of the disk that it covers.
    range: std::ops::Range<usize>,
    /// The header, and what follows it.
    readable: Vec<u8>,
    /// The last byte is the status.
    writable: Vec<Buffer>,
}

/// Lays requests out in guest memory.
struct Guest<'a> {
    input: Input<'a>,
    bytes: Vec<u8>,
    next_slot: u16,
    next_table: u64,
    next_data: u64,
}

impl Guest<'_> {
    fn put(&mut self, address: u64, bytes: &[u8]) {
        self.bytes[address as usize..][..bytes.len()].copy_from_slice(bytes);
    }

    /// Spreads `len` bytes over a few buffers.
    fn cut(&mut self, mut len: u64, flags: u32, is_header: bool) -> Vec<Buffer> {
        let mut buffers = Vec::new();
        for left in (0..=self.input.below(4)).rev() {
            let part = if left == 0 { len } else { self.input.below(len + 1) };
            let next = if is_header { &mut self.next_table } else { &mut self.next_data };
            buffers.push(Buffer { address: *next, len: part, flags });
            *next += part + self.input.below(3) * 8;
            len -= part;
        }
        buffers
    }

    fn link(&mut self, table: u64, first: u16, buffers: &[Buffer]) {
        let slots: Vec<_> = (first..).take(buffers.len()).collect();
        link(table, &slots, buffers, |address, bytes| self.put(address, bytes));
    }

    /// Request `number` keeps to its own part of the disk.
    fn request(&mut self, number: u64) -> Request {
        let kinds = [READ, WRITE, READ, WRITE, ZEROING[0], ZEROING[1], VIRTIO_BLK_T_FLUSH];
        let kind = self.input.one_of(&kinds);
        let sector = number * 16 + self.input.below(8);
        let len = 512 * self.input.below(9);
        let mut readable = [kind.into(), sector].map(u64::to_le_bytes).concat();
        if kind == WRITE {
            readable.extend((0..len).map(|at| (at / 3 + sector + 1) as u8));
        } else if ZEROING.contains(&kind) {
            readable.extend([sector, len / 512].map(u64::to_le_bytes).concat());
        }
        let mut chain = self.cut(readable.len() as u64, 0, kind != WRITE);
        let mut rest = &readable[..];
        for buffer in &chain {
            self.put(buffer.address, rest.split_off(..buffer.len as usize).unwrap());
        }
        let writable = self.cut(if kind == READ { len + 1 } else { 1 }, VRING_DESC_F_WRITE, false);
        chain.extend(&writable);
        let direct = self.input.below(2 * chain.len() as u64) as usize;
        if direct < chain.len() {
            let indirect = chain.split_off(direct);
            let (address, len) = (self.next_table, 16 * indirect.len() as u64);
            self.next_table += len;
            self.link(address, 0, &indirect);
            chain.push(Buffer { address, len, flags: VRING_DESC_F_INDIRECT });
        }
        let head = self.next_slot;
        self.next_slot += chain.len() as u16;
        self.link(0, head, &chain);
        self.put(AVAILABLE + 4 + 2 * number, &head.to_le_bytes());
        self.put(AVAILABLE + 2, &(number as u16 + 1).to_le_bytes());
        let offset = sector as usize * 512;
        Request { head, kind, range: offset..offset + len as usize, readable, writable }
    }
}

/// Fills guest memory. Returns the requests, unless something was corrupted.
fn load(memory: &MemoryFile, input: &[u8]) -> Option<Vec<Request>> {
    let (input, bytes) = (Input(input), vec![0; MEMORY as usize]);
    let mut guest = Guest { input, bytes, next_slot: 0, next_table: TABLES, next_data: DATA };
    let count = guest.input.below(8) + 1;
    let corruptions = guest.input.below(8).saturating_sub(2);
    let requests = (0..count).map(|number| guest.request(number)).collect();
    let descriptors = (0, 16 * u64::from(guest.next_slot));
    let areas = [descriptors, (AVAILABLE, 4 + 2 * count), (TABLES, guest.next_table - TABLES + 1)];
    for _ in 0..corruptions {
        let (start, len) = guest.input.one_of(&areas);
        let address = start + guest.input.below(len);
        guest.bytes[address as usize] = guest.input.byte();
    }
    memory.write(0, &guest.bytes);
    (corruptions == 0).then_some(requests)
}

struct Fixture {
    setup: Setup,
    memory: MemoryFile,
    log: MemoryFile,
    /// The disk's contents, while they are known.
    model: Option<Vec<u8>>,
}

static FIXTURE: LazyLock<Mutex<Fixture>> = LazyLock::new(|| {
    let memory = MemoryFile::new(&[&[0; MEMORY as usize][..], &GUARD].concat());
    let disk = start_disk(&["ram=20K", "sim:0=8K", "ram"]);
    let attachment = Attachment::begin(&disk, std::time::Duration::ZERO).unwrap();
    let ring = RingPlace { file: FileIdentity::of(&memory.0).unwrap(), offset: USED };
    let (name, files, fingerprint) = (String::new(), vec![ring.file], Fingerprint::default());
    let guest = ObservedGuest { name, process: None, files, ring, fingerprint, is_complete: true };
    attachment.admit(&guest).unwrap();
    let log = MemoryFile::new(&[0; LOG_LEN as usize]);
    let dirty_log = DirtyLog::map(LogSpec { size: LOG_LEN, offset: 0 }, log.0.try_clone().unwrap());
    let setup = Setup {
        attachment,
        index: 0,
        // Two regions that touch.
        memory: memory.map(&[(0, 0x6100), (0x6100, MEMORY - 0x6100)]),
        pinner: None,
        layout: LAYOUT,
        log: Some(dirty_log.unwrap()),
        log_address: Some(USED),
        in_flight: None,
        lacks_flush: false,
        events: Events::default(),
        refused: false,
        region_deadline: 0,
        flags: WorkerFlags::default(),
        wake: EventFd::new().unwrap().into(),
    };
    Mutex::new(Fixture { setup, memory, log, model: None })
});

/// The chain parser alone: it ends, and gives a valid chain's bytes back exactly.
pub fn chain(input: &[u8]) {
    let Fixture { setup, memory, .. } = &*FIXTURE.lock();
    let requests = load(memory, input);
    let mut virtqueue = Virtqueue::new(&setup.memory, LAYOUT).unwrap();
    for ahead in 0..virtqueue.refresh().unwrap_or(0) {
        let (head, mut chain) = (virtqueue.head(ahead), Chain::default());
        virtqueue.table.prefetch_rest(&setup.memory, head);
        let walked = walk(&setup.memory, virtqueue.table, head, &mut chain, |_, _| ());
        let Some(request) = requests.as_ref().map(|requests| &requests[ahead]) else { continue };
        assert!(walked.is_ok_and(|walked| walked.defect.is_none()));
        let readable = std::iter::from_fn(|| chain.readable.read::<1>()).flatten();
        assert_eq!(readable.collect::<Vec<u8>>(), request.readable);
        let data_len = if request.kind == READ { request.range.len() } else { 0 };
        assert_eq!(chain.writable.len(), data_len);
    }
}

/// The whole request path: it ends, stays inside guest memory, and when valid matches a model and
/// logs all that it writes.
pub fn requests(input: &[u8]) {
    let Fixture { setup, memory, log, model } = &mut *FIXTURE.lock();
    let (requests, store) = (load(memory, input), &setup.attachment.disk.store);
    if requests.is_none() {
        *model = None;
    } else if model.is_none() {
        store.wipe().unwrap();
        *model = Some(vec![0; store.size() as usize]);
    }
    let before = memory.read(0, MEMORY);
    log.write(0, &[0; LOG_LEN as usize]);
    let mut worker = Worker::new(setup).unwrap();
    // A request that overwrites its own ring can feed it for ever, as a busy guest can.
    let mut rounds = 0;
    while worker.step(crate::sys::now_ns(), rounds < 1 << 12) || !worker.queue.requests.is_idle() {
        rounds += usize::from(worker.queue.requests.is_idle());
    }
    drop(worker);
    assert_eq!(memory.read(MEMORY, GUARD.len() as u64), GUARD);
    let (Some(requests), Some(model)) = (requests, model) else { return };
    let (after, log) = (memory.read(0, MEMORY), log.read(0, LOG_LEN));
    for (page, (old, new)) in before.chunks(4096).zip(after.chunks(4096)).enumerate() {
        assert!(old == new || log[page / 8] & 1 << (page % 8) != 0, "page {page} is not marked");
    }
    assert_eq!(memory.read(USED + 2, 2), (requests.len() as u16).to_le_bytes());
    for (number, Request { head, kind, range, readable, writable }) in (0..).zip(requests) {
        let mut got = concat(writable.iter().map(|it| memory.read(it.address, it.len)));
        let used = [head.into(), got.len() as u32].map(u32::to_le_bytes).concat();
        assert_eq!((memory.read(USED + 4 + 8 * number, 8), got.pop()), (used, Some(0)));
        match kind {
            READ => assert_eq!(got, model[range]),
            WRITE => model[range].copy_from_slice(&readable[16..]),
            _ if ZEROING.contains(&kind) => model[range].fill(0),
            _ => {}
        }
    }
}

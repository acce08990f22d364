//! The chain and request targets. The input describes valid requests, and then a few bytes to corrupt.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;

use super::input::Input;
use crate::disk::{Attachment, Evidence, FileIdentity, Fingerprint, RingPlace};
use crate::export::blk::Chain;
use crate::export::vhost::chain::walk;
use crate::export::vhost::dirty_log::{DirtyLog, LogSpec};
use crate::export::vhost::ring::{Ring, RingSpec};
use crate::export::vhost::worker::{Setup, Signals, Worker};
use crate::transfer::{GuestMemory, RegionSpec};

const DISK: u64 = 64 << 10;
const RING: u16 = 128;
/// Descriptors and both rings; then indirect tables and headers; then data.
const RINGS: u64 = 0x1000;
const TABLES: u64 = 0x2000;
/// Two regions that touch. The file goes on after them, and that part is nobody's.
const REGIONS: [(u64, u64); 2] = [(0, 0x6100), (0x6100, 0x19f00)];
const MEMORY: u64 = 0x20000;
const PAGE: usize = 4096;
const LOG_LEN: usize = MEMORY as usize / PAGE / 8;
const GUARD: [u8; 4096] = [0x5a; 4096];
// The kinds of request.
const READ: u64 = 0;
const WRITE: u64 = 1;
const FLUSH: u64 = 4;
const DISCARD: u64 = 11;
const WRITE_ZEROES: u64 = 13;

struct Request {
    head: u16,
    kind: u64,
    offset: usize,
    /// The header, and what follows it.
    readable: Vec<u8>,
    /// Where the writable buffers are. The last byte is the status.
    writable: Vec<(u64, u64)>,
    len: usize,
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

    fn cut(&mut self, mut len: u64, small: bool) -> Vec<(u64, u64)> {
        let mut buffers = Vec::new();
        for left in (0..=self.input.below(4)).rev() {
            let part = if left == 0 { len } else { self.input.below(len + 1) };
            let next = if small { &mut self.next_table } else { &mut self.next_data };
            buffers.push((*next, part));
            *next += part + self.input.below(3) * 8;
            len -= part;
        }
        buffers
    }

    /// Writes descriptors from `first` on into the table at `table`.
    fn link(&mut self, table: u64, first: u16, buffers: &[(u64, u64, u64)]) {
        for (index, &(address, len, flags)) in (first..).zip(buffers) {
            let more = u64::from(usize::from(index - first) + 1 < buffers.len());
            let rest = len | (flags | more) << 32 | u64::from(index + 1) << 48;
            self.put(
                table + 16 * u64::from(index),
                &[address, rest].map(u64::to_le_bytes).concat(),
            );
        }
    }

    /// Request `number` keeps to its own part of the disk.
    fn request(&mut self, number: u64) -> Request {
        let kind = self.input.one_of(&[READ, WRITE, READ, WRITE, DISCARD, WRITE_ZEROES, FLUSH]);
        let sector = number * 16 + self.input.below(8);
        let len = 512 * self.input.below(9);
        let mut readable = [kind, sector].map(u64::to_le_bytes).concat();
        match kind {
            WRITE => readable.extend((0..len).map(|at| (at / 3 + sector + 1) as u8)),
            DISCARD | WRITE_ZEROES => {
                readable.extend([sector, len / 512].map(u64::to_le_bytes).concat())
            }
            _ => {}
        }
        let outgoing = self.cut(readable.len() as u64, kind != WRITE);
        let writable = self.cut(if kind == READ { len + 1 } else { 1 }, false);
        let mut rest = &readable[..];
        for &(address, part) in &outgoing {
            self.put(address, rest.split_off(..part as usize).unwrap_or_default());
        }
        let tagged = |buffers: &[(u64, u64)], flags| -> Vec<_> {
            buffers.iter().map(|&(address, len)| (address, len, flags)).collect()
        };
        let mut chain = [tagged(&outgoing, 0), tagged(&writable, 2)].concat();
        let tail = chain
            .split_off(self.input.below(2 * chain.len() as u64).min(chain.len() as u64) as usize);
        if !tail.is_empty() {
            let table = self.next_table;
            self.next_table += 16 * tail.len() as u64;
            self.link(table, 0, &tail);
            chain.push((table, 16 * tail.len() as u64, 4));
        }
        let head = self.next_slot;
        self.next_slot += chain.len() as u16;
        self.link(0, head, &chain);
        self.put(0x804 + 2 * number, &head.to_le_bytes());
        self.put(0x802, &(number as u16 + 1).to_le_bytes());
        Request { head, kind, offset: sector as usize * 512, readable, writable, len: len as usize }
    }
}

struct Fixture {
    setup: Setup,
    file: File,
    log: File,
    /// The disk's contents, while they are known.
    model: Option<Vec<u8>>,
}

static FIXTURE: LazyLock<Mutex<Fixture>> =
    LazyLock::new(|| Mutex::new(Fixture::new().expect("the fixture")));

impl Fixture {
    fn new() -> anyhow::Result<Self> {
        let file = File::from(rustix::fs::memfd_create("guest", rustix::fs::MemfdFlags::CLOEXEC)?);
        file.write_all_at(&GUARD, MEMORY)?;
        let mut memory = GuestMemory::default();
        for (at, size) in REGIONS {
            let spec = RegionSpec { guest_address: at, size, user_address: at, file_offset: at };
            memory.add(spec, file.try_clone()?)?;
        }
        let folder = tempfile::tempdir()?;
        let builder = crate::Disk::builder(folder.path().join("socket")).size(DISK);
        let disk = builder.device("ram=20K").device("sim:0=8K").device("ram").start()?;
        let disk = &Box::leak(Box::new(disk)).served.disk;
        let attachment = Attachment::begin(disk, std::time::Duration::ZERO).expect("a vacant disk");
        let ring = RingPlace { file: FileIdentity::of(&file)?, offset: 0xa00 };
        attachment.admit(&Evidence {
            name: String::new(),
            process: None,
            files: vec![ring.file],
            ring,
            fingerprint: Fingerprint::default(),
            is_complete: true,
        })?;
        let log = File::from(rustix::fs::memfd_create("log", rustix::fs::MemfdFlags::CLOEXEC)?);
        log.set_len(LOG_LEN as u64)?;
        let log_spec = LogSpec { size: LOG_LEN as u64, offset: 0 };
        let setup = Setup {
            attachment,
            index: 0,
            memory,
            pinner: None,
            ring: RingSpec {
                size: RING,
                descriptors: 0,
                available: 0x800,
                used: 0xa00,
                event_index: true,
            },
            log: Some(DirtyLog::map(log_spec, log.try_clone()?)?),
            log_address: Some(0xa00),
            kick: None,
            call: None,
            error: None,
            refused: false,
            patient_until: 0,
            signals: Arc::new(Signals::new()?),
        };
        Ok(Self { setup, file, log, model: None })
    }

    /// Fills guest memory. Returns the requests, unless something was corrupted.
    fn load(&self, input: &[u8]) -> Option<Vec<Request>> {
        let bytes = vec![0; MEMORY as usize];
        let mut guest = Guest {
            input: Input(input),
            bytes,
            next_slot: 0,
            next_table: RINGS,
            next_data: TABLES,
        };
        let count = guest.input.below(8) + 1;
        let corruptions = guest.input.below(8).saturating_sub(2);
        let requests = (0..count).map(|number| guest.request(number)).collect();
        for _ in 0..corruptions {
            let areas = [
                (0, 16 * u64::from(guest.next_slot)),
                (0x800, 4 + 2 * count),
                (RINGS, guest.next_table - RINGS + 1),
            ];
            let (start, len) = areas[guest.input.below(3) as usize];
            let address = start + guest.input.below(len);
            let byte = guest.input.below(256);
            guest.put(address, &[byte as u8]);
        }
        self.file.write_all_at(&guest.bytes, 0).expect("guest memory");
        (corruptions == 0).then_some(requests)
    }

    fn read(&self, address: u64, len: u64) -> Vec<u8> {
        let mut bytes = vec![0; len as usize];
        self.file.read_exact_at(&mut bytes, address).expect("guest memory");
        bytes
    }

    /// Checks that the dirty log has every page that is no longer as it was `before`.
    fn check_log(&self, before: &[u8]) {
        let mut log = [0; LOG_LEN];
        self.log.read_exact_at(&mut log, 0).expect("the log");
        let after = self.read(0, MEMORY);
        for (page, (old, new)) in before.chunks(PAGE).zip(after.chunks(PAGE)).enumerate() {
            assert!(
                old == new || log[page / 8] & 1 << (page % 8) != 0,
                "page {page} is not marked"
            );
        }
    }
}

/// The chain parser alone: it ends, and gives a valid chain's bytes back exactly.
pub fn chain(input: &[u8]) {
    let fixture = FIXTURE.lock();
    let requests = fixture.load(input);
    let memory = &fixture.setup.memory;
    let mut ring = Ring::new(memory, fixture.setup.ring).expect("the ring");
    for ahead in 0..ring.refresh().unwrap_or(0) {
        let mut chain = Chain::default();
        ring.table.prefetch_rest(memory, ring.head(ahead));
        let walked = walk(memory, ring.table, ring.head(ahead), &mut chain);
        let Some(request) = requests.as_ref().map(|requests| &requests[ahead]) else { continue };
        assert!(walked.is_ok_and(|walked| walked.defect.is_none()));
        let readable: Vec<u8> =
            std::iter::from_fn(|| chain.readable.read::<1>()).flatten().collect();
        assert_eq!(readable, request.readable);
        assert_eq!(chain.writable.len(), if request.kind == READ { request.len } else { 0 });
    }
}

/// The whole request path: it ends, stays inside guest memory, and when valid matches a model and
/// logs all that it writes.
pub fn requests(input: &[u8]) {
    let fixture = &mut *FIXTURE.lock();
    let requests = fixture.load(input);
    let known = fixture.model.take();
    let model = requests.as_ref().map(|_| {
        known.unwrap_or_else(|| {
            fixture.setup.attachment.disk.store.wipe().expect("the wipe");
            vec![0; DISK as usize]
        })
    });
    let before = fixture.read(0, MEMORY);
    fixture.log.write_all_at(&[0; LOG_LEN], 0).expect("the log");
    let mut worker = Worker::new(&fixture.setup).expect("the ring");
    // A request that overwrites its own ring can feed it for ever, as a busy guest can.
    let mut rounds = 0;
    while worker.step(crate::sys::now_ns(), rounds < 1 << 12) || !worker.queue.is_idle() {
        rounds += usize::from(worker.queue.is_idle());
    }
    drop(worker);
    assert_eq!(fixture.read(MEMORY, GUARD.len() as u64), GUARD);
    let Some((requests, mut model)) = requests.zip(model) else { return };
    fixture.check_log(&before);
    assert_eq!(fixture.read(0xa02, 2), (requests.len() as u16).to_le_bytes());
    for (number, request) in (0..).zip(requests) {
        let mut incoming: Vec<_> =
            request.writable.iter().flat_map(|&(at, len)| fixture.read(at, len)).collect();
        let used = [request.head.into(), incoming.len() as u32].map(u32::to_le_bytes).concat();
        assert_eq!((fixture.read(0xa04 + 8 * number, 8), incoming.pop()), (used, Some(0)));
        let expected = &mut model[request.offset..][..request.len];
        match request.kind {
            READ => assert_eq!(incoming, expected),
            WRITE => expected.copy_from_slice(&request.readable[16..]),
            DISCARD | WRITE_ZEROES => expected.fill(0),
            _ => {}
        }
    }
    fixture.model = Some(model);
}

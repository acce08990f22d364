//! A vhost-user front end and virtio-blk driver that can be made to do anything.

use std::io::{IoSlice, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};

use super::memory::Memory;
use super::ring::{Buffer, Ring, fired, readable, writable};
use super::{MIB, PATIENCE};

pub mod message {
    pub const GET_FEATURES: u32 = 1;
    pub const SET_FEATURES: u32 = 2;
    pub const SET_OWNER: u32 = 3;
    pub const SET_MEM_TABLE: u32 = 5;
    pub const SET_LOG_BASE: u32 = 6;
    pub const SET_VRING_NUM: u32 = 8;
    pub const SET_VRING_ADDR: u32 = 9;
    pub const SET_VRING_BASE: u32 = 10;
    pub const GET_VRING_BASE: u32 = 11;
    pub const SET_VRING_KICK: u32 = 12;
    pub const SET_VRING_CALL: u32 = 13;
    pub const SET_VRING_ERR: u32 = 14;
    pub const GET_PROTOCOL_FEATURES: u32 = 15;
    pub const SET_PROTOCOL_FEATURES: u32 = 16;
    pub const SET_VRING_ENABLE: u32 = 18;
    pub const GET_CONFIG: u32 = 24;
    pub const ADD_MEM_REG: u32 = 37;
    pub const REM_MEM_REG: u32 = 38;
}
use message::*;

pub const IN: u32 = 0;
pub const OUT: u32 = 1;
pub const FLUSH: u32 = 4;
pub const GET_ID: u32 = 8;
pub const DISCARD: u32 = 11;
pub const WRITE_ZEROES: u32 = 13;
pub const IOERR: u8 = 1;
pub const UNSUPP: u8 = 2;
pub const LOG_ALL: u64 = 1 << 26;
pub const EVENT_IDX: u64 = 1 << 29;
pub const PROTOCOL_FEATURES: u64 = 1 << 30;
pub const VERSION_1: u64 = 1 << 32;
pub const INFLIGHT_SHMFD: u64 = 1 << 12;

/// Guest memory holds the rings, then a header and a status for simple requests, then data.
pub const HEADER: u64 = 2 * MIB;
pub const STATUS: u64 = HEADER + 64;
pub const DATA: u64 = 4 * MIB;
/// Where the front end pretends to have guest memory.
const USER_BASE: u64 = 0x7e00_0000_0000;

pub fn header(kind: u32, offset: u64) -> Vec<u8> {
    words(&[kind.into(), offset / 512])
}

pub fn range(offset: u64, len: u64, flags: u64) -> Vec<u8> {
    words(&[offset / 512, (len / 512) | flags << 32])
}

pub fn words(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

/// A region's description, for memory at the same offset in its file.
pub fn region(address: u64, size: u64) -> Vec<u8> {
    words(&[address, size, USER_BASE + address, address])
}

#[derive(Clone, Copy)]
pub struct Profile {
    pub queues: usize,
    pub ring_size: u16,
    pub memory: u64,
    /// The features to accept, of those on offer.
    pub features: u64,
    pub protocol_features: u64,
}

impl Default for Profile {
    fn default() -> Self {
        Self { queues: 1, ring_size: 256, memory: 24 * MIB, features: !0, protocol_features: !0 }
    }
}

pub struct Front {
    pub memory: Memory,
    pub rings: Vec<Ring>,
    pub profile: Profile,
    pub socket: PathBuf,
    pub stream: UnixStream,
    pub acks: bool,
    pub reconnects: u32,
}

/// A guest's memory and the state of its driver.
pub struct Snapshot {
    memory: Vec<u8>,
    rings: Vec<Ring>,
    profile: Profile,
}

impl Snapshot {
    /// The guest in new memory, and connected. Its rings are not started yet.
    pub fn arrive_at(&self, socket: &Path) -> Front {
        let mut front = Front::unconfigured(socket, self.profile);
        front.load(self);
        front
    }

    pub fn restore(&self, socket: &Path) -> Front {
        self.arrive_at(socket).started()
    }
}

impl Front {
    pub fn connect(socket: &Path) -> Self {
        Self::with_queues(socket, 1)
    }

    pub fn with_queues(socket: &Path, queues: usize) -> Self {
        Self::with(socket, Profile { queues, ..Profile::default() })
    }

    pub fn with(socket: &Path, profile: Profile) -> Self {
        Self::unconfigured(socket, profile).started()
    }

    /// Connected, with nothing sent yet.
    pub fn unconfigured(socket: &Path, profile: Profile) -> Self {
        let mut front =
            Self::over(UnixStream::connect(socket).unwrap(), profile, Memory::new(profile.memory));
        front.socket = socket.into();
        front
    }

    pub fn over(stream: UnixStream, profile: Profile, memory: Memory) -> Self {
        let mut front = Self {
            memory,
            rings: Vec::new(),
            profile,
            socket: PathBuf::new(),
            stream,
            acks: false,
            reconnects: 0,
        };
        front.clear_rings();
        front
    }

    pub fn started(mut self) -> Self {
        self.start().expect("the daemon hung up");
        self
    }

    pub fn clear_rings(&mut self) {
        let Profile { queues, ring_size, features, .. } = self.profile;
        let address = |queue| queue * 32 * u64::from(ring_size.max(256));
        self.rings = (0..queues as u64)
            .map(|it| Ring::new(&self.memory, address(it), ring_size, features & EVENT_IDX != 0))
            .collect();
    }

    pub fn send_raw(&self, bytes: &[u8], fds: &[BorrowedFd<'_>]) -> Option<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(64))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !fds.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(fds));
        }
        rustix::net::sendmsg(
            &self.stream,
            &[IoSlice::new(bytes)],
            &mut control,
            SendFlags::NOSIGNAL,
        )
        .ok()
        .map(drop)
    }

    fn send(&self, code: u32, flags: u32, body: &[u8], fds: &[BorrowedFd<'_>]) -> Option<()> {
        self.send_raw(
            &[&[code, 1 | flags, body.len() as u32].map(u32::to_le_bytes).concat(), body].concat(),
            fds,
        )
    }

    fn receive(&self) -> Option<Vec<u8>> {
        self.stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let read = |len: usize| {
            let mut bytes = vec![0; len];
            let outcome = (&self.stream).read_exact(&mut bytes);
            assert!(
                !outcome.as_ref().is_err_and(|it| it.kind() == std::io::ErrorKind::WouldBlock),
                "no reply came"
            );
            outcome.ok().map(|()| bytes)
        };
        read(u32::from_le_bytes(read(12)?[8..].try_into().unwrap()) as usize)
    }

    /// Sends a message that has no reply. `None` if it was refused or the daemon hung up.
    pub fn tell(&self, code: u32, body: &[u8], fds: &[BorrowedFd<'_>]) -> Option<()> {
        self.send(code, if self.acks { 8 } else { 0 }, body, fds)?;
        (!self.acks || self.receive()? == [0; 8]).then_some(())
    }

    pub fn ask(&self, code: u32, body: &[u8]) -> Option<u64> {
        self.send(code, 0, body, &[])?;
        Some(u64::from_le_bytes(self.receive()?.try_into().unwrap()))
    }

    pub fn config(&self, offset: u32, len: u32) -> Vec<u8> {
        let body =
            [[offset, len, 0].map(u32::to_le_bytes).concat(), vec![0; len as usize]].concat();
        self.send(GET_CONFIG, 0, &body, &[]).unwrap();
        self.receive().unwrap().split_off(12)
    }

    pub fn capacity(&self) -> u64 {
        u64::from_le_bytes(self.config(0, 8).try_into().unwrap()) * 512
    }

    pub fn set_ring(&self, code: u32, queue: usize, value: u16) -> Option<()> {
        self.tell(code, &words(&[queue as u64 | u64::from(value) << 32]), &[])
    }

    pub fn set_event(&self, code: u32, queue: usize, event: impl AsFd) -> Option<()> {
        self.tell(code, &words(&[queue as u64]), &[event.as_fd()])
    }

    /// Adds or removes part of the memory file as a region.
    pub fn change_region(&self, code: u32, address: u64, size: u64) -> Option<()> {
        let file = (code == ADD_MEM_REG).then(|| self.memory.file.as_fd());
        self.tell(code, &[words(&[0]), region(address, size)].concat(), file.as_slice())
    }

    /// Negotiates features and shares all memory.
    pub fn negotiate(&mut self) -> Option<()> {
        self.acks = false;
        self.tell(SET_OWNER, &[], &[])?;
        let features = self.ask(GET_FEATURES, &[])? & self.profile.features;
        if features & PROTOCOL_FEATURES != 0 {
            let accepted = self.ask(GET_PROTOCOL_FEATURES, &[])? & self.profile.protocol_features;
            self.tell(SET_PROTOCOL_FEATURES, &words(&[accepted]), &[])?;
            self.acks = accepted & 8 != 0;
        }
        self.tell(SET_FEATURES, &words(&[features]), &[])?;
        self.share_memory()
    }

    pub fn share_memory(&self) -> Option<()> {
        self.tell(
            SET_MEM_TABLE,
            &[words(&[1]), region(0, self.memory.size)].concat(),
            &[self.memory.file.as_fd()],
        )
    }

    /// Starts a ring at `base` without enabling it.
    pub fn start_ring(&self, queue: usize, base: u16) -> Option<()> {
        let ring = &self.rings[queue];
        self.set_ring(SET_VRING_NUM, queue, ring.size)?;
        self.set_addresses(queue, false)?;
        self.set_ring(SET_VRING_BASE, queue, base)?;
        self.set_event(SET_VRING_CALL, queue, &ring.call)?;
        self.set_event(SET_VRING_ERR, queue, &ring.error)?;
        self.set_event(SET_VRING_KICK, queue, &ring.kick)
    }

    fn set_addresses(&self, queue: usize, is_logged: bool) -> Option<()> {
        let ring = &self.rings[queue];
        let [descriptors, used, available] =
            [ring.descriptors, ring.used, ring.available].map(|it| it + USER_BASE);
        let first = queue as u64 | u64::from(is_logged) << 32;
        let in_log = if is_logged { ring.used } else { 0 };
        self.tell(SET_VRING_ADDR, &words(&[first, descriptors, used, available, in_log]), &[])
    }

    /// Gives the daemon a new dirty log. `None` if it hung up.
    pub fn set_log(&self, log: &Memory) -> Option<()> {
        let body = words(&[log.size, 0]);
        self.send(SET_LOG_BASE, 0, &body, &[log.file.as_fd()])?;
        assert_eq!(self.receive()?, body);
        Some(())
    }

    /// What a migration does when it begins, and when it is cancelled.
    pub fn set_logging(&self, is_on: bool) {
        let features = self.ask(GET_FEATURES, &[]).unwrap() & self.profile.features & !LOG_ALL;
        self.tell(SET_FEATURES, &words(&[features | if is_on { LOG_ALL } else { 0 }]), &[])
            .unwrap();
        for queue in 0..self.rings.len() {
            self.set_addresses(queue, is_on).unwrap();
        }
    }

    /// Begins a migration, and returns its dirty log.
    pub fn begin_logging(&self) -> Memory {
        let log = Memory::new(self.memory.size.div_ceil(8 * 4096));
        self.set_log(&log).unwrap();
        self.set_logging(true);
        log
    }

    pub fn enable(&self, queue: usize, enabled: bool) -> Option<()> {
        if self.profile.features & PROTOCOL_FEATURES == 0 {
            return Some(());
        }
        self.set_ring(SET_VRING_ENABLE, queue, enabled.into())
    }

    pub fn start_rings(&self) -> Option<()> {
        (0..self.rings.len()).try_for_each(|queue| {
            self.start_ring(queue, self.rings[queue].used_index(&self.memory))?;
            self.enable(queue, true)
        })
    }

    pub fn start(&mut self) -> Option<()> {
        self.negotiate()?;
        self.start_rings()
    }

    pub fn stop_ring(&self, queue: usize) -> u16 {
        (self.ask(GET_VRING_BASE, &words(&[queue as u64])).unwrap() >> 32) as u16
    }

    /// Returns once the daemon has the message in hand, and does not wait for the reply.
    pub fn begin_to_stop_ring(&self, queue: usize) {
        self.send(GET_VRING_BASE, 0, &words(&[queue as u64]), &[]).unwrap();
        super::eventually("the message is read", || {
            let mut unread: libc::c_int = 0;
            // SAFETY: this request stores one integer.
            unsafe { libc::ioctl(self.stream.as_raw_fd(), libc::TIOCOUTQ, &mut unread) };
            unread == 0
        });
    }

    /// What QEMU does to pause a guest. It then goes on with [`Self::start_rings`].
    pub fn stop_rings(&self) {
        for queue in 0..self.rings.len() {
            self.stop_ring(queue);
        }
    }

    pub fn snapshot(&self) -> Snapshot {
        Snapshot {
            memory: self.memory.read(0, self.memory.size),
            rings: self.rings.iter().map(Ring::copy).collect(),
            profile: self.profile,
        }
    }

    /// Replaces the guest within its memory file, as `loadvm` does. The rings must be stopped.
    pub fn load(&mut self, snapshot: &Snapshot) {
        self.memory.write(0, &snapshot.memory);
        self.rings = snapshot.rings.iter().map(Ring::copy).collect();
    }

    /// What a guest's reboot does.
    pub fn reset(&mut self) {
        self.stop_rings();
        self.clear_rings();
        self.start_rings().unwrap();
    }

    /// Makes the daemon hang up, so that it cannot know whether the guest will be back.
    pub fn lose_connection(&self) {
        self.tell(999, &[], &[]);
        super::eventually("it is hung up on", || self.hung_up());
    }

    /// What QEMU does to save a guest to a file, on a disk with `--migratable`.
    pub fn save(&self) -> Snapshot {
        let _log = self.begin_logging();
        self.stop_rings();
        self.snapshot()
    }

    pub fn redial(&mut self) {
        let _ = self.stream.shutdown(std::net::Shutdown::Both);
        self.stream = UnixStream::connect(&self.socket).unwrap();
        self.reconnects += 1;
    }

    /// Connects again with the rings as they are, as under a running guest.
    pub fn reconnect(&mut self) {
        super::eventually("the front end can reconnect", || {
            self.redial();
            self.start().is_some()
        });
    }

    pub fn hung_up(&self) -> bool {
        let mut fds = [PollFd::new(&self.stream, PollFlags::RDHUP)];
        rustix::event::poll(&mut fds, Some(&Duration::ZERO.try_into().unwrap())).unwrap() > 0
    }

    /// Posts a chain and kicks if that is wanted.
    pub fn submit(&mut self, queue: usize, chain: &[Buffer]) -> u16 {
        let head = self.rings[queue].post(&self.memory, chain);
        self.rings[queue].notify(&self.memory);
        head
    }

    /// Sleeps until the next completion's interrupt. If the daemon hangs up, it reconnects.
    pub fn wait(&mut self, queue: usize) -> (u16, u32) {
        let began = Instant::now();
        loop {
            let ring = &mut self.rings[queue];
            ring.want_interrupt(&self.memory, 0);
            if let Some(completion) = ring.reap(&self.memory) {
                return completion;
            }
            let mut fds = [
                PollFd::new(&ring.call, PollFlags::IN),
                PollFd::new(&self.stream, PollFlags::RDHUP),
            ];
            let timeout = PATIENCE.saturating_sub(began.elapsed()).try_into().unwrap();
            assert_ne!(
                rustix::event::poll(&mut fds, Some(&timeout)),
                Ok(0),
                "no interrupt came on queue {queue}"
            );
            if !fired(&ring.call) && self.hung_up() {
                self.reconnect();
            }
        }
    }

    /// A request with its header and status in their usual places.
    pub fn chain(&self, kind: u32, offset: u64, data: &[Buffer]) -> Vec<Buffer> {
        self.memory.write(HEADER, &header(kind, offset));
        self.memory.write(STATUS, &[0xff]);
        [&[readable(HEADER, 16)], data, &[writable(STATUS, 1)]].concat()
    }

    /// Runs a chain whose status is in the usual place. Returns the used length, or the status.
    pub fn run(&mut self, queue: usize, chain: &[Buffer]) -> Result<u32, u8> {
        let head = self.submit(queue, chain);
        let (completed, len) = self.wait(queue);
        assert_eq!(completed, head);
        self.status().map(|()| len)
    }

    pub fn status(&self) -> Result<(), u8> {
        Some(self.memory.read(STATUS, 1)[0]).filter(|&status| status != 0).map_or(Ok(()), Err)
    }

    pub fn request(&mut self, kind: u32, offset: u64, data: &[Buffer]) -> Result<u32, u8> {
        self.run(0, &self.chain(kind, offset, data))
    }

    pub fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<(), u8> {
        for (index, part) in bytes.chunks(8 * MIB as usize).enumerate() {
            self.memory.write(DATA, part);
            self.request(
                OUT,
                offset + index as u64 * 8 * MIB,
                &[readable(DATA, part.len() as u64)],
            )?;
        }
        Ok(())
    }

    pub fn read(&mut self, offset: u64, len: u64) -> Result<Vec<u8>, u8> {
        let mut bytes = Vec::new();
        for done in (0..len).step_by(8 * MIB as usize) {
            let part = (len - done).min(8 * MIB);
            self.memory.fill(DATA, part, 0xee);
            self.request(IN, offset + done, &[writable(DATA, part)])?;
            bytes.extend(self.memory.read(DATA, part));
        }
        Ok(bytes)
    }

    /// A discard or write-zeroes of encoded `ranges`.
    pub fn zero(&mut self, kind: u32, ranges: &[u8]) -> Result<u32, u8> {
        self.memory.write(DATA, ranges);
        self.request(kind, 0, &[readable(DATA, ranges.len() as u64)])
    }

    #[track_caller]
    pub fn assert_holds(&mut self, offset: u64, expected: &[u8]) {
        let found = self.read(offset, expected.len() as u64).unwrap();
        assert!(
            found == expected,
            "byte {:?} is wrong",
            found.iter().zip(expected).position(|(a, b)| a != b)
        );
    }
}

//! Random requests in random layouts, checked against a byte array.

use std::collections::{HashMap, HashSet};

use fastrand::Rng;

use super::front::*;
use super::ring::{Buffer, WRITE, indirect};
use super::{MIB, pages, random_bytes};

pub struct Model {
    pub bytes: Vec<u8>,
    pub rng: Rng,
    seed: u64,
    pub block: u64,
    /// The data is of every kind that a compressed disk tells apart, and not just random.
    pub is_varied: bool,
    /// The disk may complete requests out of order.
    pub any_order: bool,
    /// The completions that have come early, by queue and head.
    early: HashMap<(usize, u16), u32>,
    /// Bytes whose requests may fail, or `None` if none may.
    pub may_fail: Option<fn(u64) -> bool>,
    /// Sectors of failed writes.
    unknown: HashSet<u64>,
    pub failures: u64,
    pub requests: u64,
    /// The bytes that the last round wrote or zeroed.
    pub changed: Vec<std::ops::Range<usize>>,
}

struct Posted {
    queue: usize,
    head: u16,
    kind: u32,
    offset: u64,
    len: u64,
    writable: Vec<Buffer>,
    data: Vec<u8>,
}

/// Hands out guest memory for one round.
struct Arena {
    next: u64,
    end: u64,
}

impl Arena {
    fn take(&mut self, len: u64, alignment: u64) -> u64 {
        let address = self.next.next_multiple_of(alignment);
        self.next = address + len;
        assert!(self.next <= self.end);
        address
    }
}

pub fn data(is_varied: bool, seed: u64, len: u64) -> Vec<u8> {
    if is_varied { pages::varied(seed, len) } else { random_bytes(seed, len) }
}

impl Model {
    /// Of a blank disk.
    pub fn new(size: u64, seed: u64) -> Self {
        Self {
            bytes: vec![0; size as usize],
            rng: Rng::with_seed(seed),
            seed,
            block: 512,
            is_varied: false,
            any_order: false,
            early: HashMap::new(),
            may_fail: None,
            unknown: HashSet::new(),
            failures: 0,
            requests: 0,
            changed: Vec::new(),
        }
    }

    /// Of a blank disk that is compressed.
    pub fn compressed(size: u64, seed: u64) -> Self {
        Self { block: 4096, is_varied: true, ..Self::new(size, seed) }
    }

    /// Of a disk with a cache, which starts as `bytes`.
    pub fn cached(bytes: Vec<u8>, seed: u64) -> Self {
        Self { bytes, is_varied: true, any_order: true, ..Self::new(0, seed) }
    }

    /// Fills the front end's disk with random data.
    pub fn filled(front: &mut Front, seed: u64) -> Self {
        let block = u32::from_le_bytes(front.config(20, 4).try_into().unwrap()).into();
        // Only a disk that takes memory as it needs it may be compressed.
        let is_varied = front.config(56, 1) == [1];
        let any_order =
            front.ask(message::GET_PROTOCOL_FEATURES, &[]).unwrap() & INFLIGHT_SHMFD != 0;
        let bytes = data(is_varied, seed, front.capacity());
        front.write(0, &bytes).unwrap();
        Self { block, is_varied, any_order, bytes, ..Self::new(0, seed) }
    }

    pub fn check_all(&self, front: &mut Front) {
        front.assert_holds(0, &self.bytes);
    }

    pub fn rounds(&mut self, front: &mut Front, count: usize) {
        (0..count).for_each(|_| self.round(front));
    }

    /// Cuts a stream of `len` bytes into buffers: whole, by pages, by sectors or anywhere.
    fn scatter(&mut self, arena: &mut Arena, len: u64, skew: u64, flags: u16) -> Vec<Buffer> {
        let (unit, alignment) =
            [(len, 4096), (4096, 4096), (4096, 4096), (512, 16), (1, 1)][self.rng.usize(..5)];
        let (mut buffers, mut left) = (Vec::new(), len);
        while left > 0 {
            let part = match buffers.len() {
                0 if skew > 0 && unit > 1 => skew,
                100.. => left,
                _ if unit == 4096 || unit == len => unit,
                _ => unit * self.rng.u64(..=left.div_ceil(unit)),
            };
            let part = part.min(left);
            arena.take(self.rng.u64(..2), 1);
            buffers.push(Buffer { address: arena.take(part, alignment), len: part, flags });
            left -= part;
        }
        buffers
    }

    fn post(
        &mut self,
        front: &mut Front,
        arena: &mut Arena,
        offset: u64,
        len: u64,
    ) -> Option<Posted> {
        let queue = self.rng.usize(..front.rings.len());
        let kind = [IN, IN, IN, IN, OUT, OUT, OUT, OUT, DISCARD, WRITE_ZEROES, FLUSH]
            [self.rng.usize(..11)];
        let data = match kind {
            OUT => data(self.is_varied, self.rng.u64(..), len),
            DISCARD | WRITE_ZEROES => {
                let (first, unmap) = (
                    self.rng.u64(..=len / self.block) * self.block,
                    u64::from(kind == WRITE_ZEROES && self.rng.bool()),
                );
                [range(offset + first, len - first, unmap), range(offset, first, 0)].concat()
            }
            _ => Vec::new(),
        };
        let outgoing = [header(kind, offset), data.clone()].concat();
        let mut chain = self.scatter(arena, outgoing.len() as u64, 16, 0);
        let mut rest = &outgoing[..];
        for buffer in &chain {
            front.memory.write(buffer.address, rest.split_off(..buffer.len as usize).unwrap());
        }
        let writable = self.scatter(arena, if kind == IN { len + 1 } else { 1 }, 0, WRITE);
        writable.iter().for_each(|buffer| front.memory.fill(buffer.address, buffer.len, 0xee));
        chain.extend(&writable);
        let room = front.rings[queue].room().checked_sub(1)?;
        if chain.len() > room / 4 || self.rng.bool() {
            let tail = chain.split_off(self.rng.usize(..chain.len().min(3).min(room + 1)));
            chain.push(indirect(&front.memory, arena.take(16 * tail.len() as u64, 16), &tail));
        }
        let head = front.rings[queue].post(&front.memory, &chain);
        if self.rng.u8(..4) == 0 {
            front.rings[queue].notify(&front.memory);
        }
        Some(Posted { queue, head, kind, offset, len, writable, data })
    }

    /// Puts requests that do not overlap in flight on all queues, and checks each as it completes.
    pub fn round(&mut self, front: &mut Front) {
        self.changed.clear();
        let size = self.bytes.len() as u64;
        let mut posted = Vec::<Posted>::new();
        let mut arena = Arena {
            next: DATA + self.rng.u64(..(front.memory.size - DATA) / 2),
            end: front.memory.size,
        };
        for _ in 0..self.rng.usize(1..32 + 16 * front.rings.len()) {
            let len =
                [512, 4096, 4096, 4096, 512 * self.rng.u64(1..64), 512 * self.rng.u64(1..1500)]
                    [self.rng.usize(..6)]
                .next_multiple_of(self.block)
                .min(size);
            let offset = self.rng.u64(..=(size - len) / self.block) * self.block;
            let apart = posted
                .iter()
                .all(|other| offset + len <= other.offset || other.offset + other.len <= offset);
            if apart && arena.end - arena.next > 3 * MIB {
                posted.extend(self.post(front, &mut arena, offset, len));
            }
        }
        front.rings.iter_mut().for_each(|ring| ring.notify(&front.memory));
        posted.iter().for_each(|request| self.check(front, request));
    }

    fn check(&mut self, front: &mut Front, request: &Posted) {
        let Posted { queue, kind, offset, len, .. } = *request;
        let what = format!("seed {}: kind {kind}, {len} bytes at {offset}", self.seed);
        while !self.early.contains_key(&(queue, request.head)) {
            let (head, used) = front.wait(queue);
            assert!(head == request.head || self.any_order, "{what}: out of order");
            self.early.insert((queue, head), used);
        }
        let used = self.early.remove(&(queue, request.head)).unwrap();
        let mut incoming = request
            .writable
            .iter()
            .map(|it| front.memory.read(it.address, it.len))
            .collect::<Vec<_>>()
            .concat();
        let (status, expected) =
            (incoming.pop().unwrap(), &mut self.bytes[offset as usize..][..len as usize]);
        self.requests += 1;
        if status == IOERR
            && self.may_fail.is_some_and(|doomed| (offset..offset + len).step_by(512).any(doomed))
        {
            self.failures += 1;
            if kind != IN {
                self.unknown.extend((offset..offset + len).step_by(512));
            }
            return;
        }
        assert_eq!((status, used), (0, incoming.len() as u32 + 1), "{what}");
        // A failed write leaves each sector old or new, and whichever is read first must stay.
        for at in (0..len as usize).step_by(512).filter(|_| kind != FLUSH) {
            if !self.unknown.is_empty() && self.unknown.remove(&(offset + at as u64)) && kind == IN
            {
                expected[at..at + 512].copy_from_slice(&incoming[at..at + 512]);
            }
        }
        if kind != IN && kind != FLUSH {
            self.changed.push(offset as usize..(offset + len) as usize);
        }
        match kind {
            IN => assert!(incoming == *expected, "{what}: wrong data"),
            OUT => expected.copy_from_slice(&request.data),
            DISCARD | WRITE_ZEROES => expected.fill(0),
            _ => {}
        }
    }
}

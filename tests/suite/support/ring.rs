//! The driver's side of a split ring.

use std::collections::HashMap;
use std::os::fd::OwnedFd;

use rustix::event::{EventfdFlags, eventfd};

use super::memory::Memory;

pub const NEXT: u16 = 1;
pub const WRITE: u16 = 2;
pub const INDIRECT: u16 = 4;

#[derive(Clone, Copy, Debug)]
pub struct Buffer {
    pub address: u64,
    pub len: u64,
    pub flags: u16,
}

pub fn readable(address: u64, len: u64) -> Buffer {
    Buffer { address, len, flags: 0 }
}

pub fn writable(address: u64, len: u64) -> Buffer {
    Buffer { address, len, flags: WRITE }
}

pub fn descriptor(buffer: Buffer, next: Option<u16>) -> Vec<u8> {
    let flags = buffer.flags | if next.is_some() { NEXT } else { 0 };
    let fields: [&[u8]; 4] = [
        &buffer.address.to_le_bytes(),
        &(buffer.len as u32).to_le_bytes(),
        &flags.to_le_bytes(),
        &next.unwrap_or(0).to_le_bytes(),
    ];
    fields.concat()
}

/// Writes `chain` as an indirect table at `address`, and returns the buffer that points to it.
pub fn indirect(memory: &Memory, address: u64, chain: &[Buffer]) -> Buffer {
    let link = |index: usize| {
        descriptor(chain[index], (index + 1 < chain.len()).then_some(index as u16 + 1))
    };
    memory.write(address, &(0..chain.len()).flat_map(link).collect::<Vec<_>>());
    Buffer { address, len: chain.len() as u64 * 16, flags: INDIRECT }
}

pub fn event() -> OwnedFd {
    eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).unwrap()
}

/// Whether the event was signalled. It is cleared.
pub fn fired(event: &OwnedFd) -> bool {
    rustix::io::read(event, &mut [0; 8]).is_ok()
}

pub struct Ring {
    pub size: u16,
    pub descriptors: u64,
    pub available: u64,
    pub used: u64,
    pub kick: OwnedFd,
    pub call: OwnedFd,
    pub error: OwnedFd,
    pub event_index: bool,
    pub next_available: u16,
    pub next_used: u16,
    kicked_at: u16,
    free: Vec<u16>,
    in_flight: HashMap<u16, Vec<u16>>,
}

impl Ring {
    /// A zeroed ring at `address`. It takes 32 bytes an entry, and 8 KiB at least.
    pub fn new(memory: &Memory, address: u64, size: u16, event_index: bool) -> Self {
        let room = u64::from(size.max(256));
        memory.fill(address, 32 * room, 0);
        Self {
            size,
            descriptors: address,
            available: address + 16 * room,
            used: address + 20 * room,
            kick: event(),
            call: event(),
            error: event(),
            event_index,
            next_available: 0,
            next_used: 0,
            kicked_at: 0,
            free: (0..size).rev().collect(),
            in_flight: HashMap::new(),
        }
    }

    /// The driver's state, with new events, as a restored guest has it.
    pub fn copy(&self) -> Self {
        Self {
            kick: event(),
            call: event(),
            error: event(),
            free: self.free.clone(),
            in_flight: self.in_flight.clone(),
            ..*self
        }
    }

    pub fn room(&self) -> usize {
        self.free.len()
    }

    /// Makes a chain available without kicking, and returns its head.
    pub fn post(&mut self, memory: &Memory, chain: &[Buffer]) -> u16 {
        let slots: Vec<_> =
            chain.iter().map(|_| self.free.pop().expect("the ring is full")).collect();
        for (index, buffer) in chain.iter().enumerate() {
            self.set(memory, slots[index], *buffer, slots.get(index + 1).copied());
        }
        let head = slots[0];
        self.in_flight.insert(head, slots);
        self.offer(memory, head);
        head
    }

    pub fn set(&self, memory: &Memory, slot: u16, buffer: Buffer, next: Option<u16>) {
        memory.write(self.descriptors + 16 * u64::from(slot), &descriptor(buffer, next));
    }

    pub fn offer(&mut self, memory: &Memory, head: u16) {
        memory.store(self.available + 4 + 2 * u64::from(self.next_available % self.size), head);
        self.next_available = self.next_available.wrapping_add(1);
        memory.store(self.available + 2, self.next_available);
    }

    /// Kicks only if the device asked for it, as a real driver does.
    pub fn notify(&mut self, memory: &Memory) {
        let (old, new) =
            (std::mem::replace(&mut self.kicked_at, self.next_available), self.next_available);
        let wanted = match self.event_index {
            true => {
                new.wrapping_sub(memory.load(self.used + 4 + 8 * u64::from(self.size)))
                    .wrapping_sub(1)
                    < new.wrapping_sub(old)
            }
            false => memory.load(self.used) & 1 == 0,
        };
        if wanted {
            self.kick();
        }
    }

    pub fn kick(&self) {
        rustix::io::write(&self.kick, &1u64.to_ne_bytes()).unwrap();
    }

    pub fn used_index(&self, memory: &Memory) -> u16 {
        memory.load(self.used + 2)
    }

    /// Asks for an interrupt at the completion `ahead` places from the next.
    pub fn want_interrupt(&self, memory: &Memory, ahead: u16) {
        memory.store(
            self.available + 4 + 2 * u64::from(self.size),
            self.next_used.wrapping_add(ahead),
        );
    }

    /// The next completion's head and length. It must be of a request in flight.
    pub fn reap(&mut self, memory: &Memory) -> Option<(u16, u32)> {
        (self.used_index(memory) != self.next_used).then_some(())?;
        let entry = memory.read(self.used + 4 + 8 * u64::from(self.next_used % self.size), 8);
        let [head, len] =
            [0, 4].map(|at| u32::from_le_bytes(entry[at..at + 4].try_into().unwrap()));
        self.next_used = self.next_used.wrapping_add(1);
        self.free.extend(self.in_flight.remove(&(head as u16)).expect("a request completed twice"));
        Some((head as u16, len))
    }
}

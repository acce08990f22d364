//! Compares our virtqueue and chain walker with `virtio-queue`'s.
//!
//! One random driver works on two copies of guest memory, and each implementation serves one copy.
//! They must see the same requests, ask for the same interrupts and leave the same bytes.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Acquire;

use fastrand::Rng;
use itertools::assert_equal;
use virtio_bindings::virtio_ring::*;
use virtio_queue::{Queue, QueueT};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use super::{Buffer, MemoryFile, link};
use crate::export::blk::Chain;
use crate::export::vhost::virtqueue::{RingLayout, Virtqueue, walk};
use crate::transfer::GuestMemory;

const DESCRIPTORS: u64 = 0x1000;
const AVAILABLE: u64 = 0x2000;
const USED: u64 = 0x3000;
/// Each ring slot has an indirect table of its own here.
const TABLES: u64 = 0x4000;
const TABLE_ENTRIES: u16 = 8;
const DATA: u64 = 0xc000;
const MEMORY: u64 = 0x10000;
const MAX_BUFFER: u64 = 64;

/// A driver that does to both copies of memory whatever it does.
struct Driver<'a> {
    ours: MemoryFile,
    mapped: &'a GuestMemory,
    theirs: &'a GuestMemoryMmap,
    rng: Rng,
    size: u16,
    /// The available index.
    offered: u16,
    free_slots: Vec<u16>,
    /// The slots of each chain that has not been completed, oldest first.
    open: VecDeque<Vec<u16>>,
}

impl<'a> Driver<'a> {
    fn write(&self, address: u64, bytes: &[u8]) {
        self.ours.write(address, bytes);
        self.theirs.write_slice(bytes, GuestAddress(address)).unwrap();
    }

    fn read_theirs(&self, address: GuestAddress, len: u64) -> Vec<u8> {
        let mut bytes = vec![0; len as usize];
        self.theirs.read_slice(&mut bytes, address).unwrap();
        bytes
    }

    /// Readable buffers and then writable ones. Only the last, with the status, is never empty.
    fn random_buffers(&mut self) -> Vec<Buffer> {
        let count = self.rng.u16(1..=TABLE_ENTRIES);
        let readable = self.rng.u16(..count);
        let buffer = |index| Buffer {
            address: self.rng.u64(DATA..MEMORY - MAX_BUFFER),
            len: self.rng.u64(u64::from(index == count - 1)..MAX_BUFFER),
            flags: if index < readable { 0 } else { VRING_DESC_F_WRITE },
        };
        (0..count).map(buffer).collect()
    }

    /// Posts a direct chain, an indirect one, or one that starts direct, if the ring has room.
    fn post(&mut self) {
        if self.free_slots.is_empty() {
            return;
        }
        let mut buffers = self.random_buffers();
        let direct = self.rng.usize(..=buffers.len()).min(self.free_slots.len() - 1);
        let indirect = buffers.split_off(direct);
        self.rng.shuffle(&mut self.free_slots);
        let needed = direct + usize::from(!indirect.is_empty());
        let slots: Vec<_> = self.free_slots.drain(..needed).collect();
        if !indirect.is_empty() {
            let table = TABLES + 16 * u64::from(TABLE_ENTRIES) * u64::from(slots[0]);
            // A table is entered at its first entry, and the others may come in any order.
            let mut entries: Vec<_> = (0..indirect.len() as u16).collect();
            self.rng.shuffle(&mut entries[1..]);
            link(table, &entries, &indirect, |address, bytes| self.write(address, bytes));
            let len = 16 * indirect.len() as u64;
            buffers.push(Buffer { address: table, len, flags: VRING_DESC_F_INDIRECT });
        }
        link(DESCRIPTORS, &slots, &buffers, |address, bytes| self.write(address, bytes));
        let entry = AVAILABLE + 4 + 2 * u64::from(self.offered % self.size);
        self.write(entry, &slots[0].to_le_bytes());
        self.offered = self.offered.wrapping_add(1);
        self.write(AVAILABLE + 2, &self.offered.to_le_bytes());
        self.open.push_back(slots);
    }

    /// Sets both ways of asking for interrupts. Returns whether the flag suppresses them.
    fn choose_interrupts(&mut self, used_index: u16) -> bool {
        let event = used_index.wrapping_add_signed(self.rng.i16(-2..6));
        self.write(AVAILABLE + 4 + 2 * u64::from(self.size), &event.to_le_bytes());
        let suppressed = self.rng.bool();
        let flags = if suppressed { VRING_AVAIL_F_NO_INTERRUPT as u16 } else { 0 };
        self.write(AVAILABLE, &flags.to_le_bytes());
        suppressed
    }

    /// Has both read the next request and overwrite its writable buffers. Returns its head.
    fn serve_next(&mut self, ours: &mut Virtqueue<'a>, queue: &mut Queue) -> u16 {
        let their_chain = queue.pop_descriptor_chain(self.theirs).unwrap();
        let (head, mut chain) = (ours.head(0), Chain::default());
        assert_eq!(head, their_chain.head_index());
        ours.advance();
        let walked = walk(self.mapped, ours.table, head, &mut chain, |_, _| ()).ok().unwrap();
        assert!(walked.defect.is_none());
        let readable = their_chain.clone().readable();
        let their_bytes = readable.flat_map(|it| self.read_theirs(it.addr(), it.len().into()));
        assert_equal(std::iter::from_fn(|| chain.readable.read::<1>()).flatten(), their_bytes);

        let mut answer = Vec::new();
        for buffer in their_chain.writable() {
            let bytes: Vec<_> = (0..buffer.len()).map(|_| self.rng.u8(..)).collect();
            self.theirs.write_slice(&bytes, buffer.addr()).unwrap();
            answer.extend(bytes);
        }
        let status = answer.split_off(answer.len() - 1);
        assert_eq!(chain.writable.len(), answer.len());
        chain.writable.write(&answer);
        walked.status.copy_from(&status);
        head
    }

    #[track_caller]
    fn assert_same(&self, start: u64, end: u64) {
        let ours = self.ours.read(start, end - start);
        let theirs = self.read_theirs(GuestAddress(start), end - start);
        let differing = (start..end).zip(ours.iter().zip(theirs)).find(|(_, (a, b))| *a != b);
        assert_eq!(differing, None);
    }
}

fn compare(seed: u64) {
    let mut rng = Rng::with_seed(seed);
    let size = 1 << rng.u32(..=8);
    let event_index = rng.bool();
    // Half of the runs take the indexes past 65535.
    let start = if rng.bool() { rng.u16(..) } else { u16::MAX - rng.u16(..40) };

    let file = MemoryFile::new(&[0; MEMORY as usize]);
    let theirs = &GuestMemoryMmap::from_ranges(&[(GuestAddress(0), MEMORY as usize)]).unwrap();
    let data: Vec<_> = (DATA..MEMORY).map(|_| rng.u8(..)).collect();
    let (mapped, free_slots, open) = (&file.map(&[(0, MEMORY)]), (0..size).collect(), [].into());
    let mut driver =
        Driver { ours: file, mapped, theirs, rng, size, offered: start, free_slots, open };
    driver.write(DATA, &data);
    driver.write(AVAILABLE + 2, &start.to_le_bytes());
    driver.write(USED + 2, &start.to_le_bytes());

    let layout = RingLayout {
        size,
        descriptors: DESCRIPTORS,
        available: AVAILABLE,
        used: USED,
        event_index,
    };
    let mut ours = Virtqueue::new(mapped, layout).unwrap();
    let mut queue = Queue::new(size).unwrap();
    queue.try_set_desc_table_address(GuestAddress(DESCRIPTORS)).unwrap();
    queue.try_set_avail_ring_address(GuestAddress(AVAILABLE)).unwrap();
    queue.try_set_used_ring_address(GuestAddress(USED)).unwrap();
    queue.set_event_idx(event_index);
    queue.set_next_avail(start);
    queue.set_next_used(start);
    queue.set_ready(true);

    let mut in_flight = VecDeque::new();
    for _ in 0..300 {
        match driver.rng.u8(..16) {
            0..5 => (0..driver.rng.u16(1..=size.min(8))).for_each(|_| driver.post()),
            5..9 => {
                let their_index = queue.avail_idx(theirs, Acquire).unwrap().0;
                let pending = usize::from(their_index.wrapping_sub(queue.next_avail()));
                assert_eq!(ours.refresh(), Ok(pending));
                for _ in 0..driver.rng.usize(..=pending) {
                    in_flight.push_back(driver.serve_next(&mut ours, &mut queue));
                }
            }
            9..13 if !in_flight.is_empty() => {
                let suppressed = driver.choose_interrupts(queue.next_used());
                for head in in_flight.drain(..driver.rng.usize(1..=in_flight.len())) {
                    let written = driver.rng.u32(..);
                    ours.add_used(head, written);
                    queue.add_used(theirs, head, written).unwrap();
                    driver.free_slots.extend(driver.open.pop_front().unwrap());
                }
                // `virtio-queue` ignores the flag, which counts where there is no event index.
                let is_needed = queue.needs_notification(theirs).unwrap();
                assert_eq!(ours.publish(), is_needed && (event_index || !suppressed));
                assert_eq!(ours.used_index(), queue.next_used());
            }
            9..14 => {
                ours.want_kicks(true);
                queue.enable_notification(theirs).unwrap();
            }
            14 => {
                ours.want_kicks(false);
                queue.disable_notification(theirs).unwrap();
            }
            _ => {
                // A new process knows only the ring, and takes the unfinished requests again.
                ours = Virtqueue::new(mapped, layout).unwrap();
                queue.set_next_avail(queue.next_used());
                in_flight.clear();
            }
        }
        driver.assert_same(USED, TABLES);
    }
    driver.assert_same(0, MEMORY);
}

#[test]
fn our_ring_does_what_virtio_queue_does() {
    for seed in 0..200 {
        println!("seed {seed}");
        compare(seed);
    }
}

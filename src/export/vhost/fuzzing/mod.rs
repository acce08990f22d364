//! Fuzz targets, which `fuzz/` runs under libFuzzer and the tests run on seeded inputs.

#[cfg(test)]
mod against_virtio_queue;
mod messages;
mod requests;

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use virtio_bindings::virtio_ring::VRING_DESC_F_NEXT;
use virtio_queue::desc::split::Descriptor;
use vm_memory::ByteValued;

pub use self::messages::messages;
pub use self::requests::{chain, requests};
use crate::sys::memory_file;
use crate::transfer::{GuestMemory, RegionSpec};

pub(crate) const DISK_SIZE: u64 = 64 << 10;

/// A fuzzer's bytes, read as a series of choices.
pub(crate) struct Input<'a>(pub &'a [u8]);

impl Input<'_> {
    /// A number below `limit`, which is at most 65536. Once the input has run out, it is 0.
    pub fn below(&mut self, limit: u64) -> u64 {
        let mut next = || u64::from(self.byte());
        (if limit <= 256 { next() } else { next() | next() << 8 }) % limit
    }

    pub fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    fn one_of<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len() as u64) as usize]
    }

    /// True once in `times`, and never once the input has run out.
    fn once_in(&mut self, times: u64) -> bool {
        self.below(times) == times - 1
    }
}

/// A disk that lasts as long as the process.
pub(crate) fn start_disk(devices: &[&str]) -> Arc<crate::disk::Disk> {
    let folder = tempfile::tempdir().unwrap();
    let builder = crate::Disk::builder(folder.path().join("socket")).size(DISK_SIZE);
    let disk = devices.iter().fold(builder, |builder, &device| builder.device(device)).start();
    Box::leak(Box::new(disk.unwrap())).served.disk.clone()
}

/// Memory that a front end shares.
struct MemoryFile(File);

impl MemoryFile {
    fn new(contents: &[u8]) -> Self {
        let memory = Self(memory_file::create("guest", 0).unwrap());
        memory.write(0, contents);
        memory
    }

    fn write(&self, address: u64, bytes: &[u8]) {
        self.0.write_all_at(bytes, address).unwrap();
    }

    fn read(&self, address: u64, len: u64) -> Vec<u8> {
        let mut bytes = vec![0; len as usize];
        self.0.read_exact_at(&mut bytes, address).unwrap();
        bytes
    }

    /// Each region is an address and a size. An address is also the offset in the file.
    fn map(&self, regions: &[(u64, u64)]) -> GuestMemory {
        let mut memory = GuestMemory::default();
        for &(at, size) in regions {
            let spec = RegionSpec { guest_address: at, size, user_address: at, file_offset: at };
            memory.add(spec, self.0.try_clone().unwrap()).unwrap();
        }
        memory
    }
}

#[derive(Clone, Copy)]
struct Buffer {
    address: u64,
    len: u64,
    flags: u32,
}

/// Writes `buffers` as a chain through `slots` of the descriptor table at `table`.
fn link(table: u64, slots: &[u16], buffers: &[Buffer], mut write: impl FnMut(u64, &[u8])) {
    for (index, (&slot, buffer)) in slots.iter().zip(buffers).enumerate() {
        let next = slots.get(index + 1).copied();
        let flags = (buffer.flags | next.map_or(0, |_| VRING_DESC_F_NEXT)) as u16;
        let entry =
            Descriptor::new(buffer.address, buffer.len as u32, flags, next.unwrap_or(slot + 1));
        write(table + 16 * u64::from(slot), entry.as_slice());
    }
}

#[cfg(test)]
mod tests {
    fn run_seeded(count: u64, target: impl Fn(&[u8])) {
        for seed in 0..count {
            let mut input = [0; 200];
            fastrand::Rng::with_seed(seed).fill(&mut input);
            target(&input);
        }
    }

    #[test]
    fn seeded_inputs_pass_the_chain_and_request_targets() {
        run_seeded(3000, super::chain);
        run_seeded(3000, super::requests);
    }

    #[test]
    fn seeded_inputs_pass_the_message_target() {
        run_seeded(600, super::messages);
    }
}

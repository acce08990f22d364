//! Host RAM as a device: memory files that the CPU copies to and from.

use std::fs::File;
use std::os::unix::fs::FileExt;

use super::{
    Api, Capabilities, Class, Device, DeviceQueue, Engine, Error, ErrorKind, ExportedMemory, Info,
    Memory, Op, Place, Result,
};
use crate::sys::mapping::Mapping;
use crate::sys::{host, memory_file};
use crate::text::size::{MIB, Size};

/// RAM that stays free. On a full host Linux would call the OOM killer, not fail an allocation.
const HEADROOM: u64 = 64 * MIB;

pub fn info() -> Info {
    let total = host::total_memory().unwrap_or(0);
    Info {
        api: Api::Ram,
        index: 0,
        name: "host RAM".into(),
        pci: None,
        class: Class::Host,
        total,
        max_allocation: total,
    }
}

pub struct Ram;

pub struct RamMemory {
    mapping: Mapping,
    file: Option<File>,
}

impl RamMemory {
    pub fn new(len: usize) -> Result<Self> {
        let file = memory_file::create("vram-disk", 0)?;
        memory_file::allocate(&file, 0, len as u64)?;
        Ok(Self { mapping: Mapping::shared(&file, 0, len)?, file: Some(file) })
    }
}

impl Memory for RamMemory {
    fn place(&self) -> Place {
        Place::flat(self.mapping.as_ptr() as u64)
    }

    fn cpu(&self) -> Option<usize> {
        Some(self.mapping.as_ptr() as usize)
    }

    /// Through the mapping, each page would fault and be zeroed first. That reaches only about
    /// 3 GB/s, however many threads share the work.
    fn write_new(&self, offset: usize, bytes: &[u8]) -> bool {
        self.file.as_ref().is_some_and(|file| file.write_all_at(bytes, offset as u64).is_ok())
    }

    fn export(&mut self) -> Result<ExportedMemory> {
        let file = self.file.take().ok_or_else(|| Error::unsupported("exported twice"))?;
        Ok(ExportedMemory { fd: file.into(), detail: 0 })
    }
}

impl Device for Ram {
    fn capabilities(&self) -> Capabilities {
        let cpu_copies = true;
        Capabilities { cpu_copies, batch: 1, exports: true, scrubbed: true, ..Default::default() }
    }

    fn describe(&self, _: Engine) -> String {
        "CPU copies (the memory is the host's)".into()
    }

    fn free_memory(&self) -> Option<u64> {
        host::available_memory().map(|bytes| bytes.saturating_sub(HEADROOM))
    }

    fn allocate(&self, lens: &[usize]) -> Result<Vec<Box<dyn Memory>>> {
        let wanted = lens.iter().sum::<usize>() as u64;
        if let Some(free) = self.free_memory().filter(|&free| free < wanted) {
            let detail = format!("{} wanted, {} free", Size(wanted), Size(free));
            return Err(Error::new(ErrorKind::OutOfMemory, detail));
        }
        lens.iter().map(|&len| Ok(Box::new(RamMemory::new(len)?) as _)).collect()
    }

    fn import(&self, exported: ExportedMemory, len: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(RamMemory { mapping: Mapping::shared(exported.fd, 0, len)?, file: None }))
    }

    fn open_device_queue(&self) -> Result<Box<dyn DeviceQueue>> {
        Err(Error::unsupported("host RAM needs no command queue"))
    }

    unsafe fn copy_blocking(&self, op: Op, disk: Place, host: &mut [u8]) -> Result<()> {
        // SAFETY: the caller vouches for the range, and a place here is a CPU address.
        unsafe { copy_by_cpu(op, disk.address as *mut u8, host.as_mut_ptr(), host.len()) };
        Ok(())
    }
}

/// Does a job on memory that the CPU can reach.
///
/// # Safety
/// `disk` and, unless the job zeroes, `host` are valid for `len` bytes and do not overlap.
pub unsafe fn copy_by_cpu(op: Op, disk: *mut u8, host: *mut u8, len: usize) {
    // SAFETY: as the caller promises.
    unsafe {
        match op {
            Op::Read => host.copy_from_nonoverlapping(disk, len),
            Op::Write => disk.copy_from_nonoverlapping(host, len),
            Op::Zero => disk.write_bytes(0, len),
        }
    }
}

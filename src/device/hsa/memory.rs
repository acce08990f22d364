//! VRAM from a pool, and locked host memory.

use std::ffi::c_void;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::ptr::{null, null_mut};

use super::agents::Gpu;
use super::api::{Api, hsa};
use crate::device::{Error, ExportedMemory, Memory, Pin, Place, Result};

pub struct Vram {
    api: &'static Api,
    base: usize,
    /// Where an imported allocation starts in its dma-buf.
    imported_at: Option<usize>,
    len: usize,
}

impl Vram {
    pub fn new(gpu: &Gpu, len: usize) -> Result<Self> {
        let (api, len, mut base) = (gpu.api, len.next_multiple_of(gpu.granule), null_mut());
        // SAFETY: the pointers are to live values, and access is granted to what was just made.
        unsafe {
            hsa!(api, hsa_amd_memory_pool_allocate(gpu.pool, len, 0, &mut base))?;
            let vram = Self { api, base: base as usize, imported_at: None, len };
            hsa!(api, hsa_amd_agents_allow_access(1, &gpu.agent, null(), base))?;
            Ok(vram)
        }
    }

    pub fn import(gpu: &Gpu, exported: &ExportedMemory, len: usize) -> Result<Self> {
        let (api, fd, offset) = (gpu.api, exported.fd.as_raw_fd(), exported.detail as usize);
        let (mut agent, mut size, mut base) = (gpu.agent, 0, null_mut());
        let map = api.hsa_amd_interop_map_buffer;
        // SAFETY: the pointers are to live values or, for the metadata, null as allowed.
        let status =
            unsafe { map(1, &mut agent, fd, 0, &mut size, &mut base, null_mut(), null_mut()) };
        api.check("hsa_amd_interop_map_buffer", status)?;
        let vram = Self { api, base: base as usize, imported_at: Some(offset), len };
        if offset + len > size {
            return Err(Error::other("the imported buffer is too short"));
        }
        Ok(vram)
    }
}

impl Memory for Vram {
    fn place(&self) -> Place {
        Place::flat(self.base as u64).at(self.imported_at.unwrap_or(0))
    }

    fn export(&mut self) -> Result<ExportedMemory> {
        let export = self.api.hsa_amd_portable_export_dmabuf;
        let export = export.ok_or_else(|| Error::unsupported("this ROCr cannot export memory"))?;
        let (mut fd, mut offset) = (-1, 0);
        // SAFETY: the range is this allocation. On success the new descriptor is ours.
        unsafe {
            let status = export(self.base as *const c_void, self.len, &mut fd, &mut offset);
            self.api.check("hsa_amd_portable_export_dmabuf", status)?;
            Ok(ExportedMemory { fd: OwnedFd::from_raw_fd(fd), detail: offset })
        }
    }
}

impl Drop for Vram {
    fn drop(&mut self) {
        let free = match self.imported_at {
            Some(_) => self.api.hsa_amd_interop_unmap_buffer,
            None => self.api.hsa_amd_memory_pool_free,
        };
        // SAFETY: the address came from the matching call, and no job uses it any more.
        unsafe { free(self.base as *mut c_void) };
    }
}

pub struct Locked {
    api: &'static Api,
    host: usize,
    /// The GPU's address for the memory, which may differ from the host's.
    agent_address: u64,
}

impl Locked {
    /// # Safety
    /// The range stays mapped while the result lives.
    pub unsafe fn new(gpu: &Gpu, host: *mut u8, len: usize) -> Result<Self> {
        let (api, mut agent, mut address) = (gpu.api, gpu.agent, null_mut());
        // SAFETY: as the caller promises.
        unsafe { hsa!(api, hsa_amd_memory_lock(host.cast(), len, &mut agent, 1, &mut address)) }?;
        Ok(Self { api, host: host as usize, agent_address: address as u64 })
    }
}

impl Pin for Locked {
    fn place(&self) -> Place {
        Place::flat(self.agent_address)
    }
}

impl Drop for Locked {
    fn drop(&mut self) {
        // SAFETY: the range was locked, and no job uses it any more.
        unsafe { (self.api.hsa_amd_memory_unlock)(self.host as *mut c_void) };
    }
}

//! The vhost-user messages. An error ends the connection, and nothing else.

use std::fs::File;
use std::sync::Arc;

use vhost::VhostUserMemoryRegionBase;
use vhost::vhost_user::message::*;
use vhost::vhost_user::{Error, GpuBackend, Result, VhostUserBackendReqHandlerMut};
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;

use super::session::{Session, Vring};
use crate::sys::event::Event;
use crate::transfer::{GuestMemory, MAX_REGIONS, RegionSpec};

const PROTOCOL_FEATURES: u64 = VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits();
/// cloud-hypervisor before 2026 adds this to the offset of a configuration read.
const CONFIG_BIAS: u32 = 0x100;
const REGION_PATIENCE_NS: u64 = 2_000_000_000;

fn refuse(why: impl std::fmt::Display) -> Error {
    Error::ReqHandlerError(std::io::Error::other(format!("{why:#}")))
}

fn unsupported<T>() -> Result<T> {
    Err(Error::InvalidOperation("the message needs a feature that was not offered"))
}

fn region_spec(region: &VhostUserMemoryRegion) -> RegionSpec {
    RegionSpec {
        guest_address: region.guest_phys_addr,
        size: region.memory_size,
        user_address: region.user_addr,
        file_offset: region.mmap_offset,
    }
}

fn event(file: Option<File>) -> Result<Option<Arc<Event>>> {
    file.map(|file| Event::adopt(file.into()).map(Arc::new).map_err(refuse)).transpose()
}

impl Session {
    /// A ring whose thread has stopped, so that it may be changed.
    fn stopped(&mut self, index: impl Into<u32>) -> Result<&mut Vring> {
        let (index, count) = (index.into() as usize, self.vrings.len());
        if index >= count {
            return Err(refuse(format!("there is no queue {index}: --num-queues is {count}")));
        }
        self.stop(index..index + 1);
        Ok(&mut self.vrings[index])
    }

    fn change_memory(
        &mut self,
        change: impl FnOnce(&mut GuestMemory) -> anyhow::Result<()>,
    ) -> Result<()> {
        self.stop_all();
        change(&mut self.memory).map_err(refuse)?;
        self.pinner.iter().for_each(|pinner| pinner.sweep_now());
        Ok(())
    }
}

impl VhostUserBackendReqHandlerMut for Session {
    fn set_owner(&mut self) -> Result<()> {
        Ok(())
    }

    fn reset_owner(&mut self) -> Result<()> {
        self.reset_device()
    }

    fn reset_device(&mut self) -> Result<()> {
        self.stop_all();
        for vring in &mut self.vrings {
            (vring.started, vring.enabled, vring.broken) = (false, false, false);
        }
        Ok(())
    }

    /// The dirty log is not offered, so QEMU refuses to migrate rather than leave the disk behind.
    fn get_features(&mut self) -> Result<u64> {
        Ok(self.backend.disk.features() | PROTOCOL_FEATURES)
    }

    fn set_features(&mut self, features: u64) -> Result<()> {
        let unknown = features & !self.get_features()?;
        if unknown != 0 {
            return Err(refuse(format!("the features {unknown:#x} were not offered")));
        }
        self.stop_all();
        self.features = features;
        for vring in &mut self.vrings {
            vring.spec.event_index = features & 1 << VIRTIO_RING_F_EVENT_IDX != 0;
            vring.enabled |= features & PROTOCOL_FEATURES == 0;
        }
        Ok(())
    }

    fn get_protocol_features(&mut self) -> Result<VhostUserProtocolFeatures> {
        use VhostUserProtocolFeatures as Offer;
        Ok(Offer::MQ | Offer::REPLY_ACK | Offer::CONFIG | Offer::CONFIGURE_MEM_SLOTS)
    }

    fn set_protocol_features(&mut self, _: u64) -> Result<()> {
        Ok(())
    }

    fn get_queue_num(&mut self) -> Result<u64> {
        Ok(self.vrings.len() as u64)
    }

    fn get_config(&mut self, offset: u32, size: u32, _: VhostUserConfigFlags) -> Result<Vec<u8>> {
        let offset = offset.checked_sub(CONFIG_BIAS).unwrap_or(offset);
        Ok(self.backend.disk.config(offset as usize, size as usize))
    }

    /// No field is writable, and a guest's attempt must not cost it the connection.
    fn set_config(&mut self, _: u32, _: &[u8], _: VhostUserConfigFlags) -> Result<()> {
        Ok(())
    }

    fn get_max_mem_slots(&mut self) -> Result<u64> {
        Ok(MAX_REGIONS as u64)
    }

    fn set_mem_table(
        &mut self,
        regions: &[VhostUserMemoryRegion],
        files: Vec<File>,
        _: Option<bool>,
    ) -> Result<Option<Vec<VhostUserMemoryRegionBase>>> {
        self.change_memory(|memory| memory.replace(regions.iter().map(region_spec).zip(files)))?;
        Ok(None)
    }

    fn add_mem_region(
        &mut self,
        region: &VhostUserSingleMemoryRegion,
        file: File,
        _: Option<bool>,
    ) -> Result<Option<VhostUserMemoryRegionBase>> {
        self.change_memory(|memory| memory.add(region_spec(region), file))?;
        Ok(None)
    }

    fn remove_mem_region(&mut self, region: &VhostUserSingleMemoryRegion) -> Result<()> {
        self.change_memory(|memory| memory.remove(region.guest_phys_addr, region.memory_size))?;
        self.patient_until = crate::sys::now_ns() + REGION_PATIENCE_NS;
        Ok(())
    }

    fn set_vring_num(&mut self, index: u32, size: u32) -> Result<()> {
        let valid = u16::try_from(size).ok().filter(|size| size.is_power_of_two());
        let wrong = || refuse(format!("a ring of {size} is not a power of two up to 32768"));
        self.stopped(index)?.spec.size = valid.ok_or_else(wrong)?;
        Ok(())
    }

    fn set_vring_addr(
        &mut self,
        index: u32,
        _: VhostUserVringAddrFlags,
        descriptors: u64,
        used: u64,
        available: u64,
        _: u64,
    ) -> Result<()> {
        let spec = &mut self.stopped(index)?.spec;
        (spec.descriptors, spec.used, spec.available) = (descriptors, used, available);
        Ok(())
    }

    fn set_vring_base(&mut self, index: u32, base: u32) -> Result<()> {
        self.stopped(index)?.position = base as u16;
        Ok(())
    }

    fn get_vring_base(&mut self, index: u32) -> Result<VhostUserVringState> {
        let vring = self.stopped(index)?;
        (vring.started, vring.broken, vring.kick) = (false, false, None);
        Ok(VhostUserVringState::new(index, vring.position.into()))
    }

    fn set_vring_kick(&mut self, index: u8, file: Option<File>) -> Result<()> {
        let vring = self.stopped(index)?;
        (vring.kick, vring.started) = (event(file)?, true);
        Ok(())
    }

    fn set_vring_call(&mut self, index: u8, file: Option<File>) -> Result<()> {
        self.stopped(index)?.call = event(file)?;
        Ok(())
    }

    fn set_vring_err(&mut self, index: u8, file: Option<File>) -> Result<()> {
        self.stopped(index)?.error = event(file)?;
        Ok(())
    }

    /// cloud-hypervisor pauses with this alone, so disabling drains the ring too.
    fn set_vring_enable(&mut self, index: u32, enable: bool) -> Result<()> {
        self.stopped(index)?.enabled = enable;
        Ok(())
    }

    fn set_gpu_socket(&mut self, _: GpuBackend) -> Result<()> {
        unsupported()
    }

    fn get_shared_object(&mut self, _: VhostUserSharedMsg) -> Result<File> {
        unsupported()
    }

    fn get_inflight_fd(&mut self, _: &VhostUserInflight) -> Result<(VhostUserInflight, File)> {
        unsupported()
    }

    fn set_inflight_fd(&mut self, _: &VhostUserInflight, _: File) -> Result<()> {
        unsupported()
    }

    fn set_device_state_fd(
        &mut self,
        _: VhostTransferStateDirection,
        _: VhostTransferStatePhase,
        _: File,
    ) -> Result<Option<File>> {
        unsupported()
    }

    fn check_device_state(&mut self) -> Result<()> {
        unsupported()
    }

    fn get_shmem_config(&mut self) -> Result<VhostUserShMemConfig> {
        unsupported()
    }

    fn set_log_base(&mut self, _: &VhostUserLog, _: File) -> Result<()> {
        unsupported()
    }
}

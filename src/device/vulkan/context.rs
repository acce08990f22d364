//! One Vulkan logical device.

use std::ffi::c_char;

use ash::vk::{
    self, BufferUsageFlags as Usage, ExternalMemoryFeatureFlags as Can,
    ExternalMemoryHandleTypeFlags as Handle, QueueFlags as Work,
};
use ash::{ext, khr};
use parking_lot::RwLock;

use super::discover::{Physical, failed, physical_devices};
use super::pipeline::Pipeline;
use crate::device::{Error, ErrorKind, Result};
use crate::sys::test_switch;

const NVIDIA: u32 = 0x10de;
const INTEL: u32 = 0x8086;
const MAX_COMPUTE_QUEUES: u32 = 8;

pub struct Context {
    pub physical: Physical,
    pub device: ash::Device,
    pub compute: Family,
    pub transfer: Option<Family>,
    pub usage: vk::BufferUsageFlags,
    pub pipeline: Option<Pipeline>,
    pub host_import: Option<ext::external_memory_host::Device>,
    /// Present if either of the next two is true.
    pub fd_api: Option<khr::external_memory_fd::Device>,
    pub exports: bool,
    pub imports_dma_bufs: bool,
    /// NVIDIA's driver takes no submission while it imports host memory. A queue's thread that
    /// tried would sleep in the driver, with finished requests in hand, and wake late. So an
    /// import holds this for writing there, and a batch is submitted only if it can be read at once.
    pub driver_turn: RwLock<()>,
}

/// A kind of queue, and how many of them we use.
#[derive(Clone, Copy)]
pub struct Family {
    pub index: u32,
    pub queue_count: u32,
    pub computes: bool,
}

/// A compute family, without graphics if possible to spare the desktop.
fn compute_family(families: &[vk::QueueFamilyProperties], vendor: u32) -> Result<Family> {
    let compute = (0..).zip(families).filter(|(_, it)| it.queue_flags.contains(Work::COMPUTE));
    let best = compute.min_by_key(|(_, it)| it.queue_flags.contains(Work::GRAPHICS));
    let (index, family) = best.ok_or_else(|| Error::unsupported("it has no compute queue"))?;
    // NVIDIA's queues take turns in slices of milliseconds, so there all device queues share one.
    let queue_count = if vendor == NVIDIA { 1 } else { family.queue_count.min(MAX_COMPUTE_QUEUES) };
    Ok(Family { index, queue_count, computes: true })
}

/// A family that only copies. It is the GPU's copy engine, which other programs seldom hold up.
fn transfer_family(families: &[vk::QueueFamilyProperties]) -> Option<Family> {
    let incidental = Work::SPARSE_BINDING | Work::PROTECTED;
    let index = families.iter().position(|it| it.queue_flags & !incidental == Work::TRANSFER)?;
    Some(Family { index: index as u32, queue_count: 1, computes: false })
}

/// Whether our buffers can have `wanted` done with descriptors of the kind `handle`.
fn supports(physical: &Physical, usage: Usage, handle: Handle, wanted: Can) -> bool {
    let query = vk::PhysicalDeviceExternalBufferInfo::default().usage(usage).handle_type(handle);
    let mut answer = vk::ExternalBufferProperties::default();
    // SAFETY: the device has Vulkan 1.1, and the query is valid.
    unsafe {
        physical.instance.get_physical_device_external_buffer_properties(
            physical.raw,
            &query,
            &mut answer,
        )
    };
    let features = answer.external_memory_properties.external_memory_features;
    physical.has(khr::external_memory_fd::NAME)
        && features.contains(wanted)
        && !features.contains(Can::DEDICATED_ONLY)
}

fn create_device(
    physical: &Physical,
    families: impl Iterator<Item = Family>,
    extensions: &[*const c_char],
) -> Result<ash::Device> {
    let priorities = [0.5; MAX_COMPUTE_QUEUES as usize];
    let queues = families.map(|family| {
        vk::DeviceQueueCreateInfo::default()
            .queue_family_index(family.index)
            .queue_priorities(&priorities[..family.queue_count as usize])
    });
    let queues: Vec<_> = queues.collect();
    let mut addresses =
        vk::PhysicalDeviceBufferDeviceAddressFeatures::default().buffer_device_address(true);
    let mut info = vk::DeviceCreateInfo::default()
        .queue_create_infos(&queues)
        .enabled_extension_names(extensions);
    if physical.buffer_addresses {
        info = info.push_next(&mut addresses);
    }
    // SAFETY: the device has everything that is asked for.
    unsafe { physical.instance.create_device(physical.raw, &info, None) }
        .map_err(failed("vkCreateDevice"))
}

impl Context {
    pub fn new(index: usize) -> Result<Self> {
        let physical = physical_devices()?.into_iter().nth(index);
        let physical =
            physical.ok_or_else(|| Error::new(ErrorKind::Lost, "the device has gone"))?;
        let instance = physical.instance;
        let mut usage = Usage::TRANSFER_SRC | Usage::TRANSFER_DST;
        if physical.buffer_addresses {
            usage |= Usage::STORAGE_BUFFER | Usage::SHADER_DEVICE_ADDRESS;
        }

        let imports_addresses =
            physical.has(ext::external_memory_host::NAME) && !test_switch::on("no-host-import");
        let imports_dma_bufs = physical.has(ext::external_memory_dma_buf::NAME)
            && supports(&physical, usage, Handle::DMA_BUF_EXT, Can::IMPORTABLE)
            && !test_switch::on("no-host-import");
        let exports =
            supports(&physical, usage, Handle::OPAQUE_FD, Can::EXPORTABLE | Can::IMPORTABLE)
                && !test_switch::on("no-export");
        let uses_fds = exports || imports_dma_bufs;
        let mut extensions = Vec::new();
        for (wanted, name) in [
            (imports_addresses, ext::external_memory_host::NAME),
            (imports_dma_bufs, ext::external_memory_dma_buf::NAME),
            (uses_fds, khr::external_memory_fd::NAME),
        ] {
            if wanted {
                extensions.push(name.as_ptr());
            }
        }

        // SAFETY: the device belongs to the instance.
        let families =
            unsafe { instance.get_physical_device_queue_family_properties(physical.raw) };
        let compute = compute_family(&families, physical.vendor)?;
        let transfer = transfer_family(&families);
        let device = create_device(&physical, [compute].into_iter().chain(transfer), &extensions)?;
        let mut context = Self {
            host_import: imports_addresses
                .then(|| ext::external_memory_host::Device::new(instance, &device)),
            fd_api: uses_fds.then(|| khr::external_memory_fd::Device::new(instance, &device)),
            exports,
            imports_dma_bufs,
            driver_turn: RwLock::new(()),
            pipeline: None,
            physical,
            device,
            compute,
            transfer,
            usage,
        };
        if context.physical.buffer_addresses {
            let mover = context.pipeline.insert(Pipeline::default());
            mover.build(&context.device, include_bytes!("mover.spv"))?;
        }
        Ok(context)
    }

    pub fn is_intel(&self) -> bool {
        self.physical.vendor == INTEL
    }

    /// Runs an import of host memory, during which the driver may be unable to take submissions.
    pub fn while_importing<T>(&self, import: impl FnOnce() -> T) -> T {
        let _turn = (self.physical.vendor == NVIDIA).then(|| self.driver_turn.write());
        import()
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: every device queue and buffer holds the context, so all are gone.
        unsafe {
            if let Some(pipeline) = &self.pipeline {
                pipeline.destroy(&self.device);
            }
            self.device.destroy_device(None);
        }
    }
}

//! One Vulkan logical device.

use ash::{ext, khr, vk};

use super::discover::{Physical, failed, physical_devices};
use super::pipeline::Pipeline;
use crate::device::{Error, ErrorKind, Result};
use crate::hooks;

const NVIDIA: u32 = 0x10de;

pub struct Context {
    pub physical: Physical,
    pub device: ash::Device,
    pub family: u32,
    pub queue_count: u32,
    pub usage: vk::BufferUsageFlags,
    pub pipeline: Option<Pipeline>,
    pub host_import: Option<ext::external_memory_host::Device>,
    pub export: Option<khr::external_memory_fd::Device>,
}

/// A compute family and its queue count, without graphics if possible to spare the desktop.
fn compute_family(physical: &Physical) -> Result<(u32, u32)> {
    // SAFETY: the device belongs to the instance.
    let families =
        unsafe { physical.instance.get_physical_device_queue_family_properties(physical.raw) };
    let compute =
        (0..).zip(families).filter(|(_, it)| it.queue_flags.contains(vk::QueueFlags::COMPUTE));
    let best = compute.min_by_key(|(_, it)| it.queue_flags.contains(vk::QueueFlags::GRAPHICS));
    let (index, family) = best.ok_or_else(|| Error::unsupported("it has no compute queue"))?;
    // NVIDIA's queues take turns in slices of milliseconds, so there all lanes share one.
    Ok((index, if physical.vendor == NVIDIA { 1 } else { family.queue_count.min(8) }))
}

fn can_export(physical: &Physical, usage: vk::BufferUsageFlags) -> bool {
    use vk::ExternalMemoryFeatureFlags as Can;
    let query = vk::PhysicalDeviceExternalBufferInfo::default()
        .usage(usage)
        .handle_type(vk::ExternalMemoryHandleTypeFlags::OPAQUE_FD);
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
        && features.contains(Can::EXPORTABLE | Can::IMPORTABLE)
        && !features.contains(Can::DEDICATED_ONLY)
}

impl Context {
    pub fn new(index: usize) -> Result<Self> {
        use vk::BufferUsageFlags as Usage;
        let physical = physical_devices()?.into_iter().nth(index);
        let physical =
            physical.ok_or_else(|| Error::new(ErrorKind::Lost, "the device has gone"))?;
        let instance = physical.instance;
        let mut usage = Usage::TRANSFER_SRC | Usage::TRANSFER_DST;
        if physical.buffer_addresses {
            usage |= Usage::STORAGE_BUFFER | Usage::SHADER_DEVICE_ADDRESS;
        }
        let imports = physical.has(ext::external_memory_host::NAME) && !hooks::on("no-host-import");
        let exports = can_export(&physical, usage) && !hooks::on("no-export");
        let extensions: Vec<_> =
            [(imports, ext::external_memory_host::NAME), (exports, khr::external_memory_fd::NAME)]
                .into_iter()
                .filter_map(|(wanted, name)| wanted.then_some(name.as_ptr()))
                .collect();
        let (family, count) = compute_family(&physical)?;
        let priorities = vec![0.5; count as usize];
        let queues = [vk::DeviceQueueCreateInfo::default()
            .queue_family_index(family)
            .queue_priorities(&priorities)];
        let mut addresses =
            vk::PhysicalDeviceBufferDeviceAddressFeatures::default().buffer_device_address(true);
        let mut info = vk::DeviceCreateInfo::default()
            .queue_create_infos(&queues)
            .enabled_extension_names(&extensions);
        if physical.buffer_addresses {
            info = info.push_next(&mut addresses);
        }
        // SAFETY: the device has everything that is asked for.
        let device = unsafe { instance.create_device(physical.raw, &info, None) };
        let device = device.map_err(failed("vkCreateDevice"))?;
        let mut context = Self {
            queue_count: count,
            host_import: imports.then(|| ext::external_memory_host::Device::new(instance, &device)),
            export: exports.then(|| khr::external_memory_fd::Device::new(instance, &device)),
            pipeline: None,
            physical,
            device,
            family,
            usage,
        };
        if context.physical.buffer_addresses {
            context.pipeline.insert(Pipeline::default()).build(&context.device)?;
        }
        Ok(context)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: every lane and buffer holds the context, so all are gone.
        unsafe {
            if let Some(pipeline) = &self.pipeline {
                pipeline.destroy(&self.device);
            }
            self.device.destroy_device(None);
        }
    }
}

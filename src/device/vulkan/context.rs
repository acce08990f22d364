//! One Vulkan logical device, and its compute pipelines.

use std::ffi::CStr;

use ash::vk::{
    self, BufferUsageFlags as Usage, ExternalMemoryFeatureFlags as Can,
    ExternalMemoryHandleTypeFlags as Handle, QueueFlags as Work,
};
use ash::{ext, khr};
use parking_lot::{Mutex, RwLock};

use super::discover::{Physical, failed, physical_devices};
use crate::device::{Error, Result};
use crate::sys::test_switch;

pub const COMPUTE: vk::ShaderStageFlags = vk::ShaderStageFlags::COMPUTE;
const NVIDIA: u32 = 0x10de;
const INTEL: u32 = 0x8086;
const MAX_COMPUTE_QUEUES: u32 = 8;

pub struct Context {
    pub physical: Physical,
    pub device: ash::Device,
    pub compute: Family,
    pub transfer: Option<Family>,
    pub usage: vk::BufferUsageFlags,
    /// Every shader's only argument is the address of a table, so all share one layout.
    pub layout: vk::PipelineLayout,
    /// The pipeline of `mover.comp`, if the device has buffer addresses.
    pub mover: Option<vk::Pipeline>,
    /// Every pipeline that has been built. They are destroyed with the context.
    pipelines: Mutex<Vec<vk::Pipeline>>,
    pub host_import: Option<ext::external_memory_host::Device>,
    /// Present if either of the next two is true.
    pub fd_api: Option<khr::external_memory_fd::Device>,
    pub exports: bool,
    pub imports_dma_bufs: bool,
    /// NVIDIA's driver takes no submission while it imports host memory. A queue's thread that
    /// tried would sleep in the driver, with finished requests in hand, and wake late. So an
    /// import holds this for writing there, and a batch is submitted only if it can be read at
    /// once.
    pub driver_turn: RwLock<()>,
}

/// A kind of queue, and how many of them we use.
#[derive(Clone, Copy, Debug)]
pub struct Family {
    pub index: u32,
    pub queue_count: u32,
    pub computes: bool,
}

/// A compute family, without graphics if possible so as not to slow the desktop.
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
    let Physical { instance, raw, .. } = *physical;
    // SAFETY: the device has Vulkan 1.1, and the query is valid.
    unsafe { instance.get_physical_device_external_buffer_properties(raw, &query, &mut answer) };
    let features = answer.external_memory_properties.external_memory_features;
    physical.has(khr::external_memory_fd::NAME)
        && features.contains(wanted)
        && !features.contains(Can::DEDICATED_ONLY)
}

fn create_device(physical: &Physical, families: &[Family], names: &[&CStr]) -> Result<ash::Device> {
    let priorities = [0.5; MAX_COMPUTE_QUEUES as usize];
    let queues = Vec::from_iter(families.iter().map(|family| {
        vk::DeviceQueueCreateInfo::default()
            .queue_family_index(family.index)
            .queue_priorities(&priorities[..family.queue_count as usize])
    }));
    let extensions = Vec::from_iter(names.iter().map(|name| name.as_ptr()));
    let mut addresses =
        vk::PhysicalDeviceBufferDeviceAddressFeatures::default().buffer_device_address(true);
    let mut info = vk::DeviceCreateInfo::default()
        .queue_create_infos(&queues)
        .enabled_extension_names(&extensions);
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
        let physical = physical.ok_or_else(|| Error::lost("the device has gone"))?;
        let instance = physical.instance;
        let mut usage = Usage::TRANSFER_SRC | Usage::TRANSFER_DST;
        if physical.buffer_addresses {
            usage |= Usage::STORAGE_BUFFER | Usage::SHADER_DEVICE_ADDRESS;
        }

        let may_import = !test_switch::on("no-host-import");
        let imports_addresses = may_import && physical.has(ext::external_memory_host::NAME);
        let imports_dma_bufs = may_import
            && physical.has(ext::external_memory_dma_buf::NAME)
            && supports(&physical, usage, Handle::DMA_BUF_EXT, Can::IMPORTABLE);
        let exports =
            supports(&physical, usage, Handle::OPAQUE_FD, Can::EXPORTABLE | Can::IMPORTABLE)
                && !test_switch::on("no-export");
        let uses_fds = exports || imports_dma_bufs;
        let extensions = [
            imports_addresses.then_some(ext::external_memory_host::NAME),
            imports_dma_bufs.then_some(ext::external_memory_dma_buf::NAME),
            uses_fds.then_some(khr::external_memory_fd::NAME),
        ];
        let extensions = Vec::from_iter(extensions.into_iter().flatten());

        let compute = compute_family(&physical.families, physical.vendor)?;
        let transfer = transfer_family(&physical.families);
        let families = Vec::from_iter([compute].into_iter().chain(transfer));
        log::debug!("vulkan:{index} uses {families:?} and {extensions:?}");
        let device = create_device(&physical, &families, &extensions)?;
        let mut context = Self {
            host_import: imports_addresses
                .then(|| ext::external_memory_host::Device::new(instance, &device)),
            fd_api: uses_fds.then(|| khr::external_memory_fd::Device::new(instance, &device)),
            exports,
            imports_dma_bufs,
            driver_turn: RwLock::new(()),
            layout: vk::PipelineLayout::null(),
            mover: None,
            pipelines: Mutex::default(),
            physical,
            device,
            compute,
            transfer,
            usage,
        };
        if context.physical.buffer_addresses {
            let table = [vk::PushConstantRange::default().stage_flags(COMPUTE).size(8)];
            let info = vk::PipelineLayoutCreateInfo::default().push_constant_ranges(&table);
            // SAFETY: the description is valid.
            let layout = unsafe { context.device.create_pipeline_layout(&info, None) };
            context.layout = layout.map_err(failed("vkCreatePipelineLayout"))?;
            context.mover = Some(context.build_pipeline(include_bytes!("mover.spv"))?);
        }
        Ok(context)
    }

    /// The device must have buffer addresses.
    pub fn build_pipeline(&self, spirv: &[u8]) -> Result<vk::Pipeline> {
        let code = ash::util::read_spv(&mut std::io::Cursor::new(spirv))?;
        let info = vk::ShaderModuleCreateInfo::default().code(&code);
        // SAFETY: the descriptions are valid. A pipeline needs its module only while it is made.
        let made = unsafe {
            let module = self.device.create_shader_module(&info, None);
            let module = module.map_err(failed("vkCreateShaderModule"))?;
            let stage = vk::PipelineShaderStageCreateInfo::default().stage(COMPUTE).name(c"main");
            let info = vk::ComputePipelineCreateInfo::default().layout(self.layout);
            let info = [info.stage(stage.module(module))];
            let made = self.device.create_compute_pipelines(vk::PipelineCache::null(), &info, None);
            self.device.destroy_shader_module(module, None);
            made
        };
        let pipeline = made.map_err(|(_, error)| failed("vkCreateComputePipelines")(error))?[0];
        self.pipelines.lock().push(pipeline);
        Ok(pipeline)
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
        // SAFETY: whatever uses the device holds the context, and so is gone. Null is allowed.
        unsafe {
            for &pipeline in self.pipelines.get_mut().iter() {
                self.device.destroy_pipeline(pipeline, None);
            }
            self.device.destroy_pipeline_layout(self.layout, None);
            self.device.destroy_device(None);
        }
    }
}

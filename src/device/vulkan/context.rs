//! The Vulkan instance, what each physical device offers, and a logical device with its pipelines.

use std::ffi::CStr;
use std::sync::OnceLock;

use ash::vk::{
    self, BufferUsageFlags as Usage, ExternalMemoryFeatureFlags as Can,
    ExternalMemoryHandleTypeFlags as Handle, MemoryPropertyFlags as Flags, QueueFlags as Work,
};
use ash::{ext, khr};
use parking_lot::{Mutex, RwLock};

use super::thread_exit::{ExitAware, block_exits};
use crate::device::spec::pci_address;
use crate::device::{Api, Class, Error, ErrorKind, Info, Result};
use crate::sys::test_switch;

/// Names a failed call and the driver's error.
pub fn failed(call: &'static str) -> impl Fn(vk::Result) -> Error {
    move |result| {
        let kind = match result {
            vk::Result::ERROR_OUT_OF_DEVICE_MEMORY
            | vk::Result::ERROR_OUT_OF_HOST_MEMORY
            | vk::Result::ERROR_TOO_MANY_OBJECTS => ErrorKind::OutOfMemory,
            vk::Result::ERROR_DEVICE_LOST => ErrorKind::Lost,
            vk::Result::ERROR_EXTENSION_NOT_PRESENT
            | vk::Result::ERROR_FEATURE_NOT_PRESENT
            | vk::Result::ERROR_INCOMPATIBLE_DRIVER => ErrorKind::Unsupported,
            _ => ErrorKind::Other,
        };
        Error::new(kind, format!("{call}: VK_{result:?}"))
    }
}

/// The instance lives as long as the process, since drivers may crash when they are unloaded.
fn instance() -> Result<&'static ExitAware<ash::Instance>> {
    static INSTANCE: OnceLock<Result<(ash::Entry, ExitAware<ash::Instance>)>> = OnceLock::new();
    let create = || {
        // SAFETY: loading the system's loader is the point.
        let entry = unsafe { ash::Entry::load() };
        let entry = entry.map_err(|_| Error::unsupported("libvulkan.so.1 was not found"))?;
        let application = vk::ApplicationInfo::default()
            .application_name(c"vhost-user-vram")
            .api_version(vk::API_VERSION_1_2);
        let info = vk::InstanceCreateInfo::default().application_info(&application);
        // SAFETY: the description is valid.
        let instance = unsafe { entry.create_instance(&info, None) };
        Ok((entry, ExitAware::new(instance.map_err(failed("vkCreateInstance"))?)))
    };
    INSTANCE.get_or_init(create).as_ref().map(|(_, instance)| instance).map_err(Error::clone)
}

pub struct Physical {
    pub instance: &'static ExitAware<ash::Instance>,
    pub raw: vk::PhysicalDevice,
    pub info: Info,
    pub vendor: u32,
    /// The driver's name and version, where the device has Vulkan 1.2.
    pub driver: Option<String>,
    pub limits: vk::PhysicalDeviceLimits,
    pub memory: vk::PhysicalDeviceMemoryProperties,
    /// The largest device-local heap, where the disk goes.
    heap: u32,
    pub buffer_addresses: bool,
    /// What imported host memory must be aligned to.
    pub host_alignment: u64,
    extensions: Vec<vk::ExtensionProperties>,
}

fn has(extensions: &[vk::ExtensionProperties], name: &CStr) -> bool {
    extensions.iter().any(|extension| extension.extension_name_as_c_str() == Ok(name))
}

fn text(from_driver: Option<&CStr>) -> String {
    from_driver.unwrap_or_default().to_string_lossy().into()
}

/// The devices that have Vulkan 1.1.
fn physical_devices() -> Result<Vec<Physical>> {
    let instance = instance()?;
    // SAFETY: the instance is alive.
    let all = unsafe { instance.enumerate_physical_devices() };
    let all = all.map_err(failed("vkEnumeratePhysicalDevices"))?.into_iter();
    // SAFETY: each device belongs to the instance.
    let version = |raw| unsafe { instance.get_physical_device_properties(raw) }.api_version;
    let usable = all.filter(|&raw| version(raw) >= vk::API_VERSION_1_1).enumerate();
    usable.map(|(at, raw)| Physical::new(at, raw, version(raw) >= vk::API_VERSION_1_2)).collect()
}

pub fn list() -> Result<Vec<Info>> {
    Ok(physical_devices()?.into_iter().map(|physical| physical.info).collect())
}

impl Physical {
    fn new(index: usize, raw: vk::PhysicalDevice, has_1_2: bool) -> Result<Self> {
        let instance = instance()?;
        // SAFETY: the device belongs to the instance.
        let extensions = unsafe { instance.enumerate_device_extension_properties(raw) };
        let extensions = extensions.map_err(failed("vkEnumerateDeviceExtensionProperties"))?;
        let has_pci = has(&extensions, ext::pci_bus_info::NAME);
        let mut pci = vk::PhysicalDevicePCIBusInfoPropertiesEXT::default();
        let mut host = vk::PhysicalDeviceExternalMemoryHostPropertiesEXT::default();
        let mut sizes = vk::PhysicalDeviceMaintenance3Properties::default();
        let mut addresses = vk::PhysicalDeviceBufferDeviceAddressFeatures::default();
        let mut driver = vk::PhysicalDeviceDriverProperties::default();
        let mut query = vk::PhysicalDeviceProperties2::default().push_next(&mut sizes);
        if has_1_2 {
            query = query.push_next(&mut driver);
        }
        if has_pci {
            query = query.push_next(&mut pci);
        }
        if has(&extensions, ext::external_memory_host::NAME) {
            query = query.push_next(&mut host);
        }
        // SAFETY: the chains hold only structures that this device knows.
        let memory = unsafe {
            instance.get_physical_device_properties2(raw, &mut query);
            if has_1_2 {
                let mut features = vk::PhysicalDeviceFeatures2::default().push_next(&mut addresses);
                instance.get_physical_device_features2(raw, &mut features);
            }
            instance.get_physical_device_memory_properties(raw)
        };
        let properties = query.properties;
        let local = |heap: &vk::MemoryHeap| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL);
        let heaps = (0..).zip(memory.memory_heaps_as_slice());
        let heap = heaps.max_by_key(|(_, heap)| (local(heap), heap.size)).map_or(0, |(at, _)| at);
        let total = memory.memory_heaps[heap as usize].size;
        let address = pci_address(pci.pci_domain, pci.pci_bus, pci.pci_device, pci.pci_function);
        let info = Info {
            api: Api::Vulkan,
            index,
            name: text(properties.device_name_as_c_str().ok()),
            pci: has_pci.then_some(address),
            class: match properties.device_type {
                vk::PhysicalDeviceType::DISCRETE_GPU => Class::Discrete,
                vk::PhysicalDeviceType::INTEGRATED_GPU => Class::Integrated,
                _ => Class::Host,
            },
            total,
            max_allocation: sizes.max_memory_allocation_size.min(total),
        };
        Ok(Self {
            instance,
            raw,
            info,
            vendor: properties.vendor_id,
            driver: has_1_2.then(|| {
                let name = text(driver.driver_name_as_c_str().ok());
                format!("{name} {}", text(driver.driver_info_as_c_str().ok()))
            }),
            limits: properties.limits,
            memory,
            heap,
            buffer_addresses: addresses.buffer_device_address == vk::TRUE,
            host_alignment: host.min_imported_host_pointer_alignment,
            extensions,
        })
    }

    fn has(&self, extension: &CStr) -> bool {
        has(&self.extensions, extension)
    }

    /// The memory types that pass `test`, one bit for each.
    pub fn types_where(&self, test: impl Fn(&vk::MemoryType) -> bool) -> u32 {
        let types = self.memory.memory_types_as_slice().iter().enumerate();
        types.filter(|(_, it)| test(it)).map(|(index, _)| 1 << index).sum()
    }

    /// The memory types of the disk's heap.
    pub fn vram_types(&self) -> u32 {
        self.types_where(|it| it.heap_index == self.heap)
    }

    /// Those of [`Self::vram_types`] that the CPU can reach. A small BAR is a heap of its own, so
    /// then there are none.
    pub fn mappable_vram_types(&self) -> u32 {
        let mappable = self.types_where(|it| it.property_flags.contains(MAPPABLE));
        if test_switch::on("small-bar") { 0 } else { self.vram_types() & mappable }
    }

    /// What the disk's heap has left for us, if the driver says.
    pub fn free_memory(&self) -> Option<u64> {
        if !self.has(ext::memory_budget::NAME) {
            return None;
        }
        let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
        let mut query = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
        // SAFETY: the device has the extension.
        unsafe { self.instance.get_physical_device_memory_properties2(self.raw, &mut query) };
        let heap = self.heap as usize;
        Some(budget.heap_budget[heap].saturating_sub(budget.heap_usage[heap]))
    }
}

pub const COMPUTE: vk::ShaderStageFlags = vk::ShaderStageFlags::COMPUTE;
pub const MAPPABLE: Flags =
    Flags::from_raw(Flags::HOST_VISIBLE.as_raw() | Flags::HOST_COHERENT.as_raw());
pub const NVIDIA: u32 = 0x10de;
pub const INTEL: u32 = 0x8086;
const MAX_COMPUTE_QUEUES: u32 = 8;

pub struct Context {
    pub physical: Physical,
    pub device: ExitAware<ash::Device>,
    pub compute: Family,
    pub transfer: Option<Family>,
    pub usage: vk::BufferUsageFlags,
    /// Every shader's only argument is the address of a table, so all share one layout.
    pub layout: vk::PipelineLayout,
    /// The pipeline of `mover.comp`, if the device has buffer addresses.
    pub mover: Option<vk::Pipeline>,
    /// Every pipeline that has been built. They are destroyed with the context.
    pipelines: Mutex<Vec<vk::Pipeline>>,
    pub host_import: Option<ExitAware<ext::external_memory_host::Device>>,
    /// Its calls exist only if `exports` or `imports_dma_bufs`.
    pub fd_api: ExitAware<khr::external_memory_fd::Device>,
    pub exports: bool,
    pub imports_dma_bufs: bool,
    /// NVIDIA's driver takes no submission while it imports host memory. A queue's thread that
    /// tried would sleep in the driver, with finished requests waiting, and wake late. So an
    /// import on NVIDIA locks this for writing, and submissions are put off until it is free.
    pub import_lock: RwLock<()>,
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

/// Whether our buffers support the `wanted` import or export through descriptors of type `handle`.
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
        let extensions = [
            imports_addresses.then_some(ext::external_memory_host::NAME),
            imports_dma_bufs.then_some(ext::external_memory_dma_buf::NAME),
            (exports || imports_dma_bufs).then_some(khr::external_memory_fd::NAME),
        ];
        let extensions = Vec::from_iter(extensions.into_iter().flatten());

        // SAFETY: the device belongs to the instance.
        let offered = unsafe { instance.get_physical_device_queue_family_properties(physical.raw) };
        let compute = compute_family(&offered, physical.vendor)?;
        let transfer = transfer_family(&offered);
        let families = Vec::from_iter([compute].into_iter().chain(transfer));
        log::debug!("vulkan:{index} uses {families:?} and {extensions:?}");
        let device = create_device(&physical, &families, &extensions)?;
        let mut context = Self {
            host_import: imports_addresses
                .then(|| ExitAware::new(ext::external_memory_host::Device::new(instance, &device))),
            fd_api: ExitAware::new(khr::external_memory_fd::Device::new(instance, &device)),
            exports,
            imports_dma_bufs,
            import_lock: RwLock::new(()),
            layout: vk::PipelineLayout::null(),
            mover: None,
            pipelines: Mutex::default(),
            physical,
            device: ExitAware::new(device),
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
}

impl Drop for Context {
    fn drop(&mut self) {
        let _no_thread_exits = (self.physical.vendor == NVIDIA).then(block_exits);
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

#[test]
#[ignore = "needs a GPU"]
fn gpu_vulkan_devices_close_side_by_side_on_threads_that_then_end() {
    use std::sync::{Arc, Barrier, mpsc};
    const DEVICES: usize = 4;
    for _ in 0..5 {
        let all_are_open = Arc::new(Barrier::new(DEVICES));
        let (closed, closings) = mpsc::channel();
        for _ in 0..DEVICES {
            let (all_are_open, closed) = (all_are_open.clone(), closed.clone());
            std::thread::spawn(move || {
                let context = Context::new(0).unwrap();
                all_are_open.wait();
                drop(context);
                closed.send(()).unwrap();
            });
        }
        for _ in 0..DEVICES {
            closings.recv_timeout(std::time::Duration::from_secs(60)).expect("a device closes");
        }
    }
}

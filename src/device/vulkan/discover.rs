//! The Vulkan instance, its errors, and what each physical device offers.

use std::ffi::CStr;
use std::sync::OnceLock;

use ash::{ext, vk};

use crate::device::spec::pci_address;
use crate::device::{Api, Class, Error, ErrorKind, Info, Result};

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
fn instance() -> Result<&'static ash::Instance> {
    static INSTANCE: OnceLock<Result<(ash::Entry, ash::Instance)>> = OnceLock::new();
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
        Ok((entry, instance.map_err(failed("vkCreateInstance"))?))
    };
    INSTANCE.get_or_init(create).as_ref().map(|(_, instance)| instance).map_err(Error::clone)
}

pub struct Physical {
    pub instance: &'static ash::Instance,
    pub raw: vk::PhysicalDevice,
    pub info: Info,
    pub vendor: u32,
    /// Its name and version, where the device has Vulkan 1.2.
    pub driver: Option<String>,
    pub limits: vk::PhysicalDeviceLimits,
    pub memory: vk::PhysicalDeviceMemoryProperties,
    pub families: Vec<vk::QueueFamilyProperties>,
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
pub fn physical_devices() -> Result<Vec<Physical>> {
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
            // SAFETY: the device belongs to the instance.
            families: unsafe { instance.get_physical_device_queue_family_properties(raw) },
            heap,
            buffer_addresses: addresses.buffer_device_address == vk::TRUE,
            host_alignment: host.min_imported_host_pointer_alignment,
            extensions,
        })
    }

    pub fn has(&self, extension: &CStr) -> bool {
        has(&self.extensions, extension)
    }

    /// The memory types of the disk's heap, one bit for each.
    pub fn vram_types(&self) -> u32 {
        let types = self.memory.memory_types_as_slice().iter().enumerate();
        types.filter(|(_, it)| it.heap_index == self.heap).map(|(index, _)| 1 << index).sum()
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

//! A Vulkan buffer with its own memory: VRAM, staging, or imported guest RAM.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::Arc;

use ash::vk::{self, ExternalMemoryHandleTypeFlags as Handle, MemoryPropertyFlags as Flags};

use super::context::Context;
use super::discover::failed;
use crate::device::{Error, ErrorKind, Export, Memory, Pin, Place, Result};
use crate::hooks;

const MAPPABLE: Flags =
    Flags::from_raw(Flags::HOST_VISIBLE.as_raw() | Flags::HOST_COHERENT.as_raw());

/// What a [`Place`]'s handle points to. Its address is an offset.
#[derive(Default)]
pub struct Target {
    pub buffer: vk::Buffer,
    pub address: vk::DeviceAddress,
}

impl Target {
    /// # Safety
    /// `place` is in a live [`Buffer`].
    pub unsafe fn of<'a>(place: Place) -> &'a Target {
        // SAFETY: as the caller promises.
        unsafe { &*(place.handle as *const Target) }
    }
}

pub struct Buffer {
    context: Arc<Context>,
    target: Box<Target>,
    needs: vk::MemoryRequirements,
    memory: vk::DeviceMemory,
    memory_type: u32,
    mapped: Option<usize>,
}

impl Buffer {
    fn unbound(context: &Arc<Context>, len: usize, handle: Option<Handle>) -> Result<Self> {
        let mut external =
            vk::ExternalMemoryBufferCreateInfo::default().handle_types(handle.unwrap_or_default());
        let mut info = vk::BufferCreateInfo::default().size(len as u64).usage(context.usage);
        if handle.is_some() {
            info = info.push_next(&mut external);
        }
        // SAFETY: the description is valid.
        let buffer = unsafe { context.device.create_buffer(&info, None) }
            .map_err(failed("vkCreateBuffer"))?;
        Ok(Self {
            context: context.clone(),
            target: Box::new(Target { buffer, address: 0 }),
            // SAFETY: the buffer was just made.
            needs: unsafe { context.device.get_buffer_memory_requirements(buffer) },
            memory: vk::DeviceMemory::null(),
            memory_type: 0,
            mapped: None,
        })
    }

    /// The first memory type among `allowed` that suits the buffer and has `flags`.
    fn memory_type(&self, allowed: u32, flags: Flags) -> Result<u32> {
        let types = (0..).zip(self.context.physical.memory.memory_types_as_slice());
        let mut suited =
            types.filter(|(index, _)| allowed & self.needs.memory_type_bits & 1 << index != 0);
        let found = suited.find(|(_, it)| it.property_flags.contains(flags));
        found.map(|(index, _)| index).ok_or_else(|| Error::unsupported("no memory type fits"))
    }

    fn bind(
        &mut self,
        memory_type: u32,
        extra: Option<&mut dyn vk::ExtendsMemoryAllocateInfo>,
    ) -> Result<()> {
        let (device, addresses) = (&self.context.device, self.context.physical.buffer_addresses);
        let mut flags =
            vk::MemoryAllocateFlagsInfo::default().flags(vk::MemoryAllocateFlags::DEVICE_ADDRESS);
        let mut info = vk::MemoryAllocateInfo::default()
            .allocation_size(self.needs.size)
            .memory_type_index(memory_type);
        if addresses {
            info = info.push_next(&mut flags);
        }
        if let Some(extra) = extra {
            info = info.push_next(extra);
        }
        // SAFETY: the memory meets the buffer's needs, and the buffer is not bound yet.
        unsafe {
            self.memory =
                device.allocate_memory(&info, None).map_err(failed("vkAllocateMemory"))?;
            self.memory_type = memory_type;
            device
                .bind_buffer_memory(self.target.buffer, self.memory, 0)
                .map_err(failed("vkBindBufferMemory"))?;
            if addresses {
                let info = vk::BufferDeviceAddressInfo::default().buffer(self.target.buffer);
                self.target.address = device.get_buffer_device_address(&info);
            }
        }
        Ok(())
    }

    /// Maps the memory if its type allows. VRAM works without, so failing is no error.
    fn mapped(mut self) -> Self {
        let flags =
            self.context.physical.memory.memory_types[self.memory_type as usize].property_flags;
        if flags.contains(MAPPABLE) {
            let (device, plain) = (&self.context.device, vk::MemoryMapFlags::empty());
            // SAFETY: the memory is host-visible and not mapped yet.
            let address = unsafe { device.map_memory(self.memory, 0, vk::WHOLE_SIZE, plain) };
            self.mapped = address.ok().map(|address| address as usize);
        }
        self
    }

    pub fn on_device(context: &Arc<Context>, len: usize) -> Result<Self> {
        // Past its budget, a driver may quietly hand out host RAM.
        if context.physical.budget() < len as u64 {
            return Err(Error::new(ErrorKind::OutOfMemory, "the heap's budget is used up"));
        }
        let types = (0..).zip(context.physical.memory.memory_types_as_slice());
        let in_heap = types.filter(|(_, it)| it.heap_index == context.physical.heap);
        let allowed = in_heap.fold(0, |mask, (index, _)| mask | 1u32 << index);
        let exports = context.export.is_some();
        let attempt = |flags: Flags| {
            let mut buffer = Self::unbound(context, len, exports.then_some(Handle::OPAQUE_FD))?;
            let mut export =
                vk::ExportMemoryAllocateInfo::default().handle_types(Handle::OPAQUE_FD);
            buffer
                .bind(buffer.memory_type(allowed, flags)?, exports.then_some(&mut export as _))?;
            Ok(buffer)
        };
        if hooks::on("no-cpu-access") {
            return attempt(Flags::DEVICE_LOCAL);
        }
        attempt(Flags::DEVICE_LOCAL | MAPPABLE)
            .map(Self::mapped)
            .or_else(|_: Error| attempt(Flags::DEVICE_LOCAL))
    }

    pub fn from_export(context: &Arc<Context>, export: Export, len: usize) -> Result<Self> {
        let mut buffer = Self::unbound(context, len, Some(Handle::OPAQUE_FD))?;
        let memory_type =
            buffer.memory_type(1u32.unbounded_shl(export.detail as u32), Flags::empty())?;
        let mut import = vk::ImportMemoryFdInfoKHR::default()
            .handle_type(Handle::OPAQUE_FD)
            .fd(export.fd.as_raw_fd());
        let bound = buffer.bind(memory_type, Some(&mut import));
        if buffer.memory != vk::DeviceMemory::null() {
            // An import that succeeds takes the descriptor.
            std::mem::forget(export.fd);
        }
        bound.map(|()| buffer.mapped())
    }

    /// Host memory that the driver allocates, and its CPU address.
    pub fn staging(context: &Arc<Context>, len: usize) -> Result<(Self, usize)> {
        let mut buffer = Self::unbound(context, len, None)?;
        let cached = buffer.memory_type(!0, MAPPABLE | Flags::HOST_CACHED);
        buffer.bind(cached.or_else(|_| buffer.memory_type(!0, MAPPABLE))?, None)?;
        let buffer = buffer.mapped();
        let address = buffer
            .mapped
            .ok_or_else(|| Error::new(ErrorKind::OutOfMemory, "vkMapMemory failed"))?;
        Ok((buffer, address))
    }

    /// # Safety
    /// The range stays mapped while the result lives.
    pub unsafe fn over_host(context: &Arc<Context>, host: *mut u8, len: usize) -> Result<Self> {
        let aligned = (host as u64 | len as u64).is_multiple_of(context.physical.host_alignment);
        let api = context.host_import.as_ref().filter(|_| aligned);
        let api = api.ok_or_else(|| Error::unsupported("the driver cannot import this memory"))?;
        let mut buffer = Self::unbound(context, len, Some(Handle::HOST_ALLOCATION_EXT))?;
        if buffer.needs.size > len as u64 {
            return Err(Error::unsupported("the driver wants more memory than the range has"));
        }
        let mut types = vk::MemoryHostPointerPropertiesEXT::default();
        let query = api.fp().get_memory_host_pointer_properties_ext;
        // SAFETY: the extension is enabled, and the caller vouches for the range.
        let result =
            unsafe { query(api.device(), Handle::HOST_ALLOCATION_EXT, host.cast(), &mut types) };
        result.result().map_err(failed("vkGetMemoryHostPointerPropertiesEXT"))?;
        let mut import = vk::ImportMemoryHostPointerInfoEXT::default()
            .handle_type(Handle::HOST_ALLOCATION_EXT)
            .host_pointer(host.cast());
        buffer.bind(buffer.memory_type(types.memory_type_bits, MAPPABLE)?, Some(&mut import))?;
        Ok(buffer)
    }

    pub fn start(&self) -> Place {
        Place { handle: &raw const *self.target as u64, address: 0 }
    }
}

impl Pin for Buffer {
    fn place(&self) -> Place {
        self.start()
    }
}

impl Memory for Buffer {
    fn place(&self) -> Place {
        self.start()
    }

    fn cpu(&self) -> Option<usize> {
        self.mapped
    }

    fn export(&mut self) -> Result<Export> {
        let api = self.context.export.as_ref();
        let api = api.ok_or_else(|| Error::unsupported("the driver cannot export memory"))?;
        let info =
            vk::MemoryGetFdInfoKHR::default().memory(self.memory).handle_type(Handle::OPAQUE_FD);
        // SAFETY: the memory was allocated for export, and the new descriptor is ours.
        let fd = unsafe {
            OwnedFd::from_raw_fd(api.get_memory_fd(&info).map_err(failed("vkGetMemoryFdKHR"))?)
        };
        Ok(Export { fd, detail: self.memory_type.into() })
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: no job uses the buffer any more. Null handles are allowed.
        unsafe {
            self.context.device.destroy_buffer(self.target.buffer, None);
            self.context.device.free_memory(self.memory, None);
        }
    }
}

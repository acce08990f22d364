//! Vulkan buffers, each with its own memory: VRAM, host buffers, and imported guest memory.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd};
use std::sync::Arc;

use ash::vk::{
    self, ExtendsMemoryAllocateInfo as Extension, ExternalMemoryHandleTypeFlags as Handle,
    MemoryPropertyFlags as Flags,
};
use rustix::fs::SealFlags;

use super::context::{Context, INTEL, MAPPABLE, NVIDIA, failed};
use crate::device::{
    Error, ErrorKind, ExportedMemory, HostRange, Memory, Pin, Place, Result, Staging,
};
use crate::sys::memory_file;

/// The buffer that a [`Place`]'s `handle` points to. The place's `address` is an offset in it.
#[derive(Clone, Copy, Default)]
pub struct JobTarget {
    pub buffer: vk::Buffer,
    pub address: vk::DeviceAddress,
}

impl JobTarget {
    /// # Safety
    /// `place` is in a live [`Buffer`].
    pub unsafe fn of<'a>(place: Place) -> &'a JobTarget {
        // SAFETY: as the caller promises.
        unsafe { &*(place.handle as *const JobTarget) }
    }

    /// Where a shader finds `place`.
    ///
    /// # Safety
    /// As for [`JobTarget::of`].
    pub unsafe fn address_of(place: Place) -> vk::DeviceAddress {
        // SAFETY: the caller's promise is the same.
        unsafe { Self::of(place) }.address + place.address
    }
}

/// What a new buffer in VRAM must allow.
#[derive(Clone, Copy)]
pub struct VramKind {
    pub exports: bool,
    pub maps: bool,
}

/// Whether memory that is mapped can go to another process, and be mapped there. NVIDIA's cannot.
pub fn can_map_exports(context: &Arc<Context>) -> bool {
    const LEN: usize = 64 << 10;
    let trial = Buffer::on_device(context, LEN, VramKind { exports: true, maps: true })
        .and_then(|mut buffer| Buffer::import(context, buffer.export()?, LEN))
        .map(|imported| imported.cpu.is_some());
    log::debug!("mapping VRAM that is exported: {trial:?}");
    trial.unwrap_or(false)
}

pub struct Buffer {
    context: Arc<Context>,
    target: Box<JobTarget>,
    needs: vk::MemoryRequirements,
    memory: vk::DeviceMemory,
    memory_type: u32,
    /// Its address in this process, if it is mapped.
    cpu: Option<usize>,
}

impl Buffer {
    fn unbound(context: &Arc<Context>, len: usize, handle: Option<Handle>) -> Result<Self> {
        let mut external =
            vk::ExternalMemoryBufferCreateInfo::default().handle_types(handle.unwrap_or_default());
        let mut info = vk::BufferCreateInfo::default().size(len as u64).usage(context.usage);
        // With concurrent sharing, the two queue families need no ownership transfers.
        let families;
        if let Some(transfer) = context.transfer {
            families = [context.compute.index, transfer.index];
            info = info.sharing_mode(vk::SharingMode::CONCURRENT).queue_family_indices(&families);
        }
        if handle.is_some() {
            info = info.push_next(&mut external);
        }
        // SAFETY: the description is valid.
        let buffer = unsafe { context.device.create_buffer(&info, None) }
            .map_err(failed("vkCreateBuffer"))?;
        Ok(Self {
            context: context.clone(),
            target: Box::new(JobTarget { buffer, address: 0 }),
            // SAFETY: the buffer was just made.
            needs: unsafe { context.device.get_buffer_memory_requirements(buffer) },
            memory: vk::DeviceMemory::null(),
            memory_type: 0,
            cpu: None,
        })
    }

    /// The first memory type among `allowed` that suits the buffer and has `flags`.
    fn memory_type(&self, allowed: u32, flags: Flags) -> Result<u32> {
        let with_flags = self.context.physical.types_where(|it| it.property_flags.contains(flags));
        match allowed & self.needs.memory_type_bits & with_flags {
            0 => Err(Error::unsupported("no memory type fits")),
            suited => Ok(suited.trailing_zeros()),
        }
    }

    fn bind(&mut self, memory_type: u32, extra: Option<&mut dyn Extension>) -> Result<()> {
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
            let bound = device.bind_buffer_memory(self.target.buffer, self.memory, 0);
            bound.map_err(failed("vkBindBufferMemory"))?;
            if addresses {
                let info = vk::BufferDeviceAddressInfo::default().buffer(self.target.buffer);
                self.target.address = device.get_buffer_device_address(&info);
            }
        }
        Ok(())
    }

    /// Binds the memory behind `fd`, which is of the kind `handle`.
    fn bind_imported(mut self, memory_type: u32, fd: OwnedFd, handle: Handle) -> Result<Self> {
        let import = vk::ImportMemoryFdInfoKHR::default().handle_type(handle);
        let bound = self.bind(memory_type, Some(&mut import.fd(fd.as_raw_fd())));
        if self.memory != vk::DeviceMemory::null() {
            // An import that succeeds takes the descriptor, even if binding then fails.
            let _ = fd.into_raw_fd();
        }
        bound.map(|()| self)
    }

    /// A buffer that is to lie exactly over `len` bytes of imported host memory.
    fn for_import(context: &Arc<Context>, len: usize, handle: Handle) -> Result<Self> {
        let buffer = Self::unbound(context, len, Some(handle))?;
        if buffer.needs.size > len as u64 {
            let what = format!("the driver wants {} bytes to import {len}", buffer.needs.size);
            return Err(Error::other(what));
        }
        Ok(buffer)
    }

    fn map(&mut self) -> Result<usize> {
        let plain = vk::MemoryMapFlags::empty();
        // SAFETY: callers map only host-visible memory, and only once. Freeing it unmaps it.
        let cpu = unsafe { self.context.device.map_memory(self.memory, 0, vk::WHOLE_SIZE, plain) };
        Ok(*self.cpu.insert(cpu.map_err(failed("vkMapMemory"))? as usize))
    }

    pub fn on_device(context: &Arc<Context>, len: usize, kind: VramKind) -> Result<Self> {
        let VramKind { exports, maps } = kind;
        let physical = &context.physical;
        // Past its budget a driver may quietly hand out host RAM: RADV lets the kernel put every
        // allocation in either place.
        if let Some(free) = physical.free_memory().filter(|&free| free < len as u64) {
            let what = format!("{len} bytes are wanted, and the card has {free} left");
            return Err(Error::new(ErrorKind::OutOfMemory, what));
        }
        let mut buffer = Self::unbound(context, len, exports.then_some(Handle::OPAQUE_FD))?;
        let types = if maps { physical.mappable_vram_types() } else { physical.vram_types() };
        let memory_type = buffer.memory_type(types, Flags::DEVICE_LOCAL)?;
        let mut export = vk::ExportMemoryAllocateInfo::default().handle_types(Handle::OPAQUE_FD);
        buffer.bind(memory_type, exports.then_some(&mut export as _))?;
        if maps {
            buffer.map()?;
        }
        Ok(buffer)
    }

    pub fn import(context: &Arc<Context>, exported: ExportedMemory, len: usize) -> Result<Self> {
        let buffer = Self::unbound(context, len, Some(Handle::OPAQUE_FD))?;
        let exported_type = 1u32.unbounded_shl(exported.detail as u32);
        let memory_type = buffer.memory_type(exported_type, Flags::empty())?;
        let mut buffer = buffer.bind_imported(memory_type, exported.fd, Handle::OPAQUE_FD)?;
        if exported_type & context.physical.mappable_vram_types() != 0 {
            // Without the mapping, the GPU does all copies.
            let _ = buffer.map();
        }
        Ok(buffer)
    }

    /// Imports `len` bytes of host memory from a dma-buf. The context must import dma-bufs.
    fn from_dma_buf(context: &Arc<Context>, fd: OwnedFd, len: usize) -> Result<Self> {
        let buffer = Self::for_import(context, len, Handle::DMA_BUF_EXT)?;
        let api = &context.fd_api;
        let mut types = vk::MemoryFdPropertiesKHR::default();
        // SAFETY: the extension is enabled, and the descriptor is a dma-buf.
        unsafe { api.get_memory_fd_properties(Handle::DMA_BUF_EXT, fd.as_raw_fd(), &mut types) }
            .map_err(failed("vkGetMemoryFdPropertiesKHR"))?;
        // The guest's CPU uses these pages through its caches, and nobody flushes them.
        let memory_type = buffer.memory_type(types.memory_type_bits, MAPPABLE)?;
        buffer.bind_imported(memory_type, fd, Handle::DMA_BUF_EXT)
    }

    /// # Safety
    /// The range stays mapped while the result lives.
    unsafe fn over_host(context: &Arc<Context>, host: *mut u8, len: usize) -> Result<Self> {
        let api = context.host_import.as_ref();
        let api = api.ok_or_else(|| Error::unsupported("it lacks VK_EXT_external_memory_host"))?;
        let alignment = context.physical.host_alignment;
        if !(host as u64 | len as u64).is_multiple_of(alignment) {
            let what = format!("the driver imports only multiples of {alignment} bytes");
            return Err(Error::other(what));
        }
        let (handle, host) = (Handle::HOST_ALLOCATION_EXT, host.cast());
        let mut buffer = Self::for_import(context, len, handle)?;
        let mut types = vk::MemoryHostPointerPropertiesEXT::default();
        let query = api.fp().get_memory_host_pointer_properties_ext;
        // SAFETY: the extension is enabled, and the caller vouches for the range.
        let result = unsafe { query(api.device(), handle, host, &mut types) };
        result.result().map_err(failed("vkGetMemoryHostPointerPropertiesEXT"))?;
        let import = vk::ImportMemoryHostPointerInfoEXT::default().handle_type(handle);
        let memory_type = buffer.memory_type(types.memory_type_bits, MAPPABLE)?;
        // NVIDIA's driver takes no submission during an import.
        let _importing = (context.physical.vendor == NVIDIA).then(|| context.import_lock.write());
        buffer.bind(memory_type, Some(&mut import.host_pointer(host)))?;
        Ok(buffer)
    }
}

impl Pin for Buffer {
    fn place(&self) -> Place {
        Memory::place(self)
    }
}

impl Memory for Buffer {
    fn place(&self) -> Place {
        Place { handle: &raw const *self.target as u64, address: 0 }
    }

    fn cpu(&self) -> Option<usize> {
        self.cpu
    }

    fn export(&mut self) -> Result<ExportedMemory> {
        let api = self.context.exports.then_some(&self.context.fd_api);
        let api = api.ok_or_else(|| Error::unsupported("the driver cannot export memory"))?;
        let info =
            vk::MemoryGetFdInfoKHR::default().memory(self.memory).handle_type(Handle::OPAQUE_FD);
        // SAFETY: the memory was allocated for export, and the new descriptor is ours.
        let fd = unsafe { api.get_memory_fd(&info).map(|fd| OwnedFd::from_raw_fd(fd)) };
        let fd = fd.map_err(failed("vkGetMemoryFdKHR"))?;
        Ok(ExportedMemory { fd, detail: self.memory_type.into() })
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

/// Host memory that the driver allocates, and that both the CPU and the GPU can reach.
pub struct HostBuffer {
    pub staging: Staging,
    pub target: JobTarget,
    _buffer: Buffer,
}

impl HostBuffer {
    pub fn new(context: &Arc<Context>, len: usize) -> Result<Self> {
        let mut buffer = Buffer::unbound(context, len, None)?;
        let cached = buffer.memory_type(!0, MAPPABLE | Flags::HOST_CACHED);
        buffer.bind(cached.or_else(|_| buffer.memory_type(!0, MAPPABLE))?, None)?;
        let cpu = buffer.map()?;
        let staging = Staging { cpu, place: Memory::place(&buffer), len };
        Ok(Self { staging, target: *buffer.target, _buffer: buffer })
    }
}

/// Mesa names every import in every submission, and the kernel checks each, so they must be few.
const MAX_DMA_BUFS: usize = 1024;
/// i915 does more for an imported address: it checks that the pages are still the mapped ones.
const MAX_ADDRESSES_ON_INTEL: usize = 256;

/// The two methods of importing guest memory.
pub enum Importer {
    /// By its address in our process.
    HostPointer,
    /// As a dma-buf, for a driver that takes no address of shared memory. RADV offers to import
    /// addresses, but amdgpu accepts only private memory that way. It holds [`UDMABUF`] open.
    DmaBuf(File),
}

impl Importer {
    /// Chooses once, by importing a page of our own. A failure to import guest memory could be the
    /// guest's fault, and would say nothing about the driver.
    pub fn choose(context: &Arc<Context>) -> Result<Self> {
        // Intel's drivers follow an imported address: they fault back in the pages that a balloon
        // has released. A dma-buf keeps the pages that it began with.
        if context.physical.vendor == INTEL
            && context.imports_dma_bufs
            && let Ok(udmabuf) = open_udmabuf()
        {
            return Ok(Self::DmaBuf(udmabuf));
        }
        let trial = import_shared_page(context);
        log::debug!("importing a page of shared memory by its address: {trial:?}");
        match trial {
            Ok(()) => Ok(Self::HostPointer),
            // The shortage may pass, and `import` reports it for as long as it lasts.
            Err(error) if error.kind == ErrorKind::OutOfMemory => Ok(Self::HostPointer),
            Err(_) if context.imports_dma_bufs => open_udmabuf().map(Self::DmaBuf),
            Err(error) => Err(Error::unsupported(format!(
                "the driver imports neither shared memory nor dma-bufs: {}",
                error.detail()
            ))),
        }
    }

    pub fn max_pins(importer: Option<&Self>, context: &Context) -> usize {
        // Imports count against the driver's limit on allocations.
        let allowed = context.physical.limits.max_memory_allocation_count as usize / 2;
        match importer {
            Some(Self::DmaBuf(_)) => allowed.min(MAX_DMA_BUFS),
            _ if context.physical.vendor == INTEL => allowed.min(MAX_ADDRESSES_ON_INTEL),
            _ => allowed,
        }
    }

    /// # Safety
    /// The range stays mapped while the result lives.
    pub unsafe fn import(&self, context: &Arc<Context>, range: HostRange<'_>) -> Result<Buffer> {
        let HostRange { address, len, file } = range;
        match (self, file) {
            // SAFETY: the caller's promise is the same.
            (Self::HostPointer, _) => unsafe { Buffer::over_host(context, address, len) },
            (Self::DmaBuf(udmabuf), Some((file, offset))) => {
                Buffer::from_dma_buf(context, make_dma_buf(udmabuf, file, offset, len)?, len)
            }
            (Self::DmaBuf(_), None) => Err(Error::unsupported("this driver pins only a memfd")),
        }
    }
}

fn import_shared_page(context: &Arc<Context>) -> Result<()> {
    let len = rustix::param::page_size();
    let (_file, mapping) = memory_file::create_mapped("import-trial", len)?;
    // SAFETY: the buffer is dropped at once, before the mapping.
    unsafe { Buffer::over_host(context, mapping.as_ptr(), len) }.map(drop)
}

/// Linux's device that makes a dma-buf of part of a memfd, and keeps its pages pinned.
const UDMABUF: &str = "/dev/udmabuf";

/// `struct udmabuf_create` and its constants, from `linux/udmabuf.h`.
#[repr(C)]
struct Create {
    memfd: u32,
    flags: u32,
    offset: u64,
    size: u64,
}
const CLOSE_ON_EXEC: u32 = 1;
const CREATE: rustix::ioctl::Opcode = rustix::ioctl::opcode::write::<Create>(b'u', 0x42);

fn open_udmabuf() -> Result<File> {
    File::options().read(true).write(true).open(UDMABUF).map_err(|error| {
        let advice = match error.kind() {
            io::ErrorKind::NotFound => "use a kernel that has CONFIG_UDMABUF",
            _ => "give the daemon's user access to it, as the kvm group usually has",
        };
        let why = format!("this driver pins guest memory only through {UDMABUF}");
        Error::unsupported(format!("{why}: {error}; {advice}"))
    })
}

/// A dma-buf of whole pages of `file`. An error that no retry can mend is `Unsupported`.
fn make_dma_buf(udmabuf: &File, file: BorrowedFd<'_>, offset: u64, len: usize) -> Result<OwnedFd> {
    let seals = rustix::fs::fcntl_get_seals(file).unwrap_or(SealFlags::empty());
    if !seals.contains(SealFlags::SHRINK) {
        return Err(Error::unsupported(
            "this driver pins only a memfd that is sealed against shrinking; with QEMU, use \
             memory-backend-memfd",
        ));
    }
    let memfd = file.as_raw_fd() as u32;
    let request = Create { memfd, flags: CLOSE_ON_EXEC, offset, size: len as u64 };
    // SAFETY: the request has the layout that the kernel reads.
    let fd = unsafe { libc::ioctl(udmabuf.as_raw_fd(), CREATE as _, &raw const request) };
    if fd >= 0 {
        // SAFETY: the call returned a new descriptor.
        return Ok(unsafe { OwnedFd::from_raw_fd(fd) });
    }
    let error = io::Error::last_os_error();
    let kind = match error.raw_os_error() {
        // The kernel takes no file of this kind, such as huge pages in some versions.
        Some(libc::EINVAL | libc::EBADFD) => ErrorKind::Unsupported,
        Some(libc::ENOMEM) => ErrorKind::OutOfMemory,
        _ => ErrorKind::Other,
    };
    Err(Error::new(kind, format!("{UDMABUF} refuses {len} bytes of guest memory: {error}")))
}

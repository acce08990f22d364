//! VRAM, and pinned host memory.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::Arc;

use cudarc::driver::sys;

use super::context::Context;
use super::driver::{cu, register};
use crate::device::block::PAGE;
use crate::device::{ExportedMemory, Memory, Pin, Place, Result, Staging};
use crate::sys::mapping::Mapping;

const DESCRIPTOR: sys::CUmemAllocationHandleType =
    sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

fn properties(context: &Context) -> sys::CUmemAllocationProp {
    // SAFETY: all zeros is valid for every field.
    let mut properties: sys::CUmemAllocationProp = unsafe { std::mem::zeroed() };
    properties.type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.requestedHandleTypes = DESCRIPTOR;
    properties.location.type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
    properties.location.id = context.device;
    properties
}

fn rounded(context: &Context, len: usize) -> Result<usize> {
    let minimum = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
    let mut granule = 0;
    // SAFETY: both pointers are to live values.
    unsafe { cu!(cuMemGetAllocationGranularity(&mut granule, &properties(context), minimum)) }?;
    Ok(len.next_multiple_of(granule.max(1)))
}

/// Memory that cannot be exported. The driver fits many small allocations into a large page.
pub fn allocate_private(context: &Arc<Context>, len: usize) -> Result<Box<dyn Memory>> {
    let _entered = context.enter()?;
    let mut address = 0;
    // SAFETY: the pointer is to a live integer.
    unsafe { cu!(cuMemAlloc_v2(&mut address, len)) }?;
    Ok(Box::new(Vram { context: context.clone(), handle: None, address, len }))
}

pub fn allocate(context: &Arc<Context>, len: usize) -> Result<Box<dyn Memory>> {
    if !context.exports {
        return allocate_private(context, len);
    }
    let _entered = context.enter()?;
    let (len, mut handle) = (rounded(context, len)?, 0);
    // SAFETY: both pointers are to live values.
    unsafe { cu!(cuMemCreate(&mut handle, len, &properties(context), 0)) }?;
    map(context, handle, len)
}

pub fn import(
    context: &Arc<Context>,
    exported: &ExportedMemory,
    len: usize,
) -> Result<Box<dyn Memory>> {
    let _entered = context.enter()?;
    let (len, mut handle) = (rounded(context, len)?, 0);
    let fd = exported.fd.as_raw_fd() as usize as *mut c_void;
    // SAFETY: the driver takes the descriptor's number in place of a pointer, and borrows it.
    unsafe { cu!(cuMemImportFromShareableHandle(&mut handle, fd, DESCRIPTOR)) }?;
    map(context, handle, len)
}

fn map(context: &Arc<Context>, handle: u64, len: usize) -> Result<Box<dyn Memory>> {
    let mut vram = Vram { context: context.clone(), handle: Some(handle), address: 0, len };
    let access = sys::CUmemAccessDesc {
        location: properties(context).location,
        flags: sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
    };
    // SAFETY: the range is reserved here for an allocation of its length.
    unsafe {
        cu!(cuMemAddressReserve(&mut vram.address, len, 0, 0, 0))?;
        cu!(cuMemMap(vram.address, len, 0, handle, 0))?;
        cu!(cuMemSetAccess(vram.address, len, &access, 1))?;
    }
    Ok(Box::new(vram))
}

struct Vram {
    context: Arc<Context>,
    /// `None` for memory from [`allocate_private`].
    handle: Option<sys::CUmemGenericAllocationHandle>,
    address: sys::CUdeviceptr,
    len: usize,
}

impl Memory for Vram {
    fn place(&self) -> Place {
        Place::flat(self.address)
    }

    fn export(&mut self) -> Result<ExportedMemory> {
        let _entered = self.context.enter()?;
        let (mut fd, handle) = (-1, self.handle.unwrap_or(0));
        // SAFETY: on success the driver stores a new descriptor, which is ours.
        unsafe {
            cu!(cuMemExportToShareableHandle((&raw mut fd).cast(), handle, DESCRIPTOR, 0))?;
            Ok(ExportedMemory { fd: OwnedFd::from_raw_fd(fd), detail: 0 })
        }
    }
}

impl Drop for Vram {
    fn drop(&mut self) {
        let Ok(_entered) = self.context.enter() else { return };
        // SAFETY: no job uses the memory any more. A step that `map` never reached just fails.
        unsafe {
            let Some(handle) = self.handle else {
                self.context.without_kernels(|| sys::cuMemFree_v2(self.address));
                return;
            };
            sys::cuMemUnmap(self.address, self.len);
            sys::cuMemAddressFree(self.address, self.len);
            sys::cuMemRelease(handle);
        }
    }
}

/// Host memory that is registered, which is CUDA's word for pinned.
pub struct Registered {
    context: Arc<Context>,
    host: usize,
    address: sys::CUdeviceptr,
}

impl Registered {
    /// # Safety
    /// The range stays mapped while the result lives.
    pub unsafe fn new(context: &Arc<Context>, host: *mut u8, len: usize) -> Result<Self> {
        let _entered = context.enter()?;
        // SAFETY: as the caller promises.
        let address = unsafe { register(host, len) }?;
        Ok(Self { context: context.clone(), host: host as usize, address })
    }
}

impl Pin for Registered {
    fn place(&self) -> Place {
        Place::flat(self.address)
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        let Ok(_entered) = self.context.enter() else { return };
        // SAFETY: the range was registered, and no job uses it any more.
        self.context.without_kernels(|| unsafe { sys::cuMemHostUnregister(self.host as _) });
    }
}

/// Host memory of our own that the GPU can reach: a buffer for data, and then a `T` that both sides
/// use for the jobs and their results.
pub struct HostBuffer<T> {
    // Dropped in this order.
    pin: Registered,
    mapping: Mapping,
    data_len: usize,
    shared: PhantomData<T>,
}

impl<T> HostBuffer<T> {
    /// # Safety
    /// `T` holds only atomic integers, and `data_len` is a multiple of a page.
    pub unsafe fn new(context: &Arc<Context>, data_len: usize) -> Result<Self> {
        let mapping = Mapping::anonymous(data_len + size_of::<T>().next_multiple_of(PAGE))?;
        // SAFETY: the pin is dropped before the mapping.
        let pin = unsafe { Registered::new(context, mapping.as_ptr(), mapping.len()) }?;
        Ok(Self { pin, mapping, data_len, shared: PhantomData })
    }

    pub fn data(&self) -> Staging {
        Staging { cpu: self.mapping.as_ptr() as usize, place: self.pin.place(), len: self.data_len }
    }

    #[inline]
    pub fn shared(&self) -> &T {
        // SAFETY: it lies in the mapping at a multiple of a page, and any bits are valid for it.
        unsafe { &*self.mapping.as_ptr().add(self.data_len).cast() }
    }

    /// The GPU's address for a part of [`Self::shared`].
    pub fn gpu_address<P>(&self, part: &P) -> u64 {
        self.pin.place().at(std::ptr::from_ref(part).addr() - self.mapping.as_ptr().addr()).address
    }
}

//! The ioctls on a card's render node, for what the drivers tell in no other way.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use rustix::io::{Errno, retry_on_intr};

/// The number of a driver's first own request, from `drm.h`.
const DRM_COMMAND_BASE: u32 = 0x40;

/// `struct drm_version`: three numbers, then a length and a pointer for each of three strings.
/// With lengths of zero, the driver writes no string.
#[derive(Default)]
#[repr(C)]
struct DrmVersion {
    numbers: [libc::c_int; 3],
    strings: [[usize; 2]; 3],
}
const DRM_IOCTL_VERSION: libc::Ioctl = libc::_IOWR::<DrmVersion>(b'd' as u32, 0);

/// `struct drm_amdgpu_info` and its constants, from `amdgpu_drm.h`.
#[derive(Default)]
#[repr(C)]
struct AmdgpuInfo {
    return_pointer: u64,
    return_size: u32,
    query: u32,
    arguments: [u32; 4],
}
const AMDGPU_INFO: libc::Ioctl = libc::_IOW::<AmdgpuInfo>(b'd' as u32, DRM_COMMAND_BASE + 5);
const AMDGPU_INFO_VRAM_LOST_COUNTER: u32 = 0x1f;

/// `struct drm_xe_device_query` and its constants, from `xe_drm.h`.
#[derive(Default)]
#[repr(C)]
struct XeQuery {
    extensions: u64,
    query: u32,
    size: u32,
    data: u64,
    reserved: [u64; 2],
}
const XE_DEVICE_QUERY: libc::Ioctl = libc::_IOWR::<XeQuery>(b'd' as u32, DRM_COMMAND_BASE);
const XE_QUERY_MEM_REGIONS: u32 = 1;
const XE_REGION_CLASS_VRAM: u16 = 1;

/// `struct drm_xe_query_mem_regions`, with more room than any card needs.
#[derive(Default)]
#[repr(C)]
struct XeRegions {
    count: u32,
    padding: u32,
    regions: [XeRegion; 8],
}

/// `struct drm_xe_mem_region`.
#[derive(Default)]
#[repr(C)]
struct XeRegion {
    class: u16,
    instance: u16,
    min_page_size: u32,
    total: u64,
    used: u64,
    rest: [u64; 8],
}

/// `struct drm_i915_query` and its constants, from `i915_drm.h`.
#[repr(C)]
struct I915Query {
    count: u32,
    flags: u32,
    items: u64,
}
const I915_QUERY: libc::Ioctl = libc::_IOWR::<I915Query>(b'd' as u32, DRM_COMMAND_BASE + 0x39);
const I915_QUERY_MEMORY_REGIONS: u64 = 4;
const I915_MEMORY_CLASS_DEVICE: u16 = 1;

/// `struct drm_i915_query_item`.
#[repr(C)]
struct I915Item {
    query: u64,
    /// The room at `data`. The driver puts its answer's length here, or a negative error.
    length: i32,
    flags: u32,
    data: u64,
}

/// `struct drm_i915_query_memory_regions`, with more room than any card needs.
#[derive(Default)]
#[repr(C)]
struct I915Regions {
    count: u32,
    reserved: [u32; 3],
    regions: [I915Region; 8],
}

/// `struct drm_i915_memory_region_info`.
#[derive(Default)]
#[repr(C)]
struct I915Region {
    class: u16,
    instance: u16,
    reserved: u32,
    total: u64,
    free: u64,
    rest: [u64; 8],
}

/// A card's own memory, in bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct VramUsage {
    pub total: u64,
    /// What no program uses.
    pub free: u64,
}

/// # Safety
/// `argument` is the structure that `request` takes, and its pointers are valid for the driver.
unsafe fn ask<T>(node: &File, request: libc::Ioctl, argument: &mut T) -> Result<(), Errno> {
    retry_on_intr(|| {
        // SAFETY: as the caller promises.
        match unsafe { libc::ioctl(node.as_raw_fd(), request, std::ptr::from_mut(argument)) } {
            0 => Ok(()),
            _ => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)),
        }
    })
}

/// Makes an ioctl that every driver knows, which counts as a use of the card.
pub fn ping(node: &File) {
    // SAFETY: the structure is the one that this request takes.
    let _ = unsafe { ask(node, DRM_IOCTL_VERSION, &mut DrmVersion::default()) };
}

/// How many resets have cost the card's VRAM its contents, by amdgpu's own judgement.
pub fn amdgpu_vram_losses(node: &File) -> io::Result<u32> {
    let mut losses = 0u32;
    let mut info = AmdgpuInfo {
        return_pointer: &raw mut losses as u64,
        return_size: size_of::<u32>() as u32,
        query: AMDGPU_INFO_VRAM_LOST_COUNTER,
        ..AmdgpuInfo::default()
    };
    // SAFETY: the driver writes at most `return_size` bytes, to a live integer.
    unsafe { ask(node, AMDGPU_INFO, &mut info) }?;
    Ok(losses)
}

/// `None` if xe reports no use at all: that is how older kernels hide the figure from a process
/// without `CAP_PERFMON`, since the driver itself always uses some.
pub fn xe_vram(node: &File) -> Option<VramUsage> {
    let mut query = XeQuery { query: XE_QUERY_MEM_REGIONS, ..XeQuery::default() };
    // SAFETY: with a size of zero, the driver only fills in the size of its answer.
    unsafe { ask(node, XE_DEVICE_QUERY, &mut query) }.ok()?;
    if query.size as usize > size_of::<XeRegions>() {
        return None;
    }
    let mut answer = XeRegions::default();
    query.data = &raw mut answer as u64;
    // SAFETY: the driver writes `size` bytes, for which the answer has room.
    unsafe { ask(node, XE_DEVICE_QUERY, &mut query) }.ok()?;
    let mut regions = answer.regions.iter().take(answer.count as usize);
    let vram = regions.find(|region| region.class == XE_REGION_CLASS_VRAM)?;
    (vram.used > 0)
        .then(|| VramUsage { total: vram.total, free: vram.total.saturating_sub(vram.used) })
}

/// Like [`xe_vram`]. Every version of i915 hides the figure in that way.
pub fn i915_vram(node: &File) -> Option<VramUsage> {
    let mut answer = I915Regions::default();
    let (length, data) = (size_of::<I915Regions>() as i32, &raw mut answer as u64);
    let mut item = I915Item { query: I915_QUERY_MEMORY_REGIONS, length, flags: 0, data };
    let mut query = I915Query { count: 1, flags: 0, items: &raw mut item as u64 };
    // SAFETY: the driver writes to the item, and at most `length` bytes to the answer.
    unsafe { ask(node, I915_QUERY, &mut query) }.ok().filter(|()| item.length > 0)?;
    let mut regions = answer.regions.iter().take(answer.count as usize);
    let vram = regions.find(|region| region.class == I915_MEMORY_CLASS_DEVICE)?;
    (vram.free < vram.total).then_some(VramUsage { total: vram.total, free: vram.free })
}

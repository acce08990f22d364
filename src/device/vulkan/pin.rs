//! The two ways to import guest memory, and the choice between them.

use std::sync::Arc;

use rustix::fs::MemfdFlags;

use super::buffer::Buffer;
use super::context::Context;
use super::udmabuf::Udmabuf;
use crate::device::{Error, ErrorKind, HostRange, Result};
use crate::sys::mapping::Mapping;

/// Mesa names every import in every submission, and the kernel checks each, so they must be few.
const MAX_DMA_BUFS: usize = 1024;
/// i915 does more for an imported address: it checks that the pages are still the mapped ones.
const MAX_ADDRESSES_ON_INTEL: usize = 256;

pub enum Importer {
    /// By its address in our process.
    HostPointer,
    /// As a dma-buf, for a driver that takes no address of shared memory. RADV offers to import
    /// addresses, but amdgpu accepts only private memory that way.
    DmaBuf(Udmabuf),
}

impl Importer {
    /// Chooses once, by trying a page of our own. A refusal of guest memory could be the guest's
    /// doing, and would say nothing about the driver.
    pub fn choose(context: &Arc<Context>) -> Result<Self> {
        // Intel's drivers follow an imported address: they fault back in the pages that a balloon
        // has released. A dma-buf keeps the pages that it began with.
        if context.is_intel()
            && context.imports_dma_bufs
            && let Ok(udmabuf) = Udmabuf::open()
        {
            return Ok(Self::DmaBuf(udmabuf));
        }
        match import_shared_page(context) {
            Ok(()) => Ok(Self::HostPointer),
            // That may pass, and `import` reports it for as long as it lasts.
            Err(error) if error.kind == ErrorKind::OutOfMemory => Ok(Self::HostPointer),
            Err(_) if context.imports_dma_bufs => Udmabuf::open().map(Self::DmaBuf),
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
            _ if context.is_intel() => allowed.min(MAX_ADDRESSES_ON_INTEL),
            _ => allowed,
        }
    }

    /// # Safety
    /// The range stays mapped while the result lives.
    pub unsafe fn import(&self, context: &Arc<Context>, range: HostRange<'_>) -> Result<Buffer> {
        match (self, range.file) {
            // SAFETY: the caller's promise is the same.
            (Self::HostPointer, _) => unsafe {
                Buffer::over_host(context, range.address, range.len)
            },
            (Self::DmaBuf(udmabuf), Some((file, offset))) => {
                Buffer::from_dma_buf(context, udmabuf.export(file, offset, range.len)?, range.len)
            }
            (Self::DmaBuf(_), None) => Err(Error::unsupported("this driver pins only a memfd")),
        }
    }
}

fn import_shared_page(context: &Arc<Context>) -> Result<()> {
    let len = rustix::param::page_size();
    let file = rustix::fs::memfd_create("import-trial", MemfdFlags::CLOEXEC)?;
    rustix::fs::ftruncate(&file, len as u64)?;
    let mapping = Mapping::shared(&file, 0, len)?;
    // SAFETY: the buffer is dropped at once, before the mapping.
    unsafe { Buffer::over_host(context, mapping.as_ptr(), len) }.map(drop)
}

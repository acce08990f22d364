//! OpenCL allocations, and host memory that the driver pins.

use std::ffi::c_void;
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use cl3::command_queue as cl;
use opencl3::event::Event;
use opencl3::memory::{
    Buffer, CL_MAP_WRITE_INVALIDATE_REGION, CL_MEM_ALLOC_HOST_PTR, CL_MEM_READ_WRITE,
    CL_MEM_SVM_FINE_GRAIN_BUFFER, CL_MEM_USE_HOST_PTR, ClMem,
};
use opencl3::types::CL_BLOCKING;

use super::context::{Context, MemoryAccess, failed};
use crate::device::{ALIGNMENT, Error, ErrorKind, Job, Memory, Op, Pin, Place, Result};
use crate::sys::mapping::Mapping;
use crate::sys::memory_file;
use crate::text::size::Size;

/// Puts allocations into as few slabs as the device allows, since a kernel reaches only the
/// slabs that are its arguments.
pub fn allocate(context: &Arc<Context>, mut lens: &[usize]) -> Result<Vec<Box<dyn Memory>>> {
    let mut parts: Vec<Box<dyn Memory>> = Vec::new();
    while !lens.is_empty() {
        let (mut count, mut total) = (1, lens[0]);
        while count < lens.len() && (total + lens[count]) as u64 <= context.info.max_allocation {
            total += lens[count];
            count += 1;
        }
        let (slab, mut offset) = (Arc::new(Slab::new(context, total)?), 0);
        for len in &lens[..count] {
            parts.push(Box::new(Part { slab: slab.clone(), offset }));
            offset += len;
        }
        lens = &lens[count..];
    }
    Ok(parts)
}

/// A buffer, or an SVM allocation.
struct Slab {
    context: Arc<Context>,
    handle: usize,
    len: usize,
}

impl Slab {
    fn new(context: &Arc<Context>, len: usize) -> Result<Self> {
        // Some drivers accept more than the card has, and keep the rest in host RAM.
        let room = context.info.total.saturating_sub(context.allocated.load(Relaxed));
        if len as u64 > room {
            let detail = format!("{} wanted, at most {} left", Size(len as u64), Size(room));
            return Err(Error::new(ErrorKind::OutOfMemory, detail));
        }
        let fine =
            if context.access == MemoryAccess::Direct { CL_MEM_SVM_FINE_GRAIN_BUFFER } else { 0 };
        let (raw, flags) = (context.raw.get(), CL_MEM_READ_WRITE | fine);
        // SAFETY: the context is alive, and no host pointer is passed.
        let handle = unsafe {
            if context.svm {
                cl3::memory::svm_alloc(raw, flags, len, 0)
                    .map_err(|_| Error::new(ErrorKind::OutOfMemory, "clSVMAlloc returned null"))
            } else {
                cl3::memory::create_buffer(raw, flags, len, null_mut())
                    .map_err(failed("clCreateBuffer"))
            }
        }?;
        context.allocated.fetch_add(len as u64, Relaxed);
        let slab = Self { context: context.clone(), handle: handle as usize, len };
        slab.migrate()?;
        // Where migration does nothing, the first use is what finds the card full. So use the
        // slab here, where that fails one allocation. On a device queue it would fail the device.
        let (disk, len) = (Place { handle: handle as u64, address: 0 }, ALIGNMENT);
        let touch = Job { op: Op::Zero, disk, host: Place::default(), len };
        // SAFETY: the range is the start of the slab, which outlives the wait.
        let fill = unsafe { context.enqueue(&context.queue, &touch) }?;
        fill.wait().map_err(failed("the first fill"))?;
        Ok(slab)
    }

    /// Drivers place memory at its first use. This does it now, so that a lack of it shows now.
    fn migrate(&self) -> Result<()> {
        let (queue, handle) = (self.context.queue.get(), self.handle as *mut c_void);
        let version = self.context.device.version().unwrap_or_default();
        // SAFETY: the handle is this slab's.
        let event = unsafe {
            if !self.context.svm {
                cl::enqueue_migrate_mem_object(queue, 1, &handle, 0, 0, null())
            } else if version.as_str() >= "OpenCL 2.1" {
                cl::enqueue_svm_migrate_mem(queue, 1, &handle.cast_const(), null(), 0, 0, null())
            } else {
                return Ok(());
            }
        };
        let outcome = event.and_then(|event| Event::new(event).wait().map_err(|error| error.0));
        // Migration is otherwise only a hint, which drivers may refuse.
        let error = outcome.map_err(failed("migrating memory to the device")).err();
        error.filter(|error| error.kind == ErrorKind::OutOfMemory).map_or(Ok(()), Err)
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        self.context.allocated.fetch_sub(self.len as u64, Relaxed);
        // SAFETY: the handle is this slab's, and no job uses it any more.
        let _ = unsafe {
            if self.context.svm {
                cl3::memory::svm_free(self.context.raw.get(), self.handle as _)
            } else {
                cl3::memory::release_mem_object(self.handle as _)
            }
        };
    }
}

struct Part {
    slab: Arc<Slab>,
    offset: usize,
}

impl Memory for Part {
    fn place(&self) -> Place {
        Place { handle: self.slab.handle as u64, address: self.offset as u64 }
    }

    fn cpu(&self) -> Option<usize> {
        (self.slab.context.access == MemoryAccess::Direct).then_some(self.slab.handle + self.offset)
    }
}

/// A host-side buffer, kept mapped. Drivers pin those, and copy from their addresses by DMA.
pub struct HostBuffer {
    buffer: Buffer<u8>,
    context: Arc<Context>,
    pub address: usize,
    pub len: usize,
}

impl HostBuffer {
    /// Wraps `host` or, if that is null, has the driver allocate. `before_mapping` runs between
    /// the two calls of the driver, for [`check_pins_in_place`].
    ///
    /// # Safety
    /// `host` is null, or stays mapped for `len` bytes while the result lives.
    pub unsafe fn new(
        context: &Arc<Context>,
        host: *mut u8,
        len: usize,
        before_mapping: impl FnOnce(),
    ) -> Result<Self> {
        let flags = if host.is_null() { CL_MEM_ALLOC_HOST_PTR } else { CL_MEM_USE_HOST_PTR };
        // SAFETY: as the caller promises.
        let buffer = unsafe { Buffer::create(&context.raw, flags, len, host.cast()) };
        let buffer = buffer.map_err(failed("clCreateBuffer"))?;
        before_mapping();
        // Mapping for reading would oblige a driver that has a copy to write it over the host's
        // memory. With this flag it need not, but some do so anyway: see `check_pins_in_place`.
        let (queue, flags, mut at) = (&context.queue, CL_MAP_WRITE_INVALIDATE_REGION, null_mut());
        // SAFETY: the range is the whole buffer.
        unsafe { queue.enqueue_map_buffer(&buffer, CL_BLOCKING, flags, 0, len, &mut at, &[]) }
            .map_err(failed("clEnqueueMapBuffer"))?;
        let mapped = Self { buffer, context: context.clone(), address: at as usize, len };
        if !host.is_null() && host != at.cast() {
            return Err(Error::unsupported("the driver does not use host memory in place"));
        }
        Ok(mapped)
    }
}

impl Pin for HostBuffer {
    fn place(&self) -> Place {
        Place::flat(self.address as u64)
    }
}

impl Drop for HostBuffer {
    fn drop(&mut self) {
        let (queue, address) = (&self.context.queue, self.address as *mut c_void);
        // SAFETY: this is the buffer's mapping, and no job uses it any more.
        let _ = unsafe { queue.enqueue_unmap_mem_object(self.buffer.get(), address, &[]) };
        let _ = queue.finish();
    }
}

/// Pins and unpins scratch memory, and writes to it between the steps as a running guest would.
///
/// OpenCL lets a driver keep a copy of a buffer's host memory, and write that back whenever the
/// buffer is mapped. On a guest's pages, that would undo what the guest has written meanwhile.
pub fn check_pins_in_place(context: &Arc<Context>) -> Result<()> {
    const LEN: usize = 64 << 10;
    if crate::sys::test_switch::on("no-in-place-proof") {
        return Ok(());
    }
    let refusal = || Error::unsupported("the OpenCL driver keeps a copy of host memory");
    // Rusticl decides for each buffer whether to keep a copy, so one test proves nothing. It also
    // moves data to and from the host with the CPU, so a pin would gain nothing.
    if context.platform_name().is_some_and(|name| name.contains("rusticl")) {
        return Err(refusal());
    }
    let memory = Mapping::shared(memory_file::create_guest_like(LEN)?, 0, LEN)?;
    let store = |byte: u8| memory.bytes().copy_from(&[byte; LEN]);
    let still_holds = |byte: u8| {
        let mut found = vec![0u8; LEN];
        memory.bytes().copy_to(&mut found);
        if found == [byte; LEN] { Ok(()) } else { Err(refusal()) }
    };
    store(1);
    // SAFETY: the mapping is dropped after the buffer.
    let buffer = unsafe { HostBuffer::new(context, memory.as_ptr(), LEN, || store(2)) }?;
    still_holds(2)?;
    store(3);
    drop(buffer);
    still_holds(3)
}

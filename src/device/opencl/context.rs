//! OpenCL's devices and errors, a context, and the commands that differ between buffers and SVM.

use std::ffi::c_void;
use std::ptr::{null, null_mut};
use std::sync::atomic::AtomicU64;

use cl3::command_queue as cl;
use opencl3::command_queue::CommandQueue;
use opencl3::context::Context as RawContext;
use opencl3::device::{
    CL_DEVICE_SVM_COARSE_GRAIN_BUFFER, CL_DEVICE_SVM_FINE_GRAIN_BUFFER, CL_DEVICE_TYPE_ALL,
    CL_DEVICE_TYPE_GPU, Device,
};
use opencl3::error_codes::{self as codes, ClError};
use opencl3::event::Event;
use opencl3::memory::{Buffer, CL_MAP_READ, CL_MAP_WRITE_INVALIDATE_REGION, CL_MEM_READ_WRITE};
use opencl3::program::Program;
use opencl3::types::{CL_BLOCKING, CL_NON_BLOCKING};
use parking_lot::Mutex;

use crate::device::completion_check::CompletionCheck;
use crate::device::spec::pci_address;
use crate::device::{Api, Class, Error, ErrorKind, Info, Job, Op, Result, copy_by_cpu};
use crate::sys::test_switch;

/// Names a failed call and the driver's error.
pub fn failed<E: Into<ClError>>(call: &'static str) -> impl Fn(E) -> Error {
    move |error| {
        let code = error.into().0;
        let kind = match code {
            codes::CL_MEM_OBJECT_ALLOCATION_FAILURE
            | codes::CL_OUT_OF_RESOURCES
            | codes::CL_OUT_OF_HOST_MEMORY => ErrorKind::OutOfMemory,
            // OpenCL has no code for a dead device. These are what drivers give instead.
            codes::CL_DEVICE_NOT_AVAILABLE | codes::CL_INVALID_COMMAND_QUEUE => ErrorKind::Lost,
            codes::DLOPEN_FUNCTION_NOT_AVAILABLE => ErrorKind::Unsupported,
            _ => ErrorKind::Other,
        };
        Error::new(kind, format!("{call}: {} ({code})", codes::error_text(code)))
    }
}

/// The devices of all platforms.
fn devices() -> Result<Vec<Device>> {
    // Some drivers' first enumeration is not thread-safe.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _alone = ONE_AT_A_TIME.lock();
    let platforms = opencl3::platform::get_platforms().map_err(|error| match error.0 {
        codes::DLOPEN_RUNTIME_LOAD_FAILED => Error::unsupported("libOpenCL.so.1 was not found"),
        _ => failed("clGetPlatformIDs")(error),
    })?;
    let ids = platforms.iter().flat_map(|platform| platform.get_devices(CL_DEVICE_TYPE_ALL));
    Ok(ids.flatten().map(Device::new).collect())
}

fn pci(device: &Device) -> Option<String> {
    let extensions = device.extensions().ok()?;
    if extensions.contains("cl_khr_pci_bus_info") {
        let at = device.pcibusinfokhr_intel().ok()?;
        Some(pci_address(at.pci_domain, at.pci_bus, at.pci_device, at.pci_function))
    } else if extensions.contains("cl_nv_device_attribute_query") {
        Some(pci_address(0, device.pci_bus_id_nv().ok()?, device.pci_slot_id_nv().ok()?, 0))
    } else if extensions.contains("cl_amd_device_attribute_query") {
        let at = device.topology_amd().ok()?;
        Some(pci_address(0, at.bus.into(), at.device.into(), at.function.into()))
    } else {
        None
    }
}

pub fn list(api: Api) -> Result<Vec<Info>> {
    let describe = |(index, device): (usize, &Device)| {
        let gpu = device.dev_type()? & CL_DEVICE_TYPE_GPU != 0;
        let class = match (gpu, device.host_unified_memory().unwrap_or(false)) {
            (false, _) => Class::Host,
            (true, true) => Class::Integrated,
            (true, false) => Class::Discrete,
        };
        let (total, max_allocation) = (device.global_mem_size()?, device.max_mem_alloc_size()?);
        let (name, pci) = (device.name()?, pci(device));
        Ok(Info { api, index, name, pci, class, total, max_allocation })
    };
    let infos: opencl3::Result<_> = devices()?.iter().enumerate().map(describe).collect();
    infos.map_err(failed("clGetDeviceInfo"))
}

/// How data reaches the device's memory: by commands, by mapping it, or by plain CPU copies.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MemoryAccess {
    Copy,
    Map,
    Direct,
}

pub struct Context {
    /// The command queue for allocation and pinning. Each device queue has another of its own.
    pub queue: CommandQueue,
    /// The gather/scatter kernel's program, or why there is none.
    pub program: std::result::Result<Program, String>,
    /// `None` where the driver is known to report every reset.
    pub check: Option<CompletionCheck<Buffer<u8>>>,
    pub raw: RawContext,
    pub device: Device,
    pub info: Info,
    pub svm: bool,
    pub access: MemoryAccess,
    pub allocated: AtomicU64,
    /// Held while ranges are mapped. OpenCL forbids overlapping maps for writing, which two queues
    /// of a guest could ask for.
    mapping: Mutex<()>,
}

fn choose_access(info: &Info, device: &Device) -> Result<MemoryAccess> {
    let svm = if test_switch::on("no-svm") { 0 } else { device.svm_mem_capability() };
    // On a discrete card, fine-grained memory is the host's and mapping is a detour.
    let avoids_copies = info.class != Class::Discrete && !test_switch::on("svm-copy");
    let is_fine_grained = svm & CL_DEVICE_SVM_FINE_GRAIN_BUFFER != 0;
    Ok(match info.api {
        Api::OpenClMap => MemoryAccess::Map,
        Api::OpenClSvm if svm & CL_DEVICE_SVM_COARSE_GRAIN_BUFFER == 0 => {
            let (name, index) = (&info.name, info.index);
            let why = format!("{name} has no shared virtual memory: use opencl:{index}");
            return Err(Error::unsupported(why));
        }
        Api::OpenClSvm if test_switch::on("svm-map") => MemoryAccess::Map,
        Api::OpenClSvm if avoids_copies && is_fine_grained => MemoryAccess::Direct,
        Api::OpenClSvm if avoids_copies => MemoryAccess::Map,
        _ => MemoryAccess::Copy,
    })
}

pub fn is_nvidia(device: &Device) -> bool {
    device.extensions().is_ok_and(|list| list.contains("cl_nv_device_attribute_query"))
}

impl Context {
    pub fn new(info: &Info) -> Result<Self> {
        let device = devices()?.into_iter().nth(info.index);
        let device = device.ok_or_else(|| Error::lost("the device has gone"))?;
        let access = choose_access(info, &device)?;
        let raw = RawContext::from_device(&device).map_err(failed("clCreateContext"))?;
        let program = if access != MemoryAccess::Copy {
            Err("no kernel is needed".into())
        } else if info.class == Class::Host && crate::sys::sandbox::has_system_call_filter() {
            // PoCL aborts the process when it cannot run its linker.
            Err("a CPU driver cannot build kernels under a seccomp filter".into())
        } else {
            Program::create_and_build_from_source(&raw, include_str!("gather.cl"), "")
                .map_err(|log| format!("the kernel did not build: {log}"))
        };
        let queue = new_queue(&raw)?;
        // OpenCL has no notion of a reset, and Rusticl reports a command as complete when amdgpu
        // has skipped it. But a CPU is never reset, and NVIDIA's driver fails every later call.
        let can_fail_silently = info.class != Class::Host && !is_nvidia(&device);
        let needs_check = access != MemoryAccess::Direct
            && (can_fail_silently || test_switch::on("force-completion-check"));
        let check = needs_check.then(|| CompletionCheck::new(|bytes| upload(&raw, &queue, bytes)));
        let (check, info, svm) = (check.transpose()?, info.clone(), info.api == Api::OpenClSvm);
        log::debug!("{}: access by {access:?}, completion checks: {needs_check}", info.spec());
        let (allocated, mapping) = Default::default();
        Ok(Self { queue, program, check, raw, device, info, svm, access, allocated, mapping })
    }

    pub fn platform_name(&self) -> Option<String> {
        opencl3::platform::Platform::new(self.device.platform().ok()?).name().ok()
    }

    /// Queues a job as one copy or fill command.
    ///
    /// # Safety
    /// As for `DeviceQueue::submit`.
    pub unsafe fn enqueue(&self, queue: &CommandQueue, job: &Job) -> Result<Event> {
        let (slab, at, len) = (job.disk.handle as *mut c_void, job.disk.address as usize, job.len);
        let (disk, host) = (slab.wrapping_byte_add(at), job.host.address as *mut c_void);
        let (raw, zero) = (queue.get(), [0u32].as_ptr().cast());
        // SAFETY: as the caller promises. A fill copies its pattern before it returns.
        let event = unsafe {
            match (self.svm, job.op) {
                (false, Op::Zero) => {
                    cl::enqueue_fill_buffer(raw, slab, zero, 4, at, len, 0, null())
                        .map_err(failed("clEnqueueFillBuffer"))
                }
                (false, _) => return copy_buffer(queue, job),
                (true, Op::Zero) => cl::enqueue_svm_mem_fill(raw, disk, zero, 4, len, 0, null())
                    .map_err(failed("clEnqueueSVMMemFill")),
                (true, op) => {
                    let (to, from) = if op == Op::Read { (host, disk) } else { (disk, host) };
                    cl::enqueue_svm_mem_cpy(raw, CL_NON_BLOCKING, to, from, len, 0, null())
                        .map_err(failed("clEnqueueSVMMemcpy"))
                }
            }
        };
        event.map(Event::new)
    }

    /// Does a prefix of `jobs` by mapping them all, copying, and unmapping them all. It returns
    /// the prefix's length once they are finished.
    ///
    /// # Safety
    /// As for `DeviceQueue::submit`.
    pub unsafe fn run_mapped(&self, queue: &CommandQueue, jobs: &[Job]) -> Result<usize> {
        let apart = |&i: &usize| !jobs[..i].iter().any(|earlier| earlier.overlaps(&jobs[i]));
        let jobs = &jobs[..(0..jobs.len().min(64)).take_while(apart).count()];
        let _alone = self.mapping.lock();
        // SAFETY: as the caller promises.
        let mapped = jobs.iter().map(|job| unsafe { self.map(queue, job) });
        let (mut events, pointers): (Vec<_>, Vec<_>) = mapped.collect::<Result<_>>()?;
        finish(queue, &mut events)?;
        for (job, pointer) in jobs.iter().zip(pointers).filter(|(job, _)| job.op != Op::Zero) {
            let (queue, slab) = (queue.get(), job.disk.handle as *mut c_void);
            // SAFETY: the range is mapped at `pointer`, and the caller vouches for the host's.
            let event = unsafe {
                copy_by_cpu(job.op, pointer.cast(), job.host.address as *mut u8, job.len);
                if self.svm {
                    cl::enqueue_svm_unmap(queue, pointer, 0, null())
                } else {
                    cl::enqueue_unmap_mem_object(queue, slab, pointer, 0, null())
                }
            };
            events.push(Event::new(event.map_err(failed("unmapping"))?));
        }
        finish(queue, &mut events)?;
        Ok(jobs.len())
    }

    /// Queues the mapping of a job's range or, if it only zeroes, the job itself.
    unsafe fn map(&self, queue: &CommandQueue, job: &Job) -> Result<(Event, *mut c_void)> {
        if job.op == Op::Zero {
            // SAFETY: the caller vouches for the range.
            return Ok((unsafe { self.enqueue(queue, job) }?, null_mut()));
        }
        let (slab, at, len) = (job.disk.handle as *mut c_void, job.disk.address as usize, job.len);
        let flags = if job.op == Op::Read { CL_MAP_READ } else { CL_MAP_WRITE_INVALIDATE_REGION };
        let (queue, mut mapped, wait) = (queue.get(), slab.wrapping_byte_add(at), CL_NON_BLOCKING);
        // SAFETY: the caller vouches for the range.
        let event = unsafe {
            if self.svm {
                cl::enqueue_svm_map(queue, wait, flags, mapped, len, 0, null())
            } else {
                cl::enqueue_map_buffer(queue, slab, wait, flags, at, len, &mut mapped, 0, null())
            }
        };
        Ok((Event::new(event.map_err(failed("mapping"))?), mapped))
    }
}

/// Queues a read or a write of the buffer that `job.disk` names.
///
/// # Safety
/// As for `DeviceQueue::submit`.
pub unsafe fn copy_buffer(queue: &CommandQueue, job: &Job) -> Result<Event> {
    let (buffer, at, len) = (job.disk.handle as *mut c_void, job.disk.address as usize, job.len);
    let (queue, host) = (queue.get(), job.host.address as *mut c_void);
    // SAFETY: as the caller promises.
    let event = unsafe {
        if job.op == Op::Read {
            cl::enqueue_read_buffer(queue, buffer, CL_NON_BLOCKING, at, len, host, 0, null())
                .map_err(failed("clEnqueueReadBuffer"))
        } else {
            cl::enqueue_write_buffer(queue, buffer, CL_NON_BLOCKING, at, len, host, 0, null())
                .map_err(failed("clEnqueueWriteBuffer"))
        }
    };
    event.map(Event::new)
}

/// A buffer on the device that holds `bytes`.
pub fn upload(context: &RawContext, queue: &CommandQueue, bytes: &[u8]) -> Result<Buffer<u8>> {
    // SAFETY: no host pointer is passed, and the write is done with `bytes` when it returns.
    unsafe {
        let buffer = Buffer::create(context, CL_MEM_READ_WRITE, bytes.len(), null_mut());
        let mut buffer = buffer.map_err(failed("clCreateBuffer"))?;
        let written = queue.enqueue_write_buffer(&mut buffer, CL_BLOCKING, 0, bytes, &[]);
        written.and_then(|event| event.wait()).map_err(failed("clEnqueueWriteBuffer"))?;
        Ok(buffer)
    }
}

pub fn new_queue(context: &RawContext) -> Result<CommandQueue> {
    // SAFETY: the context is alive and holds this device. The 1.2 call works on every version.
    let queue = unsafe { CommandQueue::create(context, context.default_device(), 0) };
    queue.map_err(failed("clCreateCommandQueue"))
}

/// Whether a command has finished; an error if it has failed.
pub fn finished(event: &Event) -> Result<bool> {
    match event.command_execution_status().map_err(failed("clGetEventInfo"))?.0 {
        code @ ..0 => Err(failed("a queued command")(code)),
        status => Ok(status == opencl3::event::CL_COMPLETE),
    }
}

fn finish(queue: &CommandQueue, events: &mut Vec<Event>) -> Result<()> {
    queue.finish().map_err(failed("clFinish"))?;
    events.drain(..).try_for_each(|event| finished(&event).map(drop))
}

//! One OpenCL device's context, and the commands that differ between buffers and SVM.

use std::ffi::c_void;
use std::ptr::{null, null_mut};
use std::sync::atomic::AtomicU64;

use cl3::command_queue as cl;
use opencl3::command_queue::CommandQueue;
use opencl3::device::{CL_DEVICE_SVM_COARSE_GRAIN_BUFFER, CL_DEVICE_SVM_FINE_GRAIN_BUFFER, Device};
use opencl3::event::Event;
use opencl3::memory::{CL_MAP_READ, CL_MAP_WRITE_INVALIDATE_REGION};
use opencl3::program::Program;
use opencl3::types::CL_NON_BLOCKING;
use parking_lot::Mutex;

use super::error::failed;
use super::receipt::ResidentWitness;
use crate::device::{Api, Class, Error, ErrorKind, Info, Job, Op, Result, copy_by_cpu};
use crate::sys::test_switch;

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Copy,
    Map,
    Direct,
}

pub struct Context {
    /// For allocation and pinning.
    pub queue: CommandQueue,
    /// The gather/scatter kernel's program, or why there is none.
    pub program: std::result::Result<Program, String>,
    /// `None` where the driver is known to report every reset.
    pub witness: Option<ResidentWitness>,
    pub raw: opencl3::context::Context,
    pub device: Device,
    pub info: Info,
    pub svm: bool,
    pub access: Access,
    pub allocated: AtomicU64,
    /// OpenCL forbids overlapping maps for writing, which two queues of a guest could ask for.
    mapping: Mutex<()>,
}

fn choose_access(info: &Info, device: &Device) -> Result<Access> {
    let svm = if test_switch::on("no-svm") { 0 } else { device.svm_mem_capability() };
    // On a discrete card, fine-grained memory is the host's and mapping is a detour.
    let unified = info.class != Class::Discrete;
    let fine = svm & CL_DEVICE_SVM_FINE_GRAIN_BUFFER != 0;
    Ok(match info.api {
        Api::OpenClMap => Access::Map,
        Api::OpenClSvm if svm & CL_DEVICE_SVM_COARSE_GRAIN_BUFFER == 0 => {
            let (name, index) = (&info.name, info.index);
            let why = format!("{name} has no shared virtual memory: use opencl:{index}");
            return Err(Error::unsupported(why));
        }
        Api::OpenClSvm if test_switch::on("svm-map") => Access::Map,
        Api::OpenClSvm if unified && !test_switch::on("svm-copy") => {
            if fine {
                Access::Direct
            } else {
                Access::Map
            }
        }
        _ => Access::Copy,
    })
}

pub fn is_nvidias(device: &Device) -> bool {
    device.extensions().is_ok_and(|list| list.contains("cl_nv_device_attribute_query"))
}

/// A CPU is never reset, and under NVIDIA's driver a reset fails every later call, as in CUDA.
fn can_fail_silently(info: &Info, device: &Device) -> bool {
    test_switch::on("always-witness") || (info.class != Class::Host && !is_nvidias(device))
}

impl Context {
    pub fn new(info: &Info) -> Result<Self> {
        let device = super::discover::devices()?.into_iter().nth(info.index);
        let device = device.ok_or_else(|| Error::new(ErrorKind::Lost, "the device has gone"))?;
        let access = choose_access(info, &device)?;
        let raw = opencl3::context::Context::from_device(&device);
        let raw = raw.map_err(failed("clCreateContext"))?;
        let program = if access != Access::Copy {
            Err("no kernel is needed".into())
        } else if info.class == Class::Host && crate::sys::seccomp::active() {
            // PoCL aborts the process when it cannot run its linker.
            Err("a CPU driver cannot build kernels under a seccomp filter".into())
        } else {
            Program::create_and_build_from_source(&raw, include_str!("gather.cl"), "")
                .map_err(|log| format!("the kernel did not build: {log}"))
        };
        let queue = new_queue(&raw)?;
        let needs_witness = access != Access::Direct && can_fail_silently(info, &device);
        let witness = needs_witness.then(|| ResidentWitness::new(&raw, &queue)).transpose()?;
        Ok(Self {
            queue,
            program,
            witness,
            raw,
            device,
            info: info.clone(),
            svm: info.api == Api::OpenClSvm,
            access,
            allocated: AtomicU64::new(0),
            mapping: Mutex::new(()),
        })
    }

    pub fn platform_name(&self) -> Option<String> {
        opencl3::platform::Platform::new(self.device.platform().ok()?).name().ok()
    }

    /// Queues a job as one copy or fill command.
    ///
    /// # Safety
    /// As for `DeviceQueue::submit`.
    pub unsafe fn enqueue(&self, queue: &CommandQueue, job: &Job) -> Result<Event> {
        let (slab, offset, len) =
            (job.disk.handle as *mut c_void, job.disk.address as usize, job.len);
        let (disk, host) = (slab.wrapping_byte_add(offset), job.host.address as *mut c_void);
        let (queue, no, zero) = (queue.get(), CL_NON_BLOCKING, [0u32].as_ptr().cast());
        // SAFETY: as the caller promises. A fill copies its pattern before it returns.
        let event = unsafe {
            match (self.svm, job.op) {
                (false, Op::Read) => {
                    cl::enqueue_read_buffer(queue, slab, no, offset, len, host, 0, null())
                        .map_err(failed("clEnqueueReadBuffer"))
                }
                (false, Op::Write) => {
                    cl::enqueue_write_buffer(queue, slab, no, offset, len, host, 0, null())
                        .map_err(failed("clEnqueueWriteBuffer"))
                }
                (false, Op::Zero) => {
                    cl::enqueue_fill_buffer(queue, slab, zero, 4, offset, len, 0, null())
                        .map_err(failed("clEnqueueFillBuffer"))
                }
                (true, Op::Zero) => cl::enqueue_svm_mem_fill(queue, disk, zero, 4, len, 0, null())
                    .map_err(failed("clEnqueueSVMMemFill")),
                (true, op) => {
                    let (to, from) = if op == Op::Read { (host, disk) } else { (disk, host) };
                    cl::enqueue_svm_mem_cpy(queue, no, to, from, len, 0, null())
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
        let (mut events, mut pointers) = (Vec::new(), Vec::new());
        for job in jobs {
            // SAFETY: as the caller promises.
            let (event, pointer) = unsafe { self.map(queue, job) }?;
            events.push(event);
            pointers.push(pointer);
        }
        finish(queue, &mut events)?;
        for (job, pointer) in jobs.iter().zip(pointers).filter(|(job, _)| job.op != Op::Zero) {
            // SAFETY: the range is mapped at `pointer`, and the caller vouches for the host's.
            let event = unsafe {
                copy_by_cpu(job.op, pointer.cast(), job.host.address as *mut u8, job.len);
                if self.svm {
                    cl::enqueue_svm_unmap(queue.get(), pointer, 0, null())
                } else {
                    cl::enqueue_unmap_mem_object(
                        queue.get(),
                        job.disk.handle as _,
                        pointer,
                        0,
                        null(),
                    )
                }
            };
            events.push(Event::new(event.map_err(failed("unmapping"))?));
        }
        finish(queue, &mut events)?;
        Ok(jobs.len())
    }

    /// Queues the mapping of a job's range or, if it only zeroes, the job itself.
    unsafe fn map(&self, queue: &CommandQueue, job: &Job) -> Result<(Event, *mut c_void)> {
        let (slab, offset, len) =
            (job.disk.handle as *mut c_void, job.disk.address as usize, job.len);
        let flags = if job.op == Op::Read { CL_MAP_READ } else { CL_MAP_WRITE_INVALIDATE_REGION };
        let (mut pointer, no) = (slab.wrapping_byte_add(offset), CL_NON_BLOCKING);
        // SAFETY: the caller vouches for the range.
        let event = unsafe {
            if job.op == Op::Zero {
                return Ok((self.enqueue(queue, job)?, null_mut()));
            } else if self.svm {
                cl::enqueue_svm_map(queue.get(), no, flags, pointer, len, 0, null())
            } else {
                cl::enqueue_map_buffer(
                    queue.get(),
                    slab,
                    no,
                    flags,
                    offset,
                    len,
                    &mut pointer,
                    0,
                    null(),
                )
            }
        };
        Ok((Event::new(event.map_err(failed("mapping"))?), pointer))
    }
}

pub fn new_queue(context: &opencl3::context::Context) -> Result<CommandQueue> {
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

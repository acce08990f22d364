//! Plays another program on the GPU, as a model or a game would: one that takes its memory, or a
//! compute job that keeps it busy.

use std::ffi::CStr;
use std::ptr::null_mut;
use std::time::{Duration, Instant};

use anyhow::Result;
use cudarc::driver::sys::{self as cuda, cuLaunchKernel};

use super::load::alongside;
use crate::device::{Api, Spec, catalog};

pub const NEEDS_CUDA: &str = "its compute job needs a --device that CUDA can use";
/// Arithmetic on every multiprocessor, for a millisecond or two.
const BUSY_KERNEL: &CStr = c"
.version 6.0
.target sm_50
.address_size 64
.entry busy() {
    .reg .f32 x; .reg .u32 i; .reg .pred more; .shared .f32 out;
    mov.f32 x, 1.0; mov.u32 i, 0;
again:
    fma.rn.f32 x, x, 0.999, x; add.u32 i, i, 1; setp.lt.u32 more, i, 100000; @more bra again;
    st.volatile.shared.f32 [out], x; ret;
}";
const THREADS: u32 = 256;
const BLOCKS_PER_MULTIPROCESSOR: u32 = 8;

/// It is current on the thread that has made it. Dropping it frees all that it has allocated.
pub struct CudaContext {
    device: cuda::CUdevice,
    handle: cuda::CUcontext,
}

impl CudaContext {
    /// `index` is that of a device that CUDA has listed, so the driver is loaded.
    pub fn new(index: usize) -> Result<Self> {
        let (mut device, mut handle) = (0, null_mut());
        // SAFETY: the pointers are to live values.
        unsafe {
            check(cuda::cuDeviceGet(&mut device, index as i32))?;
            check(cuda::cuCtxCreate_v2(&mut handle, 0, device))?;
        }
        Ok(Self { device, handle })
    }

    /// False if the driver refuses.
    pub fn allocate(&self, len: u64) -> bool {
        // SAFETY: the pointer is to a live value.
        check(unsafe { cuda::cuMemAlloc_v2(&mut 0, len as usize) }).is_ok()
    }

    pub fn free_memory(&self) -> Result<u64> {
        Ok(cudarc::driver::result::mem_get_info()?.0 as u64)
    }
}

impl Drop for CudaContext {
    fn drop(&mut self) {
        // SAFETY: the context is alive, and not used again.
        unsafe { cuda::cuCtxDestroy_v2(self.handle) };
    }
}

pub struct ComputeJob {
    context: CudaContext,
    kernel: cuda::CUfunction,
    blocks: u32,
    /// Kernels a second with the GPU to itself.
    rate_alone: f64,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Sync for ComputeJob {}

fn check(result: cuda::CUresult) -> Result<()> {
    anyhow::ensure!(result == cuda::CUresult::CUDA_SUCCESS, "the compute job failed: {result:?}");
    Ok(())
}

/// The number under which CUDA lists the card at this address, if it does.
pub fn cuda_index(pci: Option<&str>) -> Option<usize> {
    let card = Spec::Pci(Some(Api::Cuda), pci?.into());
    catalog::resolve_one(&card).ok().map(|info| info.index)
}

impl ComputeJob {
    pub fn new(index: usize, run_time: Duration) -> Result<Self> {
        let count = cuda::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
        let context = CudaContext::new(index)?;
        let (mut multiprocessors, mut module, mut kernel) = (0, null_mut(), null_mut());
        // SAFETY: the pointers are to live values, and the strings end in NUL.
        unsafe {
            check(cuda::cuDeviceGetAttribute(&mut multiprocessors, count, context.device))?;
            check(cuda::cuModuleLoadData(&mut module, BUSY_KERNEL.as_ptr().cast()))?;
            check(cuda::cuModuleGetFunction(&mut kernel, module, c"busy".as_ptr()))?;
        }
        let blocks = multiprocessors as u32 * BLOCKS_PER_MULTIPROCESSOR;
        let mut job = Self { context, kernel, blocks, rate_alone: 0.0 };
        // The better of two runs counts, since the first brings the clock up.
        for _ in 0..2 {
            let began = Instant::now();
            job.rate_alone = job.run(|| began.elapsed() < run_time)?.max(job.rate_alone);
        }
        Ok(job)
    }

    /// Runs for as long as `work` does, and adds the share of its rate that it kept to the result.
    pub fn during<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
        alongside(|go_on| Ok(self.run(go_on)? / self.rate_alone), work)
    }

    /// Runs kernels back to back while `go_on` says so, and returns how many that made a second.
    fn run(&self, go_on: impl Fn() -> bool) -> Result<f64> {
        let (kernel, blocks, stream, none) = (self.kernel, self.blocks, null_mut(), null_mut());
        let (began, mut kernels) = (Instant::now(), 0);
        while kernels == 0 || go_on() {
            // SAFETY: the handles are alive, and the kernel has no arguments.
            unsafe {
                check(cuda::cuCtxSetCurrent(self.context.handle))?;
                check(cuLaunchKernel(kernel, blocks, 1, 1, THREADS, 1, 1, 0, stream, none, none))?;
                check(cuda::cuCtxSynchronize())?;
            }
            kernels += 1;
        }
        Ok(f64::from(kernels) / began.elapsed().as_secs_f64())
    }
}

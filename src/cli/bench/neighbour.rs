//! A compute job that keeps a GPU busy from this process, as a model or a game would.

use std::ffi::CStr;
use std::ptr::null_mut;
use std::time::{Duration, Instant};

use anyhow::Result;
use cudarc::driver::sys as cuda;

use super::alongside::alongside;
use crate::device::{Api, Info, Spec, catalog};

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

pub struct ComputeJob {
    context: cuda::CUcontext,
    kernel: cuda::CUfunction,
    blocks: u32,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Sync for ComputeJob {}

fn check(result: cuda::CUresult) -> Result<()> {
    anyhow::ensure!(result == cuda::CUresult::CUDA_SUCCESS, "the compute job failed: {result:?}");
    Ok(())
}

/// The number under which CUDA lists the same card, if it does.
pub fn cuda_index(device: &Info) -> Option<usize> {
    let card = Spec::Pci(Some(Api::Cuda), device.pci.clone()?);
    catalog::resolve_one(&card).ok().map(|info| info.index)
}

impl ComputeJob {
    /// `index` is that of a device that CUDA has listed, so the driver is loaded.
    pub fn new(index: usize) -> Result<Self> {
        let count = cuda::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
        let (mut device, mut multiprocessors) = (0, 0);
        let (mut context, mut module) = (null_mut(), null_mut());
        // SAFETY: the pointers are to live values, and the strings end in NUL.
        unsafe {
            check(cuda::cuDeviceGet(&mut device, index as i32))?;
            check(cuda::cuDeviceGetAttribute(&mut multiprocessors, count, device))?;
            check(cuda::cuCtxCreate_v2(&mut context, 0, device))?;
            let blocks = multiprocessors as u32 * BLOCKS_PER_MULTIPROCESSOR;
            let mut job = Self { context, kernel: null_mut(), blocks };
            check(cuda::cuModuleLoadData(&mut module, BUSY_KERNEL.as_ptr().cast()))?;
            check(cuda::cuModuleGetFunction(&mut job.kernel, module, c"busy".as_ptr()))?;
            Ok(job)
        }
    }

    /// Its rate with the GPU to itself: the better of two runs, since the first brings the clock up.
    pub fn rate_alone(&self, run_time: Duration) -> Result<f64> {
        let run = || {
            let began = Instant::now();
            self.run(|| began.elapsed() < run_time)
        };
        Ok(run()?.max(run()?))
    }

    /// Runs for as long as `work` does, and adds its own rate to the result.
    pub fn during<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
        alongside(|go_on| self.run(go_on), work)
    }

    /// Runs kernels back to back while `go_on` says so, and returns how many that made a second.
    fn run(&self, go_on: impl Fn() -> bool) -> Result<f64> {
        let began = Instant::now();
        let mut kernels = 0;
        while kernels == 0 || go_on() {
            self.run_one_kernel()?;
            kernels += 1;
        }
        Ok(f64::from(kernels) / began.elapsed().as_secs_f64())
    }

    fn run_one_kernel(&self) -> Result<()> {
        let (kernel, blocks, stream, none) = (self.kernel, self.blocks, null_mut(), null_mut());
        // SAFETY: the handles are alive, and the kernel has no arguments.
        unsafe {
            check(cuda::cuCtxSetCurrent(self.context))?;
            check(cuda::cuLaunchKernel(
                kernel, blocks, 1, 1, THREADS, 1, 1, 0, stream, none, none,
            ))?;
            check(cuda::cuCtxSynchronize())
        }
    }
}

impl Drop for ComputeJob {
    fn drop(&mut self) {
        // SAFETY: the context is alive, and not used again.
        unsafe { cuda::cuCtxDestroy_v2(self.context) };
    }
}
